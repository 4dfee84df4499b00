"""Questions about a case, answered by workers. A crash or a hang comes back as an Outcome."""

from __future__ import annotations

import copy
import logging
import os
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from reprokit.model.blame import NO_MEMORY, Inspection
from reprokit.model.case import STAND_IN, Case, Source, Statement, recurrent_nodes
from reprokit.model.collectives import Exchange
from reprokit.model.costs import MEASURED, Measurement
from reprokit.model.errors import Cancelled, CannotTest, Mishandled, OutOfMemory, Unsupported
from reprokit.model.graph import Graph, Location
from reprokit.model.machine import Machine
from reprokit.model.observation import ValueInfo
from reprokit.model.options import Options
from reprokit.model.outcome import (
    COST,
    DYNAMO,
    EAGER,
    FAKE,
    INDUCTOR,
    NAN,
    PREDICATE,
    Divergence,
    Kind,
    Outcome,
    Signature,
)
from reprokit.model.reasons import Omission, Reason
from reprokit.pool.other_side import OtherSide
from reprokit.pool.parts import with_parts_compared
from reprokit.pool.pool import Lease, Pool, in_background
from reprokit.pool.process import Died, TimedOut
from reprokit.pool.recorder import ValueRecorder
from reprokit.pool.turns import Turns
from reprokit.protocol import confinement
from reprokit.protocol.environment import LARGE_MODEL, available_cores, available_memory, case_env
from reprokit.protocol.jobs import (
    AskPredicate,
    CaseJob,
    Code,
    CollectEnv,
    CompilerChange,
    DescribeDefaults,
    DescribeMachine,
    DescribeValues,
    FailsOnFakes,
    FindNonFinite,
    Inspecting,
    IsolateFake,
    Job,
    LowerToAten,
    MeasureCost,
    RecordValues,
    RunCompiled,
    RunEager,
    RunFake,
    SaveData,
    StageRun,
    ValueDescribed,
    WarmUp,
)
from reprokit.protocol.store import Store
from reprokit.render import repro as render
from reprokit.render.forward import spell_forward
from reprokit.render.names import in_users_terms, with_names

FIRST_TIMEOUT = 600  # seconds, for a call of which nothing is known yet
_WORKER_BYTES = 2**30
_COPIES_OF_INPUTS = 6  # eager, compiled and float64 runs with their gradients
MAX_JOBS = 8
_MEASURING = 4  # times as long as one call, since it repeats them
_LOG_PREFIX = re.compile(r"^(\[rank\d+\]:)? ?\[?[IWEF]\d{3,8} [\d:.]+ [^\]]*\] ?")  # with a time and a process id
_LARGE_INPUTS = 2**27
_STAGE_JOBS: dict[str, type[CaseJob[Outcome]]] = {
    EAGER: RunEager,
    FAKE: RunFake,
    NAN: FindNonFinite,
    PREDICATE: AskPredicate,
}

_log = logging.getLogger(__name__)

T = TypeVar("T")


def _ignore(event: Any) -> None:
    pass


def death_as_divergence(stage: str, death: Died | TimedOut, last_words: str = "") -> Divergence:
    call, phase = (death.during.call, death.during.phase or "backward") if death.during else (0, "forward")
    if isinstance(death, TimedOut):
        return Divergence(stage, Kind.TIMEOUT, f"no result after {death.seconds:g} s", call, phase)
    last_line = _LOG_PREFIX.sub("", last_words.rpartition("\n")[2])[:200]
    message = f"the process died of {death.cause}" + (f": {last_line}" if last_line else "")
    return Divergence(stage, Kind.CRASH, message, call, phase, exception=death.cause, detail=last_words)


@dataclass(frozen=True)
class Query:
    """How to run one stage."""

    pinned: Divergence | None = None  # only this failure matters, which allows shortcuts
    timeout: float | None = None
    fresh: bool = False  # in a worker that has run nothing else
    cancelled: Callable[[], bool] = lambda: False
    change: CompilerChange | None = None
    on_event: Callable[[Any], None] = _ignore
    uncompiled: Location | None = None
    exact: bool = False  # look into the compilation too, if it is Inductor's
    code: Code = ()  # to run in place of what Inductor would generate
    has_real_results: bool = False  # of the case's calls, which are compared with eager apart
    without_kernels: bool = False


