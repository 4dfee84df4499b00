"""Faults that rounding hides at a model's output are found, and blamed on the step that made them."""

import textwrap
from pathlib import Path

import pytest
import torch
import torch._functorch.config
import torch._inductor.config
from conftest import ops_of

from reprokit.worker.numerics.exact.kernels import STALE, KernelComparison
from reprokit.worker.numerics.exact.recording import Recording

PLANTED = (Path(__file__).parent.parent / "planted.py").read_text()
PRELUDE = """
import planted
from torch._inductor import config, decomposition, lowering
aten, device = torch.ops.aten, {device!r}
config.fx_graph_cache = False
torch.manual_seed(0)
model, x = planted.Deep().to(device, torch.bfloat16), torch.randn(16, 32).to(device, torch.bfloat16)
"""
INFERENCE = "with torch.no_grad():\n    torch.compile(model)(x)"
TRAINING = "torch.compile(model)(x).sum().backward()"
BY_A_PASS = "config.post_grad_custom_post_pass = planted.scaling(aten.relu.default)"
BY_A_LOWERING = "lowering.lowerings[aten.relu.default] = planted.scaled_relu()"


@pytest.fixture(params=["cpu", "cuda"])
def script(request, user):
    if request.param == "cuda":
        request.getfixturevalue("needs_cuda")
    user.write(PLANTED, "planted.py")
    return lambda *parts: "\n".join([PRELUDE.format(device=request.param), *map(textwrap.dedent, parts)])


def blame_of(report):
    blame = report.as_json()["blame"]
    return blame and (blame["level"], blame["name"])


def names_the_relu(report):
    return any("torch.relu(hidden)" in line["code"] for line in report.as_json()["source"])


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "call", "blame"),
    [
        (BY_A_PASS, INFERENCE, ("pass", "post_grad_custom_post_pass: scale")),
        (
            BY_A_PASS.replace("post_grad_custom_post", "joint_custom_pre"),
            TRAINING,
            ("pass", "joint_custom_pre_pass: scale"),
        ),
        (
            "config.pre_grad_custom_pass = planted.scaling(torch.relu)",
            INFERENCE,
            ("pass", "pre_grad_custom_pass: scale"),
        ),
        (BY_A_LOWERING, INFERENCE, ("lowering", "aten.relu.default")),
        (
            "decomposition.decompositions[aten.relu.default] = lambda x: x.clamp_min(0) * 1.01",
            INFERENCE,
            ("decomposition", "aten.relu.default"),
        ),
    ],
    ids=["post-grad", "joint", "pre-grad", "lowering", "decomposition"],
)
def test_one_percent_in_one_layer(user, script, fault, call, blame):
    report = user.check(script(fault, call))
    assert (report.verdict.kind, blame_of(report)) == ("values", blame)
    assert names_the_relu(report)
    assert f"Blame: the {blame[0]} {blame[1]}" in repr(report)


@pytest.mark.parametrize("how", ["mode='reduce-overhead'", "mode='max-autotune'", "dynamic=True"])
@pytest.mark.long
def test_one_percent_in_a_kernel_however_it_is_compiled(user, script, how):
    calls = (
        f"compiled = torch.compile(model, {how})\nwith torch.no_grad():\n    [compiled(x).clone() for _ in range(4)]"
    )
    assert blame_of(user.check(script(BY_A_LOWERING, calls))) == ("lowering", "aten.relu.default")


def test_a_fault_in_the_backward_graph(user, script):
    report = user.check(script("config.post_grad_custom_post_pass = planted.scaling(aten.where.self)", TRAINING))
    assert (report.verdict.label, blame_of(report)[0]) == ("inductor/gradients", "pass") and names_the_relu(report)


def test_a_fault_that_only_the_dynamic_recompilation_has(user, script):
    fault = "config.post_grad_custom_post_pass = planted.scaling(aten.relu.default, when=lambda v: type(v.shape[0]) is not int)"
    calls = "compiled = torch.compile(model)\nwith torch.no_grad():\n    [compiled(each) for each in (x, x, x, x, x[:9].clone())]"
    report = user.check(script(fault, calls))
    assert blame_of(report)[0] == "pass" and "call 5" in report.where


