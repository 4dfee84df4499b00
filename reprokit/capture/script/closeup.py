"""A closer look at one compiled call of a script: the last before the run pauses."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable
from typing import Any

import torch

from reprokit.capture.script.frames import call_as_source, each_frame, frame_as_source
from reprokit.capture.site import CompileSite
from reprokit.capture.tape import Tape, Taping
from reprokit.core.case import Call, Case, Source
from reprokit.core.errors import Unsupported
from reprokit.core.events import CaseFound, OpReached
from reprokit.read.script_job import Mode, ScriptJob
from reprokit.worker import channel
from reprokit.worker.numerics.noise import RoundingNoiseMode

_EARLIER_CALLS = 64


class Closeup:
    def __init__(self, job: ScriptJob) -> None:
        self.job = job
        self.chosen = (job.until or 0) - 1
        self.left_on = contextlib.ExitStack()  # for the backward pass
        self._history: list[tuple[Any, Source, Call]] = []

    def run(
        self, number: int, site: CompileSite, original: Any, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        mode = self.job.mode
        if mode is Mode.FRAMES and self.chosen - number <= _EARLIER_CALLS:
            self._report_whole_call(number, site, original, args, kwargs)
        if number != self.chosen or mode not in (Mode.SHAKEN, Mode.TAPE, Mode.FRAMES):
            return function(*args, **kwargs)
        if mode is Mode.TAPE:
            return self._taped(site, lambda: function(*args, **kwargs))
        if mode is Mode.SHAKEN:
            self.left_on.enter_context(torch.autograd.set_multithreading_enabled(False))
            self.left_on.enter_context(RoundingNoiseMode(self.job.variant))
            return function(*args, **kwargs)
        with each_frame(lambda frame: self._report_frame(site, frame)):
            return function(*args, **kwargs)

    def _report_whole_call(self, number: int, site: CompileSite, original: Any, args: Any, kwargs: Any) -> None:
        """With the earlier calls of the same function, for failures that take a recompilation."""
        definitions = site.definitions()
        try:
            source, call = call_as_source(original, args, kwargs, definitions, self.job.store)
            self._history.append((original, source, call))
            if number == self.chosen:
                calls = [call for callee, earlier, call in self._history if callee == original and earlier == source]
                channel.emit(CaseFound(site.case(source, calls, definitions, site.dynamic)))
        except (Unsupported, SyntaxError, RecursionError) as error:
            if number == self.chosen:
                channel.emit(CaseFound(str(error)))

    def _report_frame(self, site: CompileSite, frame: types.FrameType) -> None:
        definitions = site.definitions()
        source, call = frame_as_source(frame, definitions, self.job.store)
        channel.emit(CaseFound(site.case(source, [call], definitions, site.dynamic)))

    def _taped(self, site: CompileSite, call: Callable[[], Any]) -> Any:
        tape, definitions = Tape(self.job.store), site.definitions()

        def report(taped: Case) -> None:
            found: Case | str = str(taping.problem)
            if not taping.problem:
                with contextlib.suppress(Unsupported):
                    found = site.case(taped.graph, list(taped.calls), definitions, site.dynamic)
            channel.emit(CaseFound(found))

        def before_op(count: int) -> None:
            channel.emit(OpReached(count))
            if count == self.job.variant:
                report(tape.case())

        taping = Taping(tape, before_op)
        try:
            with taping:
                result = call()
        except Exception:
            report(tape.case())
            raise
        report(tape.case(result, finished=True))
        return result
