from pathlib import Path

import pytest

from reprokit.commands.bisect.passes import bisect_passes_in
from reprokit.model.options import Options
from reprokit.read.target import read_target
from reprokit.report.progress import Progress

CALL = "torch.compile(lambda x: torch.nn.functional.silu(x.sin().relu().cos()))(torch.randn(8))"
PATTERN = """
from torch._inductor.fx_passes.post_grad import pass_patterns
from torch._inductor.pattern_matcher import Arg, CallFunction, register_graph_pattern

@register_graph_pattern(CallFunction(torch.ops.aten.cos.default, Arg()), pass_dict=pass_patterns[1])
def cos_to_tanh(match, x):
    match.output_node().target = torch.ops.aten.tanh.default
"""
DECOMPOSITION = """
from torch._inductor.decomposition import decompositions
decompositions[torch.ops.aten.cos.default] = lambda x: x.tanh()
"""


def bisect(user, source, **options):
    return bisect_passes_in(user.pool, read_target(user.script(source)), Options(**options), Progress())


@pytest.mark.parametrize(
    ("fault", "culprit"),
    [
        (
            "import torch._inductor.config\ntorch._inductor.config.cpp.inject_relu_bug_TESTING_ONLY = 'accuracy'",
            "lowerings: relu",
        ),
        (DECOMPOSITION, "decomposition: aten.cos.default"),
    ],
    ids=["lowering", "decomposition"],
)
def test_the_step_at_fault(user, fault, culprit):
    report = bisect(user, f"{fault}\n{CALL}")
    assert (report.culprit, report.status, report.workaround) == (culprit, 0, None)
    assert len({tested.point for tested in report.tested}) == len(report.tested)


@pytest.mark.long
def test_minify_adds_the_pattern_and_a_workaround(user):
    report = user.minify(PATTERN + CALL, bisect=True)
    assert report.as_json()["culprit"] == "post_grad_passes: cos_to_tanh"
    assert report.workaround.startswith("torch._inductor.config.")
    assert all(text in Path("out/issue.md").read_text() for text in (report.culprit, report.workaround))
    assert user.check(f"{PATTERN}{report.workaround}\n{CALL}", stages=("inductor",)).verdict is None


@pytest.mark.smoke
def test_where_no_pass_can_be_blamed(user):
    assert bisect(user, "torch.compile(torch.sin, backend='aot_eager')(torch.ones(2))").status == 1
    report = bisect(user, "torch.compile(torch.erf, backend=faults.on_op('erf', faults.off_by_one))(torch.ones(2))")
    assert (report.culprit, report.range, report.status) == (None, ["faulty"], 3)