def test_a_fault_behind_dropout_and_a_mutation(user, script):
    program = """
        def step(x, total):
            total += model(nn.functional.dropout(x, 0.1))

        with torch.no_grad():
            torch.compile(step)(x, torch.zeros_like(x))
    """
    report = user.check(script(BY_A_PASS, program))
    assert blame_of(report)[0] == "pass" and names_the_relu(report)


def test_an_extern_kernel(user, script):
    fault = """
        from torch._inductor.select_algorithm import extern_kernels

        def scaled_mm(a, b, *, out):
            return torch.mm(a, b, out=out).mul_(1.01 if a.shape[1] == 24 else 1)

        extern_kernels.mm = scaled_mm
        narrow = torch.randn(24, 32).to(x) / 50
        with torch.no_grad():
            torch.compile(lambda x: model(x + (x[:, :24].tanh() @ narrow).sin()))(x)
    """
    report = user.check(script(fault))
    assert blame_of(report) == ("kernel", "extern_kernels.mm")


@pytest.mark.long
def test_reduction_starts_at_the_blamed_op_and_says_which_dtype_it_needs(user, script):
    fault = BY_A_PASS.replace("default)", "default, 1.02, lambda value: value.dtype == torch.bfloat16)")
    report = user.minify(script(fault, INFERENCE), level="kernel")
    assert ops_of(report) == ["relu"] and report.reduction.before["ops"] > 15
    assert report.reduction.graph_queries <= 8 and "bfloat16" in report.reduction.needs
    assert blame_of(report)[0] == "pass" and "post_grad_custom_post_pass" in Path("out/issue.md").read_text()
    assert not Path("out/kernel.py").exists() and any("kernel.py was not written" in note for note in report.notes)


@pytest.mark.long
def test_the_kernel_runs_alone_and_passes_once_mended(user, script):
    user.write("the user's own", "out/kernel.py")
    report = user.minify(script(BY_A_LOWERING, INFERENCE), level="kernel", force=True)
    assert Path("out/kernel.py").read_text() == "the user's own"
    text = report.reduction.kernel.read_text()
    assert "torch.compile" not in text and "planted" not in text and "intermediate_hooks('" not in text
    alone = user.python(str(report.reduction.kernel))
    assert alone.returncode == 1 and "REPRODUCED: inductor/values" in alone.stdout
    assert user.python(user.write(text.replace("1.01", "1.0"), "mended.py")).returncode == 0


HEALTHY = {
    "training": TRAINING,
    "optimizer": """
        optimizer = torch.optim.AdamW(model.float().parameters(), 1e-3, foreach=True)
        model(x.float()).sum().backward()
        torch.compile(optimizer.step)()
    """,
    "autocast, attention and dropout": """
        layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).to(device)
        with torch.autocast(device, torch.bfloat16):
            torch.compile(layer, dynamic=True)(x.float().view(2, 8, 32)).sum().backward()
    """,
    "attention that a pass fuses": """
        def attend(q, k, v):
            return torch.matmul(torch.matmul(q, k.transpose(-2, -1)).div(4.0).softmax(dim=-1), v)

        torch.compile(attend)(*(torch.randn(2, 2, 8, 16).to(x).requires_grad_() for _ in "qkv")).sum().backward()
    """,
    "a value that its kernel does not store": """
        layers = nn.Conv2d(8, 64, 1), nn.BatchNorm2d(64), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
        net, image = nn.Sequential(*layers).to(x).eval(), torch.randn(2, 8, 8, 8).to(x)
        with torch.no_grad():
            torch.compile(lambda image: net[2:](net[:2](image) + net[:2](image.sin())))(image)
    """,
    "checkpoint and custom gradient": """
        class Twice(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x * 2.1)
            backward = staticmethod(lambda context, gradient: gradient * 0.3)

        def f(x):
            return torch.utils.checkpoint.checkpoint(lambda x: nn.functional.rms_norm(Twice.apply(x / 50), (32,)), x, use_reentrant=False)

        torch.compile(f)(x.requires_grad_()).sum().backward()
    """,
    "zeros that a custom op adds to": """
        @torch.library.custom_op("exact::add_to", mutates_args=["total"])
        def add_to(x: torch.Tensor, total: torch.Tensor) -> None:
            total.add_(x)

        def f(x):
            total = torch.zeros_like(x)
            add_to(x.sin(), total)
            return total, x.cos()

        torch.compile(f)(x)
    """,
    "custom op, bits and a cache": """
        @torch.library.custom_op("exact::halve", mutates_args=["x"])
        def halve(x: torch.Tensor) -> None:
            assert x.dtype == torch.bfloat16
            x.mul_(0.3)

        def f(x, cache, rows):
            y = x.sin()
            halve(y)
            cache[rows] = y
            return cache.sum(0), x.view(torch.int16) & 1, torch.cond(x.sum() > 0, torch.cos, torch.tanh, (x,))

        torch.compile(f)(x, torch.ones(20, 32).to(x), torch.arange(16, device=device))
    """,
}


