"""Jobs that run no case: describing the machine, and working on the store's data."""

from __future__ import annotations

import platform

import torch
from torch.utils import collect_env

from reprokit import compat
from reprokit.model.machine import Machine
from reprokit.model.tensors import Recorded
from reprokit.protocol.jobs import CastData, CollectEnv, DescribeConfig, DescribeMachine, SaveData, ScaleData
from reprokit.protocol.store import replacing
from reprokit.recorder.values.snapshot import load, record


@DescribeMachine.handler
def describe(job: DescribeMachine) -> Machine:
    gpus = range(torch.cuda.device_count() if job.with_gpus else 0)
    return Machine(
        torch=str(torch.__version__),
        python=platform.python_version(),
        system=f"{platform.system()} {platform.machine()}",
        cpu=torch.backends.cpu.get_cpu_capability(),
        cuda=torch.version.cuda,
        gpus=tuple(torch.cuda.get_device_name(index) for index in gpus),
        free_gpu_bytes=torch.cuda.mem_get_info()[0] if gpus else 0,
    )


@SaveData.handler
def save_data(job: SaveData) -> None:
    with replacing(job.path) as file:
        torch.save({name: load(job.store, *name.split(".")) for name in job.names}, file)


@ScaleData.handler
def scale_data(job: ScaleData) -> list[Recorded]:
    return [record(load(job.store, data.key, dtype) * job.factor, job.store) for data, dtype in job.entries]


@CastData.handler
def cast_data(job: CastData) -> list[Recorded]:
    return [record(load(job.store, data.key, dtype).float(), job.store) for data, dtype in job.entries]


@DescribeConfig.handler
def describe_config(job: DescribeConfig) -> dict[str, object]:
    values = {key: compat.config.config_value(key) for key in job.keys if compat.config.has_config(key)}
    return {key: value for key, value in values.items() if isinstance(value, int | float | str | None)}


@CollectEnv.handler
def collect_environment(job: CollectEnv) -> str:
    return str(collect_env.get_pretty_env_info())
