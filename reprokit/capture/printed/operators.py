"""Decide which targets an untrusted graph may call: tensor operators, and nothing else that torch can reach."""

from __future__ import annotations

import contextlib
import difflib
import importlib
import inspect
import re
from functools import reduce
from typing import Any

import torch

from reprokit import compat
from reprokit.model.errors import CannotTest, Unreadable
from reprokit.model.graph import IN_PLACE, Code, Node, Ref, leaves, names_in
from reprokit.read.listing import CALL_LAYER, Listing
from reprokit.read.text import word_set
from reprokit.render.repro import MODULES_WITH_OPS

_HIGHER_ORDER = word_set(
    """cond while_loop while_loop_stack_output map_impl scan associative_scan invoke_subgraph flex_attention
    flex_attention_backward wrap hints_wrapper strict_mode tag_activation_checkpoint autograd_function_apply out_dtype
    wrap_with_set_grad_enabled wrap_with_autocast auto_functionalized auto_functionalized_v2 with_effects
    run_and_save_rng_state run_with_rng_state graphsafe_run_with_rng_state triton_kernel_wrapper_functional
    triton_kernel_wrapper_mutation"""
)
_BINARY = word_set(
    "add sub mul truediv floordiv mod pow matmul and_ or_ xor lshift rshift eq ne lt le gt ge is_ is_not getitem"
)
_ARITY = {
    **{f"operator.{name}": 2 for name in _BINARY},
    **{f"operator.{name}": 1 for name in ("neg", "pos", "invert", "inv", "not_", "abs", "index")},
    **dict.fromkeys(IN_PLACE, 2),
    **{"operator.setitem": 3, "getattr": 2},
}
_ON_NUMBERS = re.compile(
    r"abs|min|max|round|int|float|bool|len|pow|divmod|math\.(floor|ceil|trunc|sqrt|pow|log2?|exp|a?(sin|cos|tan)h?)"
    r"|torch\.(_?sym_\w+|_check|_check_is_size|_assert)"
)
# How Dynamo spells context managers and torch.func.
_MODE_SWITCHES = re.compile(
    r"torch\.(_C\._set_(fwd_)?grad_enabled|_C\._set_deterministic_algorithms|amp\.autocast_mode\._(enter|exit)_autocast"
    r"|autograd\.grad_mode\._(enter|exit)_inference_mode|_C\._(enter|exit)_dual_level|_C\._log_api_usage_once"
    r"|_C\._autograd\._saved_tensors_hooks_(en|dis)able|nn\.attention\._(sdpa_kernel|backend_from_string)"
    r"|(_C\._functorch|_functorch\.(predispatch|vmap))\.(_(vmap|grad|jvp)_(in|de)crement_nesting|_(add|remove)_batch_dim"
    r"|_(enter|exit)_dual_level|_(make|unpack)_dual|_(un)?wrap_for_grad|set_inplace_requires_grad_allowed|lazy_load_decompositions)"
    r"|_C\._autograd\._get_data_attr|_functorch\.eager_transforms\.(_autograd_grad|_set_tensor_requires_grad))"
)
_FUNCTIONS = re.compile(
    r"torch\.(|functional\.|nn\.functional\.|linalg\.|fft\.|special\.|_VF\.|_C\._(nn|linalg|fft|special)\."
    r"|_C\._VariableFunctions(Class)?\.)[A-Za-z_]\w*"
)
_WITHOUT_AN_OPERATOR = word_set(
    """tensor as_tensor asarray numel is_tensor nonzero size stride dim ndimension nelement element_size storage_offset
    is_contiguous contiguous float double half bfloat16 long int short char byte bool cfloat cdouble type cuda cpu
    new_tensor new tolist requires_grad_ sym_size sym_stride sym_numel sym_storage_offset unique norm log_sigmoid"""
)
_DUNDERS = re.compile(
    r"__[ri]?(add|sub|mul|truediv|floordiv|mod|pow|matmul|and|or|xor|[lr]shift|[gs]etitem|neg|invert)__"
)
_ATTRIBUTES = word_set(
    """T mT H mH real imag data shape dtype device ndim requires_grad is_cuda values indices min max hist bin_edges
    Q R U S Vh L P LU pivots info inverse solution eigenvalues eigenvectors sign logabsdet mantissa exponent"""
)
_REACHES_OUTSIDE = re.compile(r"file|^_?print|plan_cache|load_tensor")
_COLLECTIVES = re.compile(r"_?c10d\w*|_dtensor|symm_mem|fsdp")


