"""The folder that a run writes to. It is never taken from an earlier or a parallel run unasked."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from reprokit import render
from reprokit.case import Case
from reprokit.errors import CannotTest
from reprokit.execution.lab import Lab
from reprokit.store import write_atomically

DEFAULT_NAME = "reprokit_out"
STATE = ".reprokit"
FILES = ("repro.py", "inputs.pt", "report.json", "issue.md", "test_repro.py", "unverified_repro.py")


class Output:
    def __init__(self, folder: Path) -> None:
        self.folder, self.state = folder, folder / STATE
        self.repro, self.data = folder / "repro.py", folder / "inputs.pt"
        self._data_names: list[str] = []
        self._cleared = False

    def write(self, name: str, text: str) -> None:
        self._clear_earlier_run()
        write_atomically(self.folder / name, text.encode(errors="backslashreplace"))

    def write_repro(self, lab: Lab, case: Case, text: str) -> list[Path]:
        """The repro on disk finds its data at every moment: new data comes first, and old data goes last."""
        self._clear_earlier_run()
        names, old = render.data_names(case), self._data_names
        if not set(names) <= set(old):
            old = sorted({*names, *old})
            lab.save_data(old, self.data)
        self.write(self.repro.name, text)
        if not names:
            self.data.unlink(missing_ok=True)
        elif names != old:
            lab.save_data(names, self.data)
        self._data_names = names
        return [self.repro, *[self.data] * bool(names)]

    def _clear_earlier_run(self) -> None:
        """Only now, so that a run that finds nothing loses nothing."""
        if not self._cleared:
            self._cleared = True
            for name in ("report.json", "issue.md", "test_repro.py", "unverified_repro.py"):
                (self.folder / name).unlink(missing_ok=True)

    def discard_state(self) -> None:
        shutil.rmtree(self.state, ignore_errors=True)


@contextlib.contextmanager
def open_output(chosen: Path | None, *, resume: bool = False, force: bool = False) -> Iterator[Output]:
    folder = (chosen or (_unfinished() if resume else Path(DEFAULT_NAME))).absolute()
    created = not folder.exists()
    try:
        if not (chosen or resume or force):
            folder, created = _new_default_folder(), True
        folder.mkdir(parents=True, exist_ok=True)
        lock = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise CannotTest(
            f"cannot use {folder} as the output folder: {error.strerror}. Choose another with -o."
        ) from None
    output = Output(folder)
    try:
        _claim(output, lock, resume, force)
        try:
            yield output
        finally:
            if not (output.state / "start.json").exists():
                output.discard_state()
            if created and not any(folder.iterdir()):
                folder.rmdir()
    finally:
        os.close(lock)


def _claim(output: Output, lock: int, resume: bool, force: bool) -> None:
    folder = output.folder
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise CannotTest(
            f"another reprokit is writing to {folder}. Wait for it, or choose another folder with -o."
        ) from None
    unfinished = (output.state / "start.json").exists()
    earlier = [name for name in FILES if (folder / name).exists()]
    if not (resume and unfinished):
        if (earlier or unfinished) and not force:
            choices = "--resume to go on with it, " * unfinished + "--force to replace it"
            finished = "there is nothing to resume: " * resume
            raise CannotTest(
                f"{finished}{folder} holds an earlier run. Pass {choices}, or choose another folder with -o."
            )
        output.discard_state()
    try:
        output.state.mkdir(exist_ok=True)
    except OSError as error:
        raise CannotTest(f"cannot write to {folder}: {error.strerror}. Choose another folder with -o.") from None


def _unfinished() -> Path:
    states = sorted(Path().glob(f"{DEFAULT_NAME}*/{STATE}/start.json"), key=lambda path: path.stat().st_mtime)
    if not states:
        raise CannotTest("there is no unfinished run to resume here. Name its folder with -o, or leave out --resume.")
    return states[-1].parent.parent


def _new_default_folder() -> Path:
    """Making it is what takes it, so runs that start together get one each."""
    for number in itertools.count(1):
        folder = Path(DEFAULT_NAME if number == 1 else f"{DEFAULT_NAME}_{number}").absolute()
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    return folder
