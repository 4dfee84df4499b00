"""Let a script that is one rank of a job run alone, if it has started no peers itself."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

_SCRIPTS_PROCESS = os.getpid()


def run_without_peers(note: Callable[[str], None]) -> None:
    if dist.is_available():
        _replace(dist.init_process_group, functools.partial(_alone, note))
        _replace(dist.new_group, _like_the_world)


def _replace(function: Callable[..., Any], change: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    @functools.wraps(function)
    def changed(*args: Any, **kwargs: Any) -> Any:
        return function(**change(inspect.signature(function).bind(*args, **kwargs).arguments))

    for name, module in list(sys.modules.items()):  # device_mesh has imported it by name
        if name.startswith("torch.distributed") and getattr(module, "__dict__", {}).get(function.__name__) is function:
            setattr(module, function.__name__, changed)


def _alone(note: Callable[[str], None], given: dict[str, Any]) -> dict[str, Any]:
    if os.getpid() != _SCRIPTS_PROCESS or _has_started_peers():
        return given

    def number(name: str) -> int:
        return given[name] if given.get(name, -1) >= 0 else int(os.environ[name.upper()])

    rank, world_size = number("rank"), number("world_size")
    place = {"rank": rank, "world_size": world_size, "store": dist.HashStore(), "init_method": None}
    if world_size == 1:
        return {**given, **place}
    note(
        f"the script ran as rank {rank} of {world_size}, alone: its collectives exchanged nothing, "
        "and the other ranks were not tested"
    )
    _keep_gradients_local()
    from reprokit import compat  # not before the script imports the compiler itself

    return {**place, "backend": compat.distributed.fake_backend()}


def _has_started_peers() -> bool:
    """Lightning's first rank starts the others. Inductor's helpers are children too."""
    children = [pid for file in Path("/proc/self/task").glob("*/children") for pid in file.read_text().split()]
    return any(b"compile_worker" not in Path(f"/proc/{pid}/cmdline").read_bytes() for pid in children)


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
    return given if dist.get_backend() != "fake" else {**given, "backend": None, "pg_options": None}
