"""A costly call is spared runs with noise only if it differs from eager as an earlier call or run did."""

import pytest
import torch

from reprokit.model.outcome import Kind
from reprokit.worker.numerics.estimate import NoiseEstimate
from reprokit.worker.numerics.explained import Difference, Explained

COSTLY, CHEAP = 2**30, 2**10


def rounded(seed, change=lambda x: x):
    exact = torch.randn(2**19 + 1, generator=torch.Generator().manual_seed(seed))
    return exact, change(exact.bfloat16().float())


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
    explained.add(Kind.VALUES, "out", Difference.between(*rounded(0)), COSTLY)
    assert explained.covers(Kind.VALUES, "out", *rounded(1, change)) == is_covered


def test_a_cheap_graph_is_measured_each_time():
    explained = Explained()
    explained.add(Kind.VALUES, "out", Difference.between(*rounded(0)), CHEAP)
    assert not explained.covers(Kind.VALUES, "out", *rounded(1))


def test_only_a_gradient_with_a_small_error_counts_for_the_others():
    explained, noisy = Explained(), rounded(0, lambda x: x + torch.randn_like(x))
    explained.add(Kind.GRADIENTS, "bias.grad", Difference.between(*noisy), COSTLY)
    explained.add(Kind.VALUES, "out", Difference.between(*rounded(0)), COSTLY)
    assert explained.covers(Kind.GRADIENTS, "bias.grad", *noisy)
    assert not any(explained.covers(kind, "other", *rounded(1)) for kind in (Kind.GRADIENTS, Kind.VALUES))
    explained.add(Kind.GRADIENTS, "weight.grad", Difference.between(*rounded(0)), COSTLY)
    assert explained.covers(Kind.GRADIENTS, "other", *rounded(1))
    assert not explained.covers(Kind.GRADIENTS, "other", *rounded(1, lambda x: x * 1.01))


@pytest.mark.parametrize(
    ("change", "is_within"),
    [
        (lambda x: x, True),
        (lambda x: x * 1.004, False),
        (one_element, False),
        (lambda x: x + 0.01 * torch.randn_like(x), False),
        (lambda x: x.index_fill(0, torch.tensor(3), torch.nan), False),
    ],
    ids=["rounding", "a bias", "one element", "more noise", "a NaN"],
)
def test_a_difference_must_be_smaller_than_the_noise_in_every_measure(change, is_within):
    expected, actual = rounded(0, change)
    (noise := NoiseEstimate(expected)).add_run(expected + 0.008 * torch.randn_like(expected))
    assert Difference.between(expected, actual).is_within(noise) == is_within


def test_a_jump_in_the_noise_excuses_no_error_elsewhere():
    expected, actual = rounded(0)
    (noise := NoiseEstimate(expected)).add_run(expected.index_fill(0, torch.arange(1000), 100))
    assert not Difference.between(expected, actual).is_within(noise)
