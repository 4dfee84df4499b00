"""Seeded property tests of the reducer, with a plain predicate in place of the compiler."""

import inspect
import random
import time
from types import SimpleNamespace

import pytest

from reprokit.minify.edit import Answer, Context, Edit, Trial, ready
from reprokit.minify.passes import nodes
from reprokit.minify.reducer import Reducer
from reprokit.model.case import Case
from reprokit.model.graph import Graph, Node, Ref, names_in
from reprokit.model.observation import ValueInfo
from reprokit.model.tensors import Random, Tensor

TENSOR = Tensor((4,), (1,), "float32", "cpu", Random())
PHASES = [(nodes.follow_clues, nodes.cut_ranges, nodes.cut_single_nodes, nodes.drop_outputs)]
SEEDS = range(25)


class Probes:
    def values(self, case):
        return {
            name: ValueInfo(True, shape=(4,), dtype="float32") for name in (*case.graph.inputs, *case.graph.by_name)
        }

    def record(self, case, wanted):
        return [dict.fromkeys(wanted, TENSOR) for _ in case.calls]


def random_case(rng, size):
    """Each node is the only one with its op, and builds on the one before it."""
    names, made = ["a", "b"], []
    for number in range(size):
        operands = [names[-1], *rng.sample(names, rng.randint(0, 1))]
        made.append(Node(f"v{number}", f"torch.op{number}", tuple(map(Ref, operands))))
        names.append(made[-1].name)
    outputs = (Ref(names[-1]), Ref(rng.choice(names[2:])))
    return Case(Graph(("a", "b"), tuple(made), outputs), ((TENSOR, TENSOR),))


def assert_well_formed(case):
    defined = set(case.graph.inputs)
    for node in case.graph.nodes:
        assert set(node.operands) <= defined
        assert node.name not in defined
        defined.add(node.name)
    assert set(names_in(case.graph.outputs)) <= defined
    assert all(len(call) == len(case.graph.inputs) for call in case.calls)


def reduce(case, fails, jobs=1, phases=PHASES, delay=lambda: 0):
    def test(candidate, obsolete):
        assert_well_formed(candidate)
        time.sleep(delay())
        return Trial(Answer.FAILS if fails(candidate) else Answer.PASSES, queries=1)

    reducer = Reducer(case, test, Context(Probes()), jobs)
    reducer.reduce(phases)
    return reducer


def ops(case):
    return {node.op for node in case.graph.nodes}


@pytest.mark.parametrize("seed", SEEDS)
def test_exactly_the_needed_ops_remain(seed):
    rng = random.Random(seed)
    case = random_case(rng, rng.randint(5, 90))
    needed = set(rng.sample(sorted(ops(case)), rng.randint(1, 4)))
    reducer = reduce(case, lambda candidate: needed <= ops(candidate))
    assert ops(reducer.best) == needed
    assert set(reducer.best.graph.inputs) <= reducer.best.graph.used
    sizes = [step.case.size for step in reducer.history]
    assert sizes == sorted(set(sizes), reverse=True)


@pytest.mark.parametrize("seed", SEEDS)
def test_ops_that_must_stay_connected(seed):
    rng = random.Random(seed)
    case = random_case(rng, 60)
    first, last = sorted(rng.sample(range(60), 2))

    def fails(candidate):
        return f"v{last}" in candidate.graph.descendants({f"v{first}"} & candidate.graph.by_name.keys())

    assert ops(reduce(case, fails).best) == {f"op{first}", f"op{last}"}


@pytest.mark.parametrize("seed", SEEDS)
def test_no_single_op_can_go_whatever_the_predicate(seed):
    rng = random.Random(seed)
    case = random_case(rng, 20)

    def fails_with(kept):
        return kept == ops(case) or (len(kept) > 1 and random.Random(repr((seed, sorted(kept)))).random() < 0.3)

    best = ops(reduce(case, lambda candidate: fails_with(ops(candidate))).best)
    assert fails_with(best)
    assert not any(fails_with(best - {op}) for op in best)


@pytest.mark.parametrize("seed", range(8))
def test_jobs_change_neither_the_result_nor_the_count(seed):
    rng = random.Random(seed)
    case = random_case(rng, 40)
    needed = set(rng.sample(sorted(ops(case)), 2))

    def fails(candidate):
        return needed <= ops(candidate) and random.Random(candidate.digest).random() < 0.7

    alone = reduce(case, fails)
    together = reduce(case, fails, jobs=5, delay=lambda: random.random() / 300)
    assert (together.best.digest, together.queries) == (alone.best.digest, alone.queries)


def test_queries_grow_with_the_logarithm_of_the_graph():
    def queries(size):
        return reduce(random_case(random.Random(0), size), lambda case: f"op{size // 3}" in ops(case)).queries

    assert queries(1600) <= 2 * queries(50)


def test_passes_that_make_nothing_smaller_end_without_a_query():
    case, larger = random_case(random.Random(0), 3), random_case(random.Random(0), 9)

    def useless(case, context):
        yield from (Edit("same", ready(case)), Edit("nothing", ready(None)), Edit("larger", ready(larger)))

    reducer = reduce(case, lambda candidate: True, phases=[(useless,)])
    assert (reducer.best, reducer.queries) == (case, 0)


def test_mode_switches_go_in_pairs():
    switches = [Node("on", "torch._C._set_grad_enabled", (False,)), Node("off", "torch._C._set_grad_enabled", (True,))]
    base = random_case(random.Random(1), 20)
    body = base.graph.nodes
    case = base.with_graph(
        Graph(("a", "b"), (*body[:5], switches[0], *body[5:15], switches[1], *body[15:]), base.graph.outputs)
    )

    def fails(candidate):
        names = candidate.graph.by_name
        assert ("on" in names) == ("off" in names)
        return {"on", "v9"} <= names.keys()

    assert list(reduce(case, fails).best.graph.by_name) == ["on", "v9", "off"]


def test_only_the_queries_that_keep_the_failure_count_as_accepted(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(inspect.getmodule(Reducer), "time", clock)

    def fails(case):
        clock.now += 1 if "op7" in ops(case) else 1000
        return "op7" in ops(case)

    reducer = reduce(random_case(random.Random(0), 20), fails)
    assert clock.now > 1000
    assert reducer.accepted_seconds == len(reducer.history) - 1 > 0
