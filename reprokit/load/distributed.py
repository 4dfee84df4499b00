"""Let one rank of a distributed script run alone, as often as it takes, with no peers to wait for."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from reprokit import compat
from reprokit.execution import channel
from reprokit.load.events import Note


def run_without_peers() -> None:
    """For good, in a worker that runs one script."""
    if dist.is_available():
        _replace(dist.init_process_group, _alone)
        _replace(dist.new_group, _like_the_world)


def _replace(function: Callable[..., Any], change: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    @functools.wraps(function)
    def changed(*args: Any, **kwargs: Any) -> Any:
        return function(**change(inspect.signature(function).bind(*args, **kwargs).arguments))

    for name, module in list(sys.modules.items()):  # device_mesh has imported it by name
        if name.startswith("torch.distributed") and vars(module).get(function.__name__) is function:
            setattr(module, function.__name__, changed)


def _alone(given: dict[str, Any]) -> dict[str, Any]:
    def number(name: str) -> int:
        return given[name] if given.get(name, -1) >= 0 else int(os.environ[name.upper()])

    rank, world_size = number("rank"), number("world_size")
    # Not the script's own store or port, which another run of it may still hold.
    place = {"rank": rank, "world_size": world_size, "store": dist.HashStore(), "init_method": None}
    if world_size == 1:
        return {**given, **place}
    channel.emit(
        Note(
            f"the script ran as rank {rank} of {world_size}, alone: its collectives exchanged nothing, "
            "and the other ranks were not tested"
        )
    )
    return {**place, "backend": compat.fake_process_group_backend()}


def _like_the_world(given: dict[str, Any]) -> dict[str, Any]:
    return given if dist.get_world_size() == 1 else {**given, "backend": None, "pg_options": None}
