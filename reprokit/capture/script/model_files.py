"""Call the model of a file that compiles nothing itself."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from reprokit import compat
from reprokit.model.errors import CannotTest
from reprokit.protocol.environment import why_compiler_is_off
from reprokit.protocol.inbox import Script
from reprokit.protocol.jobs import CaptureSetup
from reprokit.recorder import startup
from reprokit.recorder.values.observe import tensors_in

Compiler = Callable[[Any], Any]
_MODEL_FILES = (
    "Call torch.compile in it, define `model` and `inputs`, or name a function that returns both: file.py:factory."
)


def driver(script: Script, setup: CaptureSetup, names: dict[str, Any]) -> Callable[[Compiler], Any] | None:
    """Return the call to make for a file that makes no compiled call itself, if it has a model."""
    if script.factory:
        factory = names.get(script.factory)
        return (lambda compiler: _call(compiler, *_model_and_inputs(script, factory()))) if callable(factory) else None
    if setup.repro and {"run", "Repro"} <= names.keys():
        return lambda compiler: names["run"](compiler(names["Repro"]()))
    if script.is_generated and callable(names.get("mod")):
        return lambda compiler: _call(compiler, names["mod"], _generated_inputs(setup.cwd / script.name, names))
    inputs = next((names[key] for key in ("inputs", "args") if _are_inputs(names.get(key))), None)
    if callable(names.get("model")) and inputs is not None:
        return lambda compiler: _call(compiler, names["model"], inputs)
    if {"Model", "get_inputs"} <= names.keys():
        return lambda compiler: _call(compiler, *_as_kernelbench_builds(names, setup.options.device))
    return None


def _as_kernelbench_builds(names: dict[str, Any], device: str | None) -> tuple[Any, Any]:
    """Such a file leaves the device to its caller. If the model cannot run there, only its graphs are moved."""
    made = names["Model"](*names.get("get_init_inputs", tuple)()), names["get_inputs"]()
    if device is None or not _runs_on(device, *made):
        return made
    return compat.tree_map_only((torch.Tensor, torch.nn.Module), lambda each: each.to(device), made)


def _runs_on(device: str, model: Any, inputs: Any) -> bool:
    with contextlib.suppress(Exception), torch.no_grad(), torch.random.fork_rng([]):
        copies = compat.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, copy=True), inputs)
        _call(lambda model: model, copy.deepcopy(model).to(device), copies)
        return True
    return False


def _generated_inputs(file: Path, names: dict[str, Any]) -> Any:
    if "load_args" not in names:
        return names.get("args", ())
    return compat.dynamo.arguments_of_repro(names["load_args"], str(file.parent / "checkpoints"))


def _are_inputs(value: Any) -> bool:
    return isinstance(value, (tuple, list, dict, torch.Tensor))


def _model_and_inputs(script: Script, made: Any) -> tuple[Any, Any]:
    if not (isinstance(made, (tuple, list)) and len(made) >= 2 and callable(made[0])):
        raise CannotTest(f"{script.factory}() returned a {type(made).__name__}. It must return (model, inputs).")
    return made[0], made[1] if len(made) == 2 else made[1:]


def compiled(backward: bool | None, model: Any) -> Any:
    already = compat.dynamo.uncompiled(model) is not model or compat.modules.compiled_in_place(model)
    function = model if already else torch.compile(model)
    return with_gradients(model, function) if backward else function


def with_gradients(model: Any, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Make the inputs require grad if nothing does, or Dynamo leaves out the backward of an autograd.Function."""

    def call(*args: Any, **kwargs: Any) -> Any:
        tensors = tensors_in("", [model, args, kwargs]).values()
        inputs = [] if any(t.requires_grad for t in tensors) else tensors_in("", [args, kwargs]).values()
        for tensor in (tensor for tensor in inputs if tensor.is_floating_point()):
            with contextlib.suppress(RuntimeError):  # not as a leaf, which the model could not change in place
                tensor.mul_(tensor.new_ones(()).requires_grad_())
        return compiled(*args, **kwargs)

    return call


def _call(compiler: Compiler, model: Any, inputs: Any) -> None:
    compiled = compiler(model)
    if isinstance(inputs, dict):
        compiled(**inputs)
    else:
        compiled(*(inputs if isinstance(inputs, (tuple, list)) else [inputs]))


def why_nothing_compiled(script: Script) -> str:
    if script.factory:
        return f"{script.name} has no function {script.factory}. Name one that returns (model, inputs)."
    if why := why_compiler_is_off():
        return why
    if (recorder := startup.recorder()) and recorder.compiled_anything:
        return f"{script.name} uses torch.compile but never calls the result. Call it."
    return f"{script.name} has nothing to compile. {_MODEL_FILES}"
