"""Operators, their schemas and their registration."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import re
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.utils._pytree import tree_leaves

from reprokit.compat.patching import replacement
from reprokit.compat.paths import TORCH_FOLDER
from reprokit.compat.tensors import storage_id

TORCH_NAMESPACES = frozenset(
    """aten prims prim higher_order inductor quantized _quantized quantized_decomposed mkldnn mkl onednn profiler
    rngprims _c10d_functional _c10d_functional_autograd _dtensor c10d""".split()  # noqa: SIM905
)


def operator_path(func: Any) -> str | None:
    if isinstance(func, HigherOrderOperator):
        return f"torch.ops.higher_order.{func.name()}"
    return f"torch.ops.{func}" if isinstance(func, (OpOverload, OpOverloadPacket)) else None


def is_higher_order(func: Any) -> bool:
    return isinstance(func, HigherOrderOperator)


@functools.cache
def dispatched_names(namespace: str) -> frozenset[str]:
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    return frozenset(name.partition(".")[0] for owner, _, name in names if owner == namespace)


def is_dispatched(namespace: str, name: str) -> bool:
    return name in dispatched_names(namespace)


def block_mask_length() -> int:
    """How many entries flex_attention's operator expects for its mask."""
    from torch.nn.attention.flex_attention import BlockMask

    blocks = torch.zeros(1, 1, 1, 1, dtype=torch.int32)
    return len(BlockMask.from_kv_blocks(blocks[0], blocks).as_tuple())


def named_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    schema = op._schema.arguments
    defaults = {argument.name: argument.default_value for argument in schema if argument.has_default_value()}
    return {**defaults, **{argument.name: value for argument, value in zip(schema, args, strict=False)}, **kwargs}


def mutates_arguments(op: Any) -> bool:
    return bool(op._schema.is_mutable)


def written_positions(op: Any) -> set[int]:
    """Batch norms update their running statistics, whatever their schema says."""
    arguments = enumerate(op._schema.arguments)
    return {i for i, a in arguments if (a.alias_info and a.alias_info.is_write) or a.name.startswith("running_")}


def is_norm_in_eval(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Tell whether this call only reads its running statistics."""
    named = named_arguments(op, args, kwargs)
    return "running_mean" in named and (
        named.get("training", named.get("use_input_stats")) is False
        or op._schema.name.endswith(("_no_training", "_no_update"))
    )


def decomposition_of(op: Any) -> Callable[..., Any] | None:
    return torch._decomp.decomposition_table.get(op)


def is_custom_operator(func: Any) -> bool:
    return isinstance(func, (OpOverload, OpOverloadPacket)) and str(func).partition(".")[0] not in TORCH_NAMESPACES


def name_of_operator(func: Any) -> str:
    """mylib.scale, for the operator and for what torch.library.custom_op returns."""
    op = getattr(func, "_opoverload", func)
    return str(op).removesuffix(".default") if operator_path(op) else str(getattr(func, "__name__", func))


def operator_database() -> list[Any]:
    from torch.testing._internal.common_methods_invocations import op_db

    return list(op_db)


def _overloads(op: Any) -> list[Any]:
    return [getattr(op, name) for name in op.overloads()] if isinstance(op, OpOverloadPacket) else [op]


def files_that_register(namespace: str, name: str) -> set[str]:
    """Where a custom op, its kernels and its fake were registered, as far as torch has noted that."""
    files = set()
    for op in _overloads(getattr(getattr(torch.ops, namespace), name)):
        files.update(re.findall(r"registered at (.+?):\d+", torch._C._dispatch_dump(op.name())))
        if fake := torch._library.simple_registry.singleton.find(op.name()).fake_impl.kernel:
            files.add(fake.source.rpartition(":")[0])
        if definition := torch._library.custom_ops.OPDEFS.get(op.name()):
            files.add(getattr(inspect.getmodule(definition._init_fn), "__file__", ""))
    plumbing = (TORCH_FOLDER + "library.py", TORCH_FOLDER + "_library" + os.sep)
    return {file for file in files if file and not file.startswith(plumbing)}


@functools.cache
def composite_kernel(func: Any) -> Callable[..., Any] | None:
    """Return the kernel of an op that is only made of others. Autograd runs it, and inference mode skips autograd."""
    keys = torch._C.DispatchKey
    if not (isinstance(func, OpOverload) and torch._C._dispatch_has_kernel(func.name())):
        return None
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    own = (keys.CPU, keys.CUDA, keys.CompositeExplicitAutograd, keys.CompositeExplicitAutogradNonFunctional)
    if has(keys.CompositeImplicitAutograd) and not any(map(has, own)):
        return functools.partial(func._op_dk, keys.CompositeImplicitAutograd)
    return None


def is_composite_custom_operator(func: Any) -> bool:
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return is_custom_operator(func) and any(op.has_kernel_for_dispatch_key(key) for op in _overloads(func))


def read_only_arguments(func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """By name, those that no overload declares to be written, and that share no memory with one that is."""
    overloads = _overloads(func)
    given = [{**dict(zip((a.name for a in op._schema.arguments), args, strict=False)), **kwargs} for op in overloads]
    written = [
        values.get(argument.name)
        for op, values in zip(overloads, given, strict=True)
        for argument in op._schema.arguments
        if argument.alias_info and argument.alias_info.is_write
    ]
    storages = {storage_id(leaf) for leaf in tree_leaves(written) if isinstance(leaf, torch.Tensor)}
    return {
        name: value
        for name, value in given[0].items()
        if storages.isdisjoint(storage_id(leaf) for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor))
    }


def is_overload(func: Any) -> bool:
    return isinstance(func, OpOverload)


def result_count(op: Any) -> int:
    return len(op._schema.returns)


def written_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    named = named_arguments(op, args, kwargs)
    return [named.get(a.name) for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]


def triton_launches(around: Callable[[Any, Any, Any], Any]) -> contextlib.AbstractContextManager[Any]:
    """Put `around(launch, args, kwargs)` around each `kernel[grid](...)`."""

    def watching(with_grid: Callable[..., Any]) -> Callable[..., Any]:
        return lambda kernel, grid: lambda *args, **kwargs: around(with_grid(kernel, grid), args, kwargs)

    return replacement("triton.runtime.jit.KernelInterface.__getitem__", watching, needed_to="check a Triton launch")


def path_of_custom_op(value: Any) -> str | None:
    """Return the operator that the result of `torch.library.custom_op` calls."""
    is_one = isinstance(value, torch._library.custom_ops.CustomOpDef)
    return f"torch.ops.{value._qualname.replace('::', '.')}" if is_one else None
