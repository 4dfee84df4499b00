"""The tests that every case gets, wherever it comes from."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial

from reprokit.diagnose.confirm import confirm_suspects
from reprokit.diagnose.findings import Findings, site_of
from reprokit.diagnose.ladder import classify, retry_if_healthy
from reprokit.diagnose.repeats import REPEAT_NOTE, classify_with_repeats
from reprokit.model.case import Case
from reprokit.model.classification import Classification
from reprokit.model.errors import Unsupported
from reprokit.model.outcome import EAGER, Divergence, Outcome
from reprokit.model.reasons import Check, Reason
from reprokit.pool.client import Client, Query
from reprokit.report.progress import Progress


@dataclass
class Tester:
    client: Client
    progress: Progress
    every_stage: bool  # else a reduction may follow, and only the first error is wanted
    patience: float
    is_hunting: bool  # whoever minifies has seen something fail, unless it is a test that has passed
    findings: Findings = field(default_factory=Findings)
    examined: set[str] | None = None  # as in Target
    _digests: set[str] = field(default_factory=set)

    def is_new(self, case: Case) -> bool:
        """Tell whether this is the first time that the case comes up. Ranks and recompilations repeat graphs."""
        known = case.digest in self._digests
        self._digests.add(case.digest)
        return not known

    def warm_up_workers(self, case: Case) -> None:
        """Start the workers that a reduction would need, once."""
        if self.is_hunting and not self.client.uses_all_gpus:
            self.client.uses_all_gpus = True
            self.client.warm_up_workers(case)

    def down_the_ladder(self, case: Case, eager: Outcome, as_it_ran: Query | None = None) -> Classification:
        """Classify a case, with calls added that show what a compiler has baked in."""
        self.warm_up_workers(case)

        def with_added_calls(longer: Case) -> Classification:
            is_known = bool(as_it_ran and as_it_ran.has_real_results and len(longer.calls) == len(case.calls))
            return self.classify(longer, eager, as_it_ran and replace(as_it_ran, has_real_results=is_known))

        table = classify_with_repeats(self.client, case, eager, with_added_calls)
        if table.verdict and table.verdict.call >= len(case.calls):
            self.findings.note(REPEAT_NOTE)
        return table

    def classify(self, case: Case, eager: Outcome | None = None, as_it_ran: Query | None = None) -> Classification:
        return self._confirmed(
            classify(self.client, case, every_stage=self.every_stage, eager=eager, as_it_ran=as_it_ran)
        )

    def _confirmed(self, table: Classification) -> Classification:
        if not table.inspection.suspects:
            return table
        self.progress.step(f"{table.inspection.suspects[0]} changes the results; testing its ops alone")
        alone = partial(classify, self.client, every_stage=self.every_stage, exact=False)
        return confirm_suspects(self.client, self.findings, table, alone)

    def run(self, case: Case, stage: str, eager_fails: bool = False) -> Divergence | None:
        """Return how one stage diverges, provided that eager does as it is expected to."""
        try:
            eager = self.client.run(case, EAGER)
            if bool(eager.divergence) != eager_fails:
                return None
            return eager.divergence if stage == EAGER else self.client.run(case, stage, eager).divergence
        except Unsupported:
            return None

    def look_for_rare_failures(self) -> None:
        """If nothing was found, share the patience among the cases."""
        entries = [entry for entry in self.findings.tested if entry.table.case]
        for entry in entries:
            if not self.findings.first:
                with self.findings.ledger.attempt(site_of(entry.position), [Check.STAGES], Reason.NOT_RECOMPILABLE):
                    table = retry_if_healthy(self.client, entry.table, self.patience / len(entries))
                    self.findings.tested[self.findings.tested.index(entry)] = replace(entry, table=table)
