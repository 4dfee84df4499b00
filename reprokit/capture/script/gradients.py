"""Report the gradients that reach the inputs and parameters of a script's compiled calls."""

from __future__ import annotations

import weakref

import torch
from torch.utils.hooks import unserializable_hook

from reprokit.core.events import GradientSeen
from reprokit.core.store import Store
from reprokit.core.tensors import Tensor
from reprokit.worker import channel, compat, exceptions
from reprokit.worker.snapshot import freeze, thaw, unsupported_kind


class GradientWatch:
    """Adds up a leaf's gradients until it is updated.

    Around a reentrant checkpoint, eager delivers in several pieces what a compiled graph delivers in one.
    """

    def __init__(self, leaf: torch.Tensor, store: Store) -> None:
        self._leaf, self._store = weakref.ref(leaf), store
        self._call, self._path = 0, ""
        self._total: Tensor | None = None
        self._version = 0
        leaf.register_hook(unserializable_hook(torch.compiler.disable(lambda gradient: self._add(gradient))))

    def credit_to(self, call: int, path: str) -> None:
        self._call, self._path, self._total = call, path, None

    def _add(self, gradient: torch.Tensor | None) -> None:
        if gradient is None or unsupported_kind(gradient) or (leaf := self._leaf()) is None:
            return
        with exceptions.as_far_as_possible(), compat.modes.unobserved():
            if self._total is None:
                self._version = compat.tensors.version_of(leaf)
            elif self._version == compat.tensors.version_of(leaf):
                gradient = gradient.detach().cpu() + thaw(self._total, self._store)
            else:
                return
            self._total = freeze(gradient, self._store)
            channel.emit(GradientSeen(self._call, self._path, self._total))
