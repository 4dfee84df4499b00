"""Read the settings in the pickles that repros of 2023 pass to `load_config`. No global in them is ever looked up."""

from __future__ import annotations

import io
import pickle
import pickletools
from typing import Any


class _Inert:
    """A stand-in for every class and function that the pickle names, and for all that they would make."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _ignore(self, *args: Any) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = add = _ignore


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return type("Inert", (_Inert,), {})  # a new class each time, since a pickle can set its attributes


def settings_in(data: bytes) -> dict[str, Any] | None:
    """Return the settings whose value is a number, a bool or a string, or None if this is not a pickled dict."""
    try:
        # The unpickler allocates whatever an index or a length asks for, so these are looked at first.
        for opcode, argument, _ in pickletools.genops(data):
            if "PUT" in opcode.name and int(argument or 0) > len(data):
                return None
        entries = _Reader(io.BytesIO(data)).load().items()
        return {key: value for key, value in entries if type(key) is str and type(value) in (bool, int, float, str)}
    except Exception:
        return None
