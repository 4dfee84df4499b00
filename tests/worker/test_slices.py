"""A kernel whose values are too large for float64 is compared a few rows at a time."""

import pytest
import torch
import torch._functorch.config
import torch._inductor.config
from torch import nn

from reprokit.model.blame import NO_MEMORY
from reprokit.worker.numerics.exact import kernels
from reprokit.worker.numerics.exact.interpreter import in_float64, interpret
from reprokit.worker.numerics.exact.kernels import KernelComparison
from reprokit.worker.numerics.exact.recording import Recording
from reprokit.worker.numerics.exact.slices import slicing_for

pytestmark = pytest.mark.slow

LOGITS = 4 * 32 * 96 * 8  # bytes in float64


@pytest.fixture(scope="module", params=[False, True], ids=["static", "dynamic"])
def runs(request):
    """The forward and the backward graph of a language model's head."""
    torch.manual_seed(0)
    norm, head, recording = nn.LayerNorm(8), nn.Linear(8, 96), Recording()

    def loss(x, targets):
        logits = head(norm(x + (x @ x.mT).softmax(-1) @ x)).tanh() * torch.arange(96)
        return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    torch.compiler.reset()
    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
        recording.watching(),
    ):
        x = torch.randn(4, 32, 8, requires_grad=True)
        torch.compile(loss, dynamic=request.param)(x, torch.randint(96, (4, 32))).backward()
    return recording.kernel_runs


def test_the_slices_make_up_the_whole(runs):
    sliced = set()
    for run in runs:
        for nodes in run.choice.compared:
            region = run.lowered.graph.region(nodes, run.written)
            inputs = {node: KernelComparison(run)._input(node) for node in region.inputs}
            slicing, whole = slicing_for(region, 0), interpret(region, list(inputs.values()), in_float64)
            for index in range(slicing.count):
                given = [slicing.cut(node, value, index) for node, value in inputs.items()]
                expected = [slicing.cut(node, value, index) for node, value in zip(nodes, whole, strict=True)]
                torch.testing.assert_close(interpret(slicing.graph(index), given, in_float64), expected)
            sliced |= {op.name for op in region.ops if op.node in slicing.dims}
    assert sliced >= {"addmm", "mm", "bmm", "permute", "reshape", "sum", "amax", "var_mean", "tanh"}


def test_every_buffer_is_compared_in_the_room_for_one_copy_of_the_logits(runs, monkeypatch):
    monkeypatch.setattr(kernels, "room_for", lambda graph: 2 * LOGITS)
    for comparison in map(KernelComparison, runs):
        assert comparison.suspects() == [] and not comparison.left_out[NO_MEMORY]


def test_one_wrong_element_in_the_last_slice_is_found(runs, monkeypatch):
    monkeypatch.setattr(kernels, "room_for", lambda graph: 2 * LOGITS)
    forward = runs[0]
    node, logits = next((node, value) for node, value in forward.written.items() if value.shape == (128, 96))
    monkeypatch.setitem(forward.written, node, logits.clone())
    forward.written[node][-1, -1] += 1
    monkeypatch.setattr(KernelComparison, "_is_stale", lambda *_: False)  # its readers have seen the right value
    assert node in [suspect.result for suspect in KernelComparison(forward).suspects()]
