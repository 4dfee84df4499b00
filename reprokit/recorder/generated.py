"""Pass on the code that Inductor generates in the program or takes from a cache, so that this code is tested."""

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
        recorder, entries = self.recorder, compat.entries
        recorder.patch_once_imported(entries.INDUCTOR_CACHE, partial(entries.inductor_cache_hits, self._on_hit))
        recorder.patch_once_imported(entries.AUTOGRAD_CACHE, partial(entries.autograd_cache_hits, self._on_hit))
        if not recorder.plan.is_stored:
            recorder.patch_once_imported(entries.INDUCTOR_CODE, partial(compat.generated.builds, self._on_built))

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
                text = _texts([compiled] if self.recorder.plan.without_graph_caches else [])
                self.recorder.outbox.post(events.CodeGenerated(graph, *packed, text))

    def _on_hit(self, cache: str, key: str, graphs: list[Any]) -> None:
        recorder, call = self.recorder, self.recorder.thread.call
        with recorder.guarded():
            if recorder.outbox.is_open:
                text = _texts([] if recorder.plan.is_stored else graphs)
                recorder.outbox.post(events.CacheHit(call.ref if call else None, cache, key, text))


def _texts(graphs: list[Any]) -> tuple[tuple[str, str], ...]:
    phases = ("backward" if compat.compilation.is_backward(each) else "forward" for each in graphs)
    return tuple(zip(phases, map(compat.generated.as_text, graphs), strict=True))
