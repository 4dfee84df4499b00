"""Run the user's file in this process as `python` would. If it compiles nothing, call its model."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import pickle
import random
import sys
import traceback
import types
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from reprokit.model.errors import CannotTest
from reprokit.model.outcome import EAGER, Divergence, Kind, is_compiling
from reprokit.model.paths import INBOX
from reprokit.protocol import events
from reprokit.protocol.inbox import PLAN, Plan, Script
from reprokit.recorder import startup
from reprokit.recorder.outbox import Outbox
from reprokit.recorder.values.bytecode import cache_bytecode_of_packages_only


def main() -> None:
    inbox = Path(os.environ[INBOX])
    plan: Plan = pickle.loads((inbox / PLAN).read_bytes())
    assert plan.script
    cache_bytecode_of_packages_only()
    try:
        error = _run(plan, plan.script, inbox)
    except CannotTest as problem:
        return _post(inbox, events.GaveUp(str(problem)))
    if error is None:
        return None
    lines = [at.lineno for at in traceback.extract_tb(error.__traceback__) if at.filename == str(plan.script.path)]
    where = f"{plan.script.name}, line {lines[-1]}" if lines else plan.script.name
    _post(inbox, events.ScriptFailed(_described(error), where))
    if isinstance(error, SystemExit):
        raise error
    _show_as_python_does(error)
    sys.exit(1)


def _run(plan: Plan, script: Script, inbox: Path) -> BaseException | None:
    repro, options, cwd = plan.setup.repro, plan.setup.options, plan.setup.cwd
    source = script.path.read_bytes()
    compiles = is_compiling(repro.stage) if repro else b"torch.compile(" in source
    is_main = not (script.factory or ((repro or script.is_generated) and not compiles))
    module = types.ModuleType("__main__" if is_main else "target")
    module.__file__ = str(script.path)
    sys.modules["__main__"] = sys.modules[module.__name__] = module
    sys.argv = [script.name, *script.arguments, *(["--once"] if repro else [])]
    sys.path[:] = [str(cwd if script.module else (cwd / script.name).resolve().parent), *filter(None, sys.path)]
    _prepare(plan)

    def execute() -> None:
        if script.module:
            module.__spec__ = importlib.util.find_spec(script.module)  # which imports its packages
            module.__package__ = script.module.rpartition(".")[0]
        exec(compile(source, script.path, "exec", dont_inherit=True), vars(module))

    error = _attempt(execute)
    if any(inbox.glob("status-*")) or plan.all_uncompiled or (error and "torch" not in sys.modules):
        return error
    from reprokit.capture.script import model_files

    drive = model_files.driver(script, plan.setup, vars(module))
    if drive is None:
        if error or _has_children():
            return error
        raise CannotTest(model_files.why_nothing_compiled(script))
    # A file that fails is a model file only if what stopped it was its own eager call of the model.
    if error and str(_attempt(partial(drive, lambda model: model))) != str(error):
        return error
    return _attempt(partial(drive, partial(model_files.compiled, options.backward)))


def _prepare(plan: Plan) -> None:
    seed = plan.setup.options.seed
    random.seed(seed)
    startup.after_import("torch", lambda: sys.modules["torch"].manual_seed(seed))
    startup.after_import("numpy.random", lambda: sys.modules["numpy.random"].seed(seed % 2**32))
    startup.after_import("torch", _let_one_rank_run_alone)
    if plan.setup.options.imports:
        from reprokit.capture.site import import_modules

        import_modules(plan.setup.options.imports, plan.setup.cwd)


def _let_one_rank_run_alone() -> None:
    from reprokit.capture.script.distributed import run_without_peers

    run_without_peers(lambda text: _post(Path(os.environ[INBOX]), events.Note(text)))


def _attempt(action: Callable[[], Any]) -> BaseException | None:
    try:
        action()
    except CannotTest:
        raise
    except SystemExit as error:
        return error if error.code else None
    except Exception as error:
        return error
    return None


def _has_children() -> bool:
    """Tell whether a process or a thread that the script has started may still make a compiled call."""
    multiprocessing, threading = sys.modules.get("multiprocessing"), sys.modules["threading"]
    threads = (thread for thread in threading.enumerate() if thread is not threading.current_thread())
    return bool(multiprocessing and multiprocessing.active_children()) or any(not thread.daemon for thread in threads)


def _described(error: BaseException) -> Divergence:
    if "torch._dynamo" in sys.modules:
        from reprokit.recorder.values import exceptions

        with contextlib.suppress(CannotTest):
            return exceptions.describe(error, EAGER)
    name = type(error).__name__
    return Divergence(EAGER, Kind.ERROR, f"{name}: {error}".partition("\n")[0][:400], exception=name)


def _show_as_python_does(error: BaseException) -> None:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    sys.excepthook(type(error), error.with_traceback(frames), frames)


def _post(inbox: Path, event: object) -> None:
    recorder = startup.recorder()
    with contextlib.suppress(OSError):
        outbox = recorder.outbox if recorder else Outbox(inbox)
        outbox.post_surroundings()
        outbox.post(event)
