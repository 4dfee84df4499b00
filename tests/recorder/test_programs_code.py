"""Workers test the code that Inductor generated in the program, and generate none for a healthy graph."""

import pytest
from conftest import ROOT, statuses

COLD = "import os\ntorch.compiler.config.cache_key_tag = os.urandom(8).hex()\n"
COUNTING = """
from torch._inductor.graph import GraphLowering

run = GraphLowering.run

def counted(self, *args):
    with open(LOG, "a") as log:
        print("backward" if self.is_backward else "forward", file=log)
    return run(self, *args)

GraphLowering.run = counted
"""
TRAINING = """
model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU())
compiled = torch.compile(lambda ids: model(ids).square().mean(), {options})
for size in {sizes}:
    compiled(torch.randint(9, (size,))).backward()
"""


@pytest.mark.parametrize(
    ("options", "sizes", "graphs"), [("", (4, 4), 1), ("", (4, 5, 6), 2), ("dynamic=True", (5, 6), 1)]
)
def test_a_healthy_graph_is_lowered_once(user, options, sizes, graphs):
    log = user.shared("lowered.log")
    report = user.check(f"{COLD}LOG = {str(log)!r}{COUNTING}" + TRAINING.format(options=options, sizes=sizes))
    assert log.read_text().split() == ["forward", "backward"] * graphs
    assert report.coverage.inspection.graphs >= graphs and report.coverage.inspection.buffers >= 6 * graphs
    assert [stage for stage, status in statuses(report).items() if status == "ok"] == ["eager", "fake", "inductor"]


def test_a_kernel_that_only_the_program_has_is_compared(user):
    user.write((ROOT / "tests/planted.py").read_text(), "planted.py")
    source = """
import planted
from torch._inductor import lowering

right, wrong, PROGRAM = lowering.lowerings[planted.aten.relu.default], planted.scaled_relu(), os.getpid()
lowering.lowerings[planted.aten.relu.default] = lambda x: (wrong if os.getpid() == PROGRAM else right)(x)
torch.compile(lambda x, w: x + 1e-8 * (x.relu() @ w))(torch.randn(16, 32), torch.randn(32, 32))
"""
    report = user.check(COLD + source, untestable=True)
    assert "aten.relu" in report.error and "more than rounding" in report.error


LAYERS = """
import itertools
from torch._inductor import lowering
from torch._inductor.virtualized import ops

right, lowered = lowering.lowerings[torch.ops.aten.relu.default], itertools.count()
wrong = lowering.make_pointwise(lambda x: ops.mul(ops.relu(x), ops.constant(1.01, torch.float32)))
lowering.lowerings[torch.ops.aten.relu.default] = lambda x: (wrong if next(lowered) == {faulty} else right)(x)

def layers(x, w):
    for _ in range({layers}):
        x = x + 1e-8 * (x.relu() @ w)
    return x

torch.compile(layers)(torch.randn(16, 32), torch.randn(32, 32))
"""


def test_a_repeated_kernel_is_compared_a_few_times_unless_its_code_differs(user):
    few, many = (user.check(COLD + LAYERS.format(faulty=-1, layers=n)).coverage.inspection for n in (12, 24))
    assert many.buffers < min(1.5 * few.buffers, sum(count for _, count in many.buffers_left_out))
    assert "aten.relu.default" in user.check(COLD + LAYERS.format(faulty=4, layers=24)).blame.ops


EARLIER_FAULT = """
from torch._inductor.decomposition import decompositions

decompositions[torch.ops.aten.erf.default] = lambda x: x.cos()
torch.compile(lambda x: x.erf() + 1, backend=lambda graph, inputs: graph.forward)(torch.randn(8))
"""


def test_the_other_stages_run_only_when_they_are_wanted(user):
    report = user.check(EARLIER_FAULT)
    assert report.findings == [] and statuses(report)["aot_eager_decomp_partition"] == "skipped"
    assert user.check(EARLIER_FAULT, stages=("all",)).verdict.label == "aot_eager_decomp_partition/values"
    assert user.minify(EARLIER_FAULT, workaround=False).verdict.label == "aot_eager_decomp_partition/values"