def vet(listing: Listing) -> None:
    verdicts: dict[str, str | None] = {}
    for node in listing.graph.all_nodes():
        constants = (leaf.text for leaf in leaves((node.args, node.kwargs)) if isinstance(leaf, Code))
        for target in (node.target, *(text for text in constants if text.startswith("torch.ops."))):
            if target not in verdicts:
                verdicts[target] = _problem_with(target, listing)
            if problem := verdicts[target] or _problem_with_arguments(node):
                raise Unreadable(f"{listing.at_node(target)}: {problem}")
    for output in leaves([graph.outputs for graph in listing.graph.all_graphs()]):
        if isinstance(output, Code) and output.text.startswith("torch.ops."):
            raise Unreadable(f"{listing.at()}: the graph returns {output.text}, which is no value. Remove it.")


def exists(path: str) -> bool:
    return _resolved(path) is not None


def _resolved(path: str) -> Any:
    with contextlib.suppress(AttributeError, RuntimeError, ModuleNotFoundError):
        for module, ops in MODULES_WITH_OPS.items():
            if re.match(ops, path):
                importlib.import_module(module)
        return reduce(getattr, path.split(".")[1:], torch)
    return None


def _problem_with(target: str, listing: Listing) -> str | None:
    refusal = f"{target.lstrip('.')} is not a tensor operator, and a graph may call nothing else. Remove that line."
    name = target.rpartition(".")[2]
    if target in (*_ARITY, CALL_LAYER) or _ON_NUMBERS.fullmatch(target) or _MODE_SWITCHES.fullmatch(target):
        return _lacking(target) if target.startswith("torch.") and not exists(target) else None
    if target.startswith("torch.ops."):
        namespace, name, *overload = target.split(".")[2:]
        if _COLLECTIVES.fullmatch(namespace):
            raise CannotTest(
                f"{listing.at_node(target)}: {target} is a distributed collective, which is not supported. "
                "Replace it with a clone, or choose another graph."
            )
        if len(overload) > 1 or _REACHES_OUTSIDE.search(name) or name.startswith("__class"):
            return refusal
        if not exists(target):
            return _lacking(target)
        if namespace == "higher_order":
            return None if name in _HIGHER_ORDER and not overload else refusal
        is_operator = compat.operators.operator_path(_resolved(target)) and _is_operator(name, namespace)
        return None if is_operator else refusal
    if target.startswith("."):
        return None if _DUNDERS.fullmatch(name) or (hasattr(torch.Tensor, name) and _is_operator(name)) else refusal
    if not _FUNCTIONS.fullmatch(target):
        return refusal
    function = _resolved(target)
    if inspect.isfunction(function):
        return None if function.__module__ in ("torch.nn.functional", "torch.functional") else refusal
    if function is None:
        return _lacking(target)
    return None if inspect.isbuiltin(function) and _is_operator(function.__name__) else refusal


def _is_operator(name: str, namespace: str = "aten") -> bool:
    """Return whether this is a safe tensor operator.

    TorchScript-only ops such as aten.save are not in the dispatcher.
    """
    is_dispatched = compat.operators.is_dispatched(namespace, name) and not _REACHES_OUTSIDE.search(name)
    return is_dispatched or (namespace == "aten" and name in _WITHOUT_AN_OPERATOR)


def _lacking(target: str) -> str:
    lacks = f"torch {torch.__version__} has no {target}."
    parts = target.split(".")
    if parts[1] == "ops" and parts[2] not in ("aten", "prims", "higher_order"):
        return f"{lacks} It is a custom op: pass --import MODULE with the module that registers it."
    names = compat.operators.dispatched_names(parts[2]) if parts[1] == "ops" else dir(_resolved(".".join(parts[:-1])))
    similar = difflib.get_close_matches(parts[3 if parts[1] == "ops" else -1], list(names), 1, 0.8)
    hint = f" (it has {similar[0]})" if similar and similar[0] not in parts else ""
    return f"{lacks[:-1]}{hint}. Use the torch version that wrote the file, or edit that line."


def _problem_with_arguments(node: Node) -> str | None:
    if node.target in _ARITY and (len(node.args) != _ARITY[node.target] or node.kwargs):
        return f"{node.target} takes {_ARITY[node.target]} arguments. Correct that line."
    if (node.target in IN_PLACE or node.target == "getattr") and not isinstance(node.args[0], Ref):
        return f"{node.target} needs a value of the graph to work on. Correct that line."
    if node.target == "getattr" and not (isinstance(node.args[1], str) and node.args[1] in _ATTRIBUTES):
        return f"{node.args[1]!r} is not an attribute of a tensor that a graph may read. Remove that line."
    if node.target.startswith("torch.ops.higher_order.flex"):  # its options are pasted into the kernel's source
        options = [item for arg in node.args if isinstance(arg, dict) for entry in arg.items() for item in entry]
        words = (leaf for leaf in leaves([options, node.kwargs]) if isinstance(leaf, str))
        if names_in(options) or not all(re.fullmatch(r"[\w.'-]*", word) for word in words):
            return "a kernel option of flex_attention is not a plain word. Remove it."
    return None
