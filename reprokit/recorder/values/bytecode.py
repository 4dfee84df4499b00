"""What a code object refers to, and where Python may cache one."""

from __future__ import annotations

import dis
import types
from functools import cache
from importlib.machinery import SourceFileLoader
from typing import Any

from reprokit.model.origins import is_installed


@cache
def globals_used_by(code: types.CodeType) -> tuple[str, ...]:
    own = [step.argval for step in dis.get_instructions(code) if step.opname.endswith(("_GLOBAL", "LOAD_NAME"))]
    inner = [name for value in code.co_consts if isinstance(value, types.CodeType) for name in globals_used_by(value)]
    return tuple(dict.fromkeys(own + inner))


def cache_bytecode_of_packages_only() -> None:
    """Keep Python from writing __pycache__ in the user's folders."""
    write = SourceFileLoader.set_data

    def write_if_installed(loader: SourceFileLoader, path: str, *args: Any, **kwargs: Any) -> None:
        if is_installed(path):
            write(loader, path, *args, **kwargs)

    SourceFileLoader.set_data = write_if_installed  # type: ignore[method-assign,assignment]
