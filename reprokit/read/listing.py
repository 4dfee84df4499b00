"""A graph as a file gives it: perhaps without values, sizes or some of its parts."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reprokit.model.case import Case
from reprokit.model.graph import Graph
from reprokit.model.tensors import Data
from reprokit.protocol.jobs import CaptureSetup, Job

Line = tuple[int, str]  # its number in the file, and its text
Size = int | str  # a number, or an expression over symbols

CALL_LAYER = "self"  # the target of a node that calls a submodule; its first argument is the submodule's path


class BadLine(Exception):
    """An error in one line of the input. The caller that knows the file turns it into a message."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause, line)
        self.cause, self.line = cause, line


@dataclass(frozen=True)
class Saved:
    """Values in a file: raw bytes, or what torch.save wrote."""

    file: Path
    member: str | None = None  # of a zip archive
    key: str | int | None = None  # a name in a state dict, or a position among sample inputs
    raw: bool = False


@dataclass(frozen=True)
class Spec:
    dtype: str
    shape: tuple[Size, ...]
    stride: tuple[Size, ...] | None = None
    device: str | None = None
    offset: Size = 0
    storage: str | None = None
    requires_grad: bool = False
    parameter: bool = False
    conjugate: bool = False
    data: Data | Saved | None = None


@dataclass(frozen=True)
class Symbolic:
    """A number that varies from call to call. Old repros give its value and not its name."""

    expression: str | None
    hint: int | float | None = None


@dataclass(frozen=True)
class Layer:
    """A torch.nn module, by its constructor."""

    name: str
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    device: str | None = None


@dataclass(frozen=True)
class Missing:
    what: str  # shape or subgraph
    line: int


@dataclass
class Stated:
    """The settings that a file states around its graph."""

    backend: str | None = None
    exports: str | None = None  # the stage that an exported program is meant for
    mode: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    dynamic: bool | None = None
    grad_mode: str = "enable_grad"
    autocast: tuple[tuple[str, str], ...] = ()
    backward: bool = False
    training: bool = True
    outside_fake_mode: bool = False
    config: dict[str, Any] = field(default_factory=dict)
    symbols: dict[str, int | float] = field(default_factory=dict)
    bounds: dict[str, tuple[float, float]] = field(default_factory=dict)


@dataclass
class Kernels:
    """The user's Triton kernels, which are code and not data."""

    line: int = 0
    source: str = ""
    names: list[str] = field(default_factory=list)
    constants: dict[int, dict[str, Any]] = field(default_factory=dict)


@dataclass
class Listing:
    file: str  # as messages name it
    line: int
    graph: Graph
    inputs: dict[str, Any]  # a Spec, a Symbolic, a Missing or a constant for each of the graph's inputs
    lines: dict[str, int] = field(default_factory=dict)  # of each node by name, and of each target's first use
    paths: dict[str, str] = field(default_factory=dict)  # the attribute that an input stands for
    layers: dict[str, Layer] = field(default_factory=dict)
    state: Path | None = None  # a state dict with the attributes' values
    stated: Stated = field(default_factory=Stated)
    kernels: Kernels = field(default_factory=Kernels)
    notes: list[str] = field(default_factory=list)
    guessed_dtypes: set[str] = field(default_factory=set)  # the inputs of which the file gives only the sizes

    def at(self, line: int | None = None) -> str:
        return f"{self.file}, line {line or self.line}" if line or self.line else self.file

    def at_node(self, name_or_target: str) -> str:
        return self.at(self.lines.get(name_or_target))


@dataclass(frozen=True)
class PrepareListing(Job[tuple[Listing, Case]]):
    """Return the vetted listing with its layers and saved values, and its case without inputs."""

    setup: CaptureSetup
    listing: Listing
