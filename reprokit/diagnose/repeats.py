"""One more call with other values, and one with other sizes. They show what a compiler has baked in."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from reprokit.model.case import Case
from reprokit.model.classification import Classification
from reprokit.model.errors import Unsupported
from reprokit.model.graph import Graph
from reprokit.model.outcome import EAGER, Outcome, uses_dynamo
from reprokit.model.resize import Slot, resized
from reprokit.model.tensors import Data, Filled, Literal, Random, Recorded, Tensor
from reprokit.pool.client import Client
from reprokit.protocol.jobs import ScaleData

# A positive factor below 1 keeps signs, ranges, zeros, infinities and definiteness, so the inputs stay valid.
FACTOR = 0.75
REPEAT_NOTE = "it shows in a call that reprokit added, with other values or sizes than the target passed"
_MOST_SIZES = 3
_LARGEST_INPUTS = 2**28


def classify_with_repeats(
    client: Client, case: Case, eager: Outcome, classify: Callable[[Case], Classification]
) -> Classification:
    """The table's case keeps the added calls only if its verdict needs them."""
    compiles = any(map(uses_dynamo, client.options.selected(case.settings.backend)))
    if not compiles or eager.divergence or len(case.distinct_calls) > 1 or not isinstance(case.program, Graph):
        return classify(case)
    added = [
        next(filter(lambda other: _runs(client, other), others), None)
        for others in (_new_values(client, case), _new_sizes(client, case))
    ]
    longer = replace(case, calls=(*case.calls, *(other.calls[0] for other in added if other)))
    table = classify(longer)
    if table.case is not longer:
        return table
    if not table.verdict or table.verdict.call < len(case.calls):
        return replace(table, case=case)
    return replace(table, case=replace(longer, calls=longer.calls[: table.verdict.call + 1]))


def _runs(client: Client, case: Case) -> bool:
    try:
        return not client.run(case, EAGER).divergence
    except Unsupported:
        return False


def _new_values(client: Client, case: Case) -> Iterator[Case]:
    """Parameters stay, since a compiler may be told to freeze them. So do integers, which other values may not fit."""
    last = replace(case, calls=case.calls[-1:])
    tensors = last.tensors().values()
    fixed = {tensor.storage for tensor in tensors if tensor.parameter or "float" not in tensor.dtype} - {None}
    varied = [
        t for t in tensors if "float" in t.dtype and "float8" not in t.dtype and not (t.parameter or t.storage in fixed)
    ]
    recorded = list({(t.data, t.dtype) for t in varied if isinstance(t.data, Recorded)})
    scaled = client.job(ScaleData(client.store, recorded, FACTOR)) if recorded else []
    new: dict[tuple[Data, str], Data] = dict(zip(recorded, scaled, strict=True))
    ids = set(map(id, varied))
    new.update({key: uneven for key in recorded if (uneven := _uneven(key[0]))})
    other = last.map_tensors(
        lambda _, t: replace(t, data=new.get((t.data, t.dtype)) or _scaled(t.data)) if id(t) in ids else t
    )
    if other.digest != last.digest:
        yield other


def _uneven(data: Data) -> Data | None:
    """Equal elements, as those of `torch.ones`, hide wrong weights and indices, so they give way to different ones."""
    if isinstance(data, Recorded) and data.numel > 1 and data.low == data.high != 0:
        return Random(*sorted((data.low / 2, data.low)))
    return None


def _scaled(data: Data) -> Data:
    if isinstance(data, Literal):
        return Literal(tuple(value * FACTOR for value in data.values))
    if isinstance(data, Filled):
        return Filled(data.value * FACTOR)
    if isinstance(data, Random) and data.low is not None and data.high is not None:
        return Random(data.low, data.low + (data.high - data.low) * FACTOR)
    return Random(-1.0, 1.0)


def _new_sizes(client: Client, case: Case) -> Iterator[Case]:
    """Equal sizes change together, as Dynamo assumes. They get smaller, so that recorded values still fill them."""
    last = replace(case, calls=case.calls[-1:])
    has_fixed_sizes = case.launches_kernels or any(node.subgraphs for node in case.graph.nodes)
    if has_fixed_sizes or case.measure()["input_bytes"] > _LARGEST_INPUTS:
        return
    slots = [Slot(t.shape[dim], label, dim) for label, t in last.tensors().items() for dim in _varying(t, case)]
    sizes = list(dict.fromkeys(slot.value for slot in slots))[:_MOST_SIZES]
    for chosen in dict.fromkeys([tuple(sizes), *((size,) for size in sizes)] if sizes else ()):
        yield resized(last, {slot: slot.value - 1 for slot in slots if slot.value in chosen}, client.store)


def _varying(tensor: Tensor, case: Case) -> list[int]:
    if tensor.marks:  # a size may have bounds, or be tied to another
        return []
    everything = case.settings.dynamic and not (tensor.static or tensor.parameter)
    return [dim for dim, size in enumerate(tensor.shape) if size > 2 and (everything or dim in tensor.dynamic_dims)]
