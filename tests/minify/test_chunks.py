"""The adaptive search, with a plain predicate in place of the compiler."""

import math
import random
import time
from dataclasses import replace

import pytest

from reprokit.minify.chunks import Chunk, chunks
from reprokit.minify.edit import Answer, Context, Trial
from reprokit.minify.passes import settings
from reprokit.minify.reducer import Reducer
from reprokit.model.case import Case, Statement
from reprokit.model.graph import Graph, Node, Ref
from reprokit.model.tensors import Random, Tensor

TENSOR = Tensor((4,), (1,), "float32", "cpu", Random())
CASE = Case(Graph(("x",), (Node("y", "torch.sin", (Ref("x"),)),), (Ref("y"),)), ((TENSOR,),))


def search(count, needed):
    """Return what one sweep leaves of `range(count)`, and the number of queries."""
    items, accepted, asked = tuple(range(count)), {}, set()
    while True:
        for chunk in chunks("test", len(items), accepted, longest=len(items)):
            if chunk.of(items) not in asked:
                asked.add(chunk.of(items))
                if needed <= set(chunk.removed_from(items)):
                    items, accepted["test"] = chunk.removed_from(items), chunk
                    break
        else:
            return set(items), len(asked)


def reduce(case, propose, fails, jobs=1):
    def test(candidate, obsolete):
        time.sleep(random.random() / 500 if jobs > 1 else 0)
        return Trial(Answer.FAILS if fails(candidate) else Answer.PASSES, queries=1)

    reducer = Reducer(case, test, Context(None), jobs)
    reducer.reduce([(propose,)])
    return reducer


@pytest.mark.parametrize("seed", range(25))
def test_exactly_the_needed_items_remain_after_a_logarithmic_number_of_queries(seed):
    rng = random.Random(seed)
    count = rng.randint(5, 2000)
    needed = set(rng.sample(range(count), rng.randint(0, 5)))
    left, queries = search(count, needed)
    assert left == needed
    assert queries <= 1 + 2 * len(needed) * (math.log2(count) + 1)


def test_items_that_are_all_needed_cost_about_one_query_each():
    assert search(64, set(range(64))) == (set(range(64)), 64 + 6)


def test_a_success_doubles_the_next_chunk():
    assert next(chunks("test", 100, {"test": Chunk("test", 10, 14)}, longest=50)) == Chunk("test", 10, 18)


def test_a_success_after_a_failure_bisects_what_is_left():
    accepted = {"test": Chunk("test", 10, 18, limit=26)}
    assert next(chunks("test", 100, accepted, longest=50)) == Chunk("test", 10, 14, limit=18)


@pytest.mark.parametrize("shortest", [1, 2])
@pytest.mark.parametrize("count", range(8))
def test_every_item_is_tried_wherever_the_last_success_was(count, shortest):
    for start in range(10):
        found = list(chunks("test", count, {"test": Chunk("test", start, start + 2)}, 4, shortest))
        assert all(0 <= chunk.start < chunk.stop <= count for chunk in found)
        assert {item for chunk in found if chunk.length <= shortest for item in chunk.of(range(count))} == {
            *range(count)
        }


@pytest.mark.parametrize("seed", range(5))
def test_jobs_change_neither_the_steps_nor_the_needs(seed):
    setup = tuple(Statement(f"torch.flag{number} = 1", "config") for number in range(40))
    needed = random.Random(seed).sample(setup, 3)
    alone, together = (
        reduce(replace(CASE, setup=setup), settings.drop_setup, lambda case: {*needed} <= {*case.setup}, jobs)
        for jobs in (1, 5)
    )
    assert sorted(alone.needs) == sorted(statement.text for statement in needed)
    assert (together.history, together.needs, together.queries) == (alone.history, alone.needs, alone.queries)


@pytest.mark.parametrize("threshold", [2, 9, 33, 100])
def test_identical_calls_shrink_to_the_threshold(threshold):
    reducer = reduce(replace(CASE, calls=CASE.calls * 100), settings.drop_calls, lambda c: len(c.calls) >= threshold)
    assert len(reducer.best.calls) == threshold
    assert reducer.queries <= 20
