"""Passes that replace recorded data: seeded random values, then a few planted ones, then literals."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from reprokit.minify.chunks import chunks
from reprokit.minify.edit import Context, Edit
from reprokit.model.case import SHORT_LITERAL, Case
from reprokit.model.elements import elements, indices, offsets, shortest, stored_values
from reprokit.model.tensors import MAX_LITERAL, Data, Filled, Literal, Random, Recorded, Scalar, Tensor, itemsize
from reprokit.protocol.store import Store

_MAX_PLANTED = 8
_TOPIC = "the recorded values"

Change = Callable[[Tensor], Tensor | None]


def changing(case: Case, labels: set[str], change: Change) -> Case | None:
    """Change these tensors in every call. Others on the same storage must follow, as they show the same data."""
    storages = {tensor.storage for label, tensor in case.all_tensors() if label in labels and tensor.storage}
    changed = case.map_tensors(lambda label, t: (change(t) or t) if label in labels or t.storage in storages else t)
    return changed if changed.digest != case.digest else None


def _range_of(tensor: Tensor) -> tuple[float, float]:
    if isinstance(tensor.data, Recorded):
        return tensor.data.low, tensor.data.high
    assert isinstance(tensor.data, Literal)
    finite = [value for value in tensor.data.values if not isinstance(value, complex) and math.isfinite(value)]
    return min(finite, default=0), max(finite, default=0)


def _random_like(tensor: Tensor) -> Data:
    if tensor.floating:
        return Random()
    if tensor.dtype == "bool":
        return Random(0, 2)
    low, high = map(int, _range_of(tensor))
    # Zero is special too often to be left to chance. Where it matters, it gets planted.
    low = 1 if low == 0 < high else low
    return Filled(low) if low == high else Random(low, min(high + 1, 2**63 - 1))


def _in_range(tensor: Tensor) -> Tensor | None:
    low, high = _range_of(tensor)
    if "float" not in tensor.dtype or "float8" in tensor.dtype or not math.isfinite(high - low) or high - low > 1e37:
        return None
    low, high = (float(shortest(float(bound), tensor.dtype)) for bound in (low, high))  # type: ignore[arg-type]
    digits = next(
        d
        for d in range(1, 18)
        if low == high or abs(float(f"{low:.{d}g}") - low) + abs(float(f"{high:.{d}g}") - high) <= (high - low) / 4
    )
    return replace(
        tensor, data=Filled(low) if low == high else Random(*(float(f"{x:.{digits}g}") for x in (low, high)))
    )


def _explicit(case: Case) -> dict[str, Tensor]:
    return {label: tensor for label, tensor in case.all_tensors() if isinstance(tensor.data, Recorded | Literal)}


def randomise(case: Case, context: Context) -> Iterator[Edit]:
    def random(tensor: Tensor) -> Tensor:
        return replace(tensor, data=_random_like(tensor)) if isinstance(tensor.data, Recorded | Literal) else tensor

    explicit = _explicit(case)
    labels = list(explicit)
    for chunk in chunks("values", len(labels), context.accepted, longest=len(labels)):
        chosen = chunk.of(labels)
        needs = _needs(chosen[0], explicit[chosen[0]], context.probes.store) if chunk.length == 1 else None
        build = partial(changing, case, set(chosen), random)
        yield Edit(("random", *chosen), build, _TOPIC, needs, reseed=True, chunk=chunk)
    for label, tensor in case.all_tensors():
        if (
            tensor.floating
            and not isinstance(tensor.data, Recorded | Literal)
            and (tensor.planted or tensor.data != Random())
        ):
            plain = partial(replace, data=Random(), planted=())
            yield Edit(
                ("normal", label),
                partial(changing, case, {label}, plain),
                _TOPIC,
                _needs(label, tensor, context.probes.store),
                reseed=True,
            )


def _needs(label: str, tensor: Tensor, store: Store) -> str:
    values = [value for _, value in tensor.planted] or (elements(tensor, store) if tensor.numel == 1 else None)
    if isinstance(tensor.data, Filled) and not values:
        values = [tensor.data.value]
    if values:
        return f"{' and '.join(dict.fromkeys(repr(shortest(value, tensor.dtype)) for value in values))} in {{{label}}}"
    if isinstance(tensor.data, Random) and tensor.data.low is not None:
        return f"{{{label}}} between {tensor.data.low:g} and {tensor.data.high:g}"
    return f"the values of {{{label}}}"


def plant(case: Case, context: Context) -> Iterator[Edit]:
    """Keep only the few elements that stand out, among random ones."""
    store = context.probes.store
    for label, tensor in _explicit(case).items():
        if tensor.stored > SHORT_LITERAL and not tensor.storage:
            for name in ("special", "extreme"):
                for among in ("random", "ones"):
                    build = partial(changing, case, {label}, partial(_planted, store, name, among))
                    yield Edit(("plant", label, name, among), build, reseed=among == "random")
        if tensor.stored > SHORT_LITERAL:
            yield Edit(("range", label), partial(changing, case, {label}, _in_range), reseed=True)
    for label, tensor in case.all_tensors():
        for index, _ in tensor.planted:

            def unplanted(tensor: Tensor, index: object = index) -> Tensor:
                return replace(tensor, planted=tuple(entry for entry in tensor.planted if entry[0] != index))

            needs = _needs(label, replace(tensor, planted=tuple(e for e in tensor.planted if e[0] == index)), store)
            yield Edit(("unplant", label, index), partial(changing, case, {label}, unplanted), needs=needs, reseed=True)


def _kind_of(value: Scalar) -> str | None:
    return repr(value) if value == 0 or value != value or abs(value) == math.inf else None


def _planted(store: Store, which: str, among: str, tensor: Tensor) -> Tensor | None:
    values = elements(tensor, store)
    if not values or isinstance(values[0], complex):
        return None
    if which == "special":  # the first NaN, the first -0.0, and so on
        chosen = {
            _kind_of(value): position for position, value in reversed(list(enumerate(values))) if _kind_of(value)
        }.values()
    else:
        finite = [position for position, value in enumerate(values) if math.isfinite(abs(value))]
        chosen = {pick(finite, key=lambda position: values[position].real): 0 for pick in (min, max) if finite}.keys()  # type: ignore[assignment]
    if not chosen:
        return None
    all_indices = indices(tensor.shape)
    planted = tuple((all_indices[position], shortest(values[position], tensor.dtype)) for position in sorted(chosen))
    background = Filled(1) if among == "ones" else _random_like(tensor)
    return replace(tensor, data=background, planted=planted[:_MAX_PLANTED])


def write_literals(case: Case, context: Context) -> Iterator[Edit]:
    store = context.probes.store

    def literal(tensor: Tensor) -> Tensor | None:
        if tensor.planted and tensor.numel == tensor.extent == len(tensor.planted) and tensor.contiguous:
            return replace(tensor, data=Literal(tuple(value for _, value in sorted(tensor.planted))), planted=())
        values = stored_values(tensor, store) if tensor.stored <= MAX_LITERAL else None
        return (
            None if values is None else replace(tensor, data=Literal(tuple(shortest(v, tensor.dtype) for v in values)))
        )

    yield Edit("literals", partial(changing, case, {label for label, _ in case.all_tensors()}, literal))
    for label, tensor in _explicit(case).items():
        if isinstance(tensor.data, Literal) and "float" in tensor.dtype:
            for digits in (1, 3):
                yield Edit(("round", label, digits), partial(changing, case, {label}, partial(_rounded, digits)))


def _rounded(digits: int, tensor: Tensor) -> Tensor | None:
    if not isinstance(tensor.data, Literal):
        return None
    return replace(tensor, data=Literal(tuple(float(f"{value:.{digits}g}") for value in tensor.data.values)))


def blank_halves(case: Case, context: Context) -> Iterator[Edit]:
    """Zero half of a recorded tensor, to bisect for the elements that matter in data that resists other passes."""
    store = context.probes.store
    for label, tensor in _explicit(case).items():
        if isinstance(tensor.data, Recorded) and tensor.stored > MAX_LITERAL and not tensor.storage:
            start, end = tensor.data.kept or (0, tensor.stored)
            middle = (start + end) // 2
            for half in ((start, middle), (middle, end)):
                yield Edit(
                    ("blank", label, half), partial(changing, case, {label}, partial(_keeping_only, store, half))
                )


def _keeping_only(store: Store, kept: tuple[int, int], tensor: Tensor) -> Tensor | None:
    """Zero the storage outside a range. Once the range is short, its values are planted among zeros."""
    if not isinstance(tensor.data, Recorded):
        return None
    (start, end), size = kept, itemsize(tensor.dtype)
    if end - start <= _MAX_PLANTED and (values := stored_values(tensor, store)):
        places = zip(indices(tensor.shape), offsets(tensor.shape, tensor.stride, tensor.offset), strict=True)
        planted = {at: (index, shortest(values[at], tensor.dtype)) for index, at in places if start <= at < end}
        return replace(tensor, data=Filled(0), planted=tuple(planted.values()))
    raw = store.get(tensor.data.key)
    raw = bytes(start * size) + raw[start * size : end * size] + bytes(max(len(raw) - end * size, 0))
    return replace(tensor, data=replace(tensor.data, key=store.put(raw), kept=kept))
