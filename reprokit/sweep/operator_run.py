"""One operator and dtype, sample by sample. A crash or a hang costs that sample."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from reprokit.case import Case
from reprokit.classify import classify
from reprokit.errors import OutOfMemory, Unsupported
from reprokit.execution.environment import case_env
from reprokit.execution.lab import Lab, death_as_divergence
from reprokit.execution.process import Died, TimedOut
from reprokit.outcome import EAGER, FAKE, is_compiling
from reprokit.sweep.records import ContextLost, Found, OperatorJob, Sampled, Started, Survey, Swept, Unit

_SAMPLE_SECONDS = 120
_WORKERS = "sweep"  # these have imported the operators, and serve nothing else


def ask_worker(lab: Lab, survey: Survey, name: str, argument: Any, **waiting: Any) -> Any:
    setup = f"{_WORKERS} {survey.script.store.folder}"
    with lab.pool.lease(case_env(), setup, gpu=survey.device != "cpu") as lease:
        lease.jobs = 0  # it compiles nothing, so it does not grow
        return lease.worker.call(f"reprokit.sweep.worker:{name}", argument, cancelled=lab.cancelled, **waiting)


class OperatorRun:
    def __init__(self, lab: Lab, survey: Survey, unit: Unit, backend: str) -> None:
        self.lab, self.survey, self.swept = lab, survey, Swept(unit)
        self.compiling = tuple(filter(is_compiling, lab.options.selected(backend)))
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
        """Whether it got to the end."""
        job, self.current = OperatorJob(self.survey, self.swept.unit, self.next), None
        timeout = self.lab.options.timeout or _SAMPLE_SECONDS
        try:
            ask_worker(self.lab, self.survey, "sweep_operator", job, timeout=timeout, on_event=self._take)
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
        lab = replace(self.lab, options=replace(self.lab.options, fake=False, stages=self.compiling, jobs=1))
        try:
            eager = lab.run(case, EAGER)
            if eager.divergence:
                return self.swept.skip("eager refuses it")
            table = classify(lab, case, every_stage=False, eager=eager)
        except (Unsupported, OutOfMemory) as error:
            return self.swept.skip(str(error))
        self.swept.tested += 1
        self.swept.ran({outcome.stage for outcome in table.outcomes if outcome.status != "skipped"})
        if table.verdict:
            self.swept.add(Found(table.verdict, layout, case))
