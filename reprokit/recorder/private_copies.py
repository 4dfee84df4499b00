"""Let confined code go on past a write that the kernel would refuse: the file that it opens is a private copy."""

from __future__ import annotations

import builtins
import contextlib
import functools
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from typing import Any

from reprokit.model.paths import WRITING, is_inside

_writable: list[str] = []  # the first takes the copies
_copies: dict[str, str] = {}


def install(writable: tuple[str, ...]) -> None:
    _writable[:] = [*map(os.path.realpath, writable), "/proc", "/dev"]
    builtins.open = io.open = _diverting(io.open, lambda mode="r", *_, **__: mode.strip("rbt"))
    os.open = _diverting(os.open, lambda flags, *_, **__: flags & WRITING)


def divert_torch_save() -> None:
    """It opens its file in C++. This comes before Dynamo is imported, so it cannot go through `compat`."""
    serialization: Any = sys.modules["torch.serialization"]
    serialization._open_zipfile_writer = _diverting(serialization._open_zipfile_writer, lambda: "w")


def hide_from_dynamo() -> None:
    from reprokit import compat

    for function in (io.open, os.open, sys.modules["torch.serialization"]._open_zipfile_writer):
        compat.dynamo.never_compile(compat.dynamo.opaque(function))


def _diverting(opening: Callable[..., Any], writes: Callable[..., Any]) -> Any:
    @functools.wraps(opening)
    def diverted(*args: Any, **kwargs: Any) -> Any:
        if not args or kwargs.get("dir_fd") is not None:
            return opening(*args, **kwargs)
        return opening(_place_of(args[0], writes(*args[1:], **kwargs)), *args[1:], **kwargs)

    return diverted


def _place_of(file: Any, writes: Any) -> Any:
    if not (writes or _copies) or not isinstance(file, str | bytes | os.PathLike):
        return file
    path = os.path.realpath(os.fsdecode(file))
    is_copied = writes and os.path.isdir(os.path.dirname(path)) and not os.path.isdir(path)
    if is_copied and path not in _copies and not any(is_inside(path, folder) for folder in _writable):
        copy = os.path.join(tempfile.mkdtemp(dir=_writable[0]), "copy")
        with contextlib.suppress(OSError):
            if os.path.isfile(path) and writes != "w":  # which empties it anyway
                shutil.copyfile(path, copy)
        _copies[path] = copy
    return _copies.get(path, file)
