"""The supervisor's side of one run of the user's script."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from reprokit.core import events
from reprokit.core.case import Call, Case
from reprokit.core.errors import CannotTest, OutOfMemory
from reprokit.core.graph import Ref
from reprokit.core.observation import Observation
from reprokit.core.outcome import EAGER, Divergence, Kind
from reprokit.pool.client import FIRST_TIMEOUT, Client, death_as_divergence
from reprokit.pool.process import Died, TimedOut
from reprokit.read.script_job import Mode, ScriptJob

_SILENCE = 30  # seconds without a compiled call, after which those so far are tested
_START_UP = 120  # seconds that a script may take to its next compiled call, beyond the timeout
_PATIENCE_BY_DEFAULT = 6  # timeouts, where the user has set none


@dataclass
class CompiledCall:
    number: int
    backend: str
    inputs: str
    where: str
    result: Observation | Divergence | None = None
    backward: bool = False  # a gradient reached one of its inputs or graphs
    graph_failed: bool = False
    graph_break: str | None = None  # why some of its ops are in no graph
    refused: str | None = None  # why it cannot be called healthy

    @property
    def failure(self) -> Divergence | None:
        return self.result if isinstance(self.result, Divergence) else None


@dataclass
class RecordedGraph:
    template: Case | str
    calls: list[Call] = field(default_factory=list)
    positions: list[tuple[int, int]] = field(default_factory=list)  # (compiled call, order) of each call
    returned: int = 0
    mutated: set[str] = field(default_factory=set)
    differentiable: set[int] = field(default_factory=set)
    reached: set[int] = field(default_factory=set)

    def case(self) -> Case:
        assert isinstance(self.template, Case)
        graph = self.template.graph
        unreached = {graph.outputs[index] for index in self.differentiable - self.reached if self.reached}
        case = self.template.with_calls(self.calls).with_settings(
            backward=bool(self.reached),
            no_gradient=tuple(sorted(out.name for out in unreached if isinstance(out, Ref))),
        )

        # Autograd forbids changing a leaf in place. Any other input becomes one, so that its gradient can be read.
        return case.map_tensors(lambda name, tensor: replace(tensor, leaf=tensor.leaf or name not in self.mutated))


class ScriptRun:
    """Starts paused. `advance` lets the script go on until it pauses or ends."""

    def __init__(self, client: Client, job: ScriptJob, show_output: Callable[[str], None] | None = None) -> None:
        self.client, self.job, self._show_output = client, job, show_output
        self.calls: list[CompiledCall] = []
        self.graphs: dict[int, RecordedGraph] = {}
        self.cases: list[Case | str] = []
        self.notes: list[str] = []
        self.opened: set[Path] = set()
        self.ops = 0
        self.paused = False
        self.ended: events.Ended | None = None
        self._worker: Any = None
        self._pump: threading.Thread | None = None
        self._order = 0
        self._needs_room = False

    def __enter__(self) -> ScriptRun:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        if self._worker:
            self._worker.stop()
        if self._pump:
            self._pump.join(1)

    def advance(self, until: int | None = None) -> None:
        """Also returns, with the script still running, when it has made its calls and then stays silent."""
        if self.job.target.live:
            self.ended = self.ended or self.job.target.live.run(
                replace(self.job, until=until), self.client.job, self._take
            )
            return
        known = len(self.calls)
        try:
            self._go_on(until)
        except OutOfMemory:
            if self.job.mode is Mode.RECORD:
                raise
            # The recording fitted, so the memory is held by reprokit's idle workers.
            self._let_go()
            del self.calls[known:], self.cases[:]
            self._go_on(until)

    def _go_on(self, until: int | None) -> None:
        wanted = until or len(self.calls) + 1
        while not self.ended:
            if self._worker is None:
                self._start(replace(self.job, until=until, skip=len(self.calls)))
            elif self.paused:
                self._worker.send(until)
            answer = self._next_answer(wanted)
            self.paused = isinstance(answer, events.Paused)
            if isinstance(answer, events.EnvChanged):
                self.stop()
                self.job, self._worker = replace(self.job, env=answer.env), None
            elif isinstance(answer, events.Ended):
                self.ended = answer
                self.stop()
            elif len(self.calls) >= wanted:
                if self.paused and answer.heavy:
                    self._let_go()
                return

    def _let_go(self) -> None:
        """Give up its memory. To go on, it starts again and passes over the calls that it has reported."""
        self.stop()
        self._worker, self._show_output, self._needs_room = None, None, True

    def _next_answer(self, wanted: int) -> Any:
        timeout = self.client.options.timeout or FIRST_TIMEOUT
        if self.job.mode is Mode.LIVE:
            timeout += FIRST_TIMEOUT  # its calls include the compiler's start-up, which does not count

        longest = _START_UP + timeout * (1 if self.client.options.timeout else _PATIENCE_BY_DEFAULT)

        def silence() -> float:
            return self.client.options.timeout or _SILENCE if len(self.calls) >= wanted else longest

        try:
            answer = self._worker.result(timeout, self._take, self.client.cancelled, silence)
        except (Died, TimedOut) as death:
            return self._died(death)
        if answer is None and len(self.calls) < wanted:
            message = f"it made no compiled call for {longest:g} s; --timeout waits longer"
            return events.Ended(Divergence(EAGER, Kind.TIMEOUT, message), self.job.target.name)
        return answer

    def forget_window(self) -> None:
        for graph in self.graphs.values():
            graph.calls, graph.positions, graph.returned = [], [], 0
        for call in self.calls:
            call.result = None

    def _start(self, job: ScriptJob) -> None:
        if self._needs_room:
            self.client.pool.dismiss_idle()
        if self._show_output:
            reading, output = os.pipe()
            self._pump = threading.Thread(target=_pump, args=(reading, self._show_output), daemon=True)
            self._pump.start()
        else:
            output = os.open(os.devnull, os.O_WRONLY)
        try:
            # Never from the warm fork server: the script meets torch as it does under `python`.
            self._worker, _ = self.client.pool.fork(job.env, output, False, {})
        finally:
            os.close(output)
        self._worker.send(job)

    def _died(self, death: Died | TimedOut) -> events.Ended:
        inside_call = death.during is not None and death.during.phase is not None
        if isinstance(death, Died) and death.killed_from_outside:
            raise CannotTest(f"{self.job.target.name} was ended by {death.cause}. If memory ran out, free some.")
        if isinstance(death, Died) and death.status == 0 and not inside_call:
            return events.Ended()
        failure = death_as_divergence(EAGER, death)
        if inside_call:
            self.calls[-1].result = failure
            return events.Ended()
        return events.Ended(failure, self.job.target.name)

    def _take(self, event: Any) -> None:
        match event:
            case events.CallStarted(backend, inputs, where):
                self.calls.append(CompiledCall(len(self.calls), backend, inputs, where))
            case events.CallEnded(result, graph_break):
                self.calls[-1].result, self.calls[-1].graph_break = result, graph_break
            case events.CallRefused(reason):
                self.calls[-1].refused = self.calls[-1].refused or reason
            case events.GradientSeen(number, path, gradient):
                call = self.calls[number]
                call.backward = True
                if isinstance(call.result, Observation):
                    call.result.gradients[path] = gradient
            case events.GraphFound(number, str(reason)):
                self.graphs[number] = RecordedGraph(reason, positions=[self._position()])
            case events.GraphFound(number, case):
                self.graphs[number] = RecordedGraph(case)
            case events.GraphCalled(number, values):
                self.graphs[number].calls.append(values)
                self.graphs[number].positions.append(self._position())
                self.calls[-1].graph_failed = True  # until it returns
            case events.GraphReturned(number, mutated, differentiable):
                graph = self.graphs[number]
                graph.returned += 1
                graph.mutated |= mutated
                graph.differentiable |= differentiable
                self.calls[-1].graph_failed = False
            case events.BackwardReached(number, output):
                self.graphs[number].reached.add(output)
                self.calls[-1].backward = True
            case events.CaseFound(case):
                self.cases.append(case)
            case events.GpusChosen(visible):
                self.client.chosen_gpus = visible
            case events.FileOpened(path):
                self.opened.add(path)
            case events.OpReached(count):
                self.ops = count
            case events.Note(text) if text not in self.notes:
                self.notes.append(text)

    def _position(self) -> tuple[int, int]:
        self._order += 1
        return len(self.calls) - 1, self._order


def _pump(descriptor: int, show: Callable[[str], None]) -> None:
    with open(descriptor, errors="replace") as lines:
        while line := lines.readline(2**16):
            show(line)
