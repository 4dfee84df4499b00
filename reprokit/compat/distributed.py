"""Process groups, functional collectives, device meshes and DTensor."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from reprokit.compat.operators import named_arguments
from reprokit.compat.patching import replace_for_good
from reprokit.model.collectives import Collective, Turn, World
from reprokit.model.graph import WAITS

_NAMESPACES = ("_c10d_functional", "_c10d_functional_autograd", "_dtensor")
_KINDS = re.compile(r"all_reduce|all_gather|reduce_scatter|all_to_all|shard_dim_alltoall|broadcast")
_FUNCTIONAL = "torch.distributed._functional_collectives"
_libraries: list[Any] = []  # a kernel lasts as long as its library


def _is_instance(value: Any, module: str, name: str) -> bool:
    """Ask without importing the module, which can take a second."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_dtensor(value: Any) -> bool:
    return _is_instance(value, "torch.distributed.tensor._api", "DTensor")


def is_placement(value: Any) -> bool:
    return _is_instance(value, "torch.distributed.tensor.placement_types", "Placement")


def is_pending(value: Any) -> bool:
    """Tell whether this stands for the result of a collective that nobody may have waited for."""
    return _is_instance(value, _FUNCTIONAL, "AsyncCollectiveTensor")


def awaited(tensor: torch.Tensor) -> torch.Tensor:
    return torch.ops._c10d_functional.wait_tensor(tensor.elem.detach()) if is_pending(tensor) else tensor


def mesh_in(value: Any) -> Any:
    """Return the device mesh that a value is, or that Dynamo has wrapped in it; else None."""
    value = value.real_obj if type(value).__name__ == "FakeScriptObject" else value
    return value if _is_instance(value, "torch.distributed.device_mesh", "DeviceMesh") else None


def needs_other_ranks(value: Any) -> bool:
    is_group = _is_instance(value, "torch.distributed", "ProcessGroup")
    return is_group or is_dtensor(value) or is_pending(value) or mesh_in(value) is not None


def without_ddp(module: Any) -> Any:
    return module.module if isinstance(module, torch.nn.parallel.DistributedDataParallel) else module


def ddp_bucket_bytes(output_graph: Any) -> int | None:
    """Return the size at which DistributedDataParallel has this graph split, if it does."""
    return getattr(getattr(output_graph.compiler_fn, "__self__", None), "bucket_bytes_cap", None)


def current_world() -> World | None:
    """Ask the default group itself, since tests mock `is_initialized` and `get_rank`."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    group = c10d.GroupMember.WORLD if c10d else None
    return None if group is None else World(group.size(), group.rank())


def fake_backend() -> str:
    importlib.import_module("torch.testing._internal.distributed.fake_pg")  # which registers it
    return "fake"


def _group(name: Any) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name) if isinstance(name, str) else name


def ranks_of(group: Any) -> list[int]:
    return list(torch.distributed.get_process_group_ranks(_group(group)))


def next_turn(group: Any) -> Turn | None:
    with contextlib.suppress(RuntimeError):  # not every backend counts
        return Turn(_group(group).group_name, _group(group)._get_sequence_number_for_group())
    return None


def is_distributed(target: str) -> bool:
    return bool(re.match(r"torch\.(ops\.(_?c10d\w*|_dtensor|symm_mem)|distributed)\.", target))


def group_position(target: str) -> int | None:
    """For a collective that can be replayed, return which of its arguments names the group."""
    _, _, namespace, name, *_ = (*target.split("."), "", "", "")
    if namespace not in _NAMESPACES or not _KINDS.match(name):
        return None
    return [argument.name for argument in _operator(namespace, name)._schema.arguments].index("group_name")


def _operator(namespace: str, name: str) -> Any:
    return getattr(getattr(torch.ops, namespace), name).default


def dtensor_method(function: Any) -> tuple[str, tuple[Any, ...], dict[str, Any]] | None:
    """Return the DTensor method and the constant arguments that Dynamo has wrapped in this function, if it has."""
    name = getattr(function, "__name__", "")
    if name == "from_local" and function.__module__.startswith("torch.distributed.tensor"):
        return name, (), {}
    if not (found := re.fullmatch(r"prim[_ ](from_local|redistribute|to_local)", name)):
        return None
    held = inspect.getclosurevars(function).nonlocals
    return found[1], tuple(held["args_as_value"]), dict(held["kwargs_as_value"])


@dataclass(frozen=True)
class CollectiveCall:
    """One call of a functional collective. A coalesced one has several tensors."""

    op: Any
    arguments: dict[str, Any]

    @property
    def group(self) -> Any:
        return self.arguments["group_name"]

    @property
    def inputs(self) -> list[torch.Tensor]:
        first = self.arguments[self.op._schema.arguments[0].name]
        return list(first) if isinstance(first, list | tuple) else [first]

    def collective(self, sent: torch.Tensor) -> Collective:
        kind = _KINDS.match(self.op._opname)[0]  # type: ignore[index]
        return Collective(
            kind,
            str(self.arguments.get("reduce_op", "")).lower() or None,
            tuple(ranks_of(self.group)),
            str(sent.dtype).removeprefix("torch."),
            None if kind == "all_to_all" else sent.numel(),
            self.arguments.get("src"),
        )

    def run(self) -> Any:
        return self.op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, **self.arguments)

    def deliver(self, results: list[torch.Tensor]) -> Any:
        """Hand over these results as the operator does: in new tensors, in place, or in `out`."""
        if "out" in self.arguments:
            return self.arguments["out"].copy_(results[0].view_as(self.arguments["out"]))
        if self.op._opname.endswith("_"):
            results = [tensor.copy_(result) for tensor, result in zip(self.inputs, results, strict=True)]
        return results if "coalesced" in self.op._opname else results[0]


def intercept_collectives(on_call: Callable[[CollectiveCall], Any], around_wait: Callable[[Any, Any], Any]) -> None:
    """Give each collective a kernel for the devices, which goes before torch's own. Generated code calls it too."""

    def kernel(op: Any, *args: Any, **kwargs: Any) -> Any:
        return on_call(CollectiveCall(op, named_arguments(op, args, kwargs)))

    def waiting(op: Any, tensors: Any) -> Any:
        return around_wait(functools.partial(op._op_dk, torch._C.DispatchKey.CompositeExplicitAutograd), tensors)

    for namespace, _, name in (full.partition("::") for full in torch._C._dispatch_get_all_op_names()):
        if namespace in _NAMESPACES and (name in WAITS or _KINDS.match(name)):
            function = functools.partial(waiting if name in WAITS else kernel, _operator(namespace, name))
            _libraries.append(library := torch.library.Library(namespace, "IMPL"))
            for device in ("CPU", "CUDA"):
                library.impl(name, torch.compiler.disable(function), device)


def wait_at_once() -> None:
    """Make eager collectives return plain tensors, as compiled ones do."""
    functional = importlib.import_module(_FUNCTIONAL)
    replace_for_good(f"{_FUNCTIONAL}._maybe_wrap_tensor", lambda _: functional.wait_tensor)
    replace_for_good(f"{_FUNCTIONAL}._maybe_wrap_tensors", lambda _: functional.wait_tensors)
