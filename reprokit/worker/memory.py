"""What fits on a device, and where tensors wait that do not."""

from __future__ import annotations

import contextlib
import gc
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

import torch

from reprokit import compat
from reprokit.protocol.environment import available_memory
from reprokit.recorder.values.snapshot import LARGE_TENSOR, bytes_of, span_of, unsupported_kind

_SPARED_OF_A_GPU, _SPARED_OF_THE_HOST = 0.5, 0.875  # of what was free. The shelf itself takes from the host too.
_SPARED_DISK = 2**31  # for the program's own files
_HELD_WHILE_IDLE = 2**28  # bytes of a GPU


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return available_memory()
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(torch.cuda.mem_get_info(device)[0] + cached)


def give_back_the_gpu() -> bool:
    """Free what a large case has left on it, and tell whether that has worked."""

    def holds_much() -> bool:
        devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        return any(torch.cuda.memory_reserved(device) > _HELD_WHILE_IDLE for device in devices)

    with contextlib.suppress(RuntimeError):  # CUDA no longer works
        if holds_much():
            torch.compiler.reset()
            gc.collect()
            torch.cuda.empty_cache()
    return not holds_much()


class Shelf:
    """Keeps copies of tensors in a share of the host's free memory, and beyond that in files without names."""

    def __init__(self) -> None:
        self._free, self._taken = available_memory(), 0

    def put(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a copy with the same strides. Raises MemoryError if the disk has no room either."""
        tensor = tensor.detach().resolve_conj().resolve_neg()
        flat = tensor.as_strided((span_of(tensor),), (1,))
        room = self._free // (8 if tensor.is_cpu else 3)  # a run on the CPU needs the rest itself
        if flat.nbytes < max(room - self._taken, LARGE_TENSOR):
            self._taken += flat.nbytes
            flat = flat.to("cpu", copy=True)
        else:
            flat = _in_a_file(flat.cpu())
        return flat.as_strided(tensor.shape, tensor.stride())


def _in_a_file(flat: torch.Tensor) -> torch.Tensor:
    if shutil.disk_usage(tempfile.gettempdir()).free < flat.nbytes + _SPARED_DISK:
        raise MemoryError("neither memory nor the disk has room for a copy")
    with tempfile.NamedTemporaryFile() as file:
        file.write(bytes_of(flat))
        file.flush()
        return torch.from_file(file.name, shared=False, size=len(flat), dtype=flat.dtype)


def taken_down(shelved: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return what `Shelf.put` made, on this device and with its strides."""
    flat = shelved.new_empty(0).set_(shelved.untyped_storage())
    return flat.to(device).as_strided(shelved.shape, shelved.stride())


@contextlib.contextmanager
def activations_on_a_shelf() -> Iterator[None]:
    """Shelve the large tensors that autograd saves. The first stay, as long as there is much room."""
    shelf, free_at_first = Shelf(), dict[torch.device, int]()

    @compat.modes.unobserved()
    def pack(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.device | None]:
        if unsupported_kind(tensor) or tensor.nbytes < LARGE_TENSOR or compat.tensors.is_of_a_weight(tensor):
            return tensor.detach(), None
        free, spared = free_bytes(tensor.device), _SPARED_OF_A_GPU if tensor.is_cuda else _SPARED_OF_THE_HOST
        if free > spared * free_at_first.setdefault(tensor.device, free):
            return tensor.detach(), None
        return shelf.put(tensor), tensor.device

    @compat.modes.unobserved()
    def unpack(packed: Any) -> torch.Tensor:
        return taken_down(*packed) if packed[1] else packed[0]

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield
