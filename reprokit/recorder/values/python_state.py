"""The Python objects that a call can reach, as facts that can be compared between two runs."""

from __future__ import annotations

import contextlib
import enum
import functools
import sys
import types
from collections import deque
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from reprokit import compat
from reprokit.compat.static import contents, is_a, namespace, slot_members, slots
from reprokit.model.observation import A_TENSOR, ABSENT, AN_OBJECT, Change, Observation, SameAs, is_of_outputs
from reprokit.model.origins import is_basic, is_installed
from reprokit.recorder.values.bytecode import globals_used_by
from reprokit.recorder.values.snapshot import unsupported_kind
from reprokit.render.expressions import is_name, quote

_MOST_FACTS = 50_000
_ENDS = 32  # of a long container, so many items are followed at each end
_PLAIN = (type(None), bool, int, str, bytes)
_RECORDS = ("SimpleNamespace", "Namespace")
_REAL_CHANGE = 0.02  # a relative change that no rounding makes

Facts = dict[str, Any]  # by the expression that gives each; floats and tensors are there as they are


@dataclass
class StateWatch:
    """Made before a call, so that it can tell afterwards what the call has changed."""

    args: Any
    copied: Container[str] = ()  # the imported modules that a snapshot holds by value

    def __post_init__(self) -> None:
        self._before = facts_of(self.copied, args=self.args)

    def observe(self, seen: Observation, outputs: Any, keep: Callable[[torch.Tensor], Any]) -> Facts:
        """Note each fact that is new or has changed, with `keep` applied to the numbers among them. Returns all."""
        facts = facts_of(self.copied, args=self.args, outputs=outputs)
        for path, after in facts.items():
            before = self._before.get(path, False if path.startswith("hasattr(") else ABSENT)
            if after is before or _is_equal(before, after):
                continue
            if not _is_number(after) or path.startswith("len("):
                seen.changes[path] = Change(_brief(before), after)
                continue
            name = path if torch.is_tensor(after) else f"torch.tensor({path})"
            if name not in seen.outputs and name not in seen.inputs:
                held = seen.outputs if is_of_outputs(path) else seen.inputs
                held[name] = keep(after if torch.is_tensor(after) else torch.tensor(after, device="cpu"))
            if before is not ABSENT:
                seen.changes[path] = Change(_brief(before), _brief(after), True, _is_far(before, after))
        if len(facts) < _MOST_FACTS:
            lost = (path for path in self._before if path.startswith("hasattr(") and path not in facts)
            seen.changes.update(dict.fromkeys(lost, Change(True, False)))
        return facts


def in_brief(facts: Facts) -> Facts:
    return {path: _brief(value) for path, value in facts.items()}


def forget_the_order_of_keys(seen: Observation) -> None:
    """Keep only which keys each dict has. Of a long one, that leaves their number."""
    for path in {path for path in (*seen.facts, *seen.changes) if path.startswith("list(")}:
        keys, change = seen.facts.pop(path, None), seen.changes.pop(path, None)
        if type(keys) is list and path.endswith(")"):
            unordered = f"sorted(map(repr, {path}))"
            seen.facts[unordered] = sorted(map(repr, keys))
            seen.changes.update({unordered: Change(ABSENT, seen.facts[unordered])} if change else {})


def has_changed(before: Facts, after: Facts) -> bool:
    return any(not (value is before.get(path) or _is_equal(value, before.get(path))) for path, value in after.items())


def _is_number(value: Any) -> bool:
    """An int counts too, since rounding can decide one, as it does a count of right answers."""
    return type(value) is float or is_a(value, torch.Tensor) or (type(value) is int and abs(value) < 2**63)


def _is_equal(first: Any, second: Any) -> bool:
    return type(first) is type(second) and not isinstance(first, torch.Tensor) and bool(first == second)


def _brief(value: Any) -> Any:
    return A_TENSOR if is_a(value, torch.Tensor) else value


def _is_far(before: Any, after: Any) -> bool:
    if not _is_number(before):
        return True
    old, new = (value.detach() if torch.is_tensor(value) else torch.tensor(value) for value in (before, after))
    if (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device):
        return True
    if not (old.is_floating_point() or old.is_complex()):
        return not torch.equal(old, new)
    old, new = (tensor if tensor.is_complex() else tensor.double() for tensor in (old, new))
    return not torch.allclose(old, new, _REAL_CHANGE, 1e-6, equal_nan=True)


def facts_of(copied: Container[str] = (), **roots: Any) -> Facts:
    """Walk each root in turn and breadth first, so that each object goes by its shortest expression."""
    facts: Facts = {}
    first_paths: dict[int, tuple[str, Any]] = {}
    waiting, later = deque[tuple[str, Any]](), deque(roots.items())
    while (waiting or later) and len(facts) < _MOST_FACTS:
        path, value = (waiting or later).popleft()
        if type(value) in _PLAIN or type(value) is float:
            facts[path] = value
        elif is_a(value, torch.Tensor):
            facts[f"torch.is_tensor({path})"] = True
            facts.update({} if unsupported_kind(value) else {path: value})
            waiting += compat.autograd.paths_of_hooks(path, value)
        else:
            value = compat.dynamo.uncompiled(value) if _is_compiled(value) else value
            first, _ = first_paths.setdefault(id(value), (path, value))
            if is_a(value, list | dict | set | deque) or (_has_attributes(value, copied) and not callable(value)):
                facts.update({path: AN_OBJECT, f"id({path})": SameAs(first)})
            elif is_a(value, tuple):
                facts[path] = AN_OBJECT
            if first == path:
                with contextlib.suppress(Exception):  # another thread may be changing it
                    facts.update(_own_facts(path, value, copied))
                    waiting += _parts(path, value, copied)
    return facts


