"""All that the recorder asks of the code that makes cases. Whoever starts a recorder hands it a Describer."""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from reprokit.model.case import Call, Case
from reprokit.model.graph import Graph
from reprokit.protocol.store import Store


class DescribedGraph(Protocol):
    """Reads a graph's inputs from the arguments that the backend's function gets."""

    graph: Graph
    is_distributed: bool

    def arguments(self, args: Sequence[Any]) -> list[Any]: ...

    def identities(self, args: Sequence[Any]) -> list[Any]: ...

    def call(self, args: Sequence[Any], store: Store) -> Call: ...


class Site(Protocol):
    """One use of the compiler. Its templates are cases without calls; they raise Unsupported."""

    backend: Any
    overridden: bool  # by --backend
    mode: str | None
    options: dict[str, Any]

    @property
    def stage(self) -> str: ...

    def call_template(self) -> Case: ...

    def graph_template(self, module: Any, inputs: Sequence[Any]) -> tuple[DescribedGraph, Case]: ...


class Describer(Protocol):
    def modules(self) -> list[types.ModuleType]:
        """Return the user's own modules."""

    def cells(self) -> list[str]:
        """Return the names of a notebook's cells."""

    def running_line(self) -> tuple[str, int | None]:
        """Return the file and the line that makes the current call."""

    def running_scopes(self) -> Any:
        """Return what `site` needs to know of the place where torch.compile is being called."""

    def look_at_settings(self) -> object:
        """Take torch's flags, config and patches for the templates that follow. Returns what `look_at_patches` does."""

    def look_at_patches(self) -> object:
        """Return a value that changes when the program patches torch, or takes a patch back."""

    def site(self, backend: Any, options: dict[str, Any], scopes: Any, post: Callable[[Any], None]) -> Site: ...
