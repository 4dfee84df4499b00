"""Run a frozen graph, as it is or with every floating dtype widened to float64."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.node import map_arg

from reprokit import compat
from reprokit.worker.numerics.exact import attention
from reprokit.worker.numerics.exact.frozen import FrozenGraph, Node, Op
from reprokit.worker.numerics.float64 import WIDER, default_dtype
from reprokit.worker.numerics.noise import UNINITIALISED

Execute = Callable[[Op, Any, Any], Any]  # gets an op with its arguments
Visit = Callable[[Op, Any], None]  # gets an op with its result

_CASTS = ("float", "half", "bfloat16")
_LITERALS = ("tensor", "as_tensor", "new_tensor")  # tracing rounds their values, and makes constants of them
_CHECKPOINTS = ("tag_activation_checkpoint", "wrap_activation_checkpoint")


def interpret(graph: FrozenGraph, inputs: Sequence[Any], execute: Execute, visit: Visit | None = None) -> Any:
    values: dict[Node, Any] = dict(zip(graph.inputs, inputs, strict=True))
    for op in graph.ops:
        if op.is_call:
            args, kwargs = map_arg((op.args, op.kwargs), values.__getitem__)
            values[op.node] = execute(op, args, kwargs)
            del args, kwargs
        elif op.kind == "get_attr":
            values[op.node] = _as_module(op.target, execute) if isinstance(op.target, FrozenGraph) else op.target
        elif op.kind == "output":
            return map_arg(op.args[0], values.__getitem__)
        if visit:
            visit(op, values[op.node])
        for node in graph.last_uses.get(op.node, ()):
            del values[node]
    return None


def _as_module(graph: FrozenGraph, execute: Execute) -> Any:
    """Wrap a subgraph in a graph module, which is all that some higher-order ops take."""

    def subgraph(*inputs: Any) -> Any:
        return interpret(graph, inputs, execute)

    wrapper = torch.fx.Graph()
    wrapper.output(wrapper.call_function(subgraph, tuple(wrapper.placeholder(node.name) for node in graph.inputs)))
    return torch.fx.GraphModule({}, wrapper)


def as_it_is(op: Op, args: Any, kwargs: Any) -> Any:
    if op.kind == "call_method":
        return getattr(args[0], op.target)(*args[1:], **kwargs)
    result = op.target(*args, **kwargs)
    if op.name in UNINITIALISED and isinstance(result, torch.Tensor):  # or two runs would differ by what was there
        return result.detach().zero_().requires_grad_(result.requires_grad)
    # Inductor turns a foreach op into its in-place form, and goes on reading its results.
    return args[0] if result is None and op.name.startswith("_foreach_") else result


def in_float64(op: Op, args: Any, kwargs: Any) -> Any:
    """Run an op on widened arguments. One that cannot take them runs in its own dtypes."""
    if op.name in _CHECKPOINTS:  # recomputing changes no value
        return args[0](*args[1:])
    if _needs_own_dtypes(op):
        return _in_own_dtypes(op, args, kwargs)
    try:
        result = _widened_call(op, *compat.tree_map(_widened, (args, kwargs)))
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return _in_own_dtypes(op, args, kwargs)
    if args and result is args[0] and torch.is_tensor(result) and _dtype_of(op.node) != _dtype_of(op.args[0]):
        return result.clone()  # the cast made a copy before both dtypes were one
    return result


def _widened_call(op: Op, args: Any, kwargs: Any) -> Any:
    if op.kind == "call_method" and op.target in _CASTS:
        return args[0].double()
    if attention.is_fused(op.target):
        return attention.by_math(op.target, args, kwargs)
    if op.name == "rms_norm" and kwargs.get("eps", args[3] if len(args) > 3 else None) is None:
        # The default depends on the dtype.
        eps = torch.finfo(torch.promote_types(_dtype_of(op.node), torch.float32)).eps
        return op.target(*args[:3], **{**kwargs, "eps": eps})
    return as_it_is(op, args, kwargs)


def _widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.dtype in WIDER:
        return value.to(WIDER[value.dtype])
    return WIDER.get(value, value) if isinstance(value, torch.dtype) else value


def _dtype_of(node: Any) -> Any:
    return getattr(compat.graphs.example_value(node), "dtype", None) if isinstance(node, torch.fx.Node) else None


def _needs_own_dtypes(op: Op) -> bool:
    """A user's kernel may read its arguments as the dtype that it expects, and a view to a dtype reads bits."""
    if op.name in _LITERALS or op.name.startswith("triton_kernel_wrapper"):
        return True
    if op.name == "view":
        return any(isinstance(arg, torch.dtype) for arg in (*op.args, *op.kwargs.values()))
    operators = (op.target, *op.args[:2]) if compat.operators.is_higher_order(op.target) else (op.target,)
    return any(map(compat.operators.is_custom_operator, operators))


def _in_own_dtypes(op: Op, args: Any, kwargs: Any) -> Any:
    cast: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def narrowed(value: Any, source: Any) -> Any:
        dtype = _dtype_of(source)
        if not isinstance(value, torch.Tensor) or dtype in (None, value.dtype):
            return value
        if id(value) not in cast:
            overlaps = 0 in value.stride()
            narrow = value.to(dtype) if overlaps else value.new_empty_strided(value.shape, value.stride(), dtype=dtype)
            cast[id(value)] = value, narrow if overlaps else narrow.copy_(value)
        return cast[id(value)][1]

    values, sources = iter(_leaves((args, kwargs))), iter(_leaves((op.args, op.kwargs)))
    args, kwargs = torch.fx.node.map_aggregate((args, kwargs), lambda _: narrowed(next(values), next(sources, None)))
    with default_dtype(torch.float32):
        result = as_it_is(op, args, kwargs)
    for wide, narrow in cast.values():
        if 0 not in wide.stride() and not torch.equal(wide.to(narrow.dtype), narrow):
            wide.data.copy_(narrow)
    return compat.tree_map_only(torch.Tensor, _widened, result)


def _leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    torch.fx.node.map_aggregate(value, found.append)
    return found
