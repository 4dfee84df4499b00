"""Leave a caller's process as it was, after a live model has run in it."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterator

import torch

from reprokit import compat
from reprokit.capture.global_state import GlobalState


@contextlib.contextmanager
def left_as_it_was(seed: int, tensors: list[torch.Tensor]) -> Iterator[None]:
    """Undo changes to the generators, torch's settings, Dynamo's caches, and these tensors and their gradients."""
    with contextlib.ExitStack() as stack:
        stack.callback(GlobalState().restore)
        stack.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
        stack.enter_context(_seeded(seed))
        stack.enter_context(_values_kept(tensors))
        stack.enter_context(compat.caches.apart_from_compiled_code())
        stack.enter_context(compat.config.errors_surfaced())
        yield


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        random.seed(seed)
        if numpy := sys.modules.get("numpy.random"):
            stack.callback(numpy.set_state, numpy.get_state())
            numpy.seed(seed % 2**32)
        stack.enter_context(torch.random.fork_rng(devices=devices))
        torch.default_generator.manual_seed(seed)
        if devices:
            torch.cuda.manual_seed_all(seed)
        yield


@contextlib.contextmanager
def _values_kept(tensors: list[torch.Tensor]) -> Iterator[None]:
    values = [tensor.detach().clone() for tensor in tensors]
    gradients = [(tensor, tensor.grad) for tensor in tensors if tensor.is_leaf]
    try:
        yield
    finally:
        for tensor, value in zip(tensors, values, strict=True):
            if not torch.equal(tensor, value):
                with contextlib.suppress(RuntimeError):  # an expanded tensor, which nothing can have written to
                    tensor.data.copy_(value)
        for tensor, gradient in gradients:
            tensor.grad = gradient