def _is_compiled(value: Any) -> bool:
    return is_a(value, types.FunctionType | torch.nn.Module)


def _own_facts(path: str, value: Any, copied: Container[str]) -> Iterator[tuple[str, Any]]:
    if (items := contents(value)) is not None:
        yield f"len({path})", len(items)
    if type(items) is dict and all(type(key) in _PLAIN for key in _ends(list(items))):
        yield f"list({path})[-{_ENDS}:]" if len(items) > _ENDS else f"list({path})", list(items)[-_ENDS:]
    elif type(items) is set and len(items) < _MOST_FACTS and all(type(i) in _PLAIN for i in items):
        yield f"sorted(map(repr, {path}))", sorted(map(repr, items))
    elif is_a(value, enum.Enum):
        yield f"{path}.name", namespace(value).get("_name_")
    elif is_a(value, types.GeneratorType):
        yield f"{path}.gi_frame is None", value.gi_frame is None
    elif is_a(value, BaseException):
        yield f"type({path}).__name__", type(value).__name__
    elif is_a(value, torch.nn.Module):
        yield from compat.modules.counts_of_backward_hooks(path, value)
    if _has_attributes(value, copied):
        for name in attributes_of(value):
            yield f"hasattr({path}, {quote(name)})", True
            if name in namespace(value) and any(name in namespace(kind) for kind in type(value).__mro__):
                yield f"{quote(name)} in vars({path})", True  # where the class has a default, hasattr tells nothing


def _ends(items: Any) -> list[Any]:
    return list(items) if len(items) <= 2 * _ENDS else [items[at] for at in (*range(_ENDS), *range(-_ENDS, 0))]


def _parts(path: str, value: Any, copied: Container[str]) -> Iterator[tuple[str, Any]]:
    if is_a(value, list | tuple | deque):
        items = contents(value)
        yield from ((f"{path}[{at}]", items[at]) for at in _ends(range(len(items))))
    elif is_a(value, dict):
        yield from ((f"{path}[{key!r}]", item) for key, item in _ends(list(dict.items(value))) if type(key) in _PLAIN)
    elif is_a(value, types.FunctionType):
        yield from _variables(path, value, copied)
    elif is_a(value, types.MethodType | staticmethod | classmethod | functools.partial):
        names = ("__self__", "__func__", "func", "args", "keywords")
        yield from ((f"{path}.{name}", getattr(value, name)) for name in names if hasattr(value, name))
    if is_a(value, torch.nn.Module):
        yield from compat.modules.paths_of_hooks(path, value)
    if _has_attributes(value, copied):
        held = attributes_of(value).items()
        yield from ((f"{path}.{n}" if is_name(n) else f"getattr({path}, {quote(n)})", item) for n, item in held)
        kinds = value.__bases__ if is_a(value, type) else ()
        yield from ((f"{path}.__bases__[{at}]", base) for at, base in enumerate(kinds))
        yield from [(f"type({path})", type(value))] if not is_a(value, type) else ()


def _variables(path: str, function: types.FunctionType, copied: Container[str]) -> Iterator[tuple[str, Any]]:
    """A library's globals are not in a snapshot, and outlive a run."""
    code = function.__code__
    if code.co_filename.startswith(compat.TORCH_FOLDER):
        return
    for at, cell in enumerate(function.__closure__ or ()):
        try:
            yield f"{path}.__closure__[{at}].cell_contents", cell.cell_contents
        except ValueError:  # not yet assigned
            continue
    if not (is_installed(code.co_filename) or _is_imported(held := function.__globals__, copied)):
        yield from ((f"{path}.__globals__[{quote(n)}]", held[n]) for n in globals_used_by(code) if n in held)
        yield from ((f"{path}.__defaults__[{at}]", item) for at, item in enumerate(function.__defaults__ or ()))


def _has_attributes(value: Any, copied: Container[str]) -> bool:
    """Tell whether its attributes are the program's state, and not that of Python, torch or a library as a whole."""
    if is_a(value, type | types.ModuleType):
        return _is_users(value.__module__ if is_a(value, type) else namespace(value).get("__name__", ""), copied)
    if is_a(value, enum.Enum | torch.optim.Optimizer) or _is_routine(type(value)):
        return False
    package = type(value).__module__.partition(".")[0]
    is_foreign = is_basic(package, "triton", "numpy")
    return is_a(value, torch.nn.Module) or type(value).__name__ in _RECORDS or not is_foreign


def _is_routine(kind: type) -> bool:
    return hasattr(kind, "__get__") and not hasattr(kind, "__set__")


def _is_users(module_name: str, copied: Container[str]) -> bool:
    held = namespace(sys.modules.get(module_name))
    return not (is_basic(module_name) or is_installed(held.get("__file__") or "") or _is_imported(held, copied))


def _is_imported(names: dict[str, Any], copied: Container[str]) -> bool:
    """Tell whether a replay imports this module anew, as it does an editable install. A copy of one has no spec."""
    return names.get("__spec__") is not None and names.get("__name__") not in copied


def attributes_of(value: Any) -> dict[str, Any]:
    if is_a(value, torch.nn.Module):
        held = compat.modules.own_attributes(value)
    else:
        held = {**dict.fromkeys(slot_members(type(value))), **slots(value), **namespace(value)}
    return {name: item for name, item in held.items() if not (name.startswith("__") or "dynamo" in name)}
