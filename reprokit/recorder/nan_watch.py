"""Notice the call in which a graph's outputs turn NaN or infinite, without waiting for a GPU."""

from __future__ import annotations

import ctypes
import math
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from reprokit.recorder.values.snapshot import unsupported_kind

_SUMMABLE = {torch.float16: torch.float32, torch.bfloat16: None, torch.float32: None, torch.float64: None}
_SLOTS = 4096  # more than the launches that CUDA queues
_EMPTY, _EXPONENT = 0x7FC0DEAD, 0x7F800000  # a NaN that no arithmetic makes; the bits that all non-finite floats set


def sums_of(outputs: Any) -> list[torch.Tensor]:
    """Return one sum for each device, which takes one pass and no copy. An overflow costs only a needless look."""
    sums: dict[torch.device, torch.Tensor] = {}
    for output in outputs:
        if type(output) is torch.Tensor and output.dtype in _SUMMABLE and not unsupported_kind(output):
            part = output.detach().sum(dtype=_SUMMABLE[output.dtype]) if output.dim() else output.detach()
            sums[part.device] = sums[part.device] + part if part.device in sums else part
    return list(sums.values())


def are_finite(sums: list[torch.Tensor]) -> bool:
    """This waits for their devices."""
    return all(math.isfinite(total.item()) for total in sums)


class LateAnswers:
    """The GPU copies sums into pinned memory when it gets to them, and later calls look whether they have come."""

    def __init__(self) -> None:
        self._slots: torch.Tensor | None = None
        self._next = 0
        self._waiting: deque[tuple[list[int], bool, Callable[[bool], None]]] = deque()
        self._devices: set[torch.device] = set()
        self._lock = threading.RLock()

    def prepare(self) -> None:
        """Pinning memory may wait for the GPU, so it is done in a call that waits anyway."""
        if self._slots is None:
            with torch.inference_mode(False):
                self._slots = torch.empty(_SLOTS, dtype=torch.float32, device="cpu", pin_memory=True)
            self._bits = (ctypes.c_uint32 * _SLOTS).from_address(self._slots.data_ptr())

    def ask(self, sums: list[torch.Tensor], on_answer: Callable[[bool], None]) -> None:
        """Have `on_answer` told later whether the sums are finite."""
        on_gpu = [total for total in sums if total.is_cuda]
        with self._lock:
            self.prepare()
            assert self._slots is not None
            if self._waiting and self._next + len(on_gpu) - self._waiting[0][0][0] > _SLOTS:
                return
            slots = list(range(self._next, self._next + len(on_gpu)))
            self._next += len(on_gpu)
            for slot, total in zip(slots, on_gpu, strict=True):
                self._bits[slot % _SLOTS] = _EMPTY
                self._slots[slot % _SLOTS].copy_(total.float(), non_blocking=True)
                self._devices.add(total.device)
            self._waiting.append((slots, are_finite([total for total in sums if not total.is_cuda]), on_answer))

    def deliver(self, wait: bool = False) -> None:
        """Pass on the answers that have come, in the order of their calls."""
        with self._lock:
            for device in self._devices if wait and self._waiting else ():
                torch.cuda.synchronize(device)
            while self._waiting:
                slots, is_finite, on_answer = self._waiting[0]
                bits = [self._bits[slot % _SLOTS] for slot in slots]
                if _EMPTY in bits and not wait:
                    return
                self._waiting.popleft()
                on_answer(is_finite and all(each & _EXPONENT != _EXPONENT for each in bits))
