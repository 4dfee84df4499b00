"""Keep the user's code, when a worker runs it again, from changing the user's files or reaching other machines.

A file that it opens for writing is a private copy. Other changes are refused.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import inspect
import io
import os
import shutil
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from reprokit import compat
from reprokit.model.paths import CHANGING_EVENTS, WRITING, belongs_to_a_tool, is_inside

REFUSED = "reprokit does not let a replay"
_STARTS_A_PROCESS = ("subprocess.Popen", "os.system", "os.posix_spawn")
_PASS_IT_ON = frozenset({*sys.stdlib_module_names, "reprokit", "filelock"})
_COMPILERS = ("triton.", "torch._inductor.", "torch._dynamo.", "torch._functorch.", "torch.utils.cpp_extension.")

_own: set[str] = set()  # folders and files that this worker has made or been given
_copies: dict[str, str] = {}
_active = _without_processes = False


def allow(folder: str | os.PathLike[str]) -> None:
    _own.add(os.path.abspath(folder))


@contextlib.contextmanager
def protected(without_processes: bool = False) -> Iterator[None]:
    """Backends start compilers, so other processes are refused only on request."""
    global _active, _without_processes
    _install()
    before, (_active, _without_processes) = (_active, _without_processes), (True, without_processes)
    try:
        yield
    finally:
        _active, _without_processes = before


@functools.cache
def _install() -> None:
    allow(os.environ["TMPDIR"])
    builtins.open = io.open = _diverting(io.open, lambda mode="r", *_, **__: mode.strip("rbt"))
    os.open = _diverting(os.open, lambda flags, *_, **__: flags & WRITING)
    compat.patching.replace_for_good(
        "torch.serialization._open_zipfile_writer", lambda save: _diverting(save, lambda: True)
    )
    compat.dynamo.never_compile(_audit, _place_of)
    sys.addaudithook(_audit)


def _diverting(opening: Callable[..., Any], writes: Callable[..., Any]) -> Any:
    @functools.wraps(opening)
    def diverted(file: Any, *args: Any, **kwargs: Any) -> Any:
        return opening(_place_of(file, writes(*args, **kwargs)) if _active else file, *args, **kwargs)

    compat.dynamo.never_compile(diverted)
    return compat.dynamo.opaque(diverted)


def _place_of(file: Any, writes: Any) -> Any:
    if not (writes or _copies) or not (path := _users_path(file)) or _is_a_compilers_doing():
        return file
    if writes and path not in _copies:
        _copies[path] = os.path.join(tempfile.mkdtemp(dir=os.environ["TMPDIR"]), "copy")
        with contextlib.suppress(OSError), io.FileIO(path) as original, io.FileIO(_copies[path], "w") as copy:
            if os.path.isfile(path):
                shutil.copyfileobj(original, copy)
    return _copies.get(path, file)


def _users_path(file: Any) -> str | None:
    if not isinstance(file, str | bytes | os.PathLike):
        return None
    path = os.path.abspath(os.fsdecode(file))
    return None if belongs_to_a_tool(path) or any(is_inside(path, own) for own in tuple(_own)) else path


def _is_a_compilers_doing() -> bool:
    frame = inspect.currentframe()
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in _PASS_IT_ON:
        frame = frame.f_back
    return frame is not None and f"{frame.f_globals.get('__name__')}.".startswith(_COMPILERS)


def _refuse(what: str) -> None:
    if not _is_a_compilers_doing():
        raise PermissionError(f"{REFUSED} {what}")


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if not _active:
        return
    if event in ("tempfile.mkstemp", "tempfile.mkdtemp"):
        allow(args[0])
    elif event == "open" and args[2] & WRITING and _users_path(args[0]):
        _refuse(f"write {args[0]}")
    elif event in CHANGING_EVENTS and not _is_harmless(event, args):
        if paths := list(filter(None, (_users_path(args[at]) for at in CHANGING_EVENTS[event]))):
            _refuse(f"change {paths[0]}")
    elif event == "socket.connect" and args[0].family != socket.AF_UNIX:
        _refuse(f"connect to {args[1]}")
    elif event in _STARTS_A_PROCESS and _without_processes:
        _refuse("start a process")


def _is_harmless(event: str, args: tuple[Any, ...]) -> bool:
    """A folder that exists is not made again, and the steps of rmtree were judged as a whole."""
    in_open_folder = event in ("os.remove", "os.rmdir") and args[1] not in (-1, None)
    return in_open_folder or (event == "os.mkdir" and os.path.lexists(args[0]))
