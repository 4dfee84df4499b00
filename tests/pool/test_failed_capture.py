"""A CUDA graph whose capture fails leaves its process unable to draw random numbers."""

SOURCE = """
import torch

from reprokit.worker.taint import is_tainted, modes_at_rest

modes_at_rest()
x = torch.ones(3, device="cuda")
print(is_tainted())
try:
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.sum().item()
except RuntimeError:
    print("failed")
print(is_tainted())
"""


def test_a_worker_is_not_used_again_after_a_failed_capture(user, needs_cuda):
    done = user.python("-c", SOURCE)
    assert done.stdout.split() == ["False", "failed", "True"], done.stderr
