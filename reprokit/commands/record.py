"""`reprokit record`: run a command, and keep its recordings for `check` and `minify` to take later."""

from __future__ import annotations

import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from reprokit.diagnose.program.launch import Launch, plan_for
from reprokit.diagnose.program.stored import store_news
from reprokit.model.errors import CannotTest
from reprokit.model.options import Options
from reprokit.pool.client import Client
from reprokit.pool.pool import Pool
from reprokit.protocol.inbox import read_statuses
from reprokit.read.recordings import PART
from reprokit.read.target import Target
from reprokit.render.text import one_line
from reprokit.report.progress import Progress
from reprokit.report.report import SCHEMA

_SECONDS_BETWEEN_SAVES = 1


@dataclass
class Recorded:
    part: Path | None = None
    calls: int = 0
    status: int | None = None  # the command's, as a shell gives it, once it has run
    error: str | None = None
    interrupted: bool = False

    def as_json(self) -> dict[str, Any]:
        folder = self.part and str(self.part)
        return {"schema": SCHEMA, "folder": folder, "calls": self.calls, "status": self.status, "error": self.error}

    def show(self) -> None:
        if self.part:
            print(one_line(f"Recorded in {self.part}: {self.calls:,} compiled call(s) were seen, and none was tested."))


def record(pool: Pool, target: Target, folder: Path, progress: Progress) -> Recorded:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        part = Path(tempfile.mkdtemp(prefix=PART, dir=folder))
    except OSError as error:
        raise CannotTest(f"cannot record into {folder}: {error.strerror}. Name another folder.") from None
    client, result = Client.set_up(pool, pool.scratch, Options()), Recorded(part)
    launch = Launch(client, target, replace(plan_for(client, target), first_calls_only=True, is_stored=True), progress)

    def save() -> None:
        try:
            store_news(launch, part)
        except Exception as error:  # the job goes on
            result.error = f"the recording in {part} is not whole: {getattr(error, 'strerror', None) or repr(error)}."

    try:
        with launch:
            while not launch.has_ended(_SECONDS_BETWEEN_SAVES):
                save()
        save()
    except CannotTest:
        shutil.rmtree(part)
        raise
    assert launch.ending
    status = launch.ending.status or 0
    result.calls = sum(each.calls for each in read_statuses(launch.inbox).values())
    result.status = status if status >= 0 else 128 - status
    result.interrupted = launch.was_killed
    return result