class _Room(IntEnum):
    """The ways to run a job, each for when memory has run out in the one before."""

    SHARED = 0
    ALONE = 1
    RECOMPUTING = 2

    def given_to(self, run: StageRun) -> StageRun:
        return replace(run, alone=self >= _Room.ALONE, recomputes=self is _Room.RECOMPUTING)


@dataclass
class Client:
    pool: Pool
    store: Store
    options: Options
    stop: threading.Event = field(default_factory=threading.Event)
    chosen_gpus: str | None = None  # what the target has set CUDA_VISIBLE_DEVICES to
    uses_all_gpus: bool = False
    lists_costs: bool = False
    exchanges: tuple[tuple[Exchange, ...], ...] = ()  # for each call of the cases, its real collectives
    other_side: OtherSide | None = None
    _turns: Turns = field(default_factory=Turns)
    _rooms: dict[tuple[int, ...], _Room] = field(default_factory=dict)  # that cases of each size have needed
    _replaying: list[Lease] | None = None  # the workers that a routine question has had

    @staticmethod
    def set_up(pool: Pool, folder: Path, options: Options) -> Client:
        """`folder` is for the store, and lies in the pool's scratch folder, where alone workers can write.

        A pool can outlive a run, so it is given this one's memory limit.
        """
        pool.limit_memory(options.memory_limit)
        client = Client(pool, Store(folder), options)
        client.other_side = OtherSide.named(client, options.against) if options.against else None
        return client

    def cancelled(self) -> bool:
        return self.stop.is_set() or self.pool.interrupted

    @property
    def may_replay(self) -> bool:
        """Tell whether code of the user's that Dynamo did not trace may run again."""
        return confinement.is_available() or self.options.rerun

    @property
    def has_gpu(self) -> bool:
        return self.pool.fork_server(case_env()).has_gpu

    @cached_property
    def machine(self) -> Machine:
        return self.job(DescribeMachine(self.has_gpu), gpu=True)

    @cached_property
    def default_state(self) -> frozenset[Statement]:
        return self.job(DescribeDefaults())

    def environment(self) -> str:
        """Return what torch's collect_env says, or nothing if it fails."""
        with suppress(CannotTest, RuntimeError):
            self.pool.described = self.pool.described or self.job(CollectEnv(), gpu=True)
        return self.pool.described

    def jobs_for(self, case: Case, eager: Outcome | None = None) -> int:
        """How many queries to run side by side: as asked, else what cores and memory allow."""
        if self.options.jobs:
            return self.options.jobs
        if self._rooms.get(_size_of(case)):
            return 1
        each = _WORKER_BYTES + max(
            _COPIES_OF_INPUTS * case.measure()["input_bytes"], 2 * eager.gpu_bytes if eager else 0
        )
        memory = available_memory()
        if case.uses_cuda:
            memory = min(memory, self.machine.free_gpu_bytes * len(self.machine.gpus))
        return max(1, min(available_cores(), memory // each, MAX_JOBS))

    @property
    def visible_gpus(self) -> tuple[str, ...]:
        return (self.chosen_gpus,) if self.chosen_gpus else ()

    def gpus_for(self, case: Case) -> tuple[str, ...]:
        """Return the GPUs to take in turn: all, if they are alike and neither the target nor the case names one."""
        if self.chosen_gpus or not self.uses_all_gpus or case.devices - {"cpu"} != {"cuda"}:
            return self.visible_gpus
        if len(self.machine.gpus) < 2 or len(set(self.machine.gpus)) > 1:
            return ()
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return tuple(visible.split(",") if visible else map(str, range(len(self.machine.gpus))))

    def warm_up_workers(self, case: Case) -> None:
        """On a GPU each worker must warm itself, so all start on that now and not at their first query."""

        def warm_up() -> None:
            with self._lease(case, render.runnable(case), inductor=True, fresh=True) as lease:
                lease.worker.call(WarmUp("cuda"))

        if case.uses_cuda and self.has_gpu and INDUCTOR in self.options.selected(case.settings.backend):
            for _ in range(self.jobs_for(case) - 1):
                in_background(warm_up)

    def routinely(self, question: Callable[[Client], T], is_plain: Callable[[T], bool]) -> T:
        """Let workers that have replayed other whole calls answer, since they have made their imports and started CUDA.

        What those calls left behind could be why an answer is not plain, so that one comes from a new worker.
        """
        thrifty, leases = copy.copy(self), list[Lease]()
        thrifty._replaying = leases
        try:
            if is_plain(answer := question(thrifty)):
                return answer
            self.pool.dismiss_idle(leases)
            if all(lease.jobs == 1 for lease in leases):
                return answer
        except Exception as error:
            if isinstance(error, Cancelled) or all(lease.jobs == 1 for lease in leases):
                raise
        return question(self)

    @contextmanager
    def _lease(self, case: Case, runnable: render.Runnable, **how: Any) -> Iterator[Lease]:
        may_use_gpu = runnable.cuda or "cuda" in runnable.setup + runnable.body
        if not may_use_gpu and INDUCTOR in self.options.selected(case.settings.backend):
            self.pool.fork_server(case.settings.env).start_warming()
        gpus, replays = self.gpus_for(case) if may_use_gpu else None, case.is_snapshot and self._replaying is not None
        with self.pool.lease(case.settings.env, runnable.setup, gpus=gpus, replays=replays, **how) as lease:
            if replays and self._replaying is not None:
                self._replaying.append(lease)
            yield lease

    def run(self, case: Case, stage: str, eager: Outcome | None = None, query: Query = Query()) -> Outcome:
        """Run one stage. All but eager need eager's outcome."""
        if stage == COST:
            outcome = self._cost_as_outcome(case)
        else:
            outcome = _in_users_terms(self._in_turn(case, partial(self._run, case, stage, eager, query)), case)
        if outcome.inspection and outcome.inspection.parts:
            on_part = partial(self._run_part, stage=stage, eager=eager, query=query)
            outcome = replace(
                outcome, inspection=with_parts_compared(case, outcome.inspection, ValueRecorder(self), on_part)
            )
        is_right = all(divergence.is_about_strides for divergence in outcome.divergences)
        if self.other_side and is_right and stage not in (FAKE, COST) and isinstance(case.program, Graph):
            there = _in_users_terms(self.other_side.compare(self, case, stage, eager or outcome), case)
            outcome = (
                replace(there, seconds=outcome.seconds, uses_rng=outcome.uses_rng) if there.divergence else outcome
            )
        result = f"{outcome.divergence or outcome.status}" + ", on the program's code" * outcome.ran_programs_code
        _log.debug("the case was:\n%s", case.program.body if isinstance(case.program, Source) else "a graph")
        _log.info(
            "%s on %d ops, %d calls: %s (%.2f s)", stage, case.program.ops, len(case.calls), result, outcome.seconds
        )
        return outcome

    def _run_part(self, part: Case, stage: str, eager: Outcome | None, query: Query) -> Outcome:
        """Where the graph that the passes leave cannot be interpreted, its kernels are built."""
        for without_kernels in (True, False):
            how = replace(query, code=(), without_kernels=without_kernels)
            if not (outcome := self._in_turn(part, partial(self._run, part, stage, eager, how))).divergence:
                break
        _log.info("the passes on a part of %d ops (%.2f s)", part.program.ops, outcome.seconds)
        return outcome

    def measure(self, case: Case, setting: str = "", on_arguments: str = "") -> Measurement:
        """Measure the cost that the case's settings name. Time is measured while no other query runs."""
        goal = case.settings.goal
        assert goal
        run = self.stage_run(case, COST, Outcome(EAGER, "ok"))
        job = MeasureCost(run, render.measuring(case, goal), setting, on_arguments)
        is_timed = goal.kind in (Kind.SLOW, Kind.COMPILE_TIME)
        inductor = render.uses_inductor(case, COST) or goal.kind is Kind.COMPILE_TIME
        with (
            self._turns.alone() if is_timed else self._turns.shared(),
            self._lease(case, run.runnable, inductor=inductor) as lease,
        ):
            try:
                return lease.worker.call(job, timeout=_MEASURING * FIRST_TIMEOUT, cancelled=self.cancelled)
            except (Died, TimedOut) as death:
                raise Unsupported(f"its cost cannot be measured: {death_as_divergence(COST, death).message}") from None

    def _cost_as_outcome(self, case: Case) -> Outcome:
        assert case.settings.goal
        start, kind, measured = time.monotonic(), case.settings.goal.kind, self.measure(case)
        if not measured.is_a_cost:
            return Outcome(COST, "ok", message=measured.text)
        severity = measured.value if kind in MEASURED else 0
        found = Divergence(COST, kind, measured.text, len(case.calls) - 1, severity=severity)
        return Outcome.diverged(found, seconds=time.monotonic() - start)

    def _in_turn(self, case: Case, query: Callable[[_Room], T]) -> T:
        """Beside other queries; alone if memory then runs out; and then recomputing activations."""
        size = _size_of(case)
        is_large = not case.uses_cuda and case.measure()["input_bytes"] > LARGE_MODEL
        # A whole call needs the room that its graphs did.
        least = max(
            [_Room.ALONE if is_large else _Room.SHARED, *(self._rooms.copy().values() if case.is_snapshot else ())]
        )
        while True:
            room = self._rooms.get(size, least)
            with self._turns.shared() if room is _Room.SHARED else self._turns.alone():
                if room is not _Room.SHARED:
                    self.pool.dismiss_idle()
                try:
                    return query(room)
                except OutOfMemory as error:
                    if room is _Room.RECOMPUTING:
                        raise
                    self._rooms[size] = max(_Room(room + 1), self._rooms.get(size, room))
                    _log.info("the job is run again, %s, after: %s", self._rooms[size].name.lower(), error)

    def _run(self, case: Case, stage: str, eager: Outcome | None, query: Query, room: _Room) -> Outcome:
        """Run the stage. If the exact comparisons may be why it fails, run it again without them."""
        without_them = partial(self._run_once, case, stage, eager, replace(query, exact=False), room)
        wanted = query.exact and not self.options.has_tolerance  # tolerances decide alone
        if not (wanted and isinstance(case.program, Graph) and (query.code or render.uses_inductor(case, stage))):
            return without_them()
        events: list[Any] = []

        def has_ended_inside() -> bool:
            return [event for event in events if isinstance(event, Inspecting)][-1:] == [Inspecting.BEGINS]

        try:
            outcome = self._run_once(case, stage, eager, replace(query, on_event=events.append), room)
            if room is _Room.SHARED and outcome.inspection and outcome.inspection.lacked_memory:
                raise OutOfMemory(NO_MEMORY)  # which other queries may have held
            if has_ended_inside():
                why = Omission(Reason.REPLAY_CRASHED, f"a run in float64 ended badly: {outcome.message}")
            elif Inspecting.TAPS in events and outcome.divergence and outcome.divergence.kind is Kind.ERROR:
                if (again := without_them()).divergence and again.divergence.kind is Kind.ERROR:
                    return outcome
                why = Omission(Reason.UNEXPLAINED, f"it fails only while its kernels are checked: {outcome.message}")
                return replace(again, inspection=Inspection(faults=(why,)))
            else:
                return outcome
            gap = Inspection(faults=(why,))
        except OutOfMemory:
            if room is _Room.SHARED or not has_ended_inside():
                raise
            gap = Inspection(graphs_left_out=((NO_MEMORY, 1),))
        return replace(without_them(), inspection=gap)

    def _run_once(self, case: Case, stage: str, eager: Outcome | None, query: Query, room: _Room) -> Outcome:
        job = replace(
            room.given_to(self.stage_run(case, stage, eager, query.pinned)),
            change=query.change,
            uncompiled=query.uncompiled,
            exact=query.exact,
            free_gpu_bytes=self.machine.free_gpu_bytes if query.exact and case.uses_cuda else 0,
            code=query.code,
            has_real_results=query.has_real_results,
            without_kernels=query.without_kernels,
        )
        inductor = render.uses_inductor(case, stage)
        timeout = self.options.timeout or query.timeout or usual_timeout(case, eager) * unrolling(case)
        # A backend or op that the user defined may keep state, and a crash may come from an earlier case's damage.
        stateful = stage not in (EAGER, FAKE) and any(statement.role != "config" for statement in case.setup)
        fresh = query.fresh or (query.pinned is not None and query.pinned.kind == Kind.CRASH)
        for last_try in (False, True):
            with self._lease(case, job.runnable, inductor=inductor, fresh=fresh) as lease:
                lease.reusable = not (fresh or _needs_own_worker(case, lease, stateful))
                try:
                    return lease.worker.call(
                        _STAGE_JOBS.get(stage, RunCompiled)(job),
                        timeout=timeout,
                        on_event=query.on_event,
                        cancelled=lambda: self.cancelled() or query.cancelled(),
                    )
                except TimedOut as hang:
                    return Outcome.diverged(death_as_divergence(stage, hang), seconds=timeout)
                except Died as death:
                    if death.killed_from_outside and last_try:
                        raise CannotTest(_killed(death)) from None
                    if not death.killed_from_outside and (last_try or not lease.jobs):
                        if death.during and death.during.is_judging:
                            raise Mishandled(f"measuring the rounding crashed ({death.cause})") from None
                        return Outcome.diverged(death_as_divergence(stage, death, lease.last_words()))
            fresh = True
        raise AssertionError("the last try always returns or raises")

    def describe_values(self, case: Case) -> dict[str, ValueInfo]:
        nodes = [(node.name, node.operands) for node in case.graph.nodes]
        job = DescribeValues(self.stage_run(case), case.graph.inputs, nodes, spell_forward(case).variables)
        events: list[Any] = []
        self.case_job(case, job, events.append)
        return {event.name: event.info for event in events if isinstance(event, ValueDescribed)}

    def record_values(self, case: Case, wanted: dict[str, int]) -> list[dict[str, Any]] | None:
        """For each call, each value as it is before the given line. None if any cannot be had."""
        variables = spell_forward(case).variables
        by_line: dict[int, list[str]] = {}
        for name, line in wanted.items():
            by_line.setdefault(line, []).append(variables.get(name, name))
        recorded: list[dict[str, Any]] = [{} for _ in case.calls]
        for first, same_calls in case.distinct_calls.items():
            job = RecordValues(self.stage_run(case), first, by_line, prefix=case.digest[:6])
            values = self.case_job(case, job) or {}
            if any(variables.get(name, name) not in values for name in wanted):
                return None
            for call in same_calls:
                recorded[call] = {name: values[variables.get(name, name)] for name in wanted}
        return recorded

    def isolate_fake(self, case: Case, signature: Signature) -> Case | None:
        job = IsolateFake(self.stage_run(case), signature)
        isolated = self.case_job(case, job)
        return isolated and replace(isolated, setup=case.setup).with_settings(
            env=case.settings.env, dynamic=case.settings.dynamic, autocast=case.settings.autocast
        )

    def fails_on_fakes(self, case: Case) -> bool:
        return bool(self.case_job(case, FailsOnFakes(self.stage_run(case))))

    def lower(self, case: Case, decompose: bool) -> list[Case]:
        return self.case_job(case, LowerToAten(self.stage_run(case), case, decompose)) or []

    def save_data(self, names: list[str], path: Path) -> None:
        with tempfile.TemporaryDirectory(dir=self.pool.scratch) as folder:
            self.job(SaveData(self.store, names, Path(folder, path.name)))
            shutil.move(Path(folder, path.name), path)

    def job(self, job: Job[T], gpu: bool = False) -> T:
        """Run a job that involves no code of the user's."""
        for last_try in (False, True):
            with self.pool.lease(case_env(), gpus=self.visible_gpus if gpu else None, fresh=last_try) as lease:
                try:
                    return lease.worker.call(job)
                except Died as death:
                    if last_try:
                        raise CannotTest(_killed(death)) from None
        raise AssertionError("the last try always returns or raises")

    def stage_run(
        self, case: Case, stage: str = EAGER, eager: Outcome | None = None, pinned: Divergence | None = None
    ) -> StageRun:
        options = self.options
        job = StageRun(
            render.runnable(case, stage),
            self.store,
            fallback_kernels=options.fallback_kernels,
            exchanges=self.exchanges,
        )
        if eager is None:
            return job
        backend, code = case.settings.backend, case.settings.backend_code
        return replace(
            job,
            stage=stage,
            compile_call=render.compile_call(case, stage),
            eager=eager,
            rtol=options.rtol,
            atol=options.atol,
            precedes_aot_autograd=stage == DYNAMO != backend or (stage == backend and code == STAND_IN),
            only_kind=pinned.kind if pinned else None,
            stop_at_build=pinned.builds if pinned else None,
            # Start-up does not count towards the user's timeout.
            warm_first=case.uses_cuda and options.timeout is not None and render.uses_inductor(case, stage),
        )

    def case_job(
        self, case: Case, job: CaseJob[T], on_event: Callable[[Any], None] = _ignore, inductor: bool = False
    ) -> T | None:
        """Run a job on a case. Returns None if the case ends the worker, as one that crashes or hangs does."""
        waiting = {"timeout": self.options.timeout or FIRST_TIMEOUT, "on_event": on_event, "cancelled": self.cancelled}

        def attempt(room: _Room) -> T | None:
            with self._lease(case, job.run.runnable, inductor=inductor) as lease, suppress(Died, TimedOut):
                lease.reusable = not _needs_own_worker(case, lease)
                return lease.worker.call(replace(job, run=room.given_to(job.run)), **waiting)
            return None

        start = time.monotonic()
        try:
            return self._in_turn(case, attempt)
        finally:
            seconds, name = time.monotonic() - start, type(job).__name__
            _log.info("%s on %d ops, %d calls (%.2f s)", name, case.program.ops, len(case.calls), seconds)


def _size_of(case: Case) -> tuple[int, ...]:
    return tuple(case.measure().values())


def _needs_own_worker(case: Case, lease: Lease, stateful: bool = False) -> bool:
    """Arbitrary source would change later answers, and large inputs would linger on the host."""
    large = not case.uses_cuda and case.measure()["input_bytes"] > _LARGE_INPUTS
    leaves_state = stateful or isinstance(case.program, Source)
    return (leaves_state and not lease.key.replays) or large


def _in_users_terms(outcome: Outcome, case: Case) -> Outcome:
    found = tuple(in_users_terms(divergence, case) for divergence in outcome.divergences)
    message = found[0].message if found else outcome.message and with_names(outcome.message, case)
    return replace(outcome, divergences=found, message=message)


def usual_timeout(case: Case, eager: Outcome | None) -> float:
    if eager is None:
        return FIRST_TIMEOUT
    autotuning = "autotune" in f"{case.settings.mode} {case.settings.options} {case.setup}"
    return round((120 + 2 * case.program.ops + 20 * eager.seconds) * (10 if autotuning else 1))


def unrolling(case: Case) -> int:
    """How much longer it may take than its ops suggest, since a compiler unrolls a recurrent op step by step."""
    return 20 if recurrent_nodes(case) else 1


def _killed(death: Died) -> str:
    return (
        f"one of reprokit's workers was ended by {death.cause}, twice. If memory ran out, free some or pass --jobs 1."
    )
