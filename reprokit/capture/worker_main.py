"""The entry point of a worker. It stands above every handler, so that it can import them."""

from __future__ import annotations

import gc
import os
import sys
import threading

from reprokit.protocol.jobs import Preload
from reprokit.protocol.versions import require_torch
from reprokit.worker import processes  # noqa: F401
from reprokit.worker.main import main


@Preload.handler
def preload(job: Preload) -> bool:
    gc.disable()  # collecting during a long import only costs time
    require_torch()
    import torch

    from reprokit import compat
    from reprokit.capture import handlers, patches  # noqa: F401

    compat.config.load_compiler()
    patches.tables_at_start()
    compat.inductor.build_packages_apart()
    compat.inductor.load_packages_in_tmpdir()
    compat.dynamo.without_function_names_in_logs()
    compat.caches.without_shape_profiles()
    _make_progress_bars_safe_to_fork()
    compat.inductor.build_kernels_atomically()
    compat.inductor.share_instruction_set_checks(os.environ["TMPDIR"])
    if has_gpu := bool(torch.cuda.is_available()):
        compat.inductor.hash_installed_sources()  # GPU workers are forks of this one, and each would do it anew
    gc.freeze()  # so that forked workers share these pages
    gc.enable()
    return has_gpu


def _make_progress_bars_safe_to_fork() -> None:
    """Torch makes a tqdm bar for each graph that it interprets, if tqdm is installed.

    The first starts a thread and makes a lock that all forks share, and a worker that is killed may be holding it.
    """
    if tqdm := sys.modules.get("tqdm"):
        tqdm.tqdm.set_lock(threading.RLock())
        tqdm.tqdm.monitor_interval = 0


__all__ = ["main"]
