"""Convert cases, outcomes and events to and from JSON. Unlike pickle, reading builds only the classes listed here."""

from __future__ import annotations

import base64
from dataclasses import fields, is_dataclass
from typing import Any

from reprokit.model.blame import Blame, Inspection
from reprokit.model.case import Case, Settings, Source, Statement
from reprokit.model.collectives import Collective, Exchange, Turn, World
from reprokit.model.costs import Goal
from reprokit.model.graph import Build, Code, Device, Graph, Location, Node, Ref, Subclass
from reprokit.model.guards import FailedGuard
from reprokit.model.observation import Change, Observation, SameAs, Snapshot
from reprokit.model.outcome import Divergence, FakeRun, Outcome, Probe
from reprokit.model.reasons import Omission
from reprokit.model.tensors import Filled, Literal, Mark, Random, Recorded, Tensor
from reprokit.protocol import events

_CLASSES: dict[str, Any] = {
    cls.__name__: cls
    for cls in (
        *(Case, Settings, Source, Statement, Build, Code, Device, Graph, Location, Node, Ref, Subclass),
        *(FailedGuard, Goal, World, Collective, Exchange, Turn, Change, Observation, SameAs, Snapshot),
        *(cls for cls in vars(events).values() if getattr(cls, "__module__", None) == events.__name__),
        *(Blame, Inspection, Omission, Divergence, Outcome, Probe, Filled, Literal, Mark, Random, Recorded, Tensor),
    )
}
# Recording 1 and resume state 1 may hold these guesses at costs, which nothing reads.
_DROPPED_EVENT, _DROPPED_FIELD = "MemoryGrew", "suspected_costs"


def encode(value: Any) -> Any:
    if is_dataclass(value):
        return {type(value).__name__: {field.name: encode(getattr(value, field.name)) for field in fields(value)}}
    if isinstance(value, FakeRun):
        return {"FakeRun": value.name}
    if isinstance(value, tuple):
        return [encode(item) for item in value]
    if isinstance(value, list):
        return {"list": encode(tuple(value))}
    if isinstance(value, frozenset):
        return {"frozenset": encode(tuple(value))}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, dict):
        return {"dict": encode(tuple(value.items()))}
    if isinstance(value, slice):
        return {"slice": encode((value.start, value.stop, value.step))}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    return value


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(decode, value))
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    if tag in _CLASSES:
        return _CLASSES[tag](**{name: decode(item) for name, item in content.items() if name != _DROPPED_FIELD})
    if tag == _DROPPED_EVENT:
        return None
    if tag == "FakeRun":
        return FakeRun[content]
    items = decode(content)
    if tag in ("slice", "complex"):
        return slice(*items) if tag == "slice" else complex(*items)
    return (
        base64.b64decode(items) if tag == "bytes" else {"list": list, "dict": dict, "frozenset": frozenset}[tag](items)
    )
