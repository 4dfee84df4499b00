"""Run the user's file in this worker, as `python` would."""

from __future__ import annotations

import contextlib
import importlib.util
import multiprocessing.util
import os
import random
import sys
import traceback
import types
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from reprokit.capture.script.distributed import run_without_peers
from reprokit.capture.script.interceptor import Interceptor
from reprokit.capture.site import import_modules
from reprokit.core.errors import CannotTest
from reprokit.core.events import Ended, FileOpened
from reprokit.core.outcome import EAGER, is_compiling
from reprokit.core.store import OUTPUT_FILES
from reprokit.read.script_job import ScriptJob
from reprokit.read.target import Target
from reprokit.worker import channel, compat, exceptions
from reprokit.worker.observe import tensors_in

Compiler = Callable[[Any], Any]

_LONGEST_SOCKET_FOLDER = 84  # a socket's whole path has at most 103 bytes on some systems
_MODEL_FILES = (
    "Call torch.compile in it, define `model` and `inputs`, or name a function that returns both: file.py:factory."
)


@ScriptJob.handler
def run_script(job: ScriptJob) -> Ended:
    os.chdir(job.target.cwd)
    run_without_peers()
    if len(os.fsencode(scratch := os.environ["TMPDIR"])) <= _LONGEST_SOCKET_FOLDER:
        multiprocessing.util.get_temp_dir = lambda: scratch  # a killed script leaves its data loader's sockets
    interceptor = Interceptor(job)
    sys.addaudithook(_report_output_files)
    compat.dynamo.keep_from_dynamo(_report_output_files)
    with interceptor.installed():
        return _run(job, interceptor)


def _report_output_files(event: str, args: tuple[Any, ...]) -> None:
    if event == "open" and isinstance(args[0], str | os.PathLike) and os.path.basename(args[0]) in OUTPUT_FILES:
        channel.emit(FileOpened(Path(args[0]).absolute()))


def _run(job: ScriptJob, interceptor: Interceptor) -> Ended:
    target = job.target
    import_modules(job.options.imports, target.cwd)
    seed_everything(job.options.seed)
    source = target.path.read_bytes()
    compiles = is_compiling(target.repro.stage) if target.repro else b"torch.compile(" in source
    has_own_footer = (target.repro or target.is_generated) and not compiles
    drives_itself = not (target.factory or has_own_footer)
    module = types.ModuleType("__main__" if drives_itself else "target")
    module.__file__ = str(target.path)
    sys.modules["__main__"] = sys.modules[module.__name__] = module
    sys.argv = [target.name, *target.arguments, *(["--once"] if target.repro else [])]
    sys.path.insert(0, str(target.cwd if target.module else (target.cwd / target.name).resolve().parent))

    def execute() -> None:
        if target.module:
            module.__spec__ = importlib.util.find_spec(target.module)  # which imports its packages
            module.__package__ = target.module.rpartition(".")[0]
        exec(compile(source, target.path, "exec", dont_inherit=True), vars(module))

    ended = attempt(target, execute)
    if interceptor.calls:
        return ended
    drive = _driver(target, vars(module))
    if drive is None and not ended.failure:
        raise CannotTest(_nothing_compiled(target, interceptor.sites))
    if drive and ended.failure:
        # The file is a model file only if what stopped it was its own eager call of the model.
        in_eager = attempt(target, partial(drive, lambda model: model)).failure
        if not in_eager or in_eager.message != ended.failure.message:
            return ended
    return attempt(target, partial(drive, partial(_compiled, job.options.backward))) if drive else ended


def seed_everything(seed: int) -> None:
    """So that every run of the script makes the same calls."""
    random.seed(seed)
    torch.manual_seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed % 2**32)


def attempt(target: Target, action: Callable[[], Any]) -> Ended:
    try:
        action()
    except CannotTest:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, SystemExit) and not error.code:
            return Ended()
        frames = traceback.extract_tb(error.__traceback__)
        in_backward = any(
            frame.name in ("backward", "grad") and frame.filename.startswith(compat.TORCH_FOLDER) for frame in frames
        )
        failure = exceptions.describe(error, EAGER)
        lines = [frame.lineno for frame in frames if frame.filename == str(target.path)]
        where = f"{target.name}, line {lines[-1]}" if lines else target.name
        return Ended(replace(failure, phase="backward" if in_backward else "forward"), where)
    return Ended()


def _driver(target: Target, names: dict[str, Any]) -> Callable[[Compiler], Any] | None:
    """For a file that makes no compiled call itself, the call to make."""
    if target.factory:
        factory = names.get(target.factory)
        return (lambda compiler: _call(compiler, *_model_and_inputs(target, factory()))) if callable(factory) else None
    if target.repro and {"run", "Repro"} <= names.keys():
        return lambda compiler: names["run"](compiler(names["Repro"]()))
    if target.is_generated and callable(names.get("mod")):
        return lambda compiler: _call(compiler, names["mod"], _generated_inputs(target, names))
    inputs = next((names[key] for key in ("inputs", "args") if _are_inputs(names.get(key))), None)
    if callable(names.get("model")) and inputs is not None:
        return lambda compiler: _call(compiler, names["model"], inputs)
    if {"Model", "get_inputs"} <= names.keys():
        init_inputs = names.get("get_init_inputs", tuple)
        return lambda compiler: _call(compiler, names["Model"](*init_inputs()), names["get_inputs"]())
    return None


def _generated_inputs(target: Target, names: dict[str, Any]) -> Any:
    if "load_args" not in names:
        return names.get("args", ())
    return compat.dynamo.arguments_of_repro(names["load_args"], str((target.cwd / target.name).parent / "checkpoints"))


def _are_inputs(value: Any) -> bool:
    return isinstance(value, (tuple, list, dict, torch.Tensor))


def _model_and_inputs(target: Target, made: Any) -> tuple[Any, Any]:
    if not (isinstance(made, (tuple, list)) and len(made) >= 2 and callable(made[0])):
        raise CannotTest(f"{target.factory}() returned a {type(made).__name__}. It must return (model, inputs).")
    return made[0], made[1] if len(made) == 2 else made[1:]


def _compiled(backward: bool | None, model: Any) -> Any:
    already = hasattr(getattr(model, "forward", model), "stands_in") or compat.modules.compiled_in_place(model)
    compiled = model if already else torch.compile(model)
    return with_gradients(model, compiled) if backward else compiled


def with_gradients(model: Any, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo leaves out the backward of an autograd.Function unless an input requires grad while it traces."""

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


def _nothing_compiled(target: Target, sites: int) -> str:
    if target.factory:
        return f"{target.name} has no function {target.factory}. Name one that returns (model, inputs)."
    if os.environ.get("TORCHDYNAMO_DISABLE") == "1":
        return "TORCHDYNAMO_DISABLE=1 turns torch.compile off. Unset it."
    if sites:
        return f"{target.name} uses torch.compile but never calls the result in its own process. Call it there."
    return f"{target.name} has nothing to compile. {_MODEL_FILES}"
