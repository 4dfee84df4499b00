"""Look at the arguments and results of a live call."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import enum
import io
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from reprokit import compat
from reprokit.compat.static import contents, is_a, namespace, slots
from reprokit.model.case import Settings
from reprokit.model.observation import Observation, RngState
from reprokit.recorder.values.snapshot import LARGE_TENSOR, dtype_name, unsupported_kind
from reprokit.recorder.values.subclasses import inner_tensors, is_traceable
from reprokit.render.expressions import quote

TANGENT = "torch.autograd.forward_ad.unpack_dual({}).tangent"

_MAX_DEPTH = 8
_MOST_ITEMS = 64
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.MethodType, enum.Enum, torch.Tensor)


def walk(path: str, value: Any, parents: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """A value and all that it holds, parents first, each with the expression that reaches it."""
    yield path, value
    if len(parents) < _MAX_DEPTH and id(value) not in parents:
        for step, child in _children(value):
            inner = walk(path + step, child, (*parents, id(value)))
            # What else a private attribute holds is compared as Python's state, where it may be bookkeeping.
            yield from (each for each in inner if is_a(each[1], torch.Tensor)) if step.startswith("._") else inner


def _children(value: Any) -> Iterator[tuple[str, Any]]:
    if is_a(value, torch.nn.Module):
        for getter, are_buffers in (("get_parameter", False), ("get_buffer", True)):
            named = compat.modules.named_tensors(value, are_buffers)
            yield from ((f".{getter}({quote(name)})", tensor) for name, tensor in named)
    elif is_a(value, tuple | list):
        yield from ((f"[{index}]", item) for index, item in enumerate(contents(value)))
    elif is_a(value, dict):
        yield from ((f"[{key!r}]", item) for key, item in contents(value).items() if type(key) in (str, int))
    elif dataclasses.is_dataclass(type(value)):
        held = {**slots(value), **namespace(value)}
        yield from ((f".{field.name}", held.get(field.name)) for field in dataclasses.fields(type(value)))
    elif not is_a(value, _OPAQUE):
        # Other objects, such as caches, count for their tensors only.
        attributes = namespace(value).items()
        yield from ((f".{name}", item) for name, item in attributes if is_a(item, (torch.Tensor, list, tuple)))


def tensors_in(path: str, value: Any) -> dict[str, torch.Tensor]:
    return {path: item for path, item in walk(path, value) if is_a(item, torch.Tensor)}


def _generators() -> list[torch.Generator]:
    return [torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())]


def rng_state() -> RngState:
    with compat.modes.unobserved():
        states = [generator.get_state() for generator in _generators()]
        return tuple(ctypes.string_at(state.data_ptr(), state.nbytes) for state in states)


def restore_rng(states: RngState) -> None:
    with compat.modes.unobserved():
        for generator, state in zip(_generators(), states, strict=False):
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def with_current_modes(settings: Settings) -> Settings:
    grad_mode = "enable_grad" if torch.is_grad_enabled() else "no_grad"
    autocast = tuple(
        (device, dtype_name(torch.get_autocast_dtype(device)))
        for device in ("cpu", "cuda")
        if torch.is_autocast_enabled(device)
    )
    return dataclasses.replace(
        settings, grad_mode="inference_mode" if torch.is_inference_mode_enabled() else grad_mode, autocast=autocast
    )


def observe(
    args: Any,
    outputs: Any,
    rng_before: RngState,
    keep_input: Callable[[torch.Tensor], Any] = torch.Tensor.detach,
    keep_output: Callable[[torch.Tensor], Any] = lambda tensor: tensor.detach().clone(),  # CUDA graphs reuse theirs
) -> Observation:
    """Describe a call that has just returned. An input for which `keep_input` returns None is left out."""
    seen = Observation(rng_before=rng_before, rng_after=rng_state())
    owners: dict[tuple[Any, int], str] = {}

    def note_storage(path: str, tensor: torch.Tensor) -> None:
        if tensor.numel():
            seen.aliases[path] = owners.setdefault((tensor.device, tensor.untyped_storage().data_ptr()), path)

    with compat.modes.unobserved():
        for path, value in walk("args", args):
            if is_a(value, torch.Tensor) and not unsupported_kind(value):
                seen.input_form[f"{path}.shape"] = tuple(value.shape)
                if (kept := keep_input(value)) is not None:
                    seen.inputs[path] = kept
                note_storage(path, value)
            elif is_traceable(value):
                kept_parts = {at: keep_input(inner) for at, inner in _plain_parts(path, value).items()}
                seen.inputs.update({at: kept for at, kept in kept_parts.items() if kept is not None})
            elif _is_numeric_array(value) and value.nbytes < LARGE_TENSOR:
                seen.inputs[f"torch.tensor({path}.copy())"] = keep_output(torch.tensor(value.copy(), device="cpu"))
            elif is_a(value, (list, dict)):
                seen.input_form[f"len({path})"] = len(contents(value))
        for path, value in walk("outputs", outputs):
            describe_output(seen, path, value)
            if is_a(value, torch.Tensor) and not unsupported_kind(value):
                seen.outputs[path] = keep_output(value)
                note_storage(path, value)
                if (tangent := compat.autograd.tangent_of(value)) is not None:
                    seen.outputs[TANGENT.format(path)] = keep_output(tangent)
                if compat.autograd.has_dual_level():
                    seen.form[f"{TANGENT.format(path)} is None"] = tangent is None
            elif is_traceable(value):
                for at, inner in _plain_parts(path, value).items():
                    seen.form.update({f"{at}.shape": tuple(inner.shape), f"{at}.dtype": str(inner.dtype)})
                    seen.outputs[at] = keep_output(inner)
            elif _is_numeric_array(value):
                seen.form.update({f"{path}.shape": value.shape, f"str({path}.dtype)": str(value.dtype)})
                seen.outputs[f"torch.tensor({path}.copy())"] = keep_output(torch.tensor(value.copy(), device="cpu"))
            elif is_a(value, torch.Tensor) and value.layout != torch.strided and not value.is_nested:
                seen.outputs[f"{path}.to_dense()"] = keep_output(value.detach().to_dense())
            elif type(value) in (float, complex):
                seen.outputs[f"torch.tensor({path})"] = keep_output(torch.tensor(value, device="cpu"))
    return seen


def _plain_parts(path: str, tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """Return the inner tensors that hold values. A jagged tensor caches its lengths in the sizes of empty ones."""
    return {at: part for at, part in inner_tensors(tensor, path).items() if not unsupported_kind(part) and part.numel()}


def _is_numeric_array(value: Any) -> bool:
    return type(value).__module__ == "numpy" and getattr(getattr(value, "dtype", None), "char", "S") in "?bBhilqefdFD"


def describe_output(seen: Observation, path: str, value: Any) -> None:
    seen.form[f"torch.is_tensor({path})"] = is_a(value, torch.Tensor)
    if not is_a(value, torch.Tensor):
        if _is_iterator(value):  # Dynamo makes one of another class
            seen.form[f'hasattr({path}, "__next__")'] = True
        else:
            seen.form[f"type({path}).__name__"] = type(value).__name__
            seen.form[f'hasattr({path}, "__next__")'] = False
        if is_a(value, (tuple, list, dict)):
            seen.form[f"len({path})"] = len(contents(value))
        # The `__str__` of any other key is the program's code.
        if is_a(value, dict) and all(map(_is_plain_key, contents(value))):
            seen.form[f"sorted(map(str, {path}))"] = sorted(map(str, contents(value)))
        if type(value) in (bool, int, str):
            seen.scalars[path] = value
    elif not value.is_nested:
        if compat.distributed.is_dtensor(value):
            seen.form[f"str({path}.placements)"] = str(value.placements)
        seen.form.update({f"{path}.shape": tuple(value.shape), f"{path}.dtype": str(value.dtype)})
        seen.form[f"{path}.device"] = str(value.device)
        seen.layout.update({f"{path}.stride({dim})": step for dim, step in significant_strides(value).items()})
        seen.layout[f"{path}.requires_grad"] = value.requires_grad


def _is_iterator(value: Any) -> bool:
    return hasattr(type(value), "__next__") and not is_a(value, io.IOBase)


def observe_iterators(seen: Observation, outputs: Any) -> None:
    """Add the first items of the iterators among the results. That uses them up, so only a replay may."""
    for path, value in list(walk("outputs", outputs)):
        if _is_iterator(value):
            items: list[Any] = []
            with contextlib.suppress(Exception):  # which leaves it shorter
                items.extend(itertools.islice(value, _MOST_ITEMS))
            inner, spelled = observe([], items, ()), f"list(itertools.islice({path}, {_MOST_ITEMS}))"
            for name in ("form", "scalars", "outputs"):
                getattr(seen, name).update(
                    {at.replace("outputs", spelled, 1): v for at, v in getattr(inner, name).items()}
                )


def _is_plain_key(key: Any) -> bool:
    return all(map(_is_plain_key, key)) if type(key) is tuple else type(key) in (str, int, float, bool, type(None))


def significant_strides(tensor: torch.Tensor) -> dict[int, int]:
    if tensor.layout != torch.strided or not tensor.numel() or is_traceable(tensor):
        return {}
    return {dim: tensor.stride(dim) for dim, size in enumerate(tensor.shape) if size > 1}


def observe_gradients(seen: Observation, tensors: dict[str, Any]) -> None:
    observed = set()
    for path, tensor in tensors.items():
        if torch.is_tensor(tensor) and (tensor.retains_grad or (tensor.requires_grad and tensor.is_leaf)):
            if id(tensor) in observed:
                continue
            observed.add(id(tensor))
            seen.backward_is_seen |= tensor.retains_grad
            gradient = tensor.grad
            if gradient is None:
                seen.gradients[f"{path}.grad"] = None
            elif is_traceable(gradient):
                seen.gradients.update(_plain_parts(f"{path}.grad", gradient.detach()))
            else:
                sparse = gradient.layout != torch.strided
                seen.gradients[f"{path}.grad" + (".to_dense()" if sparse else "")] = gradient.to_dense().detach()
