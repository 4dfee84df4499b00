"""Find a case that shows alone what a call showed in the program."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from reprokit.diagnose.ladder import untested
from reprokit.diagnose.overrides import apply_overrides
from reprokit.diagnose.program.recording import GraphCall, RecordedGraph, WholeCall
from reprokit.diagnose.tester import Tester
from reprokit.model.case import KEEPS_THE_GRAPH, OWN_BUFFERS, Case, Settings
from reprokit.model.classification import Classification
from reprokit.model.cut import keep
from reprokit.model.graph import Graph
from reprokit.model.observation import Snapshot
from reprokit.model.outcome import (
    EAGER,
    EXPORTING,
    ON_PURPOSE,
    PYTHON_STATE,
    Across,
    Divergence,
    Kind,
    Outcome,
    same_failure,
)
from reprokit.model.tensors import Recorded
from reprokit.pool.recorder import ValueRecorder
from reprokit.protocol.replay_jobs import SourceOfCall, TapeCall, WriteScenario
from reprokit.render import repro as render

_MOST_REPEATS = 2048
_SMALLEST_BUCKET = 2**20  # that DistributedDataParallel's splitter takes
_MOST_EARLIER = _FEW_FUNCTIONS = 8
_COLLECTIVES = ("torch.ops._c10d_functional", "torch.ops._dtensor")
FAILURES = (Kind.ERROR, Kind.CRASH, Kind.TIMEOUT)

_log = logging.getLogger(__name__)


def first_that_shows(
    tester: Tester, cases: Iterable[Case], seen: Divergence, eager_fails: bool = False
) -> Classification | None:
    """Classify the first case with this failure, or else the first whose results differ in some other way."""
    fallback: Case | None = None
    on_purpose: list[Case] = []
    tried = set()
    for case in (apply_overrides(case, tester.client.options) for case in cases):
        if case.digest in tried:
            continue
        tried.add(case.digest)
        found = tester.run(case, seen.stage, eager_fails)
        if found is None or found.is_about_strides != seen.is_about_strides:
            continue
        if found.gist == ON_PURPOSE:
            # A helper that only passes the answer on, as a bool, shows nothing.
            if found.kind != Kind.VALUES or (found.probe and found.probe.tolerance):
                on_purpose.append(case)
        elif case.settings.second_backward and found.gist != seen.gist:
            continue  # that pass is a guess, and most backends refuse one in their own way
        elif same_failure(found, seen, Across.PROGRAMS):
            return tester.classify(case)
        elif not found.exception:  # inside a model, a wrong shape or a lost mutation may have surfaced as wrong values
            fallback = fallback or case
    # Only the whole call tells whether asking is_compiling() is the cause.
    if on_purpose and seen.gist == ON_PURPOSE:
        fallback = fallback or on_purpose[0]
    return tester.classify(fallback) if fallback else None


def bare_finding(tester: Tester, backend: str, *seen: Divergence) -> Classification:
    """Make the table of a failure that only the program itself has shown."""
    table = untested(tester.client, None, backend).with_outcome(Outcome(EAGER, "ok"))
    return table.with_outcome(Outcome.diverged(*(replace(divergence, line=None) for divergence in seen)))


def variants_of_graph(graph: RecordedGraph, call: GraphCall, seen: Divergence) -> Iterator[Case]:
    """Yield a graph's call alone, and then with more and more of what surrounded it."""
    alone, at = graph.case([call]), graph.calls.index(call)
    history = graph.case([other for other in graph.calls[: at + 1] if other.exact or other is call][-8:])
    if seen.phase == "backward":
        alone, history = alone.with_settings(backward=True), history.with_settings(backward=True)
    yield alone
    yield history
    if seen.phase == "backward" and seen.kind in FAILURES:  # as for a gradient penalty
        yield from (alone.with_settings(second_backward=how) for how in KEEPS_THE_GRAPH)
        yield graph.case([other for other in graph.calls if other.exact][:8]).with_settings(checkpointed=True)
    data = [cotangent.data for cotangent in call.cotangents.values() if isinstance(cotangent.data, Recorded)]
    if seen.kind == Kind.GRADIENTS and (scale := float(f"{max((max(d.high, -d.low) for d in data), default=0):.1g}")):
        yield from (alone.with_settings(cotangent_scale=signed) for signed in (scale, -scale))
    if graph.ddp_bucket_bytes:
        yield from (alone.with_settings(ddp_bucket_bytes=size) for size in (_SMALLEST_BUCKET, graph.ddp_bucket_bytes))
    if render.uses_inductor(alone, seen.stage):
        yield history.with_settings(graph_caches=True)
    if len(history.calls) <= call.index < _MOST_REPEATS:  # a backend may count its calls
        yield replace(alone, calls=alone.calls * (call.index + 1))


def between_collectives(tester: Tester, case: Case, call: GraphCall) -> Iterator[Case]:
    """Yield the call's ATen graphs without their collectives, whose true results become inputs."""
    if not call.exchanges:
        return
    client = replace(tester.client, exchanges=(call.exchanges,))
    recorder = ValueRecorder(client)
    for lowered in client.lower(case, decompose=False):
        computing = [node.name for node in lowered.graph.nodes if not node.target.startswith(_COLLECTIVES)]
        if cut := keep(lowered, computing, recorder):
            yield cut


