"""Every way to hand reprokit a model leads to the same verdict."""

import pytest
from conftest import statuses

from reprokit.model.errors import CannotTest

BACKEND = "backend = faults.on_op('erf', faults.off_by_one)\n"


@pytest.mark.parametrize(
    "source",
    [
        "torch.compile(lambda x: x.erf(), backend=backend)(torch.ones(3))",
        "torch.compile(faults.Stack(), backend=backend)(torch.ones(8))",
        "@torch.compile(backend=backend)\ndef f(x):\n    return x.erf()\nf(torch.ones(3))",
        "model = faults.Stack()\nmodel.compile(backend=backend)\nmodel(torch.ones(8))",
        "torch._dynamo.optimize(backend)(faults.Stack())(torch.ones(8))",
        "class A:\n    @torch.compile(backend=backend)\n    def f(self, x):\n        return x.erf()\nA().f(torch.ones(3))",
        "inner = torch.compile(faults.Stack(), backend=backend)\n"
        "torch.compile(lambda x: inner(x) * 2, backend=backend)(torch.ones(8))",
        "f = lambda d, *, k: {'y': d['a'][0].erf() * k}\n"
        "torch.compile(f, backend=backend)({'a': [torch.ones(3), 'text']}, k=2)",
        "import copy\ncopy.deepcopy(torch.compile(faults.Stack(), backend=backend))(torch.ones(8))",
        "import sys\ntorch.compile(torch.erf, backend=backend)(torch.ones(3))\nsys.exit(4)",
    ],
    ids=["function", "module", "decorator", "in place", "optimize", "method", "nested", "containers", "copy", "exit"],
)
def test_forms_of_compile(user, source):
    assert user.check(BACKEND + source).verdict.label == "faulty/values"


@pytest.mark.parametrize(
    ("source", "spec"),
    [
        ("model, inputs = faults.Stack(), (torch.ones(8),)", "model.py"),
        ("model, args = (lambda x: x.erf()), [torch.ones(8)]", "model.py"),
        ("model, inputs = torch.fx.symbolic_trace(faults.Stack()), {'x': torch.ones(8)}", "model.py"),
        ("Model = faults.Stack\nget_inputs = lambda: [torch.ones(8)]\nget_init_inputs = lambda: [2]", "model.py"),
        ("def make():\n    return faults.Stack(), torch.ones(8)\nassert __name__ != '__main__'", "model.py:make"),
    ],
    ids=["inputs", "function and args", "graph module", "kernelbench", "factory"],
)
def test_model_files(user, source, spec):
    user.script(source)
    user.write("import faults\n" + BACKEND, "mine.py")
    assert user.check_file(spec, backend="mine:backend").verdict.label == "faulty/values"


@pytest.mark.parametrize(("stages", "is_compiled"), [((), True), (("dynamo",), False)])
def test_a_graph_that_is_on_the_device_already_gets_its_backend(user, stages, is_compiled):
    user.script("Model, get_inputs = nn.Tanh, lambda: [torch.ones(8)]")
    report = user.check_file("model.py", device="cpu", stages=stages)
    assert [each.result for each in report.sites[0].checks if each.check == "outputs"] == ["passed"]
    assert ("AOTAutograd" in report.compile_times[0].phases) == is_compiled


def test_script_runs_as_under_python(user):
    user.write("SIZE = 5", "app/sibling.py")
    user.write(
        """
        import argparse, os, sys, torch, sibling
        parser = argparse.ArgumentParser()
        parser.add_argument("--size", type=int, required=True)
        if __name__ == "__main__":
            assert parser.parse_args().size == sibling.SIZE and os.path.exists("faults.py") and sys.stdin.read() == ""
            model = torch.compile(torch.nn.Linear(5, 2), backend="eager")
            assert list(model.state_dict()) == ["_orig_mod.weight", "_orig_mod.bias"]
            model(torch.ones(5))
        """,
        "app/train.py",
    )
    report = user.check_file("app/train.py", ("--size", "5"))
    assert report.verdict is None
    assert statuses(report) == {"eager": "ok", "fake": "ok", "dynamo": "ok"}


