"""Python loops in the place of scan and map. Noise reaches into their bodies, and nothing has to be traced."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch


@contextlib.contextmanager
def plain_loops(namespace: dict[str, Any]) -> Iterator[None]:
    """Replace the functions by which a repro calls those operators."""
    plain = {name: loop for name, loop in (("call_scan", _scan), ("call_map", _map)) if name in namespace}
    own = {name: namespace[name] for name in plain}
    namespace.update(plain)
    try:
        yield
    finally:
        namespace.update(own)


def _scan(body: Callable[..., Any], init: Any, xs: Any, captured: Any) -> tuple[Any, ...]:
    carry, steps = init, []
    for x in zip(*xs, strict=True):
        results = body(*carry, *x, *captured)
        carry = results[: len(init)]
        steps.append(results[len(init) :])
    return (*carry, *map(torch.stack, zip(*steps, strict=True)))


def _map(body: Callable[..., Any], xs: Any, captured: Any) -> tuple[Any, ...]:
    return _scan(body, (), xs, captured)