def variants_of_call(tester: Tester, history: list[WholeCall], whole: Case, seen: Divergence) -> Iterator[Case]:
    """Yield ways to write out the last of these calls, smallest first. `whole` holds their snapshots."""
    if whole.settings.entry == OWN_BUFFERS:  # its snapshot holds the earlier calls
        yield from filter(None, [tape(tester, whole)])
        outermost = functions(tester, replace(whole, calls=whole.calls[-1:]))[1]
        yield from (case.with_calls([case.calls[-1]]) for case in outermost)
        return
    if seen.kind in FAILURES and (taped := tape(tester, whole)):
        yield taped
        if seen.phase == "backward":
            yield from (taped.with_settings(backward=True, second_backward=how) for how in KEEPS_THE_GRAPH)
    inner, outermost = functions(tester, whole)
    # A function's source shares its globals between runs, so it cannot show what becomes of them.
    inner = inner if seen.gist != PYTHON_STATE else []
    # What needs a history seldom shows in one function, and a library has dozens of them.
    first = len(inner) if seen.kind in FAILURES or len(history) == 1 or len(inner) <= _FEW_FUNCTIONS else 0
    yield from inner[:first]
    yield from scenarios(tester, history, whole)
    yield from (*inner[first:], *outermost)
    if whole.settings.backend in EXPORTING and seen.kind not in FAILURES:  # which have no scenario to carry hooks
        yield from filter(None, [tape(tester, whole)])


def scenarios(tester: Tester, history: list[WholeCall], whole: Case) -> Iterator[Case]:
    """Yield the last call alone, then after the latest one that compiled, and then with more of its history."""
    if whole.settings.backend in EXPORTING:
        return
    *earlier, last = history
    earlier = [call for call in earlier if not call.failure]
    compiled = [call for call in earlier if call.compiled]
    tried = []
    for before in ([], compiled[-1:], [call for call in earlier if call in compiled[-_MOST_EARLIER:] + earlier[-1:]]):
        if before not in tried:
            tried.append(before)
            case = replace(whole, calls=last.case(before).calls)
            contexts = tuple(_other_modes(call.case().settings, whole.settings) for call in [*before, last])
            events: list[Any] = []
            job = WriteScenario(tester.client.stage_run(case.with_settings(backward=False)), whole, contexts)
            tester.client.case_job(case, job, events.append)
            for problem in (event for event in events if isinstance(event, str)):
                _log.info("no scenario could be written:\n%s", problem)
            yield from (event for event in events if isinstance(event, Case))


def _other_modes(own: Settings, around: Settings) -> tuple[str, ...]:
    contexts = [f"torch.{own.grad_mode}()"] if own.grad_mode != around.grad_mode else []
    if own.autocast != around.autocast:
        contexts += [f'torch.autocast("{device}", enabled=False)' for device, _ in around.autocast]
        contexts += [f'torch.autocast("{device}", dtype=torch.{dtype})' for device, dtype in own.autocast]
    return tuple(contexts)


def tape(tester: Tester, whole: Case) -> Case | None:
    last = replace(whole, calls=whole.calls[-1:])

    def events_of(stop_at: int) -> list[Any]:
        job = TapeCall(tester.client.stage_run(last.with_settings(backward=False)), last, stop_at)
        events: list[Any] = []
        tester.client.case_job(last, job, events.append)
        return events

    events = events_of(0)
    if events and type(events[-1]) is int:  # this op never returned
        events = events_of(events[-1])
    return next((event for event in events if isinstance(event, Case) and isinstance(event.program, Graph)), None)


def functions(tester: Tester, whole: Case) -> tuple[list[Case], list[Case]]:
    """Return the source of the last call's functions, each with its earlier calls too, and that of the whole call."""
    events: list[Any] = []
    job = SourceOfCall(tester.client.stage_run(whole.with_settings(backward=False)), whole)
    tester.client.case_job(whole, job, events.append)
    written: list[tuple[int, bool, Case]] = [event for event in events if isinstance(event, tuple)]
    last = len(whole.calls) - 1
    cases = []
    for index, is_whole, case in written:
        if index == last:
            earlier = {
                at: other.calls[0] for at, _, other in reversed(written) if at < last and other.program == case.program
            }
            size = sum(len(statement.text) for statement in case.setup) + case.size[0]
            cases.append(((is_whole, size), case.with_calls([*(earlier[at] for at in sorted(earlier)), *case.calls])))
    cases.sort(key=lambda entry: entry[0])
    return [case for (is_whole, _), case in cases if not is_whole], [case for (is_whole, _), case in cases if is_whole]


def history_of(call: WholeCall, calls: Iterable[WholeCall]) -> list[WholeCall]:
    """Return the call after those of its function that came before it."""
    earlier = [other for other in calls if other.function == call.function and other.call < call.call]
    return [*[other for other in earlier if isinstance(other.snapshot, Snapshot)][-64:], call]
