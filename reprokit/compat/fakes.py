"""Fake tensors and symbolic sizes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.utils._pytree import tree_map_only

from reprokit.compat.patching import replacement

DATA_DEPENDENT = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    GuardOnDataDependentSymNode,
)


NO_FAKE_KERNEL = fake_tensor.UnsupportedOperatorException  # Dynamo runs such an op outside its graphs


def fake_mode(fallback: bool = True, shape_env: bool = False) -> Any:
    symbols = ShapeEnv() if shape_env else None
    mode = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=fallback, shape_env=symbols)
    # Its cache is shared by all modes, and would answer for a fallback kernel that is not allowed now.
    mode.cache_enabled = False
    return mode


@contextlib.contextmanager
def entered(mode: Any) -> Iterator[None]:
    """Some of torch's C++ takes no symbolic sizes, so Dynamo has the Python dispatcher stand in for it."""
    with mode, enable_python_dispatcher() if mode.shape_env else contextlib.nullcontext():
        yield


def size_hint(size: Any) -> int:
    """Return the value that a size had while it was traced, or 1 if it depends on data."""
    return int(size.node.hint or 1) if isinstance(size, torch.SymInt) else size


def to_fakes(mode: Any, values: Any, symbolic: bool = False) -> Any:
    stand_ins: dict[int, torch.Tensor] = {}

    def convert(tensor: torch.Tensor) -> Any:
        # from_tensor replays a view from its base, and gets that wrong or raises where their dtypes differ.
        if tensor._base is not None and tensor._base.dtype != tensor.dtype:
            tensor = stand_ins.setdefault(id(tensor), _without_base(tensor))
        return mode.from_tensor(tensor, static_shapes=not symbolic or isinstance(tensor, torch.nn.Parameter))

    return tree_map_only(torch.Tensor, convert, values)


def _without_base(view: torch.Tensor) -> torch.Tensor:
    """The same memory, layout and requires_grad. It is no leaf, so that it can be written to."""

    class Unlinked(torch.autograd.Function):
        forward = staticmethod(lambda context, anchor: view.data)

    with torch.enable_grad():
        return Unlinked.apply(torch.empty(0, requires_grad=True)) if view.requires_grad else view.data


def schema_check() -> Any:
    from torch._subclasses.schema_check_mode import SchemaCheckMode

    return SchemaCheckMode()


def known_size(size: Any) -> int | None:
    """The value that a size has for these inputs, without a guard on it. None if it depends on data."""
    return size.node.hint if isinstance(size, torch.SymInt) else int(size)


def original_symbol(size: Any) -> Any:
    """The expression behind a symbolic size, even if the size has been specialised since."""
    return size.node._expr if isinstance(size, torch.SymInt) else None


def has_unbacked_sizes(mode: Any) -> bool:
    return mode.shape_env is not None and bool(mode.shape_env.pending_fresh_unbacked_symbols)


def checks_noted(mode: Any, deliberate: set[int]) -> contextlib.AbstractContextManager[Any]:
    """Adds the positions of the guards that torch._check makes, which are meant."""

    def noting(check: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            first = len(mode.shape_env.guards)
            try:
                return check(*args, **kwargs)
            finally:
                deliberate.update(range(first, len(mode.shape_env.guards)))

        return noted

    if mode.shape_env is None:
        return contextlib.nullcontext()
    path = "torch.fx.experimental.sym_node.SymNode.expect_true"
    return replacement(path, noting, needed_to="tell a needless guard from a deliberate one")


def guards_of(mode: Any, without: set[int]) -> list[Any]:
    guards = mode.shape_env.guards if mode.shape_env is not None else []
    return [guard.expr for position, guard in enumerate(guards) if position not in without]


def symbol_of(size: Any) -> Any:
    """The expression behind a symbolic size, or None for a fixed one."""
    if isinstance(size, torch.SymInt) and not size.node.expr.is_number:
        return size.node.expr
    return None


def hint_of(value: Any) -> Any:
    """Return the number behind a symbolic example input, without adding a guard. Other values stay as they are."""
    return value.node.hint if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) else value


def is_faking() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
