"""Let one rank of a distributed script run alone, as often as it takes, with no peers to wait for."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
import torch.multiprocessing
from torch.nn.parallel import DistributedDataParallel

from reprokit.core.events import Note
from reprokit.worker import channel, compat

_SPAWN = torch.multiprocessing.spawn


def run_without_peers() -> None:
    """For good, in a worker that runs one script."""
    torch.multiprocessing.spawn = _first_process_only
    if dist.is_available():
        _replace(dist.init_process_group, _alone)
        _replace(dist.new_group, _like_the_world)


def _first_process_only(
    fn: Callable[..., Any], args: Any = (), nprocs: int = 1, join: bool = True, *more: Any, **options: Any
) -> Any:
    """In this process, since compiled calls in any other are not seen."""
    if not join:
        return _SPAWN(fn, args, nprocs, join, *more, **options)
    if nprocs > 1:
        channel.emit(Note(f"of the {nprocs} processes that the script spawns, only the first was run"))
    fn(0, *args)
    return None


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
    _keep_gradients_local()
    return {**place, "backend": compat.operators.fake_process_group_backend()}


@functools.cache
def _keep_gradients_local() -> None:
    """DistributedDataParallel waits for the result of an all-reduce, and the fake group gives none."""
    from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

    construct, register = DistributedDataParallel.__init__, DistributedDataParallel.register_comm_hook

    @functools.wraps(construct)
    def with_hook(self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        register(self, None, noop_hook)

    DistributedDataParallel.__init__ = with_hook
    DistributedDataParallel.register_comm_hook = lambda self, state, hook: None  # it takes only one


def _like_the_world(given: dict[str, Any]) -> dict[str, Any]:
    return given if dist.get_world_size() == 1 else {**given, "backend": None, "pg_options": None}
