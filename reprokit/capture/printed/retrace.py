"""Rewrite nodes that only the compiler or an older torch emits into forms that today's Dynamo can trace."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from reprokit import compat
from reprokit.capture.callables import normalised
from reprokit.capture.fx import flex_arguments
from reprokit.capture.printed.operators import exists
from reprokit.model.case import Statement
from reprokit.model.errors import CannotTest
from reprokit.model.graph import LAUNCH, Code, Graph, Node
from reprokit.read.listing import Listing, Spec

_POOL = "torch.ops.prims._low_memory_max_pool"
_HELPERS = {
    "invoke_subgraph": """def invoke_subgraph(body, name, *args):
    return body(*(args[0] if type(args[0]) in (tuple, list) else args))""",
    "with_effects": """def with_effects(token, op, *args, **kwargs):
    result = op(*args, **kwargs)
    return (token, *(result if isinstance(result, tuple) else [result]))""",
    "graphsafe_run_with_rng_state": """def graphsafe_run_with_rng_state(op, *args, rng_state=None, **kwargs):
    return op(*args, **kwargs)""",
    LAUNCH: f"""def {LAUNCH}(kernel, grid, cloned, **kwargs):
    kwargs = {{name: value.clone() if name in cloned else value for name, value in kwargs.items()}}
    kernel[grid](**kwargs)
    return {{name: kwargs[name] for name in cloned}}""",
}


def with_current_names(listing: Listing) -> Graph:
    def renamed(node: Node) -> Node:
        if not node.target.startswith(f"{_POOL}2d_") or exists(node.target):
            return node
        target, args = node.target.replace("pool2d_", "pool_"), node.args
        if "offsets_to_indices" in target and len(args) in (5, 6):  # it took the widths alone
            args = (args[0], [args[1]] * 2, [args[2]] * 2, *args[3:], [1, 1])[:6]
        if (note := f"{node.op} is now called {node.op.replace('pool2d_', 'pool_')}") not in listing.notes:
            listing.notes.append(note)
        return replace(node, target=target, args=args)

    return listing.graph.map_nodes(renamed)


def traceable(listing: Listing, trust: bool) -> tuple[Graph, list[Statement]]:
    """Return the vetted graph in a traceable form, and the setup code that it needs."""

    def convert(node: Node) -> Node:
        if not node.target.startswith("torch.ops.higher_order."):
            return normalised(node)
        if node.op == "tag_activation_checkpoint":
            return replace(node, target="torch.utils.checkpoint.checkpoint", kwargs={"use_reentrant": False})
        if node.op == "flex_attention" and len(node.args) == 9 and isinstance(node.args[4], tuple):
            return replace(node, args=flex_arguments(*node.args[:4], _block_mask(node.args[4]), *node.args[5:]))
        if node.op.startswith("triton_kernel_wrapper"):
            return _launch(node, listing, trust)
        return replace(node, target=node.op) if node.op in _HELPERS else node

    try:
        graph = listing.graph.map_nodes(convert)
    except (LookupError, TypeError, ValueError, AttributeError):
        raise CannotTest(f"{listing.at()}: a higher-order op has arguments that this torch does not know.") from None
    targets = {node.target for node in graph.all_nodes()}
    setup = [Statement(text, "definition") for name, text in _HELPERS.items() if name in targets]
    if "invoke_subgraph" in targets:
        listing.notes.append(
            "its nested compile regions were inlined, so a fault in how they are compiled will not show"
        )
    if "torch.utils.checkpoint.checkpoint" in targets:  # which the compiler treats otherwise without gradients
        unstated = {name: spec for name, spec in listing.inputs.items() if isinstance(spec, Spec) and not spec.storage}
        listing.inputs |= {name: replace(spec, requires_grad=True) for name, spec in unstated.items()}
    if LAUNCH in targets:
        setup += [Statement(text, "import") for text in ("import triton", "import triton.language as tl")]
        setup.append(Statement(listing.kernels.source, "definition"))
    return graph, setup


def _block_mask(parts: tuple[Any, ...]) -> tuple[Any, ...]:
    """Pad or trim a block mask's tuple to the length that this torch expects.

    Releases have added optional tensors between the first ten entries and the last three.
    """
    optional = compat.operators.block_mask_length() - 13
    return (*parts[:10], *(*parts[10:-3], *[None] * optional)[:optional], *parts[-3:])


def _launch(node: Node, listing: Listing, trust: bool) -> Node:
    kernels, given = listing.kernels, node.kwargs
    if not (kernels.source and 0 <= given["kernel_idx"] < len(kernels.names)):
        raise CannotTest(
            f"{listing.at_node(node.target)}: the graph launches a Triton kernel whose source is not in the file. "
            "Pass the fx_graph_runnable.py of the same graph."
        )
    if not trust:
        raise CannotTest(
            f"{listing.at(kernels.line)}: the Triton kernel is code, which has to be run, on a CUDA device. "
            "Read it, and pass --trust if it is safe."
        )
    try:
        compile(kernels.source, "kernel", "exec")
    except SyntaxError as error:
        raise CannotTest(
            f"{listing.at(kernels.line)}: the Triton kernel has lost its indentation or some lines ({error.msg}). "
            "Get a whole copy of the file."
        ) from None
    if len({repr(grid) for grid in given["grid"]}) > 1:
        raise CannotTest(
            f"{listing.at_node(node.target)}: a Triton kernel with a grid for each autotuning config is not supported. "
            "Leave one config and its grid."
        )
    args = (Code(kernels.names[given["kernel_idx"]]), tuple(given["grid"][0]), given.get("tensors_to_clone", []))
    kwargs = {**given["kwargs"], **kernels.constants.get(given.get("constant_args_idx", -1), {})}
    return replace(node, target=LAUNCH, args=args, kwargs=kwargs)
