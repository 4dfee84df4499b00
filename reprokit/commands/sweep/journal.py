"""The operators that a sweep has finished, on disk, for --resume."""

from __future__ import annotations

import contextlib
import fcntl
import json
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from reprokit.minify.state import lacks_its_site
from reprokit.model.errors import CannotTest
from reprokit.protocol.codec import decode, encode
from reprokit.protocol.redaction import Redactor, redact_all
from reprokit.protocol.store import Store, key_of
from reprokit.protocol.sweep_jobs import Found, Swept, Unit

JOURNAL_FORMAT = 1


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder, self._path, self._lock = folder, folder / "operators.jsonl", threading.Lock()
        self.store, self.finished = Store(folder / "data"), False

    def read(self) -> dict[Unit, Swept]:
        done = {}
        for line in self._path.read_text().splitlines() if self._path.exists() else ():
            with contextlib.suppress(ValueError):  # cut off by a kill
                version, unit, tested, skipped, found, remarks, stages = json.loads(line)
                if version > JOURNAL_FORMAT:
                    raise CannotTest(f"{self.folder} was written by a newer reprokit. Upgrade, or leave out --resume.")
                findings = [Found(*decode(Redactor().restored(entry))) for entry in found]
                if not any(lacks_its_site(each.divergence) for each in findings):  # else it is swept again
                    done[Unit(*unit)] = Swept(Unit(*unit), tested, skipped, findings, tuple(remarks), stages)
        return done

    def add(self, swept: Swept, recorded: Store) -> None:
        found = [[redact_all(encode(entry.divergence)), entry.layout, encode(entry.case)] for entry in swept.found]
        unit = [swept.unit.operator, swept.unit.dtype]
        with self._lock, self._path.open("a") as file:
            recorded.copy_to(self.store, {key for each in swept.found if each.case for key in each.case.data_keys()})
            file.write(
                "\n"
                + json.dumps([JOURNAL_FORMAT, unit, swept.tested, swept.skipped, found, swept.remarks, swept.stages])
            )


@contextlib.contextmanager
def open_journal(output: Path, identity: dict[str, Any], resume: bool) -> Iterator[Journal]:
    """Open and yield the journal of the sweep with this identity.

    Different sweeps, such as shards, can share an output folder.
    """
    folder = output.absolute() / f".sweep-{key_of(json.dumps(identity, sort_keys=True).encode())}"
    if resume and not folder.exists():
        raise CannotTest(f"{output} holds no unfinished sweep with these options and this torch. Leave out --resume.")
    created = not output.exists()
    folder.mkdir(parents=True, exist_ok=True)
    journal = Journal(folder)
    with (folder / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CannotTest(
                f"the same sweep is running in {output}. Wait for it, or choose another with -o."
            ) from None
        if not resume:
            (folder / "operators.jsonl").unlink(missing_ok=True)
        try:
            yield journal
        finally:
            if journal.finished or not (folder / "operators.jsonl").exists():
                shutil.rmtree(folder, ignore_errors=True)
                with contextlib.suppress(OSError):
                    if created or resume:
                        output.rmdir()
