"""What fits on a device, and where tensors wait that do not."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

import torch

from reprokit import compat
from reprokit.protocol.environment import available_memory
from reprokit.recorder.values.snapshot import LARGE_TENSOR, bytes_of, unsupported_kind

_SPARED_OF_A_GPU, _SPARED_OF_THE_HOST = 0.5, 0.875  # of what was free. The shelf itself takes from the host too.
_SPARED_DISK = 2**31  # for the program's own files


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return available_memory()
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(torch.cuda.mem_get_info(device)[0] + cached)


class Shelf:
    """Keeps copies of tensors on the host: in an eighth of its free memory, and beyond that in files without names."""

    def __init__(self) -> None:
        self._room = available_memory() // 8

    def put(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a copy with the same strides. Raises MemoryError if the disk has no room either."""
        tensor = tensor.detach().resolve_conj().resolve_neg()
        span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
        flat = tensor.as_strided((span if tensor.numel() else 0,), (1,))
        if flat.nbytes < max(self._room, LARGE_TENSOR):
            self._room -= flat.nbytes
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
