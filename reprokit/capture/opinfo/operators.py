"""The operators to sweep, from PyTorch's OpInfo database or from the user."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from reprokit import compat
from reprokit.capture.site import chosen_function
from reprokit.model.errors import CannotTest

Sample = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    samples: Callable[[str, torch.dtype, bool], Iterator[Sample]]  # by device, dtype and requires_grad
    takes: Callable[[str, torch.dtype], bool] = lambda device, dtype: True


@cache
def operators(spec: str | None, cwd: Path, casts: bool) -> dict[str, Operator]:
    """Return the operators to sweep, by name. With `casts`, the user's fixed samples get the sweep's dtype."""
    if spec is None:
        try:
            entries = compat.operators.operator_database()
        except ImportError as error:
            raise CannotTest(
                f"PyTorch's OpInfo database needs {error.name}. Install the extra: pip install '.[sweep]'."
            ) from None
    else:
        entries = chosen_function(spec, cwd, "--ops")
        entries = entries() if callable(entries) else entries
    if not isinstance(entries, list | tuple | dict):
        raise CannotTest(f"--ops {spec} is a {type(entries).__name__}. It must be a list of (op, samples).")
    found: dict[str, Operator] = {}
    for entry in entries.items() if isinstance(entries, dict) else entries:
        name, operator = _from_op_info(entry) if hasattr(entry, "sample_inputs") else _from_pair(entry, casts)
        found[name if name not in found else f"{name}#{len(found)}"] = operator
    return found


def _from_op_info(info: Any) -> tuple[str, Operator]:
    def samples(device: str, dtype: torch.dtype, requires_grad: bool) -> Iterator[Sample]:
        kind = torch.device(device).type
        requires_grad = requires_grad and info.supports_autograd and dtype in info.supported_backward_dtypes(kind)
        return map(_as_sample, info.sample_inputs(device, dtype, requires_grad=requires_grad))

    name = ".".join(filter(None, (info.name, info.variant_test_name)))
    return name, Operator(info.op, samples, lambda device, dtype: info.supports_dtype(dtype, torch.device(device).type))


def _from_pair(entry: Any, casts: bool) -> tuple[str, Operator]:
    if not (isinstance(entry, tuple | list) and len(entry) in (2, 3) and callable(entry[-2])):
        raise CannotTest(f"an entry of --ops is {entry!r:.60}. Each must be (op, samples), or an OpInfo.")
    *named, function, given = entry

    def samples(device: str, dtype: torch.dtype, requires_grad: bool) -> Iterator[Sample]:
        place = partial(_placed, device, dtype if casts and not callable(given) else None, requires_grad)
        for sample in given(device, dtype) if callable(given) else given:
            yield compat.tree_map_only(torch.Tensor, place, _as_sample(sample))

    return str(named[0]) if named else compat.operators.name_of_operator(function), Operator(function, samples)


def _as_sample(given: Any) -> Sample:
    if hasattr(given, "input") and hasattr(given, "kwargs"):
        return (given.input, *given.args), dict(given.kwargs)
    if isinstance(given, dict):
        return (), given
    if not isinstance(given, tuple | list):
        return (given,), {}
    has_keywords = len(given) == 2 and isinstance(given[0], tuple) and isinstance(given[1], dict)
    return (given[0], given[1]) if has_keywords else (tuple(given), {})


def _placed(device: str, dtype: torch.dtype | None, requires_grad: bool, tensor: torch.Tensor) -> torch.Tensor:
    moved = tensor.detach().to(device, dtype if tensor.is_floating_point() else None)
    return moved.requires_grad_(requires_grad and (moved.is_floating_point() or moved.is_complex()))
