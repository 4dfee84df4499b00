"""Look for a workaround while the repro is being verified."""

from __future__ import annotations

import threading
import time
from concurrent.futures import Future, wait
from dataclasses import replace

from reprokit.commands.workaround.original import Original
from reprokit.commands.workaround.search import find_workaround
from reprokit.minify.verify import Rate, attempts_for
from reprokit.model.classification import Classification, Diagnosis
from reprokit.model.errors import CannotTest
from reprokit.model.outcome import COST, is_compiling
from reprokit.pool.client import Client
from reprokit.pool.pool import in_background
from reprokit.report.progress import Progress
from reprokit.report.report import Report, Workaround


class BackgroundSearch:
    def __init__(self, client: Client, diagnosis: Diagnosis) -> None:
        self._client, self._diagnosis = client, diagnosis
        self._stop = threading.Event()
        self._search: Future[Workaround | None] | None = None

    def __enter__(self) -> BackgroundSearch:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        wait(filter(None, [self._search]))  # its data is about to be removed

    def start(self, smallest: Classification, rate: Rate | None) -> None:
        stage = smallest.verdict.stage if smallest.verdict else COST  # a cost has remedies instead
        if (
            self._search is None
            and is_compiling(stage)
            and stage != COST
            and not (smallest.verdict and smallest.verdict.is_between_sides)
        ):
            options = replace(self._client.options, repeat=attempts_for(rate) if rate else self._client.options.repeat)
            client = replace(self._client, options=options, stop=self._stop)
            original = Original(client, self._diagnosis)
            self._search = in_background(lambda: find_workaround(client, smallest, original))

    def add_to(self, report: Report, progress: Progress, deadline: float | None) -> None:
        """Wait for the result. The repro is verified, whatever happens here."""
        if self._search is None:
            return
        try:
            progress.step("the repro is verified; testing workarounds")
            if wait([self._search], deadline and max(deadline - time.monotonic(), 0)).not_done:
                raise CannotTest("the time limit passed")
            if not (workaround := self._search.result()):
                raise CannotTest("none of the settings that were tried avoids the failure")
            report.tested_workaround = workaround
        except Exception as error:
            report.notes.append(f"no workaround was found: {error}")
        except KeyboardInterrupt:
            report.interrupted = True
