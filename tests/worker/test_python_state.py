"""What a call does to Python's objects is compared, and each difference has an expression that shows it."""

import collections
import types

import pytest
import torch

from reprokit.recorder.values.observe import observe
from reprokit.recorder.values.python_state import StateWatch, forget_the_order_of_keys, in_brief
from reprokit.worker.numerics.compare import Comparison, differing_state
from reprokit.worker.numerics.rounding import Tolerance


class Slotted:
    __slots__ = ("count",)


def fresh_state():
    log, slotted, module = [], Slotted(), torch.nn.Linear(1, 1)
    slotted.count = 0
    torch.nn.init.ones_(module.weight), torch.nn.init.ones_(module.bias)
    module.register_forward_hook(lambda *_: log.append(1))
    return types.SimpleNamespace(
        module=module,
        slotted=slotted,
        table=collections.OrderedDict(a=1, b=2),
        seen={1},
        total=1.0,
        last=torch.ones(2),
        long=list(range(1000)),
        steps=(step for step in "a"),
    )


def run(action):
    args = [fresh_state()]
    watch = StateWatch(args, {__name__})
    outputs = action(args[0])
    seen = observe(args, outputs, ())
    seen.facts = in_brief(watch.observe(seen, outputs, torch.Tensor.detach))
    return seen, {"args": args, "outputs": outputs, "torch": torch}


def compare(in_eager, when_compiled):
    (expected, first), (actual, second) = run(in_eager), run(when_compiled)
    found = Comparison("dynamo", Tolerance(), lambda _, wants_more: (step for step in ())).divergences(expected, actual)
    return found, first, second


def nothing(state):
    pass


ACTIONS = {
    "a hook that fires": lambda state: state.module(torch.ones(1)) and None,
    "order": lambda state: state.table.move_to_end("a"),
    "a set": lambda state: state.seen.add(2),
    "a slot": lambda state: setattr(state.slotted, "count", 1),
    "a new attribute": lambda state: setattr(state, "cache", None),
    "a lost attribute": lambda state: delattr(state, "seen"),
    "a float": lambda state: setattr(state, "total", 2.5),
    "another tensor": lambda state: setattr(state, "last", state.last * 2),
    "the end of a long list": lambda state: state.long.__setitem__(-1, 0),
    "a generator that has ended": lambda state: list(state.steps) and None,
}


@pytest.mark.parametrize("name", ACTIONS)
def test_a_change_that_one_run_lacks(name):
    assert compare(ACTIONS[name], ACTIONS[name])[0] == []
    for actions in ((ACTIONS[name], nothing), (nothing, ACTIONS[name])):
        (found,), first, second = compare(*actions)
        assert found.kind == "mutation"
        assert eval(found.probe.expression, first) != eval(found.probe.expression, second)


@pytest.mark.parametrize(
    ("in_eager", "when_compiled"),
    [
        (lambda state: state.table, lambda state: state.table.copy()),
        (lambda state: {"a": 1, "b": 1}, lambda state: {"b": 1, "a": 1}),
        (lambda state: [[]] * 2, lambda state: [[], []]),
    ],
    ids=["the same object or a copy", "order", "shared or not"],
)
def test_results_differ_in_order_or_identity(in_eager, when_compiled):
    (found,), first, second = compare(in_eager, when_compiled)
    assert found.kind == "values" and eval(found.probe.expression, first) != eval(found.probe.expression, second)


@pytest.mark.parametrize(("keys", "is_found"), [("ba", False), ("ca", True)])
def test_keys_are_compared_without_their_order(keys, is_found):
    (expected, first), (actual, second) = run(lambda _: dict.fromkeys("ab")), run(lambda _: dict.fromkeys(keys))
    forget_the_order_of_keys(expected)
    forget_the_order_of_keys(actual)
    found = differing_state("dynamo", expected, actual).values()
    assert [eval(each.probe.expression, first) != eval(each.probe.expression, second) for each in found] == [
        True
    ] * is_found


@pytest.mark.parametrize(("total", "is_found"), [(2.0000001, False), (2.1, True)])
def test_floats_are_judged_like_tensors(total, is_found):
    found, _, _ = compare(lambda state: setattr(state, "total", 2.0), lambda state: setattr(state, "total", total))
    assert bool(found) is is_found


def test_an_equal_tensor_and_a_mark_of_torchs_are_no_change():
    assert compare(nothing, lambda state: setattr(state, "last", state.last.clone()))[0] == []
    assert compare(nothing, lambda state: setattr(state.module, "_was_compiled", True))[0] == []


def test_a_duration_that_the_call_measures_is_no_divergence(user):
    report = user.check("""
        from time import perf_counter

        def timed(x, log):
            start = perf_counter()
            y = x.sin()
            log.append(round(perf_counter() - start, 2))
            return y

        torch.compile(timed, backend="aot_eager")(torch.ones(3), [])
    """)
    assert report.findings == []
