"""A rank's place in its job, and the collectives that it takes part in, as plain data."""

from __future__ import annotations

import re
from dataclasses import dataclass

from reprokit.model.tensors import Tensor

WORLD_GROUP = "0"  # torch's name for the default process group
_OF_A_BACKEND = re.compile(
    r"\b(DistBackendError|DistNetworkError|DistStoreError)\b|gloo/transport|^RuntimeError: Connection"
)
_IS_GONE = re.compile(
    r"(?i)by peer|timed? ?out|broken pipe|connection (was likely closed|refused)|remote process exited|aborted"
)


@dataclass(frozen=True)
class World:
    size: int
    rank: int


@dataclass(frozen=True)
class Collective:
    """What all ranks of a group must agree on."""

    kind: str  # all_reduce, all_gather, reduce_scatter, all_to_all, shard_dim_alltoall or broadcast
    reduction: str | None
    ranks: tuple[int, ...]
    dtype: str
    numel: int | None  # None where ranks may send different amounts
    source: int | None = None  # of a broadcast, within the group

    def __str__(self) -> str:
        how = f"({self.reduction})" if self.reduction else "" if self.source is None else f"(from {self.source})"
        amount = self.dtype if self.numel is None else f"{self.numel} x {self.dtype}"
        return f"{self.kind}{how} of {amount} over ranks {list(self.ranks)}"


@dataclass(frozen=True)
class Turn:
    """A collective's place among all of its group, which is the same on each rank."""

    group: str
    number: int


@dataclass(frozen=True)
class Exchange:
    """A collective that really ran."""

    collective: Collective
    turn: Turn | None
    sent: Tensor
    received: Tensor


def is_about_a_peer(error: str) -> bool:
    """Tell whether an error says only that another rank is gone or does not answer."""
    return bool(_OF_A_BACKEND.search(error) and _IS_GONE.search(error))


def partition(ranks: list[int], world_size: int) -> list[list[int]]:
    """Split the world into groups, of which these ranks are one and the others are shaped alike where they can be."""
    groups, left = [ranks], set(range(world_size)) - set(ranks)
    while left:
        shifted = [rank - min(ranks) + min(left) for rank in ranks]
        groups.append(shifted if left.issuperset(shifted) else sorted(left)[: len(ranks)])
        left -= set(groups[-1])
    return sorted(groups)
