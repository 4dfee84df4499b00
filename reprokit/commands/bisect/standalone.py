"""Run a repro under another Python, and tell from its output how it failed."""

from __future__ import annotations

import re
import shutil
import tempfile
from pathlib import Path

from reprokit.commands.bisect.environments import foreign_environment
from reprokit.commands.bisect.external import private_caches, run_command
from reprokit.model.errors import CannotTest
from reprokit.model.header import ReproHeader, header_of
from reprokit.model.outcome import EAGER, INDUCTOR, Divergence, Kind
from reprokit.pool.plain_python import PlainRun
from reprokit.pool.process import Died
from reprokit.protocol.environment import plain_environment
from reprokit.report.status import CANNOT_TEST

_RAISED = re.compile(r"(?m)^(?:\w+\.)*([A-Z_]\w*)(?::|$).*")
_UNDER_TEST = re.compile(r"in <module>\n.*\b(compiled|under_test|as_graph)\b")


class Standalone:
    def __init__(self, repro: Path, repeat: int, timeout: float) -> None:
        self.files = [repro, *filter(Path.exists, [repro.with_name("inputs.pt")])]
        self.repeat, self.timeout = repeat, timeout
        header = header_of(repro.read_text(errors="replace"), repro.name) or ReproHeader(INDUCTOR, Kind.VALUES)
        self.stage, self.exception = header.stage, header.exception

    def failures(self, python: Path) -> list[Divergence]:
        with tempfile.TemporaryDirectory(prefix="reprokit-") as folder:
            script, *_ = [Path(shutil.copy(file, folder)) for file in self.files]
            inherited = foreign_environment()
            environment = {name: value for name, value in plain_environment().items() if name in inherited}
            environment |= private_caches(Path(folder, ".caches"))
            for _ in range(self.repeat):
                run = run_command([str(python), script.name], Path(folder), environment, self.timeout)
                if run.status != 0:
                    return [self._failure(run)]
        return []

    def _failure(self, run: PlainRun) -> Divergence:
        if run.status is None:
            return Divergence(self.stage, Kind.TIMEOUT, f"no result after {self.timeout:g} s", detail=run.output)
        if run.status == CANNOT_TEST:
            raise CannotTest(run.last_line)
        if run.status < 0:
            if (death := Died(run.status, None)).killed_from_outside:
                raise CannotTest(f"it was ended by {death.cause}")
            return Divergence(
                self.stage, Kind.CRASH, f"the process died of {death.cause}", exception=death.cause, detail=run.output
            )
        last_traceback = run.output.rpartition("Traceback (most recent call last):")[2]
        raised = _RAISED.search(last_traceback) if "Traceback" in run.output else None
        # The compiler wraps the root exception, in a class that changes from release to release.
        text = last_traceback[raised.start() :] if raised else ""
        exception = self.exception if self.exception and self.exception in text else raised[1] if raised else ""
        message = " ".join(text.split())[:200] or run.last_line
        if seen := re.search(r"REPRODUCED: (\S+)/(\w+)", run.output):
            return Divergence(
                seen[1], Kind(seen[2]), message, exception=exception if "error" in seen[2] else "", detail=run.output
            )
        if "Timeout (" in run.output:
            return Divergence(self.stage, Kind.TIMEOUT, "its watchdog ended it", detail=run.output)
        if not (raised and (self.stage == EAGER or _UNDER_TEST.search(last_traceback))):
            raise CannotTest(f"the repro does not run there: {message}")
        return Divergence(self.stage, Kind.ERROR, message, exception=exception, detail=run.output)
