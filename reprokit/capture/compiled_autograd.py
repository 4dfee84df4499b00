"""The graphs of compiled autograd. They call autograd's own nodes, which no repro can name, so they become ATen ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from reprokit import compat
from reprokit.capture.fx import ConvertedGraph
from reprokit.capture.source.definitions import Definitions
from reprokit.model.errors import Unsupported


class BackwardGraph(ConvertedGraph):
    """It is traced for the sizes of its first call, and takes no others."""

    def __init__(self, module: fx.GraphModule, definitions: Definitions, inputs: Sequence[Any]) -> None:
        self._sizes = _sizes_of(inputs)
        super().__init__(compat.graphs.traced_to_aten(module, _plain(inputs)), definitions, all_dynamic=False)

    def arguments(self, args: Sequence[Any]) -> list[Any]:
        if _sizes_of(args) != self._sizes:
            raise Unsupported("compiled autograd's graph is recorded only for the sizes of its first call")
        return super().arguments([leaf for leaf in compat.tree_leaves(list(args)) if isinstance(leaf, torch.Tensor)])


def _plain(args: Sequence[Any]) -> list[Any]:
    return list(compat.tree_map(compat.fakes.hint_of, list(args)))


def _sizes_of(args: Sequence[Any]) -> list[Any]:
    return [(leaf.shape, leaf.stride()) if torch.is_tensor(leaf) else leaf for leaf in compat.tree_leaves(_plain(args))]
