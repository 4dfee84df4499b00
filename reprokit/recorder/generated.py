"""Pass on the code that Inductor generates in the program, so that workers test that code and not another."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from reprokit import compat
from reprokit.protocol import events

if TYPE_CHECKING:
    from reprokit.recorder.recorder import Recorder


class _Thread(threading.local):
    graph: int | None = None  # that the backend is compiling


class CodeWatch:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self._thread = recorder, _Thread()
        self._graphs: dict[object, int | None] = {}  # by compilation, whose backward graph is built when it is needed

    def install(self) -> None:
        if not self.recorder.plan.is_stored:
            self.recorder.patch_once_imported(
                compat.entries.INDUCTOR_CODE, partial(compat.generated.builds, self._on_built)
            )

    @contextlib.contextmanager
    def compiling(self, graph: int) -> Iterator[None]:
        outer, self._thread.graph = self._thread.graph, graph
        try:
            yield
        finally:
            self._thread.graph = outer

    def _on_built(self, compiled: Any, lowering: Any) -> None:
        with self.recorder.guarded():
            compilation = compat.generated.compilation_of(compiled)
            graph = self._graphs[compilation] = self._thread.graph or self._graphs.get(compilation)
            if graph and (packed := compat.generated.pack(compiled, lowering)):
                self.recorder.outbox.post(events.CodeGenerated(graph, *packed))