def test_finds_the_first_call_that_diverges_among_graphs(user):
    report = user.check("""
        backend = faults.on_op("erf", faults.raises, when=lambda x: x.max() > 4.5)
        other = faults.on_op("cos", faults.off_by_one, when=lambda x: x.max() > 6.5)

        @torch.compile(backend=backend)
        def f(x):
            y = x.sin()
            print("a graph break")
            return x.erf() + y

        g = torch.compile(lambda x: x.cos(), backend=other)
        for step in range(9):
            g(torch.full((3,), float(step)))
            try:
                f(torch.full((3,), float(step)))
            except RuntimeError:
                pass
    """)
    assert report.verdict.label == "faulty/error"
    assert report.where.startswith("call 12,")


def test_a_failure_after_a_pause_is_found(user):
    source = """
        f = torch.compile(lambda x: x.erf(), backend=faults.on_op("erf", faults.off_by_one, when=lambda x: x[0] == 230))
        for step in range(10**9):
            f(torch.full((2,), float(step)))
    """
    assert user.check(source).where.startswith("call 231,")
    limited = user.check(source, max_calls=5)
    assert limited.verdict is None
    assert "calls after the first 5 were not tested" in limited.notes


def test_a_script_that_never_ends(user):
    source = BACKEND + "torch.compile(lambda x: x.erf(), backend=backend)(torch.ones(3))\nfaults.hangs(None)"
    assert user.check(source, timeout=3, stages=("faulty",)).verdict.kind == "values"


def test_a_failure_that_only_a_recompilation_shows(user):
    report = user.minify("""
        compilations = []

        def tires(gm, example_inputs):
            compilations.append(gm)
            if len(compilations) > 1:
                raise RuntimeError("one compilation is enough")
            return gm.forward

        def f(x):
            return x.sin()

        compiled = torch.compile(f, backend=tires)
        for size in (3, 3, 3, 4):
            compiled(torch.ones(size))
    """)
    assert report.verdict.label == "tires/error"
    assert len(report.table.case.calls) == 2


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1", "has nothing to compile"),
        ("f = torch.compile(lambda x: x)", "never calls the result"),
        ("import no_such_module", "line 4 fails before any model is called: ModuleNotFoundError.*Install"),
        ("def f(:", "line 4: SyntaxError"),
        ("1 / 0", "ZeroDivisionError.*plain python"),
        ("model, inputs = torch.sin, [torch.ones(2)]\nopen('absent.pt')", "line 5 fails before any model is called"),
        ("import sys; sys.exit(2)", "put them after --"),
        ("faults.segfaults(None)", "before any model is called.*SIGSEGV"),
        ("torch.compile(lambda x: 1)(2)", "Dynamo captured no graph"),
        (
            "class Sub(torch.Tensor): pass\ntorch.compile(lambda x: x + 1, backend='eager')(torch.ones(2).as_subclass(Sub))",
            "tensor subclass Sub is not supported",
        ),
    ],
)
def test_what_cannot_be_tested_is_named(user, source, message):
    with pytest.raises(CannotTest, match=message):
        user.check(source)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda:63"}, "--device cuda:63"),
        ({"backend": "no_such"}, "no backend is registered"),
        ({"backend": "faults:no_such"}, "cannot be loaded"),
        ({"stages": ("indcutor",)}, "there is no stage indcutor"),
    ],
)
def test_bad_options_are_named(user, options, message):
    with pytest.raises(CannotTest, match=message):
        user.check("model, inputs = torch.sin, [torch.ones(2)]", **options)


def test_a_script_may_rely_on_its_backend_being_called(user):
    report = user.check("""
        seen = []
        f = torch.compile(lambda x: x + 1, backend=lambda gm, _: seen.append(gm) or gm)
        f(torch.ones(1))
        assert seen
        f(torch.ones(2))
    """)
    assert report.verdict is None and report.error is None and report.calls == 2
