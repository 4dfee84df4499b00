"""The output folder. A run removes only what it wrote itself, and replaces other files only with --force."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import json
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from reprokit.model.errors import CannotTest
from reprokit.model.paths import OUTPUT_FILES
from reprokit.pool.client import Client
from reprokit.protocol.store import key_of, write_atomically

DEFAULT_NAME = "reprokit_out"
STATE = ".reprokit"

Versions = dict[str, tuple[int, int, int]]  # for each output file that exists: its inode, size and time


class Output:
    """Writes a run's files. `replaceable` names the files of others that it may write over."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.state = folder, folder / STATE
        self.repro, self.data = folder / "repro.py", folder / "inputs.pt"
        self.replaceable: set[str] = set()
        self.has_data = False
        self._data_names: list[str] = []
        self._written: dict[str, str] = {}  # the hash of each file that this run wrote
        self._manifest = self.state / "written.json"

    def versions(self) -> Versions:
        found = {name: path.lstat() for name in OUTPUT_FILES if os.path.lexists(path := self.folder / name)}
        return {name: (stat.st_ino, stat.st_size, stat.st_mtime_ns) for name, stat in found.items()}

    def foreign_files(self) -> list[str]:
        """The output files that are there and that this run did not write."""
        return [name for name in self.versions() if not self._is_own(name)]

    def write(self, name: str, text: str) -> None:
        data = text.encode(errors="backslashreplace")
        self._reserve(name, key_of(data))
        write_atomically(self.folder / name, data)

    def write_repro(self, client: Client, names: list[str], text: str) -> list[Path]:
        """Write the repro and its data. It finds its data at every moment: new data comes first, old data goes last."""
        old = self._data_names
        if not set(names) <= set(old):
            old = sorted({*names, *old})
            self._write_data(client, old)
        self.write(self.repro.name, text)
        if not names:
            self._remove(self.data.name)
        elif names != old:
            self._write_data(client, names)
        self._data_names, self.has_data = names, bool(names)
        return self.repro_files

    @property
    def repro_files(self) -> list[Path]:
        return [self.repro, self.data] if self.has_data else [self.repro]

    def mark_unverified(self) -> Path:
        self.write("unverified_repro.py", self.repro.read_text())
        self._remove(self.repro.name)
        return self.folder / "unverified_repro.py"

    def take_over(self) -> None:
        """Go on with the files of the unfinished run in this folder."""
        if self._manifest.exists():
            self._written = json.loads(self._manifest.read_bytes())
        else:  # format 1 kept no list, and had replaced every file of these names
            self._written = {name: key_of((self.folder / name).read_bytes()) for name in self.versions()}

    def start_state(self) -> None:
        self.discard_state()
        self.state.mkdir()
        write_atomically(self._manifest, b"{}")

    def discard_state(self) -> None:
        shutil.rmtree(self.state, ignore_errors=True)

    def _write_data(self, client: Client, names: list[str]) -> None:
        staged = self.state / self.data.name
        client.save_data(names, staged)
        self._reserve(self.data.name, key_of(staged.read_bytes()))
        staged.replace(self.data)

    def _is_own(self, name: str) -> bool:
        path = self.folder / name
        return name in self._written and path.is_file() and key_of(path.read_bytes()) in self._written[name].split()

    def _reserve(self, name: str, digest: str) -> None:
        """Note a file before it is written, beside its last version, since a kill may come between the two steps."""
        path = self.folder / name
        if os.path.lexists(path) and not self._is_own(name):
            if name not in self.replaceable:
                raise CannotTest(f"{path} was not written by this run, and is left as it is. Move it, or use -o.")
            if path in (self.repro, self.data):  # the run may end without one
                path.replace(self._set_aside(name))
        self._written[name] = " ".join([*self._written.get(name, "").split()[-1:], digest])
        write_atomically(self._manifest, json.dumps(self._written).encode())

    def _remove(self, name: str) -> None:
        if self._is_own(name):
            (self.folder / name).unlink()
            with contextlib.suppress(FileNotFoundError):
                self._set_aside(name).replace(self.folder / name)

    def _set_aside(self, name: str) -> Path:
        return self.folder / f"{name}.replaced-by-reprokit"

    def drop_replaced_files(self) -> None:
        """Remove what was set aside, now that the files in its place are final."""
        for path in filter(Path.exists, (self.repro, self.data)):
            self._set_aside(path.name).unlink(missing_ok=True)


