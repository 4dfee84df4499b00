"""Sweep one operator and dtype, sample by sample. A crash or a hang loses only that sample."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from reprokit.diagnose.ladder import classify
from reprokit.model.case import Case
from reprokit.model.errors import OutOfMemory, Unsupported
from reprokit.model.outcome import EAGER, FAKE, is_compiling
from reprokit.pool.client import Client, death_as_divergence
from reprokit.pool.process import Died, TimedOut
from reprokit.protocol.environment import case_env
from reprokit.protocol.jobs import Job, Result
from reprokit.protocol.sweep_jobs import ContextLost, Found, Sampled, Started, SweepOperator, SweepSetup, Swept, Unit

_SAMPLE_SECONDS = 120
_WORKERS = "sweep"  # these have imported the operators, and serve nothing else


def ask_worker(client: Client, setup: SweepSetup, job: Job[Result], **waiting: Any) -> Result:
    purpose = f"{_WORKERS} {setup.capture.store.folder}"
    with client.pool.lease(case_env(), purpose, gpus=None if setup.device == "cpu" else ()) as lease:
        lease.jobs = 0  # it compiles nothing, so it does not grow
        return lease.worker.call(job, cancelled=client.cancelled, **waiting)


class OperatorRun:
    def __init__(self, client: Client, setup: SweepSetup, unit: Unit, backend: str) -> None:
        self.client, self.setup, self.swept = client, setup, Swept(unit)
        self.compiling = tuple(filter(is_compiling, client.options.selected(backend)))
        self.cases: list[tuple[str, Case]] = []
        self.current: Started | None = None
        self.next = 0

    def run(self) -> Swept:
        while not self._sample():
            pass
        for layout, case in self.cases:
            self._compile(layout, case)
        return self.swept

    def _sample(self) -> bool:
        """Run the remaining samples in one worker, and return whether the operator is finished."""
        job, self.current = SweepOperator(self.setup, self.swept.unit, self.next), None
        timeout = self.client.options.timeout or _SAMPLE_SECONDS
        try:
            ask_worker(self.client, self.setup, job, timeout=timeout, on_event=self._take)
        except ContextLost:
            return False
        except (Died, TimedOut) as death:
            if self.current is None:
                self.swept.skip("making its samples ends the process")
                return True
            if isinstance(death, Died) and death.killed_from_outside:
                self.swept.skip(f"its worker was ended by {death.cause}")
            else:
                failure = replace(death_as_divergence(EAGER, death), call=0, phase="forward")
                self.swept.add(Found(failure, self.current.layout, None))
            return False
        except RuntimeError as error:  # the samples are the user's code, or torch's test code
            self.swept.skip(f"its samples cannot be made ({str(error).strip().splitlines()[-1][:200]})")
        return True

    def _take(self, event: Any) -> None:
        if isinstance(event, Started):
            self.current, self.next = event, event.number + 1
        elif isinstance(event, Sampled) and self.current:
            layout, self.current = self.current.layout, None
            for divergence, case in event.found:
                self.swept.add(Found(divergence, layout, case))
            if event.skipped:
                return self.swept.skip(event.skipped)
            self.swept.tested += event.case is None
            self.swept.ran({EAGER, FAKE})
            self.swept.remarks = tuple(dict.fromkeys((*self.swept.remarks, *event.remarks)))
            self.cases += [(layout, event.case)] if event.case else []

    def _compile(self, layout: str, case: Case) -> None:
        client = replace(self.client, options=replace(self.client.options, fake=False, stages=self.compiling, jobs=1))
        try:
            eager = client.run(case, EAGER)
            if eager.divergence:
                return self.swept.skip("eager refuses it")
            table = classify(client, case, every_stage=False, eager=eager)
        except (Unsupported, OutOfMemory) as error:
            return self.swept.skip(str(error))
        self.swept.tested += 1
        self.swept.ran({outcome.stage for outcome in table.outcomes if outcome.status != "skipped"})
        if table.verdict:
            self.swept.add(Found(table.verdict, layout, case))
