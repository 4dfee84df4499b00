"""What Dynamo's FX graphs hold."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from reprokit.compat.operators import is_higher_order
from reprokit.compat.patching import find

BACKEND_CALL = "torch._dynamo.output_graph.OutputGraph.call_user_compiler"


def as_eager_does(module: Any) -> None:
    """Replace the ops of Dynamo's whose backward pass only AOTAutograd gets right, at any depth.

    Run uncompiled, a checkpoint draws new random numbers when it recomputes, and a nested compile region raises.
    """
    for part in (part for part in module.modules() if isinstance(part, torch.fx.GraphModule)):
        checkpoints, regions = _calls_of("tag_activation_checkpoint", part), _calls_of("invoke_subgraph", part)
        for node in checkpoints:
            node.target, node.kwargs = torch.utils.checkpoint.checkpoint, {**node.kwargs, "use_reentrant": False}
        for node in regions:
            node.op, node.target, node.args = "call_method", "__call__", (node.args[0], *node.args[2:])
        if checkpoints or regions:
            part.recompile()


def _calls_of(name: str, module: Any) -> list[Any]:
    return [node for node in module.graph.nodes if is_higher_order(node.target) and node.target.name() == name]


def fetches_an_object(func: Any) -> bool:
    """Tell whether it reads the table that Dynamo's bytecode fills before it calls a graph."""
    return func is find("torch._dynamo.graph_bytecode_inputs.get_external_object_by_index")


def numpy_function_in(target: Any) -> str | None:
    """Dynamo puts NumPy calls in a graph inside wrappers that it cannot trace again."""
    is_wrapper = type(target).__module__ == "torch._dynamo.utils" and type(target).__name__.startswith("numpy_")
    return target.__name__.removeprefix("wrapped_") if is_wrapper else None


def triton_launch(arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The kernel and the constant arguments, which a node of Dynamo's names by their place in a table."""
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

    constants = kernel_side_table.get_constant_args(arguments["constant_args_idx"])
    return kernel_side_table.get_kernel(arguments["kernel_idx"]), constants


def example_value(node: Any) -> Any:
    return node.meta.get("example_value", node.meta.get("val"))


def is_boxed_float(placeholder: Any) -> bool:
    """Dynamo passes a Python float that may vary as a 0-d tensor, and reads it back with item()."""
    boxed = getattr(placeholder.meta.get("grapharg"), "pass_arg_as_tensor", False)
    return boxed and all(user.op == "call_method" and user.target == "item" for user in placeholder.users)


def checkpoint_context_fn(node: Any) -> Any:
    """The policy of a selective checkpoint, which Dynamo notes on its subgraph, or None."""
    return getattr(node.graph.owning_module, node.args[0].target).meta.get("_checkpoint_context_fn")


def module_path(node: Any) -> str | None:
    """Return the deepest path among the modules that the op ran in, as in `layers.6.self_attn`.

    The innermost module can be a global that all layers share, whose name says less.
    """
    paths = [_as_attributes(path) for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    return max(filter(None, reversed(paths)), key=lambda path: path.count("."), default=None)


def users_name(placeholder: Any) -> str | None:
    """Return how the traced code reaches an input, as in `layers.0.attn.weight`."""
    name = getattr(getattr(placeholder.meta.get("grapharg"), "source", None), "name", None)
    name = re.sub(r"\._(parameters|buffers)\[", "[", name() if callable(name) else name or "")
    return dotted if re.fullmatch(r"[\w.]+", dotted := _as_attributes(name)) else None


def _as_attributes(source: str) -> str:
    dotted = re.sub(r"""\._modules\[['"]([^]]*)['"]\]|\[['"]?([^]'"]*)['"]?\]""", lambda m: f".{m[1] or m[2]}", source)
    return re.sub(r"^[LG]\.(self|fn|args\.0|__import_\w+)\b\.?|^[LG]\.", "", dotted)


def compiles_autograd() -> bool:
    return bool(torch._dynamo.compiled_autograd.compiled_autograd_enabled)


def is_of_compiled_autograd() -> bool:
    """Tell whether the graph that Dynamo is handing over is part of a backward pass."""
    return bool(torch._dynamo.compiled_autograd.in_compiled_autograd_region)


def traced_to_aten(module: Any, args: list[Any]) -> Any:
    """Trace a graph on fake copies of its arguments. The result takes only their tensors, as a flat list."""
    leaves, structure = torch.utils._pytree.tree_flatten(args)
    tensors = [leaf.detach().requires_grad_(leaf.requires_grad) for leaf in leaves if torch.is_tensor(leaf)]

    def flat(*fakes: Any) -> Any:
        given = iter(fakes)
        return module(*structure.unflatten([next(given) if torch.is_tensor(leaf) else leaf for leaf in leaves]))

    with torch._guards.tracing(None), torch._dynamo.compiled_autograd._disable():
        return make_fx(flat, tracing_mode="fake")(*tensors)
