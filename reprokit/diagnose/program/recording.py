"""What a program has reported so far, put together from the events in its inbox."""

from __future__ import annotations

import fcntl
import pickle
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from reprokit.diagnose.program.second_runs import UNCONFINED
from reprokit.model.case import Call, Case, Statement, reachable
from reprokit.model.collectives import Exchange, Turn, World
from reprokit.model.graph import Ref, leaves
from reprokit.model.observation import Observation, Snapshot
from reprokit.model.outcome import INDUCTOR, Divergence, ladder
from reprokit.model.tensors import Recorded, Tensor
from reprokit.pool.client import Client
from reprokit.protocol import events, redaction
from reprokit.protocol.events import CallRef
from reprokit.protocol.inbox import EVENT, Status, read_statuses, take_parcels
from reprokit.protocol.jobs import Code
from reprokit.protocol.replay_jobs import RealResult

_FIRST_KEPT, _LAST_KEPT = 3, 2  # calls that stay at hand once they are tested, for failures that need a history
_SECONDS_TO_BACKWARD = 15
RAISES_AS_EXPECTED = "a compiled call raises, as the test expects"
_NOT_REPLAYED = f"code that Dynamo did not trace would run again, and {UNCONFINED}"


@dataclass(eq=False)
class Item:
    """A recorded call, of a graph or of a whole function."""

    call: CallRef
    order: int  # 0 for the whole call
    result: Observation | Divergence | None = None
    ended: float | None = None  # when the supervisor heard of it
    is_presumed: bool = False  # its failure is a guess, which only a worker can make a finding
    tested: bool = False

    @property
    def position(self) -> tuple[CallRef, int]:
        return self.call, self.order

    @property
    def real(self) -> RealResult | None:
        return RealResult(self.result) if isinstance(self.result, Observation) else None

    @property
    def failure(self) -> Divergence | None:
        return self.result if isinstance(self.result, Divergence) else None

    def fail(self, failure: Divergence, is_presumed: bool) -> None:
        self.result, self.is_presumed, self.tested, self.ended = failure, is_presumed, False, time.monotonic()


@dataclass(eq=False, kw_only=True)
class GraphCall(Item):
    graph: int
    index: int
    values: Call
    exact: bool
    setup: tuple[Statement, ...] | None = None  # in place of the graph's
    turned_non_finite: bool = False
    awaits_backward: bool = False
    in_backward: bool = False
    is_disturbed: bool = False  # its backward pass, so that real gradients which differ prove nothing
    cotangents: dict[int, Tensor] = field(default_factory=dict)
    issued: list[events.Issued] = field(default_factory=list)
    exchanges: tuple[Exchange, ...] = ()
    turns: tuple[Turn | None, ...] = ()  # of its collectives, in eager's order

    @property
    def is_settled(self) -> bool:
        if self.ended is None or self.failure:
            return self.ended is not None
        waits = self.awaits_backward and time.monotonic() - self.ended < _SECONDS_TO_BACKWARD
        return not (self.in_backward or waits)

    @property
    def real(self) -> RealResult | None:
        if not (isinstance(self.result, Observation) and self.exact):
            return None
        return RealResult(self.result, self.cotangents if self.result.gradients else {})


@dataclass(eq=False, kw_only=True)
class WholeCall(Item):
    function: str
    template: Case | str
    snapshot: Snapshot | str
    world: World | None = None
    compiled: bool = False
    suppresses_errors: bool = False
    graphs: int = 0
    graph_ids: frozenset[int] = frozenset()
    graph_break: str | None = None

    @property
    def why_not_replayable(self) -> str | None:
        return next((part for part in (self.template, self.snapshot) if isinstance(part, str)), None)

    @property
    def is_replayable(self) -> bool:
        return self.why_not_replayable is None

    def case(self, earlier: list[WholeCall] | None = None) -> Case:
        assert isinstance(self.template, Case)
        snapshots = [call.snapshot for call in [*(earlier or ()), self] if isinstance(call.snapshot, Snapshot)]
        return replace(self.template, calls=tuple((snapshot, None, None, snapshot.tensors) for snapshot in snapshots))


