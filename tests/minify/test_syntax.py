"""Source is reduced by the one reducer, with a plain predicate in place of the compiler."""

import textwrap

import pytest

from reprokit.minify.edit import Answer, Context, Edit, Trial, ready
from reprokit.minify.passes import source
from reprokit.minify.reducer import Reducer
from reprokit.minify.syntax import Code
from reprokit.model.case import Case, Source, Statement


def scenario(body):
    return Case(Source((), textwrap.dedent(body).strip(), is_scenario=True), ((),))


def reduced(body):
    """Return the smallest source that still divides by zero."""

    def test(case, obsolete):
        try:
            exec(f"def forward():\n{textwrap.indent(case.program.body, ' ')}\nforward()", {})
        except Exception as error:
            return Trial(Answer.FAILS if isinstance(error, ZeroDivisionError) else Answer.INVALID)
        return Trial(Answer.PASSES)

    reducer = Reducer(scenario(body), test, Context(None))
    reducer.reduce([(source.drop_statements, source.simplify_expressions)])
    return reducer.best.program.body


def test_classes_branches_arguments_and_imports_go():
    body = """
        import json
        global zero

        class Base:
            def unused(self):
                return json.dumps({})

        class Ratio(Base):
            def of(self, verbose, a, b):
                for attempt in range(3):
                    if not verbose:
                        return abs(a / b) + attempt

        def apply(ratio, label, value):
            try:
                return [ratio.of(False, value, zero), label]
            except KeyError:
                return None

        zero = 0
        ratio = Ratio()
        ratio.name = "r"
        result = apply(ratio, "text", 7)
        return result
    """
    assert reduced(body).removeprefix("return ") == "7 / 0"


def test_what_nothing_names_goes_in_one_edit_but_a_hook_stays():
    code = Code("a = f()\na.x = [1]\nb = g(a)\nc = h()\nhandle = c.register_forward_hook(k)\nreturn c()")
    ((_, make),) = code.without_unused()
    assert make() == "c = h()\nhandle = c.register_forward_hook(k)\nreturn c()"


@pytest.mark.parametrize("text", ["return x", "x = 1\nwhile True:\n    pass", "x = ("])
def test_a_variant_that_cannot_run_costs_no_query(text):
    code = Code("x = 1\nwhile True:\n    return x")
    assert code.validated(lambda: text) is None and code.validated(lambda: "x = 1") == "x = 1"


def test_the_size_of_a_source_case_counts_the_functions_that_it_calls():
    setup = [Statement(f"def {name}(x):\n    return x.sin() + 1", "definition") for name in ("helper", "backend")]
    assert Case(Source(("x",), "return helper(x)"), ((1,),), setup=tuple(setup)).measure()["ops"] == 3


def test_a_pass_whose_candidates_hang_is_given_up_and_the_others_go_on():
    def endless(case, context):
        return (Edit(number, ready(scenario(f"a = {number}"))) for number in range(100))

    def useful(case, context):
        yield Edit("useful", ready(scenario("a = b = 1")))

    tried = []

    def test(case, obsolete):
        tried.append(case)
        return Trial(Answer.FAILS) if "b" in case.program.body else Trial(Answer.INVALID, hung=True)

    reducer = Reducer(scenario("a = b = c = 1"), test, Context(None))
    reducer.reduce([(endless, useful)])
    assert reducer.has_stalled and reducer.best.program.body == "a = b = 1" and len(tried) == 5
