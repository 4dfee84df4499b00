"""Check that a case's Triton kernels keep within their tensors and fill their results. Nothing else would object."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from reprokit import compat
from reprokit.protocol.jobs import LaunchesAreValid, Running
from reprokit.worker import channel
from reprokit.worker.numerics.noise import UNINITIALISED
from reprokit.worker.program import Program, RunFailed

_ALIGNMENT = 512  # bytes


class _WritesOutside(Exception):
    pass


class _FillsEmpty(compat.TorchDispatchMode):
    def __init__(self, byte: int) -> None:
        super().__init__()
        self.byte = byte

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ in UNINITIALISED:
            _bytes_of(result).fill_(self.byte)
        return result


@LaunchesAreValid.handler
def launches_are_valid(request: LaunchesAreValid) -> bool:
    """Run with margins around every tensor. What the margins and new memory hold must not reach the results."""
    job, margin = request.run, (request.reach // _ALIGNMENT + 1) * _ALIGNMENT
    program = Program(job)

    def results(call: int, byte: int) -> list[torch.Tensor]:
        def run(*args: Any) -> Any:
            with _FillsEmpty(byte), compat.operators.triton_launches(lambda *a: _with_margins(margin, byte, *a)):
                return program.model()(*args)

        channel.emit(Running(call, "forward"))
        seen = program.observe(run, call, forward_only=True)
        return [tensor.double() for tensor in (*seen.outputs.values(), *seen.inputs.values())]

    try:
        runs = (zip(results(call, 0), results(call, 0x45), strict=True) for call in range(job.runnable.calls))
        return all(torch.allclose(one, other, 1e-3, 1e-5, equal_nan=True) for run in runs for one, other in run)
    except RunFailed:
        return False


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return torch.tensor([], dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _with_margins(margin: int, byte: int, launch: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    padded: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        key = compat.tensors.storage_id(tensor)
        if key not in padded:
            padded[key] = _bytes_of(tensor), torch.nn.functional.pad(_bytes_of(tensor), (margin, margin), value=byte)
        offset = margin // tensor.element_size() + tensor.storage_offset()
        return tensor.new_zeros(0).set_(padded[key][1].untyped_storage(), offset, tensor.shape, tensor.stride())

    with torch.no_grad():
        args, kwargs = compat.tree_map_only(torch.Tensor, moved, (args, kwargs))
        result = launch(*args, **kwargs)
        for original, larger in padded.values():
            if (larger[:margin] != byte).any() or (larger[-margin:] != byte).any():
                raise _WritesOutside
            original.copy_(larger[margin:-margin])
    return result