@dataclass(eq=False)
class RecordedGraph:
    """All compilations of one graph under the same settings, in whatever process."""

    template: Case | str
    found_in: CallRef
    runs_backend: bool
    ddp_bucket_bytes: int | None = None
    is_direct: bool = False  # the program handed it to Inductor itself
    not_compiled_again: str | None = None  # why workers may only run it in eager
    compilations: dict[int, Case | str] = field(default_factory=dict)  # they differ in which sizes are dynamic
    code: dict[int, Code] = field(default_factory=dict)  # by compilation
    texts: tuple[tuple[str, str], ...] = ()
    calls: list[GraphCall] = field(default_factory=list)
    mutated: set[str] = field(default_factory=set)
    differentiable: set[int] = field(default_factory=set)
    reached: set[int] = field(default_factory=set)  # outputs that a backward pass has come through
    retained: set[int] = field(default_factory=set)  # outputs whose gradient the program reads
    reuses_outputs: bool = False
    was_called: bool = False
    sites: dict[str, CallRef] = field(default_factory=dict)  # that have run it, each with a call
    compiled_in: set[CallRef] = field(default_factory=set)

    def presume_a_backward_pass(self) -> None:
        """For one whose way was not seen: unless another has shown it, it comes through every output that it can."""
        self.reached |= self.reached or self.differentiable

    def case(self, calls: list[GraphCall]) -> Case:
        template = self.compilations[calls[0].graph] if calls else self.template
        assert isinstance(template, Case)
        graph = template.graph
        template = replace(template, setup=calls[-1].setup) if calls and calls[-1].setup else template
        unreached = {graph.outputs[index] for index in self.differentiable - self.reached if self.reached}
        case = template.with_calls([call.values for call in calls]).with_settings(
            backward=bool(self.reached),
            no_gradient=tuple(sorted(out.name for out in unreached if isinstance(out, Ref))),
            retained=tuple(
                out.name for at, out in enumerate(graph.outputs) if at in self.retained and isinstance(out, Ref)
            ),
        )
        # Autograd forbids changing a leaf in place. Any other input becomes one, so that its gradient can be read.
        return case.map_tensors(lambda name, tensor: replace(tensor, leaf=tensor.leaf or name not in self.mutated))


