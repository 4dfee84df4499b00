"""Torch's attributes and tables as they were at import, and how they differ now. Nothing here imports torch."""

from __future__ import annotations

import atexit
import contextlib
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass
from operator import is_
from typing import Any

from reprokit.model.torch_tables import GENERATED_MODULES, OPERATOR_TABLES, PACKAGES_WITH_TABLES

ABSENT: Any = object()
UNKNOWN: Any = object()  # an entry that torch had, but that was replaced before it could be seen
_MAY_VANISH = 32  # entries of sys.modules, during an import


@dataclass(frozen=True)
class Difference:
    place: Place
    key: Any  # of a list: the position
    old: Any
    new: Any


class Place:
    """The attributes of a module, a class or an object such as `extern_kernels`; or a module's dict or list."""

    def __init__(self, module: types.ModuleType, name: str, live: Any, is_table: bool, is_late: bool) -> None:
        self.module, self.path, self.live = module, f"{module.__name__}.{name}".rstrip("."), live
        self.is_table, self.is_late = is_table, is_late  # a late one may have been patched already
        self.original: Any = live.copy()

    def differences(self) -> list[Difference]:
        """Compare by identity, since `==` may run the program's code."""
        old, now = self.original, self.live
        if type(now) is list:
            known = set(map(id, old))
            return [Difference(self, at, ABSENT, new) for at, new in enumerate(now) if id(new) not in known]
        if _holds_the_same(old, now):
            return []
        now = now.copy()
        changed = [(key, was, new) for key, new in now.items() if (was := old.get(key, ABSENT)) is not new]
        return [
            Difference(self, *each) for each in (*changed, *((k, v, ABSENT) for k, v in old.items() if k not in now))
        ]


def _holds_the_same(old: Any, now: Any) -> bool:
    return len(old) == len(now) and all(map(is_, old.values(), tuple(now.values())))


is_watched = False  # its imports, so that no module is noted late
places: dict[int, Place] = {}  # by the id of the module, the class, the object or the table
atexit.register(places.clear)  # or Python would take the modules apart in another way than it does without reprokit


def take_new_modules(is_late: bool = False, finishing: Any = None, skip: int = 0) -> None:
    """Note those that have been imported since the last time. The first `skip` of `sys.modules` are known."""
    loaded = [(name, module) for name, module in list(sys.modules.items())[skip:] if id(module) not in places]
    new = [
        module
        for name, module in loaded
        if name.partition(".")[0] == "torch"
        and type(module) is types.ModuleType
        and not name.startswith(GENERATED_MODULES)
        and (module is finishing or not getattr(module.__spec__, "_initializing", False))
    ]
    # Other modules import these tables, and they are to go by their own names.
    for module in sorted(new, key=lambda module: not any(t.startswith(f"{module.__name__}.") for t in OPERATOR_TABLES)):
        places.setdefault(id(module), Place(module, "", vars(module), False, is_late))
        has_tables = module.__name__.startswith(PACKAGES_WITH_TABLES)
        for name, value in list(vars(module).items()):
            kind = type(value)
            is_class = issubclass(kind, type) and vars(value).get("__module__") == module.__name__
            is_singleton = has_tables and kind.__module__ == module.__name__ and kind.__dictoffset__ and not is_class
            is_table = has_tables and kind in (dict, list) and not name.startswith("__")
            if (is_class or is_singleton or is_table) and id(value) not in places:
                places[id(value)] = Place(module, name, value if is_table else vars(value), is_table, is_late)


def operator_tables() -> list[Place]:
    homes = ((sys.modules.get(module), name) for module, _, name in (path.rpartition(".") for path in OPERATOR_TABLES))
    return [places[key] for module, name in homes if module and (key := id(vars(module).get(name))) in places]


@contextlib.contextmanager
def torch_importing(module: Any) -> Iterator[None]:
    """What a module of torch's does to the tables of another while it is imported is no patch."""
    before = [(place, place.live.copy()) for place in operator_tables()]
    known = max(len(sys.modules) - _MAY_VANISH, 0)
    try:
        yield
    finally:
        for place, earlier in before:
            if not _holds_the_same(earlier, place.live):
                kept = {key: value for key, value in place.original.items() if key in place.live or key not in earlier}
                place.original = kept | {k: v for k, v in place.live.items() if earlier.get(k, ABSENT) is not v}
        take_new_modules(finishing=module, skip=known)


def differences() -> list[Difference]:
    return [difference for place in list(places.values()) for difference in place.differences()]
