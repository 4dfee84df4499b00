"""Stand in for the other ranks, so that one rank's graph runs in one process.

Where the real run's collectives are given, each gets the result that it really had. Otherwise peers are simulated:
each sends what this rank sends, scaled by its own factor. That holds for any shape and order, and tells every kind,
reduction and group from the others.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from reprokit import compat
from reprokit.compat.distributed import CollectiveCall
from reprokit.model.collectives import Collective, Exchange, Turn
from reprokit.model.errors import Unsupported
from reprokit.protocol.store import Store
from reprokit.recorder.values.snapshot import thaw

_NEAR = 0.25  # of its norm, by which a sent tensor may be off and still be the one that was recorded
_REDUCTIONS = {
    **{"sum": torch.add, "avg": torch.add, "product": torch.mul, "min": torch.minimum, "max": torch.maximum},
    **{"band": torch.bitwise_and, "bor": torch.bitwise_or, "bxor": torch.bitwise_xor},
}


@dataclass
class Conversation:
    """The collectives of one call."""

    exchanges: Sequence[Exchange]
    store: Store
    issued: list[Collective] = field(default_factory=list)
    unanswered: list[Collective] = field(default_factory=list)  # the real run had none like them
    sent: dict[int, tuple[torch.Tensor, bool]] = field(default_factory=dict)  # by exchange; and if in a backward pass
    turns: list[Turn | None] = field(default_factory=list)  # that each really had, where that is beyond doubt
    _guessed: set[int] = field(default_factory=set)

    def answer(self, call: CollectiveCall, sent: torch.Tensor) -> torch.Tensor:
        self.issued.append(collective := call.collective(sent))
        at = self._find(collective, sent)
        if at is None:
            self.unanswered.append(collective)
            return _simulated(collective, sent, call)
        self.sent.setdefault(at, (sent.detach().clone(), compat.autograd.inside_backward()))
        return thaw(self.exchanges[at].received, self.store).to(sent, copy=True)

    def _find(self, collective: Collective, sent: torch.Tensor) -> int | None:
        """Go by what was sent, since a compiler may reorder, and a checkpoint repeats."""
        distances = {
            at: _distance(sent, thaw(exchange.sent, self.store))
            for at, exchange in enumerate(self.exchanges)
            if _is_alike(exchange.collective, collective) and exchange.sent.shape == tuple(sent.shape)
        }
        near = sorted(
            (at for at in distances if distances[at] < _NEAR), key=lambda at: (distances[at], at in self.sent)
        )
        self.turns.append(self.exchanges[near[0]].turn if len(near) == 1 else None)
        if near:
            return None if near[0] in self._guessed else near[0]
        guess = next((at for at in distances if at not in self.sent), None)
        self._guessed.update([] if guess is None else [guess])
        return guess


def path_of(exchanges: Sequence[Exchange], at: int) -> str:
    """Return the name under which an observation holds what a collective was given."""
    return f"the input of collective {at + 1} ({exchanges[at].collective.kind})"


def _is_alike(recorded: Collective, asked: Collective) -> bool:
    """A run in float64 asks too."""
    return {**vars(recorded), "dtype": asked.dtype if asked.dtype == "float64" else recorded.dtype} == vars(asked)


def _distance(sent: torch.Tensor, recorded: torch.Tensor) -> float:
    ours, theirs = (t.detach().cpu().to(torch.cdouble if t.is_complex() else torch.double) for t in (sent, recorded))
    ours, theirs = ours.nan_to_num(0, 0, 0), theirs.nan_to_num(0, 0, 0)
    return float((ours - theirs).norm()) / (float(theirs.norm()) or math.ulp(0))


def _simulated(collective: Collective, sent: torch.Tensor, call: CollectiveCall) -> torch.Tensor:
    rank, size, given = torch.distributed.get_rank(), len(collective.ranks), call.arguments
    own, sent = collective.ranks.index(rank), sent.contiguous()

    def from_peers(part: torch.Tensor) -> list[torch.Tensor]:
        scales = part.is_floating_point() and part.element_size() > 1  # an index stays valid
        return [part * (0.5 + 0.5 / (2 + peer)) if scales and peer != rank else part for peer in collective.ranks]

    if collective.kind == "broadcast":
        return from_peers(sent)[given["src"]].clone()
    if collective.kind == "all_gather":
        return torch.cat(from_peers(sent if sent.dim() else sent[None]))
    if collective.kind == "shard_dim_alltoall":
        return torch.cat(from_peers(sent.chunk(size, given["shard_dim"])[own]), given["gather_dim"]).contiguous()
    if collective.kind == "all_to_all":
        start, rows = sum(given["input_split_sizes"][:own]), sent if len(sent) else sent.new_zeros(1, *sent.shape[1:])
        pairs = zip(from_peers(rows), given["output_split_sizes"], strict=True)
        return torch.cat([part[(start + torch.arange(count, device=part.device)) % len(part)] for part, count in pairs])
    if collective.reduction not in _REDUCTIONS:
        raise Unsupported(f"the reduction {collective.reduction} is not supported")
    parts = from_peers(sent.chunk(size)[own] if collective.kind == "reduce_scatter" else sent)
    total = functools.reduce(_REDUCTIONS[collective.reduction], parts)
    return (total / size if collective.reduction == "avg" else total).to(sent.dtype, copy=True)


_conversations: list[Conversation] = []


@contextlib.contextmanager
def talking(conversation: Conversation) -> Iterator[None]:
    _conversations.append(conversation)
    try:
        yield
    finally:
        _conversations.pop()


@functools.cache
def install() -> None:
    def on_call(call: CollectiveCall) -> object:
        with compat.modes.unobserved():
            if not _conversations:
                return call.deliver([_simulated(call.collective(sent), sent, call) for sent in call.inputs])
            return call.deliver([_conversations[-1].answer(call, sent) for sent in call.inputs])

    compat.distributed.wait_at_once()
    compat.distributed.intercept_collectives(on_call, lambda wait, tensors: tensors)
