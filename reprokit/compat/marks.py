"""What a program has told Dynamo or torch.export about a tensor."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch.export import dynamic_shapes as shapes

from reprokit.compat.autograd import tangent_of
from reprokit.model.tensors import DUAL, EXPORT_DIM, Mark
from reprokit.render.expressions import quote

_EXPORT_DIMS = "export_dims"  # the attribute that a repro uses too


def marks_of(tensor: torch.Tensor) -> tuple[Mark, ...]:
    marks = [] if tangent_of(tensor) is None else [Mark(DUAL, None)]
    if not (held := vars(tensor)):
        return tuple(marks)
    for dim in sorted(held.get("_dynamo_unbacked_indices", ())):
        low, high = held.get("_dynamo_unbacked_bounds", {}).get(dim, (None, None))
        hint, shape_id = held.get("_dynamo_hint_overrides", {}).get(dim), held.get("_dynamo_shape_ids", {}).get(dim)
        arguments = _keywords(hint_override=hint, shape_id=shape_id, min=low, max=high)
        marks.append(Mark("decorators.mark_unbacked", dim, arguments))
    for dim in sorted(held.get("_dynamo_strict_unbacked_indices", ())):
        marks.append(Mark("decorators.mark_unbacked", dim, _keywords(strict=True)))
    for bounds in sorted(held.get("_dynamo_dynamic_range", ()), key=lambda bounds: bounds.dim):
        if arguments := _keywords(min=bounds.min, max=bounds.max):
            marks.append(Mark("mark_dynamic", bounds.dim, arguments))
    # Dynamo puts this mark on parameters itself.
    if (address := held.get("_dynamo_static_input_type")) and not isinstance(tensor, torch.nn.Parameter):
        marks.append(Mark("mark_static_address", None, _keywords(guard=address == "guarded")))
    marks += [Mark(EXPORT_DIM, dim, _spelled(size)) for dim, size in held.get(_EXPORT_DIMS, {}).items()]
    return tuple(marks)


def mark_export_dims(model: Any, args: Any, kwargs: Any, dynamic_shapes: Any) -> None:
    """Note on each example input the `Dim`s that it was exported with."""
    if hasattr(dynamic_shapes, "dynamic_shapes"):  # a collection, which knows its tensors
        dynamic_shapes = dynamic_shapes.dynamic_shapes(model, args, kwargs)
    inputs: Any = shapes._combine_args(model, args, kwargs)
    if isinstance(dynamic_shapes, tuple | list):
        inputs = type(dynamic_shapes)(inputs.values())

    def mark(path: Any, value: Any, sizes: Any) -> None:
        if isinstance(value, torch.Tensor) and sizes:
            by_dim = sizes.items() if isinstance(sizes, dict) else enumerate(sizes)
            vars(value)[_EXPORT_DIMS] = {dim: size for dim, size in by_dim if not isinstance(size, int | None)}

    shapes._tree_map_with_path(mark, inputs, dynamic_shapes, tree_name="inputs")


def _spelled(size: Any) -> str:
    if isinstance(size, shapes._DimHint):
        bounds = _keywords(min=size.min, max=size.max)
        return f"torch.export.Dim.{size.type.name}" + (f"({bounds})" if bounds else "")
    if isinstance(size, shapes._DerivedDim):
        return re.sub(rf"\b{size.root.__name__}\b", lambda _: _spelled(size.root), size.__name__)
    bounds = _keywords(min=size.min or None, max=size.max if isinstance(size.max, int) else None)
    return f"torch.export.Dim({', '.join(filter(None, [quote(size.__name__), bounds]))})"


def _keywords(**values: Any) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in values.items() if value is not None)
