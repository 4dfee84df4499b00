"""Write live objects as statements. For an object that an earlier call reached too, write only what has changed."""

from __future__ import annotations

import builtins
import contextlib
import keyword
import re
import sys
import types
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from reprokit import compat
from reprokit.capture.scenario.reach import Reach
from reprokit.capture.source.imports import import_statement, importable, needs_import
from reprokit.capture.source.recipes import Recipe, singleton
from reprokit.model.errors import Unsupported
from reprokit.model.graph import Code, Namer
from reprokit.model.origins import is_installed
from reprokit.model.tensors import Tensor
from reprokit.protocol.store import Store
from reprokit.recorder.values.snapshot import Snapshots
from reprokit.render.expressions import Expressions
from reprokit.render.forward import RESERVED
from reprokit.worker.constants import to_data
from reprokit.worker.saved_calls import LoadedCall

_MOST_LINES = 3000


@dataclass(frozen=True)
class Slot:
    """One part of an object's state: the statement that sets it, and the one that takes it away."""

    set: str
    unset: str = ""


Slots = dict[Hashable, Slot]


class Heap:
    """`create` writes the statement that makes a new object, and `slots_of` returns its state."""

    def __init__(
        self,
        reach: Reach,
        store: Store,
        taken: Iterable[str],
        create: Callable[[Heap, Any, str], None],
        slots_of: Callable[[Heap, Any, str], Slots],
    ) -> None:
        self.reach, self._store, self._create, self._slots_of = reach, store, create, slots_of
        self.namer = Namer({*RESERVED, *dir(builtins), *keyword.kwlist, *taken})
        self.lines: list[str] = []
        self.imports: dict[str, None] = {}
        self.inputs: dict[str, Tensor] = {}
        self.globals: list[str] = []
        self.watched: dict[str, None] = {}  # variables whose state the calls may change
        self.later: deque[Callable[[], Any]] = deque()  # what functions refer to, which may refer to them
        self.codes: dict[Hashable, types.CodeType] = {}  # of each function, as it was written
        self.factories: dict[types.CodeType, str] = {}
        self._variables: dict[Hashable, str] = {}
        self._slots: dict[Hashable, Slots] = {}
        self._names: dict[Hashable, str] = {}
        self._final: set[Hashable] = set()
        self._bound: dict[str, str] = {}
        self._calls: list[LoadedCall] = []

    def begin(self, call: LoadedCall) -> None:
        """Go on to the objects of the next call."""
        self._calls.append(call)
        self._current: set[Hashable] = set()
        self._snapshots = Snapshots(self._store, f"c{len(self._calls)}")
        self._snapshots.expect(call.tensors)

    def finish(self) -> None:
        while self.later:
            self.later.popleft()()

    def emit(self, text: str) -> None:
        self.lines.append(text)
        if len(self.lines) > _MOST_LINES:
            raise Unsupported(f"it reaches more than {_MOST_LINES} statements")

    def identity(self, value: Any) -> Hashable:
        """Return a key that is the same for one object of the program in all calls."""
        address = self._calls[-1].addresses.get(id(value))
        if address is None:
            self._calls[-1].objects.append(value)  # so that no other gets its id
        return address or -id(value), type(value).__name__

    def fresh(self, hint: str) -> str:
        name = re.sub(r"\W", "_", hint).strip("_") or "value"
        return self.namer.fresh(name if name.isidentifier() else f"item_{name}")

    def variable_for(self, value: Any, hint: str) -> str:
        """Give a new object its variable. A hint that ends in = is a variable of the program's, to be used as it is."""
        return self.known_as(value, hint[:-1] if hint.endswith("=") else self.fresh(hint))

    def known_as(self, value: Any, expression: str, is_final: bool = False) -> str:
        """Note the expression for an object. The state of a final one is not followed."""
        self._final.update([self.identity(value)] if is_final else [])
        self._variables[self.identity(value)] = expression
        self._current.add(self.identity(value))
        return expression

    def is_known(self, value: Any) -> bool:
        return self.identity(value) in self._variables

    def value(self, value: Any, hint: str = "value") -> str:
        """Return an expression for a value, after the statements that it needs."""
        if type(value) is tuple:
            items = [self.value(item, hint.rstrip("=")) for item in value]
            return f"({', '.join(items)}{',' if len(items) == 1 else ''})"
        if isinstance(value, torch.Tensor):
            return self._tensor(value, hint)
        if not isinstance(value, list | dict | set):
            with contextlib.suppress(Unsupported):
                return Expressions().value(to_data(value))
        if path := self.imported(value):
            return path
        key = self.identity(value)
        if key not in self._variables:
            self._create(self, value, hint)
        elif key not in self._current and key not in self._final:
            self._current.add(key)
            self.update(value)
        return self._variables[key]

    def written(self, recipe: Recipe, hint: str) -> str:
        """Return the expression for a recipe, after the statements that its parts need."""

        def part(value: Any, keyword: str) -> Code:
            return Code(self.value(value, value.__name__ if isinstance(value, type) else keyword or hint))

        return Expressions().value(recipe.written(part))

    def update(self, value: Any, in_place: Callable[[Hashable], bool] = lambda slot: False) -> None:
        """Write the slots that are not as they were, except those that its creation has put in place."""
        key = self.identity(value)
        old, new = self._slots.get(key, {}), self._slots_of(self, value, self._variables[key])
        self._slots[key] = new
        for slot in (slot for name, slot in old.items() if name not in new and slot.unset):
            self.emit(slot.unset)
        for slot in (slot for name, slot in new.items() if slot != old.get(name) and not in_place(name)):
            self.emit(slot.set)

    def _tensor(self, tensor: torch.Tensor, hint: str) -> str:
        key, spec = self.identity(tensor), replace(self._snapshots.take(tensor), leaf=True)
        known = self._variables.get(key)
        if known and key in self._current:
            return known
        anonymous = {"storage": None, "identity": None}
        old = known and replace(self.inputs[known], **anonymous)  # type: ignore[arg-type]
        if known and old == replace(spec, **anonymous):  # type: ignore[arg-type]
            return self.known_as(tensor, known)
        # A variable of the program's may be a global, which no argument can be.
        is_own = hint.endswith("=") and hint[:-1] not in (*self.globals, *self._bound, *self.inputs)
        name = hint[:-1] if is_own else self.fresh(hint)
        self.inputs[name] = spec
        is_alike = old and (old.shape, old.dtype, old.device) == (spec.shape, spec.dtype, spec.device)
        if known and is_alike and not any(tensor is arg for arg in self._calls[-1].args):
            self.emit(f"{known}.data.copy_({name})")
            return self.known_as(tensor, known)
        self.known_as(tensor, name)
        for attribute, item in vars(tensor).items():
            if self.reach.is_named(attribute) and not attribute.startswith("_"):
                self.emit(f"{name}.{attribute} = {self.value(item, attribute)}")
        return name

    # Variables of the program's

    def name_of(self, key: Hashable, name: str, is_global: bool) -> str:
        """Return the spelling of a global or a closure's variable. All of them share one scope here."""
        if key not in self._names:
            self._names[key] = self.namer.fresh(name)
            self.globals += [self._names[key]] if is_global else []
        return self._names[key]

    def bind(self, name: str, value: Any) -> None:
        """Make a variable hold this value, unless it does."""
        is_first = name not in self._bound
        expression = self.value(value, f"{name}=" if is_first else name)
        if self._bound.setdefault(name, name) != expression:
            held = [key for key, known in self._variables.items() if known.partition(".")[0] == name]
            if held and not is_first:  # the object that it held may be reached in other ways
                self.emit(f"{(kept := self.fresh(f'old_{name}'))} = {name}")
                self._variables.update({key: kept + self._variables[key].removeprefix(name) for key in held})
                self.inputs.update({kept: self.inputs[name]} if name in self.inputs else {})
            self.emit(f"{name} = {expression}")
            self._bound[name] = expression
        if not (callable(value) and not isinstance(value, type | torch.nn.Module)):
            self.watched[name] = None

    def module_name(self, name: str, module: types.ModuleType) -> str | None:
        """Import a library under the name that some code has for it. Returns None for a module of the user's."""
        file = vars(module).get("__file__")
        if not (module.__spec__ and (file is None or is_installed(file) or module.__name__.startswith("torch"))):
            return None
        if name == module.__name__ and name in RESERVED:
            self.imports.update({f"import {name}": None} if name != "torch" else {})
            return name
        alias = self.name_of(("module", module.__name__, name), name, False)
        self.imports[import_statement(module.__name__, alias)] = None
        return alias

    def import_module(self, name: str) -> None:
        if needs_import(name):
            self.imports[f"import {name}"] = None
        self.namer.taken.add(name.partition(".")[0])

    def imported(self, value: Any) -> str | None:
        """Return the dotted path of something that the scenario takes from torch or a library."""
        if isinstance(value, types.ModuleType):
            return self.module_name(value.__name__.rpartition(".")[2], value) if hasattr(value, "__spec__") else None
        if path := compat.operators.path_of_custom_op(value):
            return path
        is_code = callable(value) and not isinstance(value, torch.nn.Module)
        if not (found := (importable(value) if is_code else None) or singleton(value)):
            return None
        home, path = found
        is_gathered = isinstance(value, types.FunctionType | type) and self.reach.gathers(value)
        if home.partition(".")[0] != "torch" and (is_gathered or not getattr(sys.modules.get(home), "__spec__", None)):
            return None
        self.import_module(home)
        return path
