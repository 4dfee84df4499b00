"""A compiled call that the program makes inside vmap, grad or jvp."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch

from reprokit import compat

_SPELLINGS = {
    "Vmap": "torch.vmap({{}}, in_dims={dims})",
    "Grad": "(lambda *args: torch.func.vjp({{}}, *args)[0])",
    "Jvp": "(lambda *args: torch.func.jvp({{}}, args, args)[1])",
}


@dataclass(frozen=True)
class Transformed:
    callee: Any
    transforms: tuple[str, ...]  # innermost first, each with {} for the function

    def around(self, function: str) -> str:
        return reduce(lambda inner, transform: transform.format(inner), self.transforms, function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return eval(self.around("callee"), {"torch": torch, "callee": self.callee})(*args, **kwargs)


def from_outside(callee: Any, args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """Return a callee and arguments that make this call again, with the transforms that are now around it."""
    transforms = []
    for kind, level in reversed(compat.modes.transforms()):
        if kind not in _SPELLINGS:
            return callee, args
        peeled = [compat.tensors.without_level(arg, level) if torch.is_tensor(arg) else (arg, None) for arg in args]
        args = tuple(arg for arg, _ in peeled)
        transforms.append(_SPELLINGS[kind].format(dims=tuple(dim for _, dim in peeled)))
    return (Transformed(callee, tuple(transforms)) if transforms else callee), args
