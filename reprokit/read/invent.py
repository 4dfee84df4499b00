"""Invent valid values for the inputs that a file has none for."""

from __future__ import annotations

import itertools
import math
import operator
import random
import struct
from collections.abc import Iterator
from dataclasses import replace

from reprokit.model.case import Case
from reprokit.model.elements import FORMATS, MAX_READ, indices, offsets
from reprokit.model.tensors import MAX_LITERAL, Data, Filled, Literal, Random, Recorded, Tensor, itemsize
from reprokit.protocol.store import Store
from reprokit.read.needs import Need

# In order of preference. The later ones vary less, and overflow or leave a range less easily.
FLOAT_STYLES = ("normal", "scaled", "positive", "tiny")
INTEGER_STYLES = ("varied", "binary", "ones", "zeros")
_SMALL_INTEGERS = 8


def invented(case: Case, names: frozenset[str], needs: dict[str, Need], styles: tuple[str, str], store: Store) -> Case:
    chosen: dict[str, Data] = {}
    tensors = {name: tensor for name, tensor in case.tensors().items() if name in names}
    # Views of one storage get the same data, so the most demanding of them chooses.
    for name in sorted(tensors, key=lambda name: needs.get(name, Need()).high):
        tensor, need = tensors[name], needs.get(name, Need())
        if "mask" in name.lower() and not need.pattern and not tensor.floating:
            need = need & Need(0, 2)
        if (key := tensor.storage or name) not in chosen:
            patterned = _patterned(tensor, need, random.Random(f"{case.settings.seed} {name}"), store)
            chosen[key] = patterned or (
                _floats(tensor, need, styles[0]) if tensor.floating else _integers(tensor, need, styles[1])
            )
    return case.map_tensors(lambda name, t: replace(t, data=chosen[t.storage or name]) if name in names else t)


def _floats(tensor: Tensor, need: Need, style: str) -> Data:
    if "float8" in tensor.dtype or "complex" in tensor.dtype:
        return Random()
    if need.low > 0:
        return Random(need.low, min(need.high, need.low + 1))
    if need.low == 0 and need.high < math.inf and not need.pattern:  # cast to an index later
        return Random(0, max(need.high - 1, 0.5))
    # As a layer's weights are initialised, which keeps a deep stack of products in range.
    bound = float(f"{math.prod(tensor.shape[1:]) ** -0.5 if tensor.numel else 1:.1g}")
    return {
        "normal": Random(),
        "scaled": Random(-bound, bound),
        "positive": Random(0.1, 0.9),
        "tiny": Random(bound**2 / 10, bound**2),
    }[style]


