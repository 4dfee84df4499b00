"""Run a case down the ladder of stages, and say which is to blame."""

from __future__ import annotations

import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from reprokit.case import Case
from reprokit.errors import Cancelled, CannotTest
from reprokit.execution.lab import Ask, Lab, unrolling, usual_timeout
from reprokit.outcome import EAGER, EXPORTING, FAKE, Divergence, Outcome, uses_dynamo
from reprokit.tensors import Filled

_MAX_SECOND_CHANCES = 20


@dataclass(frozen=True)
class Classification:
    case: Case | None  # None for a failure that shows only in the whole script
    outcomes: tuple[Outcome, ...]
    match: str | None = None
    pinned: Divergence | None = None  # the failure that a repro was made for, which stays the verdict

    @property
    def findings(self) -> list[Divergence]:
        return [divergence for outcome in self.outcomes for divergence in outcome.divergences]

    @property
    def verdict(self) -> Divergence | None:
        """The earliest compiling stage that diverges, else eager's own failure, else the fake stage's."""
        heads = [d for o in self.outcomes for d in (o.divergences if o.stage == FAKE else o.divergences[:1])]
        heads.sort(key=lambda divergence: {EAGER: 1, FAKE: 2}.get(divergence.stage, 0))
        return self.pinned or next((divergence for divergence in heads if divergence.matches(self.match)), None)

    @property
    def blames_compiler(self) -> bool:
        return self.verdict is not None and self.verdict.stage not in (EAGER, FAKE)

    def outcome(self, stage: str) -> Outcome:
        return next(outcome for outcome in self.outcomes if outcome.stage == stage)

    def with_outcome(self, changed: Outcome) -> Classification:
        return replace(self, outcomes=tuple(changed if old.stage == changed.stage else old for old in self.outcomes))


@dataclass
class Diagnosis:
    table: Classification
    where: str | None = None  # the call that diverges
    calls: int = 0
    graphs: int = 0
    notes: list[str] = field(default_factory=list)
    size: dict[str, int] | None = None  # of the call's graph, where the case is only one function of it
    other_findings: list[Classification] = field(default_factory=list)
    cases: list[Case] = field(default_factory=list)  # the one with the verdict, or all that are still at hand
    incomplete: str | None = None  # why the target stopped before its end
    opened: set[Path] = field(default_factory=set)  # files with the names of output files, which the target opened


def merged(tables: list[Classification]) -> Classification:
    """One table for several graphs: each stage with the least reassuring outcome that it had."""
    rank = ("diverged", "unsupported", "ok", "skipped")
    outcomes: dict[str, Outcome] = {}
    for outcome in (outcome for table in tables for outcome in table.outcomes):
        options = (outcomes.get(outcome.stage, outcome), outcome)
        outcomes[outcome.stage] = min(options, key=lambda o: (rank.index(o.status), o.message is None))
    return replace(tables[0], outcomes=tuple(outcomes.values()))


def untested(lab: Lab, case: Case | None, backend: str) -> Classification:
    """A table in which no stage has run yet."""
    stages = lab.options.shown(backend)
    if unknown := [stage for stage in lab.options.stages if stage not in stages]:
        known = dict.fromkeys((*stages, *EXPORTING))
        raise CannotTest(f"there is no stage {unknown[0]}. This target has: {', '.join(known)}.")
    return Classification(case, tuple(Outcome(stage, "skipped") for stage in stages), lab.options.match)


def classify(lab: Lab, case: Case, *, every_stage: bool = True, eager: Outcome | None = None) -> Classification:
    """Without `every_stage`, stages after the verdict are skipped."""
    table = untested(lab, case, case.settings.backend)
    eager = eager or lab.run(case, EAGER)
    table = table.with_outcome(eager)
    if eager.divergence and eager.divergence.kind != "error":
        return table  # nothing can be compared with a run that crashes or hangs
    stages = [stage for stage in lab.options.selected(case.settings.backend) if stage != EAGER]
    decided, blamed = threading.Event(), threading.Event()
    # Where a stage may take very long, it is not waited for once an earlier one has given the verdict.
    patience = usual_timeout(case, eager) if unrolling(case) > 1 and not lab.options.timeout else math.inf

    def run(stage: str) -> Outcome:
        deadline = time.monotonic() + patience

        def unwanted() -> bool:
            return decided.is_set() or (blamed.is_set() and time.monotonic() > deadline)

        try:
            for trial in range(lab.options.repeat or 1):
                outcome = lab.run(case, stage, eager, Ask(fresh=trial > 0, cancelled=unwanted))
                if outcome.divergences:
                    break
        except Cancelled:
            if lab.cancelled():
                raise
            return Outcome(stage, "skipped", message=f"still compiling after {patience:g} s; --timeout waits longer")
        return outcome

    jobs = lab.jobs_for(case)
    with ThreadPoolExecutor(jobs) as threads:
        try:
            # The last stage takes the longest, so where there is room it starts first.
            order = stages[-1:] + stages[:-1] if jobs > 1 else stages
            running = {stage: threads.submit(run, stage) for stage in order}
            for stage in stages:
                table = table.with_outcome(running[stage].result())
                if table.blames_compiler:
                    blamed.set()
                    if not every_stage:
                        break
        finally:
            decided.set()
    return table


def propagated(lab: Lab, case: Case) -> Classification:
    """A CUDA case without a GPU. Nothing real can say whose fault an error is, so that is no verdict."""
    blank = case.map_tensors(lambda _, tensor: replace(tensor, data=Filled(0), planted=())).with_settings(
        backward=False
    )
    outcome = lab.case_job(blank, "reprokit.fake.stage:propagate", lab.stage_job(blank))
    if outcome is None or outcome.divergence:
        raise CannotTest(
            f"there is no CUDA device, and this torch cannot propagate fake tensors without one "
            f"({outcome.message if outcome else 'it crashed'}). Use --device cpu, or a machine with a GPU."
        )
    return untested(lab, case, case.settings.backend).with_outcome(outcome)


def second_chances(lab: Lab, table: Classification, seconds: float) -> Classification:
    """Run the last stage of a healthy case again for a while, in case it fails only sometimes."""
    ran = [outcome for outcome in table.outcomes if outcome.status == "ok" and uses_dynamo(outcome.stage)]
    deadline = time.monotonic() + seconds
    for _ in range(_MAX_SECOND_CHANCES if ran and table.case and lab.options.repeat is None else 0):
        if time.monotonic() > deadline or table.case is None:
            break
        outcome = lab.run(table.case, ran[-1].stage, table.outcome(EAGER), Ask(fresh=True))
        if outcome.divergences:
            return table.with_outcome(outcome)
    return table
