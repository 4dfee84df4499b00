"""The statements that patch torch in a new process as it is patched here."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from reprokit import compat
from reprokit.capture.source.definitions import Definitions
from reprokit.compat.origins import home_of
from reprokit.model.case import Statement
from reprokit.model.errors import Unsupported
from reprokit.model.torch_tables import LOWERINGS
from reprokit.recorder import pristine
from reprokit.recorder.pristine import ABSENT, Difference, Place


def patch_statements(
    definitions: Definitions, patches: list[Difference], on_left_out: Callable[[str], None]
) -> list[Statement]:
    """What they refer to is added to the definitions, which must run first, while torch is still as it was."""
    texts = []
    for patch in patches:
        if text := definitions.attempt(partial(_statement, definitions, patch)):
            texts.append(text)
        else:
            on_left_out(f"the patch of {_target(patch.place, patch.key)} cannot be copied")
    return [Statement(text, "definition") for text in dict.fromkeys(texts)]


def original_of(patches: list[Difference], value: Any) -> tuple[str, str] | None:
    """Return the module and the expression that give a function of torch's before any patch, if it needs one."""
    replaced = ((patch.place, patch.key) for patch in patches if patch.old is value)
    tables = pristine.operator_tables() if patches and "<locals>" in getattr(value, "__qualname__", "") else ()
    listed = ((place, key) for place in tables for key, held in place.original.items() if held is value)
    place, key = next(replaced, None) or next(listed, (None, None))
    return (place.module.__name__, _target(place, key)) if place else None


def _key(key: Any) -> str:
    return compat.operators.operator_path(key) or repr(key)


def _target(place: Place, key: Any) -> str:
    return f"{place.path}[{_key(key)}]" if place.is_table else f"{place.path}.{key}"


def _statement(definitions: Definitions, patch: Difference) -> str:
    place, key, new, target = patch.place, patch.key, patch.new, _target(patch.place, patch.key)
    if not re.fullmatch(r"[\w.]+|'.*'", _key(key)):
        raise Unsupported("its key has no name")
    definitions.import_module(place.module.__name__)
    if new is ABSENT:
        return f"{place.path}.pop({_key(key)}, None)" if place.is_table else f"del {target}"
    if place.path == LOWERINGS and (parts := compat.inductor.registered_lowering(new)):
        return _registration(definitions, _key(key), *parts)
    value = definitions.spell_setting(new)
    text = f"{place.path}.insert({key}, {value})" if type(place.live) is list else f"{target} = {value}"
    home = home_of(new)
    if home and not definitions.project.is_local(home) and getattr(new, "__closure__", None) and " = " in text:
        # Importing the package may have made the patch, and another would then wrap it.
        definitions.add(f"import {home}", "import")
        held = f"{place.path}.get({_key(key)})" if place.is_table else f"getattr({place.path}, {key!r}, None)"
        return f"if getattr({held}, '__globals__', None) is not vars({home}):\n    {text}"
    return text


def _registration(definitions: Definitions, op: str, function: Any, options: dict[str, Any]) -> str:
    module = LOWERINGS.rpartition(".")[0]
    if compat.inductor.is_fallback(function):
        return f"{module}.make_fallback({op}, warn=False, override_decomp=True)"
    arguments = [op, *(f"{name}={definitions.spell(value)}" for name, value in options.items())]
    return f"{module}.register_lowering({', '.join(arguments)})({definitions.spell_setting(function)})"
