"""A case's text as a worker runs it."""

from __future__ import annotations

import re
from dataclasses import dataclass

from reprokit.model.observation import Snapshot


@dataclass(frozen=True)
class Runnable:
    """The repro's text as a worker runs it: all but the comparison at its end."""

    setup: str
    body: str
    calls: int
    varies: bool  # whether `run` takes the number of the call
    cuda: bool
    env: tuple[tuple[str, str], ...]
    ops: int
    dynamic: bool
    outside_fake_mode: bool
    is_source: bool
    backward: bool
    has_saved_tensor_hooks: bool
    has_subgraphs: bool
    graph_caches: bool
    snapshots: tuple[Snapshot, ...]  # for a whole call: they stand in for `make_args`
    has_world: bool
    has_subclasses: bool

    @property
    def takes_gradients(self) -> bool:
        """Tell whether its graph has a torch.func transform or a backward pass inside."""
        return bool(re.search(r"_functorch|autograd\.grad", self.body))

    @property
    def may_differentiate(self) -> bool:
        """Tell whether its forward pass may read what autograd saves, or refuse hooks for that as torch.func does."""
        return self.is_source or self.takes_gradients or "higher_order" in self.body