class Recording:
    def __init__(self, client: Client, inbox: Path, expects_errors: bool = False) -> None:
        self.client, self.inbox, self._expects_errors = client, inbox, expects_errors
        self.raised: list[CallRef] = []  # as expected, and so were dropped
        self.graphs: list[RecordedGraph] = []
        self.whole_calls: dict[CallRef, WholeCall] = {}
        self.first_calls: dict[str, WholeCall] = {}  # by site
        self.refused: dict[CallRef, str] = {}
        self.not_recorded: list[events.NotRecorded] = []
        self.sites: list[events.SiteFound] = []
        self.graph_break: tuple[CallRef, str] | None = None
        self.skipped_layer: str | None = None  # of torch's own, which `.compile()` has left as it was
        self.others: list[Any] = []  # events about the program as a whole
        self.cost_events: list[Any] = []
        self.has_turned_non_finite: set[int] = set()  # the numbers of such calls
        self.untested_bytes = 0
        self._of_earlier_runs = client.store.keys()
        self.compilations = 0
        self.last_heard = time.monotonic()
        self._graphs: dict[int, RecordedGraph] = {}
        self._graph_calls: dict[tuple[int, int], GraphCall] = {}

    def take_parcels(self) -> None:
        self.client.store.folder.mkdir(parents=True, exist_ok=True)
        for parcel in take_parcels(self.inbox):
            event = pickle.loads((parcel / EVENT).read_bytes())
            for file in (file for file in parcel.iterdir() if file.name != EVENT):
                if not (kept := self.client.store.path(file.name)).exists():
                    self.untested_bytes += file.stat().st_size
                    shutil.move(file, kept)
            self.last_heard = time.monotonic()
            self._take(event)

    def statuses(self) -> dict[int, Status]:
        return read_statuses(self.inbox)

    @property
    def calls(self) -> int:
        return sum(status.calls for status in self.statuses().values())

    def is_alive(self, process: int) -> bool:
        with (self.inbox / f"status-{process}").open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def event(self, kind: type[Any]) -> Any:
        return next((event for event in self.others if isinstance(event, kind)), None)

    @property
    def setting_left_out(self) -> str | None:
        """Return why it proves nothing that a worker's compilation is right, if it does not."""
        event = self.event(events.SettingLeftOut)
        return event and event.text

    @property
    def saw_backward(self) -> bool:
        return self.event(events.BackwardSeen) is not None

    def graph_calls(self) -> Iterator[tuple[RecordedGraph, GraphCall]]:
        return ((graph, call) for graph in self.graphs for call in graph.calls)

    def graph_with_id(self, number: int) -> RecordedGraph | None:
        return self._graphs.get(number)

    def forget_tested(self, still_needed: set[str]) -> None:
        """Drop all but the first and last calls of each graph and function, and the data that only they had."""
        for graph in self.graphs:
            graph.calls = _thinned(graph.calls)
        self._graph_calls = {(call.graph, call.index): call for _, call in self.graph_calls()}
        functions: dict[str, list[WholeCall]] = {}
        for whole in self.whole_calls.values():
            functions.setdefault(whole.function, []).append(whole)
        self.whole_calls = {whole.call: whole for calls in functions.values() for whole in _thinned(calls)}
        items: list[Item] = [*self._graph_calls.values(), *self.whole_calls.values()]
        self.client.store.keep_only(still_needed.union(self._of_earlier_runs, *map(_data_keys, items)))
        self.untested_bytes = 0

    def _cleaned(self, template: Case | str) -> Case | str:
        """Leave out the statements that only restate what a new process starts with."""
        if isinstance(template, str):
            return template
        return replace(template, setup=tuple(s for s in template.setup if s not in self.client.default_state))

    def _take(self, event: Any) -> None:
        match event:
            case events.CallStarted(call, function, template, snapshot, world):
                function, template = f"{function} {call.process}", self._cleaned(template)
                snapshot = snapshot if self.client.may_replay else _NOT_REPLAYED
                self.whole_calls[call] = WholeCall(
                    call, 0, function=function, template=template, snapshot=snapshot, world=world
                )
                self.first_calls.setdefault(call.where, self.whole_calls[call])
            case events.CallEnded(call, Divergence()) if self._expects_errors:
                self._drop(call)
            case events.GraphReturned(number, index, Divergence()) if self._expects_errors:
                self._abandon(number, index)
            case events.BackwardFailed() if self._expects_errors:
                pass
            case events.CallEnded(call, result, compiled, graphs, graph_break):
                self.graph_break = self.graph_break or (graph_break and (call, graph_break)) or None
                for ran in filter(None, map(self._graphs.get, event.graph_ids)):  # it may post no calls of its own
                    ran.sites.setdefault(call.where, call)
                if not graphs:
                    self.skipped_layer = self.skipped_layer or event.torch_layer
                if whole := self.whole_calls.get(call):
                    whole.result, whole.ended, whole.is_presumed, whole.tested = result, time.monotonic(), False, False
                    whole.compiled, whole.graphs, whole.graph_break = compiled, graphs, graph_break
                    whole.suppresses_errors = event.suppresses_errors
                    whole.graph_ids = event.graph_ids
            case events.CallRefused(call, reason):
                self.refused[call] = reason
            case events.NotRecorded():
                self.not_recorded.append(event)
            case events.SiteFound():
                self.sites.append(event)
            case events.GraphFound(number, call, template, runs_backend):
                self._found(
                    number,
                    RecordedGraph(self._cleaned(template), call, runs_backend, event.ddp_bucket_bytes, event.is_direct),
                )
            case events.GraphCalled(number, index, call, order, values, exact) if self._has_template(number):
                self._abandon(number, index)
                made = GraphCall(call, order, graph=number, index=index, values=values, exact=exact)
                made.setup = event.setup and tuple(s for s in event.setup if s not in self.client.default_state)
                self._graphs[number].sites.setdefault(call.where, call)
                self._graph_calls[number, index] = made
                self._graphs[number].calls.append(made)
            case events.CodeGenerated(number, signature, code):
                if graph := self._graphs.get(number):
                    graph.code[number] = (*graph.code.get(number, ()), (signature, code))
                    graph.texts += event.text
            case events.GraphAbandoned(number, index):
                self._abandon(number, index)
            case events.GraphReturned(number) | events.BackwardStarted(number) | events.BackwardEnded(number):
                if number in self._graphs:
                    self._update(self._graphs[number], self._graph_calls.get((number, event.index)), event)
            case events.Issued(number, index):
                if issuer := self._graph_calls.get((number, index)):
                    issuer.issued.append(event)
            case events.OutputReached(number, position):
                if number in self._graphs:
                    self._graphs[number].reached.add(position)
                    self._graphs[number].differentiable.add(position)
            case events.OutputReused(number):
                self._graphs[number].reuses_outputs = True
            case events.GraphBroke() | events.Recompiled() | events.PhasesTimed() | events.CudaGraphsSkipped():
                self.cost_events.append(event)
            case events.Surroundings(values, sources):
                redaction.learn(values, sources)
            case events.GpusChosen(visible):
                self.client.chosen_gpus = visible
            case _ if event not in self.others:
                self.others.append(event)

    def _found(self, number: int, graph: RecordedGraph) -> None:
        self.compilations += 1
        if not self.client.may_replay and isinstance(graph.template, Case) and _has_users_code(graph.template):
            graph.template, graph.not_compiled_again = _traced_part(graph.template), _NOT_REPLAYED
        digest = isinstance(graph.template, Case) and graph.template.digest
        same = (known for known in self.graphs if isinstance(known.template, Case) and known.template.digest == digest)
        self._graphs[number] = next(same, graph)
        self._graphs[number].compilations[number] = graph.template
        self._graphs[number].compiled_in.add(graph.found_in)
        self._graphs[number].sites.setdefault(graph.found_in.where, graph.found_in)
        if self._graphs[number] is graph:
            self.graphs.append(graph)

    def _has_template(self, number: int) -> bool:
        return number in self._graphs and isinstance(self._graphs[number].template, Case)

    def _abandon(self, number: int, index: int) -> None:
        if call := self._graph_calls.pop((number, index), None):
            self._graphs[number].calls.remove(call)

    def _drop(self, call: CallRef) -> None:
        """Keep only those of its graphs that have returned."""
        self.raised.append(call)
        self.whole_calls.pop(call, None)
        self.first_calls = {where: first for where, first in self.first_calls.items() if first.call != call}
        for key in [key for key, each in self._graph_calls.items() if each.call == call and not each.ended]:
            self._abandon(*key)

    def _update(self, graph: RecordedGraph, call: GraphCall | None, event: Any) -> None:
        if isinstance(event, events.GraphReturned):
            graph.was_called = True
            graph.mutated |= event.mutated
            graph.differentiable |= event.differentiable
            if call:
                call.result, call.ended, call.is_presumed, call.tested = event.result, time.monotonic(), False, False
                call.awaits_backward, call.turned_non_finite = bool(event.differentiable), event.turned_non_finite
                call.exchanges = event.exchanges
                self.has_turned_non_finite.update([call.call.number] if event.turned_non_finite else ())
        elif isinstance(event, events.BackwardEnded):
            graph.reached |= event.cotangents.keys()
            graph.retained |= event.retained
            if call:
                call.awaits_backward = call.in_backward = False
                call.ended, call.is_disturbed = call.ended and time.monotonic(), event.is_disturbed
                call.cotangents, call.exchanges = event.cotangents, call.exchanges + event.exchanges
                if isinstance(call.result, Observation) and event.gradients:
                    call.result.gradients, call.tested = event.gradients, False
        elif call:
            call.in_backward = True


