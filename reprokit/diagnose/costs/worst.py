"""The goal of `--for`: a case that shows a program's worst cost of one kind. No divergence is looked for."""

from __future__ import annotations

from dataclasses import replace

from reprokit.diagnose.costs.listing import CostChecks
from reprokit.diagnose.program.launch import plan_for
from reprokit.diagnose.program.watching import WatchedRun
from reprokit.diagnose.tester import Tester
from reprokit.model.classification import Diagnosis
from reprokit.model.outcome import Kind
from reprokit.model.reasons import Check, Reason
from reprokit.read.target import Target
from reprokit.report.ledger import WHOLE_RUN, Ledger


def worst_cost(tester: Tester, target: Target, kind: Kind) -> Diagnosis:
    tester.progress.step(f"running {target.name}")
    run = WatchedRun(tester, target, replace(plan_for(tester.client, target), first_calls_only=True)).watch()
    calls = run.account_for_the_calls()
    table, where = CostChecks(tester, run.recording).worst(kind)
    ledger = Ledger()  # nothing else was to be tested
    ledger.passed(WHOLE_RUN, [Check.COSTS], None)
    if problem := run.ledger.obstacle or run.endings.early_end():
        ledger.omit_run(Reason.UNEXPLAINED, problem)
    for found in table.findings:
        ledger.found(WHOLE_RUN, found)
    return Diagnosis(table, where, calls, len(run.recording.graphs), opened=run.opened(), ledger=ledger)
