"""A later call is spared the runs with noise only if it differs from eager as an earlier one did."""

import pytest
import torch

from reprokit.worker.numerics.explained import Difference, Explained

COSTLY, CHEAP = 2**30, 2**10


def rounded(seed, change=lambda x: x):
    exact = torch.randn(2**19 + 1, generator=torch.Generator().manual_seed(seed))
    return Difference.between(exact, change(exact.bfloat16().float()))


def one_element(x):
    x[-1] += 0.2
    return x


@pytest.mark.parametrize(
    ("change", "is_covered"),
    [
        (lambda x: x, True),
        (lambda x: x * 1.002, False),
        (one_element, False),
        (lambda x: x + 0.005 * torch.randn_like(x), False),
        (lambda x: x.index_fill(0, torch.tensor(3), torch.nan), False),
    ],
    ids=["rounding", "a bias", "one element", "more noise", "a NaN"],
)
def test_only_the_same_rounding_is_covered(change, is_covered):
    explained = Explained()
    explained.add("out", rounded(0), COSTLY)
    assert explained.covers("out", rounded(1, change)) == is_covered


def test_a_cheap_graph_and_a_gross_error_are_measured_each_time():
    explained = Explained()
    explained.add("cheap", rounded(0), CHEAP)
    explained.add("gross", rounded(0, lambda x: x + 0.1 * torch.randn_like(x)), COSTLY)
    assert not explained.knows("cheap") and not explained.knows("gross")
