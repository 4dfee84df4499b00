"""Properties of the good/bad/skip search, on random histories with merges and untestable points."""

import math
import random

import pytest

from reprokit.commands.bisect.search import Mark, in_a_row, search


def history(chance, size, merges):
    parents = {}
    for point in range(size):
        parents[point] = [chance.randint(max(point - 4, -1), point - 1) if merges else point - 1]
        parents[point] += [chance.randint(-1, point - 1)] * (merges and chance.random() < 0.3)
    tips = set(parents) - {parent for listed in parents.values() for parent in listed}
    return parents | {size: sorted(tips)}


def descendants(parents, point):
    found = {point}
    for other, listed in parents.items():
        if found & set(listed):
            found.add(other)
    return found


@pytest.mark.parametrize("merges", [False, True])
@pytest.mark.parametrize("untestable", [0, 0.2, 0.8])
def test_the_culprit_is_named_or_in_a_range_that_cannot_be_narrowed(merges, untestable):
    for seed in range(300):
        chance = random.Random(seed)
        parents = history(chance, chance.randint(1, 60), merges)
        last, culprit = max(parents), chance.choice(list(parents))
        bad, skipped = descendants(parents, culprit), {p for p in parents if p != last and chance.random() < untestable}
        asked = []

        def test(point, bad=bad, skipped=skipped, asked=asked):
            asked.append(point)
            return Mark.SKIP if point in skipped else Mark.BAD if point in bad else Mark.GOOD

        found = search(parents, test)
        assert len(set(asked)) == len(asked) and last not in asked
        assert culprit in found.points and found.points[-1] in bad - skipped
        assert set(found.points[:-1]) <= skipped
        assert found.culprit == (culprit if len(found.points) == 1 else None)
        if not (merges or untestable):
            assert found.culprit == culprit and len(asked) <= math.ceil(math.log2(len(parents)))


def test_a_long_untestable_stretch_is_not_walked_through():
    asked = []

    def test(point):
        asked.append(point)
        return Mark.SKIP if 300 <= point < 700 else Mark.BAD if point >= 900 else Mark.GOOD

    assert search(in_a_row(range(1000)), test).culprit == 900
    assert len(asked) < 16