@pytest.mark.long
@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_programs_are_compared_in_full_without_a_suspect(user, script, name):
    report = user.check(script(HEALTHY[name]))
    assert (report.findings, report.error) == ([], None) and "changes values" not in repr(report)
    coverage = report.as_json()["coverage"]
    assert coverage["graphs_in_float64"]["compared"] and coverage["graphs_in_float64"]["not_compared"] == []
    assert coverage["kernel_buffers"]["compared"]


def test_a_rewrite_that_is_approximate_by_design_is_explained(user, script):
    report = user.check(script(BY_A_PASS.replace("default)", "default, 1.00001)"), INFERENCE))
    assert (report.findings, report.error) == ([], None)
    assert any("post_grad_custom_post_pass" in note and "by design" in note for note in report.notes), report


def test_what_cannot_be_tapped_shows_in_the_coverage(user, script):
    report = user.check(script("torch.compile(lambda x: x.sin() + torch.rand_like(x))(x)"))
    left_out = report.as_json()["coverage"]["kernel_buffers"]["not_compared"]
    assert report.findings == [] and any("random" in gap["reason"] for gap in left_out)


@pytest.mark.slow
def test_a_wrong_buffer_that_no_kernel_has_read_is_no_suspect():
    recording = Recording()
    with (
        torch._inductor.config.patch(fx_graph_cache=False),  # monkeypatch would delete the setting afterwards
        torch._functorch.config.patch(enable_autograd_cache=False),
        recording.watching(),
    ):
        torch.compile(lambda x: x @ x @ x @ x)(torch.randn(8, 8))
    (run,) = recording.kernel_runs
    first, _, last = run.written.values()
    first.neg_()
    comparison = KernelComparison(run)
    assert comparison.suspects() == [] and (comparison.compared, comparison.left_out[STALE]) == (2, 1)
    last.neg_()
    assert [suspect.name for suspect in KernelComparison(run).suspects()] == ["extern_kernels.mm"]


def test_a_crash_in_float64_is_not_the_compilers(user):
    report = user.check(
        """
        @torch.library.custom_op("exact::fragile", mutates_args=())
        def fragile(x: torch.Tensor) -> torch.Tensor:
            import traceback
            if any(frame.name == "in_float64" for frame in traceback.extract_stack()):
                faults.segfaults(x)
            return x + 1

        fragile.register_fake(torch.empty_like)
        torch.compile(lambda x: fragile(x).sin())(torch.randn(4))
    """,
        untestable=True,
    )
    assert report.findings == [] and "in float64" in report.error and "SIGSEGV" in report.error


@pytest.mark.parametrize("is_always", [False, True])
def test_an_error_that_copying_the_buffers_causes_is_not_the_compilers(user, is_always):
    report = user.check(
        f"""
        @torch.library.custom_op("exact::wary", mutates_args=())
        def wary(x: torch.Tensor) -> torch.Tensor:
            import traceback
            names = {{frame.name for frame in traceback.extract_stack()}}
            if "_around_kernels" in names or ({is_always} and "runtime_wrapper" in names):
                raise RuntimeError("a tensor is not tracked")
            return x + 1

        wary.register_fake(torch.empty_like)
        torch.compile(lambda x: wary(x).sin())(torch.randn(4))
    """,
        untestable=not is_always,
    )
    assert bool(report.findings) == is_always and "not tracked" in (report.error or report.verdict.message)
