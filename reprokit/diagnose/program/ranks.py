"""Which rank of a job went first, when the others only followed."""

from __future__ import annotations

import fcntl
import os
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path

from reprokit.model.collectives import is_about_a_peer
from reprokit.protocol.inbox import Phase, Status

_SECONDS_BETWEEN_LOOKS = 0.2


@dataclass(frozen=True)
class Rank:
    number: int
    ended: float | None = None  # when it raised, or else when its process was gone
    error: str = ""


class RankWatch:
    """Notes when each rank ends. It has threads of its own, since the supervisor may be busy at that moment."""

    def __init__(self, inbox: Path) -> None:
        self._inbox, self._closed = inbox, threading.Event()
        self._gone: dict[Path, float | None] = {}

    def start(self) -> None:
        threading.Thread(target=self._look_for_ranks, daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _look_for_ranks(self) -> None:
        while not self._closed.wait(_SECONDS_BETWEEN_LOOKS):
            for file in set(self._inbox.glob("rank-*")) - self._gone.keys():
                self._gone[file] = None
                threading.Thread(target=self._wait_for, args=(os.open(file, os.O_RDONLY), file), daemon=True).start()

    def _wait_for(self, descriptor: int, file: Path) -> None:
        fcntl.lockf(descriptor, fcntl.LOCK_SH)
        self._gone[file] = time.monotonic()
        os.close(descriptor)

    def ranks(self) -> dict[int, Rank]:
        """Return the ranks by their process."""
        found = {}
        for file in self._inbox.glob("rank-*"):
            number, _, raised = file.read_text(errors="replace").partition("\n")
            when, _, error = raised.partition(" ")
            rank = Rank(int(number), self._gone.get(file))
            found[int(file.name.partition("-")[2])] = replace(rank, ended=float(when), error=error) if error else rank
        return found


def first_to_end(ranks: dict[int, Rank]) -> str | None:
    ended = sorted((rank for rank in ranks.values() if rank.ended), key=lambda rank: rank.ended or 0)
    if len(ranks) < 2 or not ended:
        return None
    first = next((rank for rank in ended if not is_about_a_peer(rank.error)), ended[0])
    text = f"rank {first.number} ended first" + (f" ({first.error})" if first.error else "")
    raised = next((rank for rank in ended if rank.error and not is_about_a_peer(rank.error)), first)
    return text if raised is first else f"{text}, and then rank {raised.number} raised {raised.error}"


def first_to_stall(ranks: dict[int, Rank], statuses: dict[int, Status]) -> int:
    """Return the process that the others are waiting for: one that is busy in a graph, else the one that is behind."""

    def suspicion(process: int) -> tuple[float, ...]:
        status = statuses.get(process, Status())
        return status.phase == Phase.WAITING, not status.graph, status.calls, status.phase, status.since

    return min((process for process in ranks if not ranks[process].ended), key=suspicion, default=next(iter(ranks)))
