"""What fits on a device, and where tensors wait that do not."""

from __future__ import annotations

import contextlib
import gc
import shutil
import tempfile

import torch

from reprokit import compat
from reprokit.protocol.environment import available_memory
from reprokit.recorder.values.snapshot import LARGE_TENSOR, bytes_of, span_of, storage_of
from reprokit.recorder.values.transfers import moved, staged

_HOST = torch.device("cpu")
_SPARED_DISK = 2**31  # for the program's own files
_HELD_WHILE_IDLE = 2**28  # bytes of a GPU


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return available_memory()
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(torch.cuda.mem_get_info(device)[0] + cached)


def leave_no_gaps() -> None:
    """Between tensors of many sizes, a quarter of a GPU can be reserved and of no use."""
    if torch.cuda.is_available() and torch.cuda.get_allocator_backend() == "native":
        compat.tensors.use_expandable_segments()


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
    """Keeps copies of tensors in a share of a GPU's free memory, then of the host's, and then in unnamed files."""

    def __init__(self) -> None:
        self._room: dict[torch.device, int] = {}

    def put(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a copy with the same strides. Raises MemoryError if the disk has no room either."""
        tensor = tensor.detach().resolve_conj().resolve_neg()
        flat = tensor.as_strided((span_of(tensor),), (1,))
        for device, share in _places_for(tensor):
            if device not in self._room:
                self._room[device] = free_bytes(device) // share
            if flat.nbytes < max(self._room[device], LARGE_TENSOR):
                self._room[device] -= flat.nbytes
                return moved(flat, device, copy=True).as_strided(tensor.shape, tensor.stride())
        return _in_a_file(flat).as_strided(tensor.shape, tensor.stride())


def _places_for(tensor: torch.Tensor) -> list[tuple[torch.device, int]]:
    """Return the devices that may keep a copy, each with the number by which its free memory is divided."""
    if not tensor.is_cuda:
        return [(_HOST, 8)]  # a run on the CPU needs most of the host's memory itself
    # A CUDA graph warms up on a stream of its own, and all that is allocated there must be one of its outputs.
    is_usual = torch.cuda.current_stream(tensor.device) == torch.cuda.default_stream(tensor.device)
    return [(tensor.device, 16), (_HOST, 3)] if is_usual else [(_HOST, 3)]


def _in_a_file(flat: torch.Tensor) -> torch.Tensor:
    if shutil.disk_usage(tempfile.gettempdir()).free < flat.nbytes + _SPARED_DISK:
        raise MemoryError("neither memory nor the disk has room for a copy")
    with tempfile.NamedTemporaryFile() as file:
        file.writelines(map(bytes_of, [flat] if flat.is_cpu else staged(flat, flat.is_cuda)))
        file.flush()
        return torch.from_file(file.name, shared=False, size=len(flat), dtype=flat.dtype)


def taken_down(shelved: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return what `Shelf.put` made, on this device and with its strides."""
    return moved(storage_of(shelved), device).as_strided(shelved.shape, shelved.stride())
