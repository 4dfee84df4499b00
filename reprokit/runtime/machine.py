"""Worker jobs that run no case: getting ready, describing the machine, and writing a repro's data."""

from __future__ import annotations

import gc
import importlib
import os
import platform
from pathlib import Path

from reprokit.execution.jobs import Machine
from reprokit.store import Store, replacing
from reprokit.tensors import Recorded
from reprokit.versions import require_torch

_JOB_MODULES = ("fake.stage", "runtime.judges", "load.runner", "read.prepare", "runtime.tracing", "runtime.whole_calls")


def preload(_: None) -> bool:
    """Import what every worker needs, and tell whether there is a GPU."""
    gc.disable()  # collecting during a long import only costs time
    require_torch()
    import torch

    from reprokit import compat

    for name in _JOB_MODULES:
        importlib.import_module(f"reprokit.{name}")
    compat.load_compiler()
    compat.build_kernels_atomically()
    compat.share_instruction_set_checks(os.environ["TMPDIR"])
    gc.freeze()  # so that forked workers share these pages
    gc.enable()
    return bool(torch.cuda.is_available())


def describe(with_gpus: bool) -> Machine:
    import torch

    gpus = range(torch.cuda.device_count() if with_gpus else 0)
    return Machine(
        torch=str(torch.__version__),
        python=platform.python_version(),
        system=f"{platform.system()} {platform.machine()}",
        cpu=torch.backends.cpu.get_cpu_capability(),
        cuda=torch.version.cuda,
        gpus=tuple(torch.cuda.get_device_name(index) for index in gpus),
        free_gpu_bytes=torch.cuda.mem_get_info()[0] if gpus else 0,
    )


def save_data(job: tuple[Store, list[str], Path]) -> None:
    import torch

    from reprokit.runtime.snapshot import load

    store, names, path = job
    with replacing(path) as file:
        torch.save({name: load(store, *name.split(".")) for name in names}, file)


def scale_data(job: tuple[Store, list[tuple[Recorded, str]], float]) -> list[Recorded]:
    from reprokit.runtime.snapshot import load, record

    store, entries, factor = job
    return [record(load(store, data.key, dtype) * factor, store) for data, dtype in entries]


def differing_config(wanted: dict[str, object]) -> set[str]:
    """The settings that this torch has, with another value than the wanted one."""
    from reprokit import compat

    return {key for key, value in wanted.items() if compat.has_config(key) and compat.config_value(key) != value}
