"""What counts as rounding, on tensors whose noise is made by hand."""

import dataclasses
import functools
import itertools
import types

import pytest
import torch

from reprokit.model.observation import Observation
from reprokit.worker import channel
from reprokit.worker.numerics import reruns
from reprokit.worker.numerics.compare import Comparison, add_run
from reprokit.worker.numerics.estimate import NoiseEstimate
from reprokit.worker.numerics.exact.fingerprints import fingerprint, largest_distance
from reprokit.worker.numerics.noise import NOISY_RUNS, RoundingNoiseMode
from reprokit.worker.numerics.repeatability import frozen_random_numbers
from reprokit.worker.numerics.rounding import Tolerance, judge


def values(count=1000, seed=0):
    return torch.randn(count, generator=torch.Generator().manual_seed(seed))


def judged(expected, actual, runs):
    estimate = NoiseEstimate(expected)
    for run in runs:
        estimate.add_run(run)
    estimate.is_complete = True
    return judge(expected, actual, Tolerance(), estimate)


def noisy(tensor, size, seed):
    return (tensor.float() + size * values(len(tensor), seed)).to(tensor.dtype)


@pytest.mark.parametrize(("factor", "is_found"), [(1.0, False), (1.004, False), (1.02, True), (0.98, True)])
def test_a_bias_below_the_noise_of_single_elements(factor, is_found):
    expected = values().bfloat16()
    found = judged(expected, noisy(expected * factor, 0.02, 9), [noisy(expected, 0.02, seed) for seed in range(1, 7)])
    assert bool(found) == is_found
    if found:
        assert ("too large" if factor > 1 else "too small") in found.summary
        want, got = (eval("x" + found.seen_by, {"x": x}) for x in (expected, expected * factor))
        assert not torch.allclose(got, want, found.rtol, found.atol)


@pytest.mark.parametrize(("size", "is_found"), [(1e-4, False), (3e-3, True)])
def test_a_few_noisy_elements_do_not_excuse_all(size, is_found):
    expected = values()
    runs = [noisy(expected, 1e-4, seed) for seed in range(1, 7)]
    for run in runs:
        run[expected.abs().argmax()] += 0.01
    signs = torch.tensor([1.0, -1.0]).repeat(500)
    assert bool(judged(expected, expected + size * signs, runs)) == is_found


@pytest.mark.parametrize(("position", "is_found"), [(3, False), (500, True)])
def test_noise_as_large_as_the_values_excuses_only_where_it_is(position, is_found):
    expected = values()
    runs, actual = [expected.clone() for _ in range(6)], expected.clone()
    for run in runs:
        run[:10] += 2
    actual[position] += 0.9
    assert bool(judged(expected, actual, runs)) == is_found


@pytest.mark.parametrize(("factor", "is_found"), [(1, False), (1.01, True)])
def test_one_run_explains_the_errors_of_a_half_type_in_a_float32_tensor(factor, is_found):
    expected = values(100_000)
    (estimate := NoiseEstimate(expected)).add_run(noisy(expected, 0.02, 1))
    assert bool(judge(expected, noisy(expected * factor, 0.01, 2), Tolerance(), estimate)) == is_found


def test_a_few_small_jumps_excuse_no_other_element():
    expected = values()
    run, actual = expected.clone(), expected.clone()
    run[:10] *= 1.1
    actual[500] *= 1.05
    assert judged(expected, actual, [run] * 6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64])
def test_noise_moves_only_what_was_rounded_and_makes_nothing_infinite(dtype):
    edges = torch.tensor([torch.finfo(dtype).min, torch.finfo(dtype).max, torch.inf, 0] * 50, dtype=dtype)
    rounded = values().to(dtype)
    with RoundingNoiseMode(0):
        at_the_edges, moved = edges + 0, rounded + 0
    assert torch.equal(at_the_edges.isinf(), edges.isinf()) and not at_the_edges.isnan().any()
    assert (moved != rounded).sum() > 300 and torch.allclose(moved, rounded, 10 * torch.finfo(dtype).eps, 0)


@pytest.mark.parametrize(
    "op",
    [
        lambda x: torch.nn.functional.conv2d(x[None], x[None, None, :3, :3]),
        lambda x: torch.nn.functional.layer_norm(x, (8,)),
        lambda x: torch.nn.functional.dropout(x, training=False),
        lambda x: x.to(torch.float16),
    ],
    ids=["conv2d", "layer_norm", "dropout", "to"],
)
def test_noise_is_the_same_in_inference_mode(op):
    def noisy(mode):
        with mode:
            x = torch.randn(8, 8, generator=torch.Generator().manual_seed(0))
            with RoundingNoiseMode(0):
                return op(x)

    assert torch.equal(noisy(torch.inference_mode()), noisy(torch.no_grad()))