def _integers(tensor: Tensor, need: Need, style: str) -> Data:
    if tensor.dtype == "bool":
        mixed = Literal(tuple(index % 3 != 1 for index in range(tensor.extent))) if not tensor.storage else None
        drawn = mixed if mixed and 0 < tensor.extent <= _SMALL_INTEGERS else Random(0, 2)  # chance may not mix a few
        return {"ones": Filled(True), "zeros": Filled(False)}.get(style, drawn)
    low = math.ceil(need.low) if need.low > 0 else 0
    high = need.high if need.high < math.inf else low + (3 if need.pattern == "few" else _SMALL_INTEGERS)
    high = min(math.ceil(high), 2 ** (8 * itemsize(tensor.dtype) - 1) - 1, low + 2 if style == "binary" else 2**62)
    if style in ("ones", "zeros") or high <= low + 1:
        return Filled(max(low, int(style == "ones" and high > 1)))
    if 1 < tensor.extent <= _SMALL_INTEGERS and not tensor.storage:
        return Literal(
            tuple(high - 1 - index * max((high - low) // 3, 1) % (high - low) for index in range(tensor.extent))
        )
    return Random(low, high)


def _patterned(tensor: Tensor, need: Need, chance: random.Random, store: Store) -> Data | None:
    if tensor.storage or tensor.dtype in ("bool", "bfloat16") or tensor.dtype not in FORMATS:
        return None
    if need.pattern in (None, "mask", "few") or not 0 < tensor.extent <= 4 * MAX_READ:
        return None
    values = list(_pattern(tensor, need, chance))
    return _holding(tensor, values, store) if len(values) == tensor.numel else None


def masks_among(case: Case, names: frozenset[str], needs: dict[str, Need]) -> list[str]:
    """Return the invented inputs that are masks, or from which the graph makes one."""
    return [
        name
        for name, tensor in case.tensors().items()
        if name in names and not (tensor.floating or tensor.storage) and 0 < tensor.extent <= 4 * MAX_READ
        if tensor.dtype == "bool" or needs.get(name, Need()).sought is not None
    ]


def likely_counts(case: Case, mask: str) -> list[int]:
    """Return the counts at which a mask, or its negation, would select as many elements as some input has rows."""
    others = sorted((t for name, t in case.tensors().items() if name != mask), key=lambda t: not t.dynamic_dims)
    sizes = [size for t in others for size in (*itertools.accumulate(t.shape, operator.mul), *t.shape)]
    total = case.tensors()[mask].numel
    return list(dict.fromkeys(count for size in sizes if 0 < size <= total for count in (size, total - size)))


def with_count(case: Case, mask: str, need: Need, count: int, store: Store) -> Case:
    """Return the case with exactly `count` of the mask's elements set."""
    tensor, chance = case.tensors()[mask], random.Random(f"{case.settings.seed} {mask}")
    sought = 1 if tensor.dtype == "bool" or need.sought is None else need.sought
    limit = 2 if tensor.dtype == "bool" else int(min(need.high, _SMALL_INTEGERS))
    rest = [value for value in range(limit) if value != sought] or [0]
    values: list[float] = [sought if index < count else rest[index % len(rest)] for index in range(tensor.numel)]
    chance.shuffle(values)
    data = _holding(tensor, values, store) or tensor.data
    return case.map_tensors(lambda name, other: replace(other, data=data) if name == mask else other)


def _holding(tensor: Tensor, values: list[float], store: Store) -> Data | None:
    """Return the data of a tensor with these elements, in row-major order."""
    kind = float if tensor.floating else bool if tensor.dtype == "bool" else int
    stored = [kind(0)] * tensor.extent
    for position, value in zip(offsets(tensor.shape, tensor.stride, tensor.offset), values, strict=True):
        stored[position] = kind(value)
    if len(stored) <= MAX_LITERAL:
        return Literal(tuple(stored))
    try:
        raw = struct.pack(f"<{len(stored)}{FORMATS[tensor.dtype]}", *stored)
    except (struct.error, OverflowError):
        return None
    return Recorded(store.put(raw), len(stored), min(stored), max(stored))


def _pattern(tensor: Tensor, need: Need, chance: random.Random) -> Iterator[float]:
    """Yield elements that follow the needed pattern, in row-major order."""
    shape, count = tensor.shape or (1,), tensor.numel
    if need.pattern == "offsets":
        closed = need.detail[0] and count > 1
        yield from (index * int(need.high) // (count - closed) for index in range(count))
    elif need.pattern == "counting":
        yield from (index % shape[-1] for index in range(count))
    elif need.pattern == "sorted":
        scale = 4 / shape[-1] if tensor.floating else 1
        yield from (round(index % shape[-1] * scale - 2 * tensor.floating, 6) for index in range(count))
    elif need.pattern == "positive definite" and len(shape) > 1:
        yield from (2 * shape[-1] if at[-1] == at[-2] else round(1 / (1 + at[-1] + at[-2]), 2) for at in indices(shape))
    elif need.pattern == "window" and len(shape) > 1 and len(need.detail[0]) == 2:
        (height, width), steps = need.detail[0], need.detail[1]
        for *_, row, column in indices(shape):
            yield min(row * steps[0], height - 1) * width + min(column * steps[-1], width - 1)
    elif need.pattern == "distinct" and need.low < need.high < math.inf:
        allowed = range(max(int(need.low), 0), int(need.high))
        order = chance.sample(allowed, min(count, len(allowed)))
        # Where there are too few for all to differ, those along any one dimension still do.
        yield from order if len(order) == count else (order[sum(at) % len(order)] for at in indices(shape))