def _has_users_code(case: Case) -> bool:
    settings = case.settings
    if settings.predicate_code:  # whose very purpose is to be run again and again
        return case.graph.has_foreign_ops
    is_carried = any(statement.role == "definition" for statement in case.setup)
    return is_carried or case.graph.has_foreign_ops or settings.backend not in ladder(INDUCTOR)


def _traced_part(case: Case) -> Case | str:
    """Return a case whose eager run needs only the ops that Dynamo traced, or why there is none."""
    if case.graph.has_foreign_ops or case.has_subclasses or case.settings.saved_tensor_hooks:
        return _NOT_REPLAYED
    lines = (statement for statement in case.setup if statement.role == "config")
    return replace(case, setup=tuple(line for line in lines if not reachable(case.setup, line.text)))


def _thinned(calls: list[Any]) -> list[Any]:
    middle = calls[_FIRST_KEPT:-_LAST_KEPT]
    dropped = {id(call) for call in middle if call.tested and not call.failure}
    return [call for call in calls if id(call) not in dropped]


def _data_keys(item: Item) -> set[str]:
    held: list[Any] = [*item.result.tensors_by_kind().values()] if isinstance(item.result, Observation) else []
    keys = set()
    if isinstance(item, GraphCall):
        held += [item.values, item.cotangents, [(each.sent, each.received) for each in item.exchanges]]
    elif isinstance(item, WholeCall) and isinstance(item.snapshot, Snapshot):
        held.append(item.snapshot.tensors)
        keys.add(item.snapshot.key)
    return keys | {
        leaf.data.key for leaf in leaves(held) if isinstance(leaf, Tensor) and isinstance(leaf.data, Recorded)
    }
