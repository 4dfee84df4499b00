"""Passes over a case's process group."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from reprokit.minify.edit import Context, Edit, ready
from reprokit.model.case import Case, reachable
from reprokit.model.collectives import WORLD_GROUP, World
from reprokit.model.graph import Code, Graph, Node
from reprokit.render import repro as render

_MAKES_GROUPS = ("torch.distributed.new_subgroups", "torch.distributed.device_mesh")


def drop_ranks(case: Case, context: Context) -> Iterator[Edit]:
    """Do without a process group, or else with the fewest ranks, all in one group."""
    if not (world := case.settings.world):
        return
    yield Edit("no world", ready(_in_world(case, None)), "the other ranks")
    for size in range(1, min(world.size, 3)) if isinstance(case.program, Graph) else ():
        smaller = replace(case, program=case.graph.map_nodes(partial(_in_one_group, size)))
        needs = "several ranks" if size == 1 else f"more than {size} ranks"
        yield Edit(("ranks", size), ready(_in_world(smaller, World(size, min(world.rank, size - 1)))), needs=needs)


def _in_world(case: Case, world: World | None) -> Case:
    used = reachable(case.setup, render.runnable(replace(case, setup=())).body)
    setup = tuple(s for s in case.setup if s in used or not any(call in s.text for call in _MAKES_GROUPS))
    return replace(case, setup=setup).with_settings(world=world)


def _in_one_group(size: int, node: Node) -> Node:
    if not node.target.startswith("torch.ops._c10d_functional") or not isinstance(node.args[-1], str | Code):
        return node
    *args, _ = node.args
    if node.op.startswith(("all_gather", "reduce_scatter")):
        args[-1] = size
    return replace(node, args=(*args, WORLD_GROUP))
