"""Keep what a run has recorded in a folder, and bring it back as if the run had just ended."""

from __future__ import annotations

import json
import pickle
import platform
import shutil
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from reprokit.diagnose.program.launch import Launch
from reprokit.diagnose.program.ranks import Rank
from reprokit.model.errors import CannotTest
from reprokit.pool.process import Died
from reprokit.protocol import events
from reprokit.protocol.codec import decode, encode
from reprokit.protocol.inbox import EVENT, STATUS, Status, read_statuses
from reprokit.protocol.store import write_atomically
from reprokit.read.recordings import DATA, EVENTS, FORMAT, MANIFEST, manifest_of

_PROCESS_BITS, _GRAPH_BITS = 22, 46  # what one machine's numbers take


def store_news(launch: Launch, part: Path) -> None:
    """Move the inbox's parcels into the folder. It is whole after each of them, should the machine be lost."""
    (part / DATA).mkdir(exist_ok=True)
    for parcel in sorted(launch.inbox.glob("parcel-*")):
        for file in (file for file in parcel.iterdir() if file.name != EVENT):
            if not (part / DATA / file.name).exists():
                shutil.move(file, part / DATA / file.name)
        with (part / EVENTS).open("a", encoding="ascii") as lines:
            print(json.dumps(encode(pickle.loads((parcel / EVENT).read_bytes())), default=repr), file=lines)
        shutil.rmtree(parcel)
    manifest = {
        "format": FORMAT,
        "versions": _versions(launch),
        "clock": time.time() - time.monotonic(),
        "status": launch.ending.status if launch.ending and not launch.was_stopped else None,
        "statuses": list(read_statuses(launch.inbox).items()),
        "ranks": [(process, rank.number, rank.ended, rank.error) for process, rank in launch.ranks().items()],
        "problems": launch.noted("problem"),
    }
    write_atomically(part / MANIFEST, json.dumps(manifest).encode())


def _versions(launch: Launch) -> str:
    return f"torch {launch.client.machine.torch} on Python {'.'.join(platform.python_version_tuple()[:2])}"


class StoredLaunch(Launch):
    def __enter__(self) -> StoredLaunch:
        self.pid, self._ranks, self._problems = 0, dict[int, Rank](), list[str]()
        self.client.store.folder.mkdir(parents=True, exist_ok=True)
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
        for file in (part / DATA).iterdir():
            if not self.client.store.path(file.name).exists():
                self.client.store.path(file.name).symlink_to(file.absolute())
        self._problems += manifest["problems"]
        # The last line lacks its end if the machine was lost while writing it.
        lines = (part / EVENTS).read_bytes().split(b"\n")[:-1] if (part / EVENTS).exists() else []
        stored = [decode(json.loads(line)) for line in lines]
        is_foreign = manifest["versions"] != _versions(self)
        stored += [events.Note(f"it was recorded with {manifest['versions']}")] if is_foreign else []
        for serial, event in enumerate(stored):
            if hasattr(event, "call"):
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

    def noted(self, what: str) -> list[str]:
        return self._problems if what == "problem" else []

    def changed_file(self) -> None:
        return None
