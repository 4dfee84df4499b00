"""Which worker gets which job."""

import contextlib
import importlib.util
from unittest.mock import Mock

import psutil
import pytest

from reprokit.model.case import Case
from reprokit.model.graph import Graph
from reprokit.model.machine import Machine
from reprokit.model.options import Options
from reprokit.model.tensors import Random, Tensor
from reprokit.pool.client import Client
from reprokit.pool.pool import Fit, Pool
from reprokit.protocol import jobs
from reprokit.protocol.environment import case_env


def test_workers_take_the_gpus_in_turn_and_no_choice_sticks(monkeypatch):
    shown = []
    with Pool() as pool:
        monkeypatch.setattr(
            pool, "fork", lambda env, output, warm, environment: (shown.append(environment) or Mock(), False)
        )
        for gpus in (("2", "5"), None, ("2", "5"), ("2", "5"), (), ("1",)):
            pool._new(Fit((), "", gpus), inductor=False)
    assert [environment.get("CUDA_VISIBLE_DEVICES") for environment in shown] == ["2", "", "5", "2", None, "1"]


@pytest.mark.parametrize(
    ("device", "chosen", "gpus"), [("cuda", None, ("0", "1")), ("cuda:1", None, ()), ("cuda", "3", ("3",))]
)
def test_each_case_gets_its_own_choice_of_gpus(monkeypatch, device, chosen, gpus):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    client = Client(None, None, Options(), chosen_gpus=chosen, uses_all_gpus=True)
    client.machine = Machine("", "", "", "", "", ("H100", "H100"), 0)
    case = Case(Graph(("x",), (), ()), ((Tensor((1,), (1,), "float32", device, Random()),),))
    assert client.gpus_for(case) == gpus


@pytest.mark.slow
def test_a_worker_that_is_killed_can_leave_no_lock_held_for_the_others():
    """tqdm's is one that torch would make while the workers' parent warms up."""
    assert importlib.util.find_spec("tqdm")
    with Pool() as pool, pool.lease((), inductor=True) as lease:
        assert lease.warm
        forks = psutil.Process(pool.fork_server(())._cold._process.pid).children(recursive=True)
        mapped = [region.path for fork in forks for region in fork.memory_maps()]
    assert any("libtorch" in path for path in mapped)
    assert [path for path in mapped if path.startswith("/dev/shm/sem.")] == []


def test_a_worker_whose_job_raised_gets_no_other(pool):
    def worker_of(job):
        with pool.lease(case_env(), "no other test") as lease, contextlib.suppress(RuntimeError):
            lease.worker.call(job)
        return lease.worker

    harmless, raising = jobs.DescribeDefaults(), jobs.RunEager(None)
    assert worker_of(harmless) is worker_of(harmless)
    assert worker_of(raising) is not worker_of(harmless)


def test_every_job_has_a_handler():
    from reprokit.capture import handlers, worker_main  # noqa: F401

    def concrete(job):
        return [leaf for child in job.__subclasses__() for leaf in concrete(child)] or [job]

    assert set(concrete(jobs.Job)) - set(jobs.Job.handlers) == {jobs.Fork}  # which the worker's loop answers itself
