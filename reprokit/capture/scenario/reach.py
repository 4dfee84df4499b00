"""Which code a call runs, and so which functions, classes and attributes a scenario needs."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import types
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from reprokit.capture.source.project import is_readable
from reprokit.compat.origins import is_torchs_or_ours
from reprokit.model.origins import is_installed
from reprokit.worker.profiling import profiled_by
from reprokit.worker.saved_calls import LoadedCall

_ALWAYS_IMPORTED = frozenset({*sys.stdlib_module_names, "torch", "numpy", "triton", "typing_extensions"})


@dataclass
class Reach:
    is_lean: bool = True  # libraries are gathered too, and all that no running code names is left out
    entered: set[types.CodeType] = field(default_factory=set)
    names: set[str] = field(default_factory=set)  # that the entered code uses, as attributes or in strings
    _closures: dict[types.CodeType, set[int]] = field(default_factory=lambda: defaultdict(set))

    @contextlib.contextmanager
    def watching(self, call: LoadedCall) -> Iterator[None]:
        for value in call.objects:
            if type(value) is types.FunctionType and value.__closure__:
                self._closures[value.__code__].add(call.addresses.get(id(value), 0))
        entered: set[types.CodeType] = set()
        try:
            with profiled_by(lambda frame, event, _: entered.add(frame.f_code) if event == "call" else None):
                yield
        finally:
            self.entered |= entered
            for code in entered:
                self.names.update(code.co_names, (value for value in code.co_consts if type(value) is str))

    def needs_a_factory(self, code: types.CodeType) -> bool:
        """Tell whether several closures share this code, and with it Dynamo's cache."""
        return len(self._closures.get(code, ())) > 1

    def is_named(self, attribute: str) -> bool:
        return not self.is_lean or attribute in self.names

    def can_write(self, function: Any) -> bool:
        if type(function) is not types.FunctionType:
            return False
        file, package = function.__code__.co_filename, str(function.__globals__.get("__name__")).partition(".")[0]
        is_imported = is_torchs_or_ours(file) or (is_installed(file) and package in _ALWAYS_IMPORTED)
        return is_readable(file) and not is_imported

    def gathers(self, value: types.FunctionType | type) -> bool:
        """Tell whether to write out a function or class which could be imported from a library."""
        if not self.is_lean or str(value.__module__).partition(".")[0] in _ALWAYS_IMPORTED:
            return False
        if isinstance(value, type):
            if dataclasses.is_dataclass(value):  # a library often wraps the methods that were generated for it
                return False
            return str(getattr(sys.modules.get(value.__module__), "__file__", "")).endswith(".py")
        return value.__code__ in self.entered and self.can_write(value)
