"""--against: the reference is the same call under another Python."""

import sys
import textwrap
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from reprokit.commands.bisect.versions import VersionsRequest, bisect_versions
from reprokit.model.case import Case
from reprokit.model.errors import CannotTest
from reprokit.model.options import Options
from reprokit.pool.other_side import OtherSide
from reprokit.read.target import read_target
from reprokit.report.progress import Progress

MODEL = "model, inputs = faults.Stack(), [torch.randn(4, 8)]"


@pytest.fixture
def other(tmp_path):
    """Makes a Python whose torch is ours, with this code run after its import."""

    def make(code=""):
        (folder := tmp_path / "other").mkdir()
        (folder / "sitecustomize.py").write_text(f"import torch\n{textwrap.dedent(code)}")
        python = folder / "python"
        python.write_text(f'#!/bin/sh\nPYTHONPATH="{folder}" exec "{sys.executable}" "$@"\n')
        python.chmod(0o755)
        return str(python)

    return make


def test_equal_sides_are_healthy(user, other):
    report = user.check(MODEL, against=other(), backend="aot_eager", backward=True)
    (against,) = (entry for entry in report.sites[0].checks if entry.check == "against")
    assert report.findings == [] and against.result == "passed"


def test_a_fault_on_the_other_side_is_reduced_to_its_op_and_its_repro_runs_alone(user, other):
    python = other("erf = torch.erf\ntorch.erf = lambda x: erf(x) * 1.01")
    report = user.minify(MODEL, against=python, backend="eager")
    assert report.verdict.label == "eager/values" and [node.op for node in report.table.case.graph.nodes] == ["erf"]
    assert "it is nearer to float64 with torch" in report.verdict.message
    assert user.python("out/repro.py").returncode == 1
    assert user.python("-c", f"import os; os.execv({python!r}, [{python!r}, 'out/repro.py'])").returncode == 0


def test_the_verdict_is_the_earliest_stage_that_differs(user, other):
    python = other("""
        from torch._inductor.decomposition import decompositions
        decompositions[torch.ops.aten.erf.default] = lambda x: x.tanh()
    """)
    report = user.check(MODEL, against=python, backend="aot_eager_decomp_partition")
    assert report.verdict.label == "aot_eager_decomp_partition/values" and report.verdict.is_between_sides


def test_a_late_call_is_compared_too(user, other):
    python = other("erf = torch.erf\ntorch.erf = lambda x: erf(x) + (x > 50)")
    source = (
        "f = torch.compile(lambda x: torch.erf(x), backend='eager')\nfor n in range(8): f(torch.full((2,), 10.0 * n))"
    )
    assert user.check(source, against=python).verdict.label == "eager/values"


@pytest.mark.long
def test_bisecting_versions_compares_the_ends_where_neither_diverges(user, other):
    older = other("""
        torch.__version__ = type(torch.__version__)(torch.__version__.partition("+")[0] + "rc1")
        erf = torch.erf
        torch.erf = lambda x: erf(x) * 1.01
    """)
    request = VersionsRequest(pythons=(Path(older), Path(sys.executable)))
    report = bisect_versions(read_target(user.script(MODEL)), Options(backend="eager"), request, Progress())
    assert (report.error, report.culprit, report.failure.label) == (None, torch.__version__, "eager/values")


def test_a_side_that_cannot_run_the_case_is_named(user, other, tmp_path):
    with pytest.raises(CannotTest, match=r"not compared with .*no attribute 'erf'"):
        user.check(MODEL, against=other("del torch.erf"), backend="eager")
    with pytest.raises(CannotTest, match="is no Python"):
        user.check(MODEL, against=str(tmp_path / "missing"))
    with pytest.raises(CannotTest, match="runs on cpu already"):
        user.check(MODEL, against="cpu", backend="eager")


def test_a_warning_does_not_hide_that_a_graph_was_not_compared(user, other):
    source = """
        transposed = faults.on_op("sin", lambda y, x: y.t().contiguous().t())
        torch.compile(lambda x: torch.sin(x), backend=transposed)(torch.ones(2, 3))
        torch.compile(lambda x: torch.erf(x), backend="eager")(torch.ones(2))
    """
    with pytest.raises(CannotTest, match="not compared with"):
        user.check(source, against=other("del torch.erf"))


def test_a_python_without_torch_is_named(user, other):
    with pytest.raises(CannotTest, match="torch cannot be imported"):
        user.check(MODEL, against=other("import sys\nsys.modules['torch'] = None"))


def test_the_other_side_may_be_a_device(user, needs_cuda):
    assert user.check(MODEL, against="cuda", backend="eager").findings == []
    source = "model, inputs = lambda x: x.to(torch.int32), [torch.full((2,), 1e10)]"  # only CUDA saturates
    assert user.minify(source, against="cuda", backend="eager").verdict.label == "eager/values"


RANDOM = """
    def f(x):
        attended = nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
        return torch.erf(nn.functional.dropout(attended, 0.1) + torch.randn_like(x))

    torch.compile(f, backend="aot_eager")(torch.randn(1, 2, 4, 8, requires_grad=True)).sum().backward()
"""


def test_random_ops_are_left_out_between_devices(user, needs_cuda):
    report = user.check(RANDOM, against="cuda")
    assert report.status == "healthy" and any("without dropout" in note for note in report.notes)


@pytest.mark.parametrize("op", ["nn.functional.scaled_dot_product_attention", "erf"])
def test_a_fault_beside_random_ops_is_found_on_a_side_that_draws_otherwise(user, other, monkeypatch, op):
    python = other(f"""
        seed, right = torch.manual_seed, torch.{op}
        torch.manual_seed = lambda number: seed(number + 1)
        torch.{op} = torch._C._nn.{op.rpartition(".")[2]} = lambda *args, **kwargs: right(*args, **kwargs) * 1.01
    """)
    named = OtherSide.named
    monkeypatch.setattr(OtherSide, "named", lambda client, spec: replace(named(client, spec), device="cpu:0"))
    monkeypatch.setattr(Case, "on_device", lambda case, device: case)
    assert user.check(RANDOM, against=python).verdict.label == "eager/values"
