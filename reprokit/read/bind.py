"""Make a case from a listing and values for its symbols. Tensors with unknown values hold a placeholder."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from reprokit.model.case import Case
from reprokit.model.cut import mutated_values
from reprokit.model.graph import IN_PLACE, Build, Device, Graph, Ref, leaves, substitute
from reprokit.model.tensors import Literal, Random, Recorded, Tensor, contiguous_strides
from reprokit.read.listing import BadLine, Listing, Size, Spec, Symbolic
from reprokit.read.sizes import evaluate, symbols_in
from reprokit.read.symbols import Values, stated_values


@dataclass(frozen=True)
class Bound:
    case: Case
    invented: frozenset[str]  # the inputs that have no values yet


def bind(listing: Listing, template: Case, values: Values) -> Bound:
    """Return the listing's case for these values of its symbols. Raise BadLine if they give no valid sizes."""
    stated = stated_values(listing)
    changed = {name for name, value in values.items() if stated.get(name) != value}
    sizes = _sizes_for_symbols(listing, stated)
    graph = listing.graph
    graph = Graph(graph.inputs, tuple(node.rewired(sizes) for node in graph.nodes), substitute(graph.outputs, sizes))
    mutated, device = mutated_values(list(graph.nodes), {}), _main_device(listing)
    inputs: dict[str, Any] = {}
    invented = set()
    for name in (name for name in graph.inputs if name in graph.used):
        value = listing.inputs[name]
        if isinstance(value, Spec):
            tensor = _tensor(name, value, values, device)
            if isinstance(value.data, Recorded | Literal) and changed.isdisjoint(symbols_in(*value.shape)):
                tensor = _holding(name, tensor, value.data)
            elif value.data is not None and not isinstance(value.data, Recorded | Literal):
                tensor = replace(tensor, data=value.data)  # type: ignore[arg-type]
            else:
                invented.add(name)
            value = replace(tensor, leaf=not (tensor.requires_grad and name in mutated))
        elif isinstance(value, Symbolic):
            value = evaluate(value.expression, values) if value.expression else _hinted(value, stated, values)
        inputs[name] = value
    case = replace(template, program=replace(graph, inputs=tuple(inputs))).with_calls([tuple(inputs.values())])
    has_gradients = any(tensor.requires_grad for tensor in case.tensors().values())
    backward = listing.stated.backward and has_gradients and listing.stated.grad_mode == "enable_grad"
    return Bound(_with_dynamic_sizes(case, listing).with_settings(backward=backward), frozenset(invented))


def _tensor(name: str, spec: Spec, values: Values, device: str) -> Tensor:
    def number(size: Size) -> int:
        value = evaluate(size, values)
        if value != int(value) or value < 0:
            raise BadLine(f"{name} would have a size or stride of {value}")
        return int(value)

    shape = tuple(map(number, spec.shape))
    stride = contiguous_strides(shape) if spec.stride is None else tuple(map(number, spec.stride))
    if len(stride) != len(shape):
        raise BadLine(f"{name} has {len(shape)} sizes and {len(stride)} strides")
    tensor = Tensor(
        shape, stride, spec.dtype, spec.device or device, Random(), number(spec.offset), storage=spec.storage
    )
    return replace(
        tensor,
        requires_grad=spec.requires_grad and tensor.floating,
        parameter=spec.parameter,
        conjugate=spec.conjugate,
        dynamic_dims=tuple(dim for dim, size in enumerate(spec.shape) if symbols_in(size) and shape[dim] > 1),
    )


def _holding(name: str, tensor: Tensor, data: Recorded | Literal) -> Tensor:
    tensor = replace(tensor, data=data)
    if tensor.stored < tensor.extent:
        raise BadLine(f"{name} needs {tensor.extent} elements, and its saved values are only {tensor.stored}")
    return tensor


def _symbol_behind(value: Symbolic, stated: Values) -> str | None:
    """Return the symbol that an input stands for.

    An old repro gives only the value, which identifies a symbol if no other has the same one.
    """
    same = [name for name, hint in stated.items() if hint == value.hint]
    return value.expression or (same[0] if len(same) == 1 else None)


def _hinted(value: Symbolic, stated: Values, values: Values) -> Any:
    return values.get(_symbol_behind(value, stated) or "", value.hint)


def _sizes_for_symbols(listing: Listing, stated: Values) -> dict[str, Build]:
    """Map each symbol that is a tensor's size to a `.size()` call on that tensor, which keeps the two tied."""
    readers: dict[Size | None, Build] = {}
    for name in sorted(listing.inputs, key=lambda name: name not in listing.graph.used):
        if isinstance(spec := listing.inputs[name], Spec):
            for dim, size in enumerate(spec.shape):
                if isinstance(size, str):
                    readers.setdefault(size, Build(".size", (Ref(name), dim)))
    symbols = {name: _symbol_behind(v, stated) for name, v in listing.inputs.items() if isinstance(v, Symbolic)}
    changed = {node.args[0].name for node in listing.graph.nodes if node.target in IN_PLACE}
    return {name: readers[symbol] for name, symbol in symbols.items() if symbol in readers and name not in changed}


def _with_dynamic_sizes(case: Case, listing: Listing) -> Case:
    values = (listing.inputs[name] for name in case.graph.inputs)
    has_free_number = any(isinstance(value, Symbolic) and value.expression for value in values)
    has_symbols = any(tensor.dynamic_dims for tensor in case.tensors().values())
    if case.settings.dynamic is False:
        return case.map_tensors(lambda _, tensor: replace(tensor, dynamic_dims=()))
    if not has_free_number:
        # With symbols the file says which sizes vary. tracing_mode="symbolic" alone says that all do.
        return case.with_settings(dynamic=None) if has_symbols and listing.stated.dynamic else case
    # Only dynamic=True makes a plain number symbolic, and then all else must be pinned.
    pinned = case.map_tensors(lambda _, t: replace(t, static=max(t.shape, default=0) > 1 and not t.parameter))
    return pinned.with_settings(dynamic=True)


def _main_device(listing: Listing) -> str:
    """Infer the device from all inputs and the ops' arguments, since annotations often leave it out."""
    named = [value.device for value in listing.inputs.values() if isinstance(value, Spec)]
    for node in listing.graph.all_nodes():
        named += [leaf.name for leaf in leaves((node.args, node.kwargs)) if isinstance(leaf, Device)]
        if any(word in node.op for word in ("cudnn", "efficient_attention")):
            named.append("cuda")
    return next((name for name in named if name and name != "cpu"), "cpu")