@pytest.mark.parametrize(("wrong", "is_found"), [(slice(0, 12), False), (slice(12, 13), True)])
def test_ties_excuse_only_themselves(wrong, is_found):
    expected = torch.zeros(32, dtype=torch.int64)
    run, actual = expected.clone(), expected.clone()
    run[:12], actual[wrong] = 9, 5
    assert bool(judged(expected, actual, [run] * 6)) == is_found


@pytest.mark.parametrize(("flipped", "is_found"), [(4, False), (40, True)])
def test_where_rounding_flips_some_elements_it_may_flip_about_as_many_others(flipped, is_found):
    expected = torch.zeros(1000, dtype=torch.bool)
    runs, actual = [torch.arange(1000) == run for run in range(6)], torch.arange(1000) >= 1000 - flipped
    assert bool(judged(expected, actual, runs)) == is_found


def test_tolerances_of_the_users_decide_alone():
    expected = values().bfloat16()
    assert judge(expected, expected * 1.01, Tolerance()) and not judge(expected, expected * 1.01, Tolerance(rtol=0.05))


@pytest.mark.parametrize("masked", [False, True])
def test_fingerprints_see_order_and_one_element(masked):
    x = values(50_000).double()
    x[::2] = torch.finfo(torch.float32).min if masked else x[::2]
    one_off = x.clone()
    one_off[1] += 1
    for other in (x.roll(2), x.roll(1021 * 2), one_off):
        assert fingerprint(x).distance(fingerprint(other)) > 1e-5
    assert fingerprint(x).distance(fingerprint(x.view(50, -1) * (1 + 1e-15))) < 1e-12


def test_a_gradient_that_is_left_out_is_one_of_zeros():
    zeros, ones = fingerprint(torch.zeros(4)), fingerprint(torch.ones(4))
    assert largest_distance([None, zeros], [zeros, None]) == 0
    assert largest_distance([None], [ones]) == largest_distance([ones], [None]) == 1


@pytest.mark.parametrize(("draws", "is_frozen"), [(True, True), (False, False)])
def test_only_what_follows_the_seed_in_eager_can_be_frozen(draws, is_frozen):
    junk = itertools.count()
    program = types.SimpleNamespace(
        model=lambda: lambda: torch.rand(4) if draws else torch.tensor(next(junk)),
        observe=lambda function, *_, **__: Observation(outputs={"outputs": function()}),
    )
    assert bool(frozen_random_numbers(program, lambda: torch.zeros(4), 0, "dynamo")) == is_frozen


def test_uninitialised_memory_has_no_bias():
    expected, actual = torch.ones(64), torch.full((64,), 1e30)
    estimate = NoiseEstimate(expected)
    estimate.add_run(torch.full((64,), float("nan")))
    assert judge(expected, actual, Tolerance()) and not judge(expected, actual, Tolerance(), estimate)


@pytest.mark.parametrize(("fault", "found"), [(0, []), (0.1, ["x7.grad"])])
def test_among_many_gradients_none_diverges_by_chance(monkeypatch, fault, found):
    noise, runs = torch.Generator().manual_seed(1), []

    def observe(*_, size=1e-3, **__):
        runs.append(values := 1 + size * torch.randn(600, 1, generator=noise))
        return Observation(gradients={f"x{at}.grad": value for at, value in enumerate(values)})

    monkeypatch.setattr(channel, "emit", lambda event: None)
    runnable = types.SimpleNamespace(has_saved_tensor_hooks=False, cuda=False)
    program = types.SimpleNamespace(model=lambda: None, observe=observe, namespace={}, runnable=runnable)
    measure = functools.partial(reruns.measure_noise, program, 0, in_float64=False)
    expected, actual = observe(size=0), observe()
    actual.gradients["x7.grad"] += fault
    divergences = Comparison("inductor", Tolerance(), measure).divergences(expected, actual)
    assert [each.message.partition(":")[0] for each in divergences] == found
    assert (len(runs) > 2 + NOISY_RUNS) == (not found)  # a clear fault needs no more runs


@pytest.mark.parametrize(
    ("lost", "has_real_cotangents", "amplifies"), [(6, False, True), (2, False, False), (6, True, False)]
)
def test_a_program_amplifies_rounding_if_most_gradients_are_lost_in_it(lost, has_real_cotangents, amplifies):
    def run(size, seed):
        sizes = [size] * lost + [0] * (8 - lost)
        return Observation(gradients={f"x{at}.grad": noisy(values(), each, seed) for at, each in enumerate(sizes)})

    def measure(estimates, wants_more):
        for seed in range(2, 8):
            yield add_run(estimates, run(1, seed))
        for estimate in estimates.values():
            estimate.is_complete = True
        yield

    excused = []
    comparison = Comparison("inductor", Tolerance(), measure, lambda text, is_gross: excused.append(is_gross))
    comparison = dataclasses.replace(comparison, has_real_cotangents=has_real_cotangents)
    assert comparison.divergences(run(0, 0), run(0.5, 1)) == [] and any(excused) == amplifies