@contextlib.contextmanager
def open_output(chosen: Path | None, *, resume: bool = False, force: bool = False) -> Iterator[Output]:
    """Claim the folder. It is refused if it holds output files, unless they may be replaced or resumed."""
    with _locked(chosen, resume, force) as output:
        unfinished = (output.state / "start.json").exists()
        if resume and unfinished:
            output.take_over()
        else:
            _refuse_earlier_files(output, resume, force)
            output.start_state()
        output.replaceable = set(output.versions()) if force else set()
        yield output


def check_output(chosen: Path | None, resume: bool, force: bool) -> Versions:
    """Refuse a folder that cannot be used, before the target runs. Returns the files that --force may replace."""
    with _locked(chosen, False, force) as output:
        _refuse_earlier_files(output, resume, force)
        return output.versions()


@contextlib.contextmanager
def open_output_after_run(
    chosen: Path | None, force: bool, replaceable: Versions, in_use: Collection[Path]
) -> Iterator[Output]:
    """Claim the folder, or a new one inside it if the target has read or written a file that is in the way."""
    with _locked(chosen, False, force) as output:
        present = output.versions()
        used = {path.resolve() for path in in_use}
        if all(replaceable.get(n) == present[n] and (output.folder / n).resolve() not in used for n in present):
            output.start_state()
            output.replaceable = set(present)
            yield output
            return
    with open_output(_new_folder(output.folder)) as inner:
        yield inner


@contextlib.contextmanager
def _locked(chosen: Path | None, resume: bool, force: bool) -> Iterator[Output]:
    """Make and lock the folder. What is made is removed again if nothing is left in it."""
    folder = (chosen or (_unfinished() if resume else Path(DEFAULT_NAME))).absolute()
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        if not (chosen or resume or force):
            folder = _new_folder(Path.cwd())
            created = [folder]
        folder.mkdir(parents=True, exist_ok=True)
        lock = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise CannotTest(
            f"cannot use {folder} as the output folder: {error.strerror}. Choose another with -o."
        ) from None
    output = Output(folder)
    try:
        _claim(output, lock)
        try:
            yield output
        finally:
            if not (output.state / "start.json").exists():
                output.discard_state()
            with contextlib.suppress(OSError):  # it is not empty
                for path in created:
                    path.rmdir()
    finally:
        os.close(lock)


def _claim(output: Output, lock: int) -> None:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        output.state.mkdir(exist_ok=True)
    except BlockingIOError:
        raise CannotTest(
            f"another reprokit is writing to {output.folder}. Wait for it, or choose another folder with -o."
        ) from None
    except OSError as error:
        raise CannotTest(f"cannot write to {output.folder}: {error.strerror}. Choose another folder with -o.") from None


def _refuse_earlier_files(output: Output, resume: bool, force: bool) -> None:
    unfinished, present = (output.state / "start.json").exists(), list(output.versions())
    if force or not (unfinished or present):
        return
    holds = "an unfinished run" if unfinished else ", ".join(present)
    choices = "--resume to go on with it, --force to replace it" if unfinished else "--force to write over that"
    refusal = f"{output.folder} holds {holds}. Pass {choices}, or choose another folder with -o."
    raise CannotTest(f"there is nothing to resume: {refusal}" if resume else refusal)


def has_unfinished_run(chosen: Path | None) -> bool:
    return ((chosen or _unfinished()) / STATE / "start.json").exists()


def _unfinished() -> Path:
    states = sorted(Path().glob(f"{DEFAULT_NAME}*/{STATE}/start.json"), key=lambda path: path.stat().st_mtime)
    if not states:
        raise CannotTest("there is no unfinished run to resume here. Name its folder with -o, or leave out --resume.")
    return states[-1].parent.parent


def _new_folder(parent: Path) -> Path:
    """Make the first free default folder. Making it is what takes it, so runs that start together get one each."""
    for number in itertools.count(1):
        folder = parent / (DEFAULT_NAME if number == 1 else f"{DEFAULT_NAME}_{number}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    return folder
