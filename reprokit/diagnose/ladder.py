"""Run a case down the ladder of stages, and say which is to blame."""

from __future__ import annotations

import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import reduce

from reprokit.model.case import Case
from reprokit.model.classification import Classification
from reprokit.model.errors import Cancelled, CannotTest, OutOfMemory
from reprokit.model.options import EVERY_STAGE, Options
from reprokit.model.outcome import EAGER, EXPORTING, FAKE, Kind, Outcome, uses_dynamo
from reprokit.model.reasons import Omission, Reason
from reprokit.model.tensors import Filled
from reprokit.pool.client import Client, Query, unrolling, usual_timeout
from reprokit.protocol.jobs import PropagateFakes

_MAX_RETRIES = 20
_NOT_NEEDED = "not needed, since the backend is right; --stage all runs it"


def untested(client: Client, case: Case | None, backend: str) -> Classification:
    """A table in which no stage has run yet."""
    stages = client.options.shown(backend)
    if unknown := [stage for stage in client.options.stages if stage not in (*stages, EVERY_STAGE)]:
        known = dict.fromkeys((*stages, *EXPORTING))
        raise CannotTest(f"there is no stage {unknown[0]}. This target has: {', '.join(known)}.")
    selected = client.options.selected(backend)
    skipped = (Outcome(s, "skipped", message=None if s in selected else Reason.NOT_SELECTED.in_words) for s in stages)
    return Classification(case, tuple(skipped), client.options.match)


def classify(
    client: Client,
    case: Case,
    *,
    every_stage: bool = True,
    eager: Outcome | None = None,
    exact: bool = True,
    as_it_ran: Query | None = None,
) -> Classification:
    """Without `every_stage`, stages after the verdict are skipped.

    With `as_it_ran`, the case is a call that a program has made, and that is how its backend's stage is run. The
    earlier stages then only run to classify what the backend gets wrong.
    """
    backend = case.settings.backend
    eager = eager or client.run(case, EAGER)
    table = untested(client, case, backend).with_outcome(eager)
    if eager.divergence and eager.divergence.kind != Kind.ERROR:
        return table  # nothing can be compared with a run that crashes or hangs
    stages = [stage for stage in client.options.selected(backend) if stage != EAGER]
    if as_it_ran is None or eager.divergence:
        return _with_stages(client, table, stages, every_stage, Query(exact=exact), {})
    short = _with_stages(client, table, [FAKE, backend], True, replace(as_it_ran, exact=exact), {})
    if not (own := short.outcome(backend)).divergences:
        unneeded = (Outcome(stage, "skipped", message=_NOT_NEEDED) for stage in stages if stage not in (FAKE, backend))
        return reduce(Classification.with_outcome, unneeded, short)
    # A repro compiles anew, so an error must show in a new compilation too. A crash does not say which code ran.
    may_be_the_programs = own.ran_programs_code or (as_it_ran.code and own.divergences[0].kind == Kind.CRASH)
    stands = not may_be_the_programs or all(divergence.is_warning for divergence in own.divergences)
    known = {FAKE: short.outcome(FAKE)} | ({backend: own} if stands else {})
    return _with_stages(client, table, stages, every_stage, Query(exact=exact), known)


def _with_stages(
    client: Client, table: Classification, stages: list[str], every_stage: bool, how: Query, known: dict[str, Outcome]
) -> Classification:
    case, eager = table.case, table.outcome(EAGER)
    assert case
    decided, blamed = threading.Event(), threading.Event()
    # Where a stage may take very long, it is not waited for once an earlier one has given the verdict.
    patience = usual_timeout(case, eager) if unrolling(case) > 1 and not client.options.timeout else math.inf

    def run(stage: str) -> Outcome:
        if stage in known:
            return known[stage]
        deadline, code = time.monotonic() + patience, how.code if stage == case.settings.backend else ()

        def unwanted() -> bool:
            return decided.is_set() or (blamed.is_set() and time.monotonic() > deadline)

        try:
            for trial in range(client.options.repeat or 1):
                outcome = client.run(case, stage, eager, replace(how, fresh=trial > 0, cancelled=unwanted, code=code))
                if not all(divergence.is_about_strides for divergence in outcome.divergences):
                    break
        except OutOfMemory:
            if not known or stage == case.settings.backend:
                raise
            return Outcome(stage, "skipped", message="it does not fit in memory")  # the backend's finding stands
        except Cancelled:
            if client.cancelled():
                raise
            return Outcome(stage, "skipped", message=f"still compiling after {patience:g} s; --timeout waits longer")
        return outcome

    jobs = client.jobs_for(case, eager)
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


def propagated(client: Client, case: Case) -> Classification:
    """A CUDA case without a GPU. Nothing real can say whose fault an error is, so that is no verdict."""
    blank = case.map_tensors(lambda _, tensor: replace(tensor, data=Filled(0), planted=())).with_settings(
        backward=False
    )
    outcome = client.case_job(blank, PropagateFakes(client.stage_run(blank)))
    if outcome is None or outcome.divergence:
        raise CannotTest(
            f"there is no CUDA device, and this torch cannot propagate fake tensors without one "
            f"({outcome.message if outcome else 'it crashed'}). Use --device cpu, or a machine with a GPU."
        )
    return untested(client, case, case.settings.backend).with_outcome(outcome)


def without_results(options: Options, table: Classification) -> Omission:
    """Say why no stage has compiled a case."""
    if table.outcome(EAGER).status == "skipped" and not options.only_fake:
        text = "there is no CUDA device, so nothing can be compared. Use --device cpu, or a machine with a GPU."
        return Omission(Reason.MACHINE, text)
    return Omission(Reason.AFTER_FINDING if table.outcome(EAGER).divergence else Reason.NOT_SELECTED)


def retry_if_healthy(client: Client, table: Classification, seconds: float) -> Classification:
    """Run the last stage of a healthy case again for at most this long, in case it fails only sometimes."""
    ran = [outcome for outcome in table.outcomes if outcome.status == "ok" and uses_dynamo(outcome.stage)]
    if not (ran and table.case) or client.options.repeat is not None or ran[-1].seconds > seconds:
        return table
    if ran[-1].ran_programs_code:  # which the program has run, and a new compilation would not be
        return table
    deadline = time.monotonic() + seconds
    ask = Query(fresh=True, cancelled=lambda: time.monotonic() > deadline)
    try:
        for _ in range(_MAX_RETRIES):
            outcome = client.run(table.case, ran[-1].stage, table.outcome(EAGER), ask)
            if outcome.divergences:
                return table.with_outcome(outcome)
    except Cancelled:
        if client.cancelled():
            raise
    return table
