"""The inputs of one call as the lines of `make_args`."""

from __future__ import annotations

from typing import Any

from reprokit.model.case import Call
from reprokit.model.graph import Code, Namer, Subclass, leaves
from reprokit.model.tensors import DUAL, EXPORT_DIM, Filled, Literal, Random, Recorded, Shape, Tensor
from reprokit.render.expressions import Expressions, quote
from reprokit.render.forward import RESERVED

_spell = Expressions()


def spell_call(names: list[str], call: Call) -> list[str]:
    return _CallSpeller(names, call).lines


class _CallSpeller:
    def __init__(self, names: list[str], call: Call) -> None:
        self.lines: list[str] = []
        self._namer = Namer({*RESERVED, *names})
        self._buffers: dict[str, str] = {}
        self._objects: dict[str, str] = {}
        self._stored: dict[str | None, int] = {}
        self._finishing: list[str] = []
        for tensor in (leaf for leaf in leaves(call) if isinstance(leaf, Tensor)):
            self._stored[tensor.storage] = max(self._stored.get(tensor.storage, 0), tensor.stored)
        nested = Expressions(lambda tensor: self._tensor(self._namer.fresh("tensor"), tensor))
        values = []
        for name, value in zip(names, call, strict=True):
            values.append(self._tensor(name, value) if isinstance(value, Tensor) else nested.value(value))
            if isinstance(value, Subclass):
                self.lines.append(f"{name} = {values.pop()}")
                values.append(name)
        self.lines += [*self._finishing, f"return [{', '.join(values)}]"]

    def _tensor(self, name: str, tensor: Tensor) -> str:
        if tensor.identity and self._objects.setdefault(tensor.identity, name) != name:
            return self._objects[tensor.identity]
        text = self._view(tensor) + (".conj()" if tensor.conjugate else "")
        if tensor.planted:
            self.lines.append(f"{name} = {text}")
            for index, value in tensor.planted:
                self.lines.append(f"{name}[{_spell.arguments(index) or '()'}] = {_spell.value(value)}")
            text = name
        if tensor.parameter:
            text = f"torch.nn.Parameter({text}{'' if tensor.requires_grad else ', requires_grad=False'})"
        elif tensor.requires_grad:
            text += ".requires_grad_()" + ("" if tensor.leaf else ".clone()")
        if text != name:
            self.lines.append(f"{name} = {text}")
        self._finishing += _marking(name, tensor)
        return name

    def _view(self, tensor: Tensor) -> str:
        if tensor.storage:
            if tensor.storage not in self._buffers:
                self._buffers[tensor.storage] = buffer = self._namer.fresh("shared")
                self.lines.append(f"{buffer} = {_dense(tensor, (self._stored[tensor.storage],))}")
            buffer = self._buffers[tensor.storage]
        elif tensor.data == Random() and not tensor.offset and "float" in tensor.dtype:
            return _spell.call("rand_strided", (tensor.shape, tensor.stride), _placement(tensor, "float32"))
        elif tensor.contiguous and tensor.stored == tensor.numel:
            return _dense(tensor, tensor.shape)
        else:
            buffer = _dense(tensor, (tensor.stored,))
        geometry = (tensor.shape, tensor.stride, *([tensor.offset] if tensor.offset else []))
        return _spell.call(f"{buffer}.as_strided", geometry)


def _marking(name: str, tensor: Tensor) -> list[str]:
    """Spell what Dynamo and torch.export are told about a tensor."""
    for_dynamo = [mark for mark in tensor.marks if mark.function not in (EXPORT_DIM, DUAL)]
    lines, marked = [], {mark.dim for mark in for_dynamo}
    if tensor.is_dual:
        lines.append(f"{name} = torch.autograd.forward_ad.make_dual({name}, torch.randn_like({name}))")
    for mark in for_dynamo:
        arguments = [name, "" if mark.dim is None else str(mark.dim), mark.arguments]
        lines.append(f"torch._dynamo.{mark.function}({', '.join(filter(None, arguments))})")
    if dims := [f"{mark.dim}: {mark.arguments}" for mark in tensor.marks if mark.function == EXPORT_DIM]:
        lines.append(f"{name}.export_dims = {{{', '.join(dims)}}}")
    lines += [f"torch._dynamo.maybe_mark_dynamic({name}, {dim})" for dim in tensor.dynamic_dims if dim not in marked]
    fixed = [dim for dim in range(len(tensor.shape)) if dim not in tensor.dynamic_dims and dim not in marked]
    if tensor.static and fixed:
        which = f", {fixed}" if len(fixed) < len(tensor.shape) else ""
        lines.append(f"torch._dynamo.mark_static({name}{which})")
    return lines


def _dense(tensor: Tensor, shape: Shape) -> str:
    """A new contiguous tensor of this shape that holds the data."""
    data = tensor.data
    if isinstance(data, Recorded):
        return f"DATA[{quote(data_name(tensor))}].view({_spell.value(shape)}).to({quote(tensor.device)}, copy=True)"
    if isinstance(data, Literal):
        if not data.values:
            return _spell.call("torch.empty", (shape,), _placement(tensor))
        return _spell.call("torch.tensor", (_nest(list(data.values), shape),), _placement(tensor))
    if isinstance(data, Filled):
        return _spell.call("torch.full", (shape, data.value), _placement(tensor))
    if data.low is None or data.high is None:
        return _spell.call("torch.randn", (shape,), _placement(tensor))
    if tensor.floating:
        return _spell.call(
            _spell.call("torch.empty", (shape,), _placement(tensor)) + ".uniform_", (data.low, data.high)
        )
    return _spell.call("torch.randint", (data.low, data.high, shape), _placement(tensor, "int64"))


def data_name(tensor: Tensor) -> str:
    """The name in inputs.pt. The same bytes can be there as several dtypes."""
    assert isinstance(tensor.data, Recorded)
    return f"{tensor.data.key}.{tensor.dtype}"


def _placement(tensor: Tensor, default_dtype: str | None = None) -> dict[str, Any]:
    kwargs: dict[str, Any] = {} if tensor.dtype == default_dtype else {"dtype": Code(f"torch.{tensor.dtype}")}
    return kwargs if tensor.device == "cpu" else {**kwargs, "device": tensor.device}


def _nest(values: list[Any], shape: Shape) -> Any:
    if not shape:
        return values[0]
    step = len(values) // shape[0]
    return [_nest(values[start : start + step], shape[1:]) for start in range(0, len(values), step)]
