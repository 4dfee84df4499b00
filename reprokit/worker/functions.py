"""Find the functions of a recorded call by their lines, and keep the compiler out of one."""

from __future__ import annotations

import gc
import linecache
import re
import sys
import types
from collections.abc import Iterator
from functools import reduce

from reprokit import compat
from reprokit.model.graph import Location
from reprokit.model.origins import is_installed
from reprokit.protocol.jobs import Function

_MOST_DECORATOR_LINES = 50


def function_holding(location: Location, callee: object) -> Function | None:
    """Return the innermost function around a line, unless it is the compiled one."""
    function = max(_functions_around(location), key=lambda each: each.__code__.co_firstlineno, default=None)
    outermost = getattr(callee, "forward", callee)
    if function is None or function.__code__ is getattr(outermost, "__code__", None):
        return None
    code = function.__code__
    lines = range(code.co_firstlineno, code.co_firstlineno + _MOST_DECORATOR_LINES)
    line = next((n for n in lines if re.match(r"\s*def ", linecache.getline(code.co_filename, n))), lines[0])
    definition = Location(code.co_filename, line, "")
    if not is_installed(code.co_filename):
        return Function(code.co_name, definition)
    module, path = function.__module__, function.__qualname__
    is_importable = reduce(lambda owner, name: getattr(owner, name, None), path.split("."), sys.modules.get(module))
    return Function(code.co_name, definition, module, path) if is_importable else None


def leave_uncompiled(definition: Location) -> None:
    """Do what `@torch.compiler.disable` above a `def` does, to a function that others already refer to."""
    around = list(_functions_around(definition))
    innermost = max((function.__code__.co_firstlineno for function in around), default=None)
    for function in (function for function in around if function.__code__.co_firstlineno == innermost):
        compat.dynamo.never_compile(compat.dynamo.opaque(function))


def _functions_around(location: Location) -> Iterator[types.FunctionType]:
    for function in gc.get_objects():  # without torch's own, which the fork server has frozen
        if type(function) is types.FunctionType and (code := function.__code__).co_filename == location.file:
            last = max((line for _, _, line in code.co_lines() if line), default=0)
            if code.co_name.isidentifier() and code.co_firstlineno <= location.line <= last:
                yield function
