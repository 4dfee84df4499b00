"""A CUDA graph whose capture fails leaves its process unable to draw random numbers."""

SOURCE = """
from types import SimpleNamespace

import torch

from reprokit.worker import channel, stages
from reprokit import compat

channel.retire = lambda: print("retired")
job, modes = SimpleNamespace(runnable=SimpleNamespace(cuda=True)), compat.modes.mode_state()
x = torch.ones(3, device="cuda")
stages.retire_if_tainted(job, modes)
try:
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.sum().item()
except RuntimeError:
    print("failed")
stages.retire_if_tainted(job, modes)
"""


def test_a_worker_is_not_used_again_after_a_failed_capture(user, needs_cuda):
    done = user.python("-c", SOURCE)
    assert done.stdout.split() == ["failed", "retired"], done.stderr
