"""Note the program's graph breaks, recompilations and compile times, as they happen."""

from __future__ import annotations

import contextlib
import inspect
import linecache
import reprlib
from collections.abc import Iterator
from dataclasses import replace
from time import monotonic
from typing import TYPE_CHECKING, Any

from reprokit import compat
from reprokit.model.graph import Location
from reprokit.model.guards import FailedGuard
from reprokit.model.origins import is_installed
from reprokit.protocol import events
from reprokit.protocol.environment import PACKAGE_FOLDER

if TYPE_CHECKING:
    from reprokit.recorder.recorder import Recorder


class CostWatch:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._own_seconds = 0.0  # that backends and recording have taken
        self._last_graph = 0
        self._recompiled: events.Recompiled | None = None
        self._in_backward: tuple[int, dict[str, float]] | None = None
        self._watches_cuda_graphs = False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with compat.costs.graph_breaks(self._on_break), compat.costs.recompilations(self._on_recompile, self._on_limit):
            yield

    def watch_cuda_graphs(self) -> None:
        if not self._watches_cuda_graphs:
            self._watches_cuda_graphs = True
            self._recorder.patches.enter_context(compat.costs.skipped_cuda_graphs(self._on_skip))

    # Time

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        start, self._own_seconds, self._last_graph, self._recompiled = monotonic(), 0.0, 0, None
        try:
            yield
        finally:
            with self._recorder.guarded():
                seconds = monotonic() - start
                if self._last_graph:
                    self._post(events.PhasesTimed(self._last_graph, {"Dynamo": seconds - self._own_seconds}))
                if self._recompiled:
                    self._post(replace(self._recompiled, seconds=seconds))

    @contextlib.contextmanager
    def apart_from_dynamo(self) -> Iterator[None]:
        start = monotonic()
        try:
            yield
        finally:
            self._own_seconds += monotonic() - start

    @contextlib.contextmanager
    def in_backend(self, graph: int) -> Iterator[None]:
        start, before, self._last_graph = monotonic(), compat.costs.seconds_so_far(), graph
        yield
        with self._recorder.guarded():
            phases = _since(before)
            rest = monotonic() - start - sum(phases.values())
            self._post(events.PhasesTimed(graph, {"AOTAutograd" if phases else "the backend": max(rest, 0), **phases}))

    def in_backward_of(self, graph: int | None) -> None:
        """A backward graph is compiled when it first runs."""
        if self._in_backward and (phases := _since(self._in_backward[1])):
            self._post(events.PhasesTimed(self._in_backward[0], phases))
        self._in_backward = None if graph is None else (graph, compat.costs.seconds_so_far())

    # What torch calls

    def _on_break(self, text: str, stack: Any, skipped: Any) -> None:
        with self._recorder.guarded():
            if (call := self._recorder.thread.call) and self._recorder.thread.tracing:
                traced = [_location(frame.filename, frame.lineno or 0) for frame in stack]
                innermost, name = traced[-1] if traced else None, skipped and _name_of(skipped)
                self._post(events.GraphBroke(call.ref, text[:4000], innermost, _users_line(traced), name))

    def _on_recompile(self, frame: Any, reason: str) -> None:
        with self._recorder.guarded():
            if (call := self._recorder.thread.call) and self._recorder.thread.tracing:
                guard, code = FailedGuard.parse(reason), frame.f_code
                if guard.aspect == "value":
                    with contextlib.suppress(Exception):  # Dynamo has just read it in the same way
                        value = eval(guard.subject, {"G": frame.f_globals}, dict(frame.f_locals))
                        guard = replace(guard, after=reprlib.repr(value))
                at = _users_line([_location(code.co_filename, code.co_firstlineno), *filter(None, [guard.at])])
                self._recompiled = events.Recompiled(call.ref, _name_of(code), replace(guard, at=at))

    def _on_limit(self) -> None:
        self._recompiled = self._recompiled and replace(self._recompiled, is_past_limit=True)

    def _on_skip(self, message: str) -> None:
        with self._recorder.guarded():
            self._post(events.CudaGraphsSkipped(message[:2000], _users_line(Location.all_in(message))))

    def _post(self, event: object) -> None:
        self._recorder.outbox.post(event)


def _name_of(code: Any) -> str:
    resumed = code.co_name.startswith("torch_dynamo_resume_in_")
    return str(code.co_name.removeprefix("torch_dynamo_resume_in_").rpartition("_at_")[0] if resumed else code.co_name)


def _since(before: dict[str, float]) -> dict[str, float]:
    return {phase: now - before[phase] for phase, now in compat.costs.seconds_so_far().items() if now > before[phase]}


def _location(file: str, line: int) -> Location:
    return Location(file, line, linecache.getline(file, line).strip())


def _users_line(traced: list[Location]) -> Location | None:
    """Return the innermost line that is the user's own: of those that are being traced, else of those that run."""
    running, frame = [], inspect.currentframe()
    while frame:
        running.append((frame.f_code.co_filename, frame.f_lineno or 0))
        frame = frame.f_back
    places = [*((at.file, at.line) for at in reversed(traced)), *running]
    own = (
        place for place in places if not (is_installed(place[0]) or place[0].startswith((PACKAGE_FOLDER, "<string")))
    )
    return next((_location(*place) for place in own), traced[-1] if traced else None)
