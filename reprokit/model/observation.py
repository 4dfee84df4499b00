"""All that a caller can see of one call. Every key is a Python expression over `args` and `outputs`."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from reprokit.model.outcome import Kind
from reprokit.model.tensors import Tensor

RngState = tuple[bytes, ...]  # of the CPU's generator, and of each GPU's once CUDA has started


def same_state(first: RngState, second: RngState) -> bool:
    """CUDA may start at any time, so only generators that both states have can be compared."""
    return all(one == other for one, other in zip(first, second, strict=False))


ABSENT, A_TENSOR, AN_OBJECT = "<absent>", "<a tensor>", "<an object>"


@dataclass(frozen=True)
class SameAs:
    """The first expression that gives an object."""

    path: str


@dataclass(frozen=True)
class Change:
    """What a call has done to one fact about Python's objects."""

    before: Any
    after: Any
    is_number: bool = False  # a float or a tensor, whose new value is compared as such
    is_clear: bool = True  # no rounding makes it


def is_of_outputs(path: str) -> bool:
    return re.search(r"(?<![\w.\"'])(args|outputs)\b", path)[1] == "outputs"  # type: ignore[index]


@dataclass
class Observation:
    form: dict[str, Any] = field(default_factory=dict)  # structure, shapes, dtypes and devices of the outputs
    scalars: dict[str, Any] = field(default_factory=dict)
    input_form: dict[str, Any] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)  # each tensor's first fellow in the same storage
    layout: dict[str, Any] = field(default_factory=dict)
    # Tensors, or their recorded form where the observation has left its process.
    outputs: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, Any] = field(default_factory=dict)
    gradients: dict[str, Any] = field(default_factory=dict)
    changes: dict[str, Change] = field(default_factory=dict)  # of Python's objects
    facts: dict[str, Any] = field(default_factory=dict)  # all about them, where the observation stays in its process
    backward_is_seen: bool = False  # by hooks or retained gradients
    written: frozenset[str] | None = None  # of a real call: the input tensors whose memory it changed
    is_contended: bool = False  # another thread ran meanwhile, or another process can write an input
    rng_before: RngState = field(default=(), repr=False)
    rng_after: RngState = field(default=(), repr=False)
    uses_numpy_rng: bool = False  # of a replay. Where Dynamo traces such a draw, it takes torch's generator instead.

    @property
    def uses_rng(self) -> bool:
        return not same_state(self.rng_before, self.rng_after)

    def tensor(self, kind: Kind, path: str) -> Any:
        return self.tensors_by_kind()[kind].get(path)

    def tensors_by_kind(self) -> dict[Kind, dict[str, Any]]:
        return {Kind.VALUES: self.outputs, Kind.MUTATION: self.inputs, Kind.GRADIENTS: self.gradients}


@dataclass(frozen=True)
class Snapshot:
    """All that a call can reach: a pickle in the store, and the tensors that it refers to by position."""

    key: str
    tensors: tuple[Tensor, ...] = field(repr=False)
    rng: RngState = field(repr=False)
    exact: bool  # False if it was taken once the call had begun
    # The ids that the objects had, by their place in the pickle's memo; those of tensors by ~position.
    addresses: dict[int, int] = field(default_factory=dict, repr=False, compare=False)
    variables: tuple[tuple[str, str | None], ...] = ()  # that the program has set or unset


@dataclass(frozen=True)
class ValueInfo:
    """What an input or a node of a graph holds in an eager run."""

    recordable: bool
    mutates: bool = False
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    holds_tensors: bool = True
    is_view: bool = False  # of one of its operands
    device: str = "cpu"
    requires_grad: bool = False
    is_random: bool = False
