"""The folder through which an observed program reports, and the plan that it finds there.

plan.pickle     what to record
closed          there once nothing more is to be recorded
status-PID      a few numbers that the process keeps up to date; it holds a lock on the file while it lives
counts-PID      more of them: serials, faults of the recorder, and the calls of each site
files-PID       the files that it changes, and those with the name of an output file that it opens
rank-PID        its rank, and then what it has raised; it holds a lock on this file too
parcel-PID-N/   one event and the tensors that it names; renamed into place once it is whole
"""

from __future__ import annotations

import contextlib
import shutil
import struct
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from reprokit.protocol.jobs import CaptureSetup

PLAN, EVENT, CLOSED = "plan.pickle", "event.pickle", "closed"
MOST_UNTESTED_BYTES = 2**31  # of recordings, in the inbox and again in the supervisor's store


@dataclass(frozen=True)
class Script:
    """A file that is run as `python` would run it, or whose model is then called."""

    path: Path
    name: str
    arguments: tuple[str, ...]
    module: str | None = None
    factory: str | None = None
    is_generated: bool = False


@dataclass(frozen=True)
class Plan:
    setup: CaptureSetup
    torch_folder: str | None  # of the workers, which a process must share for its recordings to mean anything
    python_path: tuple[str, ...] = ()  # PYTHONPATH as workers and repros have it
    environment: dict[str, str] = field(default_factory=dict)  # that the program and the workers start with
    script: Script | None = None
    runs_backends: bool = True  # False: graphs run uncompiled, and only workers compile them
    focus: frozenset[int] = frozenset()  # calls to record whatever the sampling says
    all_uncompiled: bool = False
    last_call: int | None = None  # stop the program before the one after it
    is_stored: bool = False  # its recordings outlive the run, so they leave private values out
    first_calls_only: bool = False  # nothing tests and then drops the later ones
    without_graph_caches: bool = False


class Phase(IntEnum):
    OUTSIDE = 0
    FORWARD = 1
    BACKWARD = 2
    WAITING = 3  # in either, for a collective


class Status(NamedTuple):
    calls: int = 0  # begun so far
    graph: int = 0  # the one that is being compiled or run, if any
    phase: int = Phase.OUTSIDE
    since: float = 0.0  # when any of this last changed
    disk_full: bool = False


STATUS = struct.Struct("<qqqd?")


SERIALS, FAULTS, FIRST_SITE, COUNTS = 0, 1, 2, 2048  # places among a process's counts, and their number


def take_parcels(inbox: Path) -> Iterator[Path]:
    """Yield each parcel that its sender does not withdraw first, and then remove it."""
    for parcel in [*inbox.glob("taken-*"), *sorted(inbox.glob("parcel-*"))]:
        with contextlib.suppress(FileNotFoundError):
            parcel = parcel.rename(parcel.with_name(parcel.name.replace("parcel-", "taken-")))
        if parcel.exists():
            yield parcel
            shutil.rmtree(parcel)


def read_counts(inbox: Path) -> dict[int, list[int]]:
    return {int(file.name.partition("-")[2]): list(array("q", file.read_bytes())) for file in inbox.glob("counts-*")}


def read_statuses(inbox: Path) -> dict[int, Status]:
    files = {int(file.name.partition("-")[2]): file.read_bytes() for file in inbox.glob("status-*")}
    return {pid: Status(*STATUS.unpack(data)) for pid, data in files.items() if len(data) == STATUS.size}
