"""Eager gives the same gradients when it keeps only its last activations."""

import weakref

import pytest
import torch
from torch import nn

from reprokit.model.errors import Unsupported
from reprokit.worker import activations

ACTIVATION = 2**20  # bytes


@pytest.fixture(autouse=True)
def room_for_a_few(monkeypatch):
    monkeypatch.setattr(activations, "free_bytes", lambda device: 3 * 6 * ACTIVATION)


def test_the_gradients_are_the_same_and_few_activations_are_alive():
    made, alive, passes = [], [], []

    def forward():
        torch.manual_seed(0)
        passes.append(weight := nn.Parameter(torch.randn(64, 64) / 8))
        x = torch.randn(4096, 64)
        for _ in range(20):
            hidden = nn.functional.dropout(x @ weight, 0.1).tanh()
            x = x + hidden * x.sigmoid()
            made.append(weakref.ref(hidden.untyped_storage()))
            alive.append(sum(each() is not None for each in made))
        return x.sum()

    forward().backward()
    assert max(alive) == 20
    alive.clear()
    with activations.recomputing(forward):
        forward().backward()
    assert torch.equal(passes[0].grad, passes[1].grad)
    assert max(alive) <= 6 and len(passes) < 40


def test_a_forward_pass_that_changes_is_refused():
    sizes = iter([2**18, 2**19])

    def forward():
        x = torch.ones(next(sizes), requires_grad=True)
        for _ in range(12):
            x = x.sin()
        return x.sum()

    with activations.recomputing(forward), pytest.raises(Unsupported, match="another way"):
        forward().backward()


def test_what_is_no_longer_needed_is_not_computed_again():
    heads = []

    def forward():
        x = torch.ones(2**18, requires_grad=True)
        for _ in range(12):
            x = x.sin()
        heads.append(wide := x.repeat(16))
        return wide.sin().sin().sum()

    with activations.recomputing(forward):
        forward().backward()
    assert len(heads) == 1
