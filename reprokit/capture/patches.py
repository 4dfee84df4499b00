"""Which of the differences in torch are the program's doing. Torch keeps its own state in attributes and tables too."""

from __future__ import annotations

import functools
import linecache
import re
import sys
import types
from collections.abc import Iterable
from time import monotonic
from typing import Any

from reprokit import compat
from reprokit.capture.source.project import Project, cells
from reprokit.compat.origins import home_of, is_outside_torch
from reprokit.compat.static import is_a
from reprokit.model.origins import is_installed
from reprokit.model.torch_tables import GENERATED_MODULES, LOWERINGS, OPERATOR_TABLES, Signatures
from reprokit.protocol.jobs import DescribeTables
from reprokit.recorder import pristine
from reprokit.recorder.pristine import ABSENT, UNKNOWN, Difference, Place

_CONSTANTS = (bool, int, float, str, type(None))
_PLAIN = (*_CONSTANTS, tuple, list, dict, set, functools.partial)


class Patches:
    def __init__(self, project: Project) -> None:
        self._project = project
        self.in_effect: list[Difference] = []
        self.looks, self.last_look = 0, 0.0
        pristine.take_new_modules(is_late=not pristine.is_watched)
        for place in (place for place in list(pristine.places.values()) if place.is_late):
            _forget_earlier_patches(place)

    def look(self) -> None:
        own = (vars(module) for module in self._project.modules() if not module.__name__.startswith(GENERATED_MODULES))
        files = [*(str(names.get("__file__")) for names in own), *cells()]
        self.in_effect = [each for each in pristine.differences() if _is_a_patch(each, files)]
        self.looks, self.last_look = self.looks + 1, monotonic()

    @property
    def state(self) -> object:
        """Return a value that changes when the patches do."""
        return [(id(each.place), id(each.new)) for each in self.in_effect]


def _is_a_patch(difference: Difference, files: list[str]) -> bool:
    """`files` are the program's own."""
    place, key, old, new = difference.place, difference.key, difference.old, difference.new
    if place.path.startswith("torch.testing._internal."):  # helpers for tests, which neither eager nor a compiler calls
        return False
    if place.path in OPERATOR_TABLES:  # Inductor adds a fallback for each op that it meets
        return place.path != LOWERINGS or old is not ABSENT or is_outside_torch(new)
    if place.is_table:
        return is_outside_torch(new) and (type(key) in _CONSTANTS or compat.operators.operator_path(key) is not None)
    if type(key) is not str or (place.live is vars(place.module) and key in _assigned_by(place.module)):
        return False
    if home := home_of(new):
        # Torch never calls what a package adds for its own use.
        is_an_extra = old is ABSENT and not key.startswith("__") and _is_a_package(home) and not _overrides(place, key)
        return not is_an_extra or any(key in _words_in(file) for file in files)
    if old is ABSENT or key.startswith("__") or not (new is ABSENT or type(new) in _PLAIN or _is_importable(new)):
        return False
    # It holds nothing of the program's, so only its name in the program's source tells it from torch's own state.
    names = {place.path.rpartition(".")[2], key}
    return any(names <= _words_in(file) for file in files)


def _is_a_package(module: str) -> bool:
    return is_installed(str(getattr(sys.modules.get(module), "__file__", "")))


def _overrides(place: Place, key: str) -> bool:
    """Tell whether a new attribute of a class hides that of a base, as most of Tensor's would."""
    owner = vars(place.module).get(place.path.rpartition(".")[2])
    kind: Any = owner if is_a(owner, type) else type(owner)
    return any(key in vars(base) for base in kind.__mro__ if base is not owner)


def _is_importable(value: Any) -> bool:
    """A function that torch has wrapped, as Dynamo does `manual_seed`, keeps its name but is not."""
    return is_a(value, types.BuiltinFunctionType | type) or (
        type(value) is types.FunctionType and not value.__closure__
    )


@functools.cache
def _source(file: str) -> str:
    return "".join(linecache.getlines(file))


@functools.cache
def _words_in(file: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", _source(file)))


@functools.cache
def _assigned_by(module: types.ModuleType) -> frozenset[str]:
    lines = re.findall(r"^\s+global (.+)", _source(str(vars(module).get("__file__"))), re.MULTILINE)
    return frozenset(re.findall(r"\w+", " ".join(lines)))


def _forget_earlier_patches(place: Place) -> None:
    """Torch was imported before it was watched. What holds code of a package that it does not name was put there."""
    place.is_late = False
    if type(place.original) is list:
        place.original = [value for value in place.original if not _is_a_strangers(value, place)]
    else:
        place.original.update({key: UNKNOWN for key, value in place.original.items() if _is_a_strangers(value, place)})


def _is_a_strangers(value: Any, place: Place) -> bool:
    if (home := home_of(value)) is None:
        return False
    return not (_is_a_package(home) and home.partition(".")[0] in _words_in(str(vars(place.module).get("__file__"))))


@functools.cache
def tables_at_start() -> Signatures:
    """The fork server calls this before anything is compiled, which would add to them."""
    return {path: _signatures(compat.patching.find(path).items()) for path in OPERATOR_TABLES}


@DescribeTables.handler
def describe_tables(job: DescribeTables) -> Signatures:
    return tables_at_start()


def assume_tables(clean: Signatures) -> None:
    """Learn from a process that has only imported torch which entries were changed here before torch was watched."""
    pristine.take_new_modules(is_late=not pristine.is_watched)
    for place in (place for place in pristine.operator_tables() if place.is_late):
        theirs, keys = clean.get(place.path, {}), {compat.operators.operator_path(key): key for key in place.original}
        ours = _signatures(place.original.items())
        for name in (name for name in theirs if ours.get(name) != theirs[name]):
            if key := keys.get(name) or compat.patching.find(name.replace(".", ":", 1)):
                place.original[key] = UNKNOWN


def _signatures(entries: Iterable[tuple[Any, Any]]) -> dict[str, str]:
    def signature(value: Any) -> str:
        code = getattr(value, "__code__", None)
        own = f"{code.co_filename}:{code.co_firstlineno}" if code else type(value).__name__
        return own + (signature(value.__wrapped__) if hasattr(value, "__wrapped__") else "")

    return {name: signature(value) for key, value in entries if (name := compat.operators.operator_path(key))}
