"""Record what the collectives of a compiled graph send and receive. None is added, delayed or waited for earlier."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from reprokit import compat
from reprokit.compat.distributed import CollectiveCall
from reprokit.model.collectives import Collective, Exchange, Turn
from reprokit.protocol import events
from reprokit.protocol.inbox import Phase
from reprokit.protocol.sampling import FIRST_CALLS
from reprokit.protocol.store import Store
from reprokit.recorder.values.snapshot import freeze

if TYPE_CHECKING:
    from reprokit.recorder.recorder import Recorder


@dataclass
class _Entry:
    collective: Collective
    turn: Turn | None
    sent: torch.Tensor
    result: torch.Tensor | None = None  # until it has been waited for
    received: torch.Tensor | None = None


@dataclass
class CollectiveLog:
    """The collectives of one pass through one call of a graph."""

    graph: int
    index: int
    phase: str
    entries: list[_Entry] = field(default_factory=list)
    is_open: bool = True

    def close(self, store: Store) -> tuple[Exchange, ...]:
        entries, self.entries, self.is_open = self.entries, [], False
        return tuple(
            Exchange(entry.collective, entry.turn, freeze(entry.sent, store), freeze(entry.received, store))
            for entry in entries
            if entry.received is not None
        )


class CollectiveWatch(threading.local):
    log: CollectiveLog | None = None
    error: tuple[int, str] | None = None  # tells the last that a collective has raised, and holds none of its frames
    _is_installed = False

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def install(self) -> None:
        if not CollectiveWatch._is_installed:
            CollectiveWatch._is_installed = True
            compat.distributed.intercept_collectives(self._on_call, self._around_wait)

    @contextlib.contextmanager
    def logging(self, log: CollectiveLog | None) -> Iterator[None]:
        outer, self.log = self.log, log
        try:
            yield
        finally:
            self.log = outer

    def _on_call(self, call: CollectiveCall) -> Any:
        if not ((log := self.log) and log.is_open):
            return self._run(call)
        entries: list[_Entry] = []
        with self._recorder.guarded():
            turn = compat.distributed.next_turn(call.group) if len(call.inputs) == 1 else None
            entries = [_Entry(call.collective(sent), turn, _copy(sent)) for sent in call.inputs]
            for entry in entries if log.index < FIRST_CALLS else ():  # before it, since it may never end
                self._recorder.outbox.post(events.Issued(log.graph, log.index, log.phase, entry.collective, turn))
        result = self._run(call)
        for entry, tensor in zip(entries, compat.tree_leaves(result), strict=False):
            entry.result = tensor
            log.entries.append(entry)
            if entry.collective.kind == "shard_dim_alltoall":  # which waits by itself
                self._take_result(tensor)
        return result

    def _run(self, call: CollectiveCall) -> Any:
        try:
            return call.run()
        except Exception as error:
            self.error = id(error), str(error)
            raise

    def _around_wait(self, wait: Callable[[Any], Any], tensors: torch.Tensor | list[torch.Tensor]) -> Any:
        outbox = self._recorder.outbox
        phase, graph = outbox.phase, outbox.graph
        if phase == Phase.OUTSIDE:
            return wait(tensors)
        outbox.set_status(Phase.WAITING, graph)
        try:
            result = wait(tensors)
        finally:
            outbox.set_status(phase, graph)
        for tensor in compat.tree_leaves(tensors):
            self._take_result(tensor)
        return result

    def _take_result(self, tensor: torch.Tensor) -> None:
        for entry in self.log.entries if self.log else ():
            if entry.result is not None and compat.tensors.storage_id(entry.result) == compat.tensors.storage_id(
                tensor
            ):
                with self._recorder.guarded():
                    entry.received, entry.result = _copy(entry.result), None


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True)
