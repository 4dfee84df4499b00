"""Keep what a run has recorded in a folder, and bring it back as if the run had just ended."""

from __future__ import annotations

import json
import os
import pickle
import platform
import runpy
import shutil
import time
from array import array
from dataclasses import replace
from pathlib import Path
from typing import Any

from reprokit.diagnose.program.launch import Launch
from reprokit.diagnose.program.ranks import Rank
from reprokit.model.errors import CannotTest
from reprokit.pool.process import Died
from reprokit.protocol import events, redaction
from reprokit.protocol.codec import decode, encode
from reprokit.protocol.inbox import COUNTS, EVENT, STATUS, Status, read_counts, read_statuses, take_parcels
from reprokit.protocol.store import Store, write_atomically
from reprokit.read.recordings import DATA, EVENTS, FORMAT, MANIFEST, manifest_of

_PROCESS_BITS, _GRAPH_BITS = 22, 46  # what one machine's numbers take


def store_news(launch: Launch, part: Path) -> None:
    """Move the inbox's parcels into the folder. It is whole after each of them, should the machine be lost."""
    (part / DATA).mkdir(exist_ok=True)
    for parcel in take_parcels(launch.inbox):
        for file in (file for file in parcel.iterdir() if file.name != EVENT):
            if not (part / DATA / file.name).exists():
                shutil.move(file, part / DATA / file.name)
        if isinstance(event := pickle.loads((parcel / EVENT).read_bytes()), events.Surroundings):
            redaction.learn(event.values, event.sources)
        else:
            with (part / EVENTS).open("a", encoding="ascii") as lines:
                print(json.dumps(redaction.redact_all(encode(event)), default=repr), file=lines)
    manifest = {
        "format": FORMAT,
        "versions": _versions(launch),
        "clock": time.time() - time.monotonic(),
        "status": launch.ending.status if launch.ending and not launch.was_stopped else None,
        "statuses": list(read_statuses(launch.inbox).items()),
        "counts": [
            (process, [(at, n) for at, n in enumerate(counts) if n])
            for process, counts in read_counts(launch.inbox).items()
        ],
        "ranks": [
            (process, rank.number, rank.ended, redaction.redact(rank.error)) for process, rank in launch.ranks().items()
        ],
        "problems": redaction.redact_all(launch.problems()),
    }
    write_atomically(part / MANIFEST, json.dumps(manifest).encode())


def _versions(launch: Launch) -> str:
    """A recording starts no worker, which would take memory from the job."""
    folder = launch.plan.torch_folder
    version = runpy.run_path(f"{folder}/version.py")["__version__"] if folder else launch.client.machine.torch
    return f"torch {version} on Python {'.'.join(platform.python_version_tuple()[:2])}"


class StoredLaunch(Launch):
    def __enter__(self) -> StoredLaunch:
        self.pid, self._ranks, self._problems = 0, dict[int, Rank](), list[str]()
        statuses = []
        for number, part in enumerate(self.target.recording):
            try:
                statuses.append(self._unpack(number, part, manifest_of(part)))
            except (ValueError, KeyError, TypeError, FileNotFoundError) as error:
                raise CannotTest(f"{part} is damaged ({type(error).__name__}: {error}). Copy it again.") from None
        self.was_stopped = None in statuses
        self.ending = Died(next(filter(None, statuses), 0), None)
        return self

    def _unpack(self, number: int, part: Path, manifest: dict[str, Any]) -> int | None:
        process, graph, clock = number << _PROCESS_BITS, number << _GRAPH_BITS, manifest["clock"]
        for pid, rank, ended, error in manifest["ranks"]:
            if any(rank == other.number for known, other in self._ranks.items() if known < process):
                raise CannotTest(
                    f"{part.parent} holds rank {rank} twice, so it has several runs. Name one of its parts."
                )
            self._ranks[process + pid] = Rank(rank, ended and ended + clock, error)
        for pid, values in manifest["statuses"]:
            status = Status(*values)
            status = status._replace(graph=status.graph and status.graph + graph, since=status.since + clock)
            (self.inbox / f"status-{process + pid}").write_bytes(STATUS.pack(*status))
        for pid, counted in manifest.get("counts", ()):  # format 1 has none
            counts = array("q", (dict(counted).get(at, 0) for at in range(COUNTS)))
            (self.inbox / f"counts-{process + pid}").write_bytes(counts.tobytes())
        os.listdir(part / DATA)  # which says so if it is missing
        self.client.store.include(Store(part / DATA))
        self._problems += manifest["problems"]
        # The last line lacks its end if the machine was lost while writing it.
        lines = (part / EVENTS).read_bytes().split(b"\n")[:-1] if (part / EVENTS).exists() else []
        data = redaction.Redactor().restored([json.loads(line) for line in lines])
        stored = list(filter(None, decode(data)))
        if lacking := sorted(set(redaction.REDACTED.findall(json.dumps(data))) - {""}):
            stored.append(events.Note(f"the recording leaves out the value of {', '.join(lacking)}"))
        is_foreign = manifest["versions"] != _versions(self)
        stored += [events.Note(f"it was recorded with {manifest['versions']}")] if is_foreign else []
        for serial, event in enumerate(stored):
            if getattr(event, "call", None):
                call = replace(event.call, process=event.call.process + process, started=event.call.started + clock)
                event = replace(event, call=call)
            if hasattr(event, "graph"):
                event = replace(event, graph=event.graph + graph)
            if is_foreign and isinstance(event, events.CallStarted):
                event = replace(event, snapshot="its objects were saved by another version")
            if not isinstance(event, events.GpusChosen):
                (parcel := self.inbox / f"parcel-{number}-{serial:012}").mkdir()
                (parcel / EVENT).write_bytes(pickle.dumps(event))
        return manifest["status"]

    def ranks(self) -> dict[int, Rank]:
        return self._ranks

    def problems(self) -> list[str]:
        return self._problems
