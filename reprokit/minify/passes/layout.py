"""Passes that make tensors ordinary: contiguous, unshared, without offset or gradient, and float32."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from reprokit.minify.edit import Context, Edit
from reprokit.model.case import Case
from reprokit.model.elements import rearranged
from reprokit.model.tensors import HALF_TYPES, Filled, Literal, Random, Recorded, Tensor, contiguous_strides
from reprokit.protocol.store import Store


@dataclass(frozen=True)
class _Oddity:
    topic: str
    needs: Callable[[Tensor], str]  # with {} for the tensor's name
    has: Callable[[Tensor], bool]
    remove: Callable[[Tensor, Store], Tensor]


def _unshared(tensor: Tensor, store: Store) -> Tensor:
    return replace(tensor, storage=None, identity=None)


def _compact(tensor: Tensor, store: Store, offset: int = 0) -> Tensor:
    return rearranged(tensor, store, tensor.shape, tensor.stride, offset)


def _contiguous(tensor: Tensor, store: Store) -> Tensor:
    return rearranged(tensor, store, tensor.shape, contiguous_strides(tensor.shape), tensor.offset)


def as_float32(tensor: Tensor, store: Store | None = None) -> Tensor:
    data = tensor.data
    if isinstance(data, Literal):
        data = Literal(tuple(float(value.real) for value in data.values))
    elif not tensor.floating:
        data = Filled(float(data.value.real)) if isinstance(data, Filled) else Random()
    return replace(tensor, dtype="float32", data=data, conjugate=False)


def _is_strided(tensor: Tensor) -> bool:
    plain = contiguous_strides(tensor.shape)
    return any(size > 1 and step != usual for size, step, usual in zip(tensor.shape, tensor.stride, plain, strict=True))


_ODDITIES = (
    _Oddity("shared storage", lambda t: "{} in shared storage", lambda t: bool(t.storage), _unshared),
    _Oddity(
        "strides", lambda t: f"strides {t.stride} for {{}}", lambda t: _is_strided(t) and not t.storage, _contiguous
    ),
    _Oddity(
        "",
        lambda t: f"strides {t.stride} for {{}}",
        lambda t: not (t.contiguous or t.storage or _is_strided(t)),
        _contiguous,
    ),
    _Oddity("storage offsets", lambda t: "a storage offset for {}", lambda t: t.offset > 0 and not t.storage, _compact),
    _Oddity(
        "", lambda t: "", lambda t: t.stored > t.extent and not t.storage, lambda t, store: _compact(t, store, t.offset)
    ),
    _Oddity("", lambda t: "{} as a Parameter", lambda t: t.parameter, lambda t, _: replace(t, parameter=False)),
    _Oddity(
        "requires_grad",
        lambda t: "requires_grad on {}",
        lambda t: t.requires_grad,
        lambda t, _: replace(t, requires_grad=False, leaf=True),
    ),
    _Oddity("", lambda t: "{} not to be a leaf", lambda t: not t.leaf, lambda t, _: replace(t, leaf=True)),
    _Oddity(
        "the conjugate bit",
        lambda t: "the conjugate bit on {}",
        lambda t: t.conjugate,
        lambda t, _: replace(t, conjugate=False),
    ),
    _Oddity(
        "dynamic shapes",
        lambda t: "dynamic sizes for {}",
        lambda t: bool(t.dynamic_dims),
        lambda t, _: replace(t, dynamic_dims=()),
    ),
    _Oddity(
        "",
        lambda t: f"{t.marks[0].function.rpartition('.')[2]} on {{}}",
        lambda t: bool(t.marks),
        lambda t, _: replace(t, marks=()),
    ),
    _Oddity("", lambda t: "static sizes for {}", lambda t: t.static, lambda t, _: replace(t, static=False)),
)


def _edits(case: Case, store: Store, number: int, oddity: _Oddity) -> Iterator[Edit]:
    """All tensors at once, since that usually works, and then one at a time."""

    def removed(labels: tuple[str, ...]) -> Case:
        return case.map_tensors(lambda label, t: oddity.remove(t, store) if label in labels and oddity.has(t) else t)

    having = {label: tensor for label, tensor in case.all_tensors() if oddity.has(tensor)}
    if len(having) > 1:
        yield Edit((number, *having), partial(removed, tuple(having)), oddity.topic, oddity.topic)
    for label, tensor in having.items():
        needs = oddity.needs(tensor).replace("{}", f"{{{label}}}")
        yield Edit((number, label), partial(removed, (label,)), oddity.topic if len(having) == 1 else None, needs)


def simplify_layouts(case: Case, context: Context) -> Iterator[Edit]:
    for number, oddity in enumerate(_ODDITIES):
        yield from _edits(case, context.probes.store, number, oddity)


def simplify_dtypes(case: Case, context: Context) -> Iterator[Edit]:
    used = {tensor.dtype for _, tensor in case.all_tensors()}
    if halves := " and ".join(dtype for dtype in HALF_TYPES if dtype in used):
        yield Edit(halves, partial(context.probes.in_float32, case), halves, halves)
    dtypes = dict.fromkeys(tensor.dtype for _, tensor in case.all_tensors() if tensor.dtype != "float32")
    for number, dtype in enumerate(dtypes):

        def has(tensor: Tensor, dtype: str = dtype) -> bool:
            return tensor.dtype == dtype and not isinstance(tensor.data, Recorded) and not tensor.storage

        oddity = _Oddity(dtype, lambda t: t.dtype, has, as_float32)
        for edit in _edits(case, context.probes.store, number, oddity):
            yield replace(edit, key=(dtype, edit.key))
