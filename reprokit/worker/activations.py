"""Train in eager what fits only when it is compiled: keep the last activations, and compute the others again."""

from __future__ import annotations

import contextlib
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import torch

from reprokit import compat
from reprokit.model.errors import Unsupported
from reprokit.recorder.values.snapshot import LARGE_TENSOR, unsupported_kind
from reprokit.worker.memory import free_bytes

_OF_ONE_OP = 3  # activations that are kept whatever the room, since a backward op reads several
_ANOTHER_WAY = "it fits in memory only if its forward pass is run again, and that then takes another way"


@dataclass(eq=False)
class _Saved:
    """Autograd lets go of it, and so of the tensor, once the backward op has run."""

    number: int
    shape: torch.Size
    tensor: torch.Tensor | None = None


class _FarEnough(BaseException):
    pass


def recomputing(forward: Callable[[], object]) -> contextlib.AbstractContextManager[None]:
    """`forward` makes the same forward pass as this context holds, on new arguments."""
    return _Activations(forward).saving()


class _Activations:
    def __init__(self, forward: Callable[[], object]) -> None:
        self._forward = forward
        self._saved = weakref.WeakValueDictionary[int, _Saved]()

    def saving(self, wanted: int | None = None) -> torch.autograd.graph.saved_tensors_hooks:
        """Return the hooks for one forward pass. With `wanted`, that ends after the activation of this number."""
        kept: deque[tuple[int, int, int]] = deque()  # each with its number, and its storage's address and bytes
        count = room = 0

        @torch.compiler.disable
        @compat.modes.unobserved()
        def pack(tensor: torch.Tensor) -> torch.Tensor | _Saved:
            nonlocal count, room
            if unsupported_kind(tensor) or tensor.nbytes < LARGE_TENSOR or compat.tensors.is_of_a_weight(tensor):
                return tensor.detach()
            saved, count = self._saved.setdefault(count, _Saved(count, tensor.shape)), count + 1
            if saved.shape != tensor.shape:
                raise Unsupported(_ANOTHER_WAY)
            saved.tensor = tensor.detach()
            kept.append((saved.number, tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()))
            # The first pass leaves more room, for the logits that are often at its end.
            room = room or free_bytes(tensor.device) // (8 if wanted is None else 3)
            while len(kept) > _OF_ONE_OP and sum({address: size for _, address, size in kept}.values()) > room:
                if oldest := self._saved.get(kept.popleft()[0]):
                    oldest.tensor = None
            if saved.number == wanted:
                raise _FarEnough
            return saved

        return torch.autograd.graph.saved_tensors_hooks(pack, torch.compiler.disable(self._unpack))

    def _unpack(self, saved: torch.Tensor | _Saved) -> torch.Tensor:
        if isinstance(saved, torch.Tensor):
            return saved
        if saved.tensor is None:
            # The same op may read the next ones. Those of later ops, such as logits, are not made again.
            last = max(number for number in range(saved.number, saved.number + _OF_ONE_OP) if number in self._saved)
            with (
                contextlib.suppress(_FarEnough),
                compat.modes.without_dispatch_modes(),
                torch.enable_grad(),
                self.saving(last),
            ):
                self._forward()
        if saved.tensor is None:
            raise Unsupported(_ANOTHER_WAY)
        return saved.tensor
