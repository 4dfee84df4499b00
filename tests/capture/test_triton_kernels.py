"""The user's own Triton kernels travel in the repro, and are launched only within their tensors."""

import pytest
from conftest import ops_of, statuses

from reprokit.model.graph import leaves

pytestmark = pytest.mark.usefixtures("needs_cuda")

KERNELS = """
    import triton
    import triton.language as tl

    @triton.jit
    def twice(x):
        return 2 * x

    {decorators}
    @triton.jit
    def scale(source, target, count, DTYPE: tl.constexpr, BLOCK: tl.constexpr):
        offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(target + offsets, twice(tl.load(source + offsets, offsets < count)).to(DTYPE), offsets < count)
"""
LAUNCHES = {
    "plain": ("", "BLOCK=64"),
    "num_warps": ("", "BLOCK=64, num_warps=2"),
    "autotuned": ("@triton.autotune([triton.Config({'BLOCK': 32}), triton.Config({'BLOCK': 128})], key=[])", ""),
    "heuristics": ("@triton.heuristics({'BLOCK': lambda given: 64})", ""),
}
# A backend that gets the kernel's result wrong: it launches it on too few elements.
SCRIPT = """
    import triton
    import triton.language as tl
    from kernels import scale

    def launches_short(gm, example_inputs):
        class Short(torch.fx.Interpreter):
            def call_function(self, target, args, kwargs):
                result = super().call_function(target, args, kwargs)
                if "triton" in target.__name__:
                    kwargs["kwargs"]["target"].view(-1)[-1] = 0
                return result

        return Short(gm).run

    def f(x):
        x = x.sin().erf()
        out = torch.empty_like(x)
        scale[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out, x.numel(), tl.float32, {options})
        return (out + 1).tanh()

    compiled = torch.compile(f, backend={backend}, fullgraph=True)
    for rows in {rows}:
        compiled(torch.randn(rows, 50, device="cuda"))
"""


def script(user, launch, backend, rows=(4,)):
    decorators, options = LAUNCHES[launch]
    user.write(KERNELS.format(decorators=decorators), "kernels.py")
    return SCRIPT.format(options=options, backend=backend, rows=rows)


@pytest.mark.parametrize("launch", LAUNCHES)
def test_a_healthy_kernel(user, launch):
    source = script(user, launch, "'inductor'", rows=(4, 6))
    assert user.check(source).findings == []
    report = user.check(source, stages=("all",))
    assert report.findings == [] and set(statuses(report).values()) == {"ok"}
    assert "triton_kernel" in ops_of(report)


@pytest.mark.parametrize("launch", ["num_warps", "autotuned"])
def test_the_kernel_goes_in_the_repro(user, launch):
    report = user.minify(script(user, launch, "launches_short"), stages=("launches_short",))
    assert ops_of(report) == ["empty_like", "triton_kernel"]
    assert "def scale(" in report.reduction.text and "def twice(" in report.reduction.text
    launch = report.table.case.graph.nodes[-1]
    assert (report.reduction.after["input_bytes"], launch.kwargs["count"]) == (4, 1)
    assert set(leaves(launch.args)) - {"BLOCK"} == {1}


def test_a_launch_that_would_leave_its_tensors_is_not_tried(user):
    source = script(user, "plain", "launches_short").replace("out, x.numel(),", "out, x.numel() - 1,")
    report = user.minify(
        source.replace("empty_like", "ones_like").replace("[-1] = 0", "[0] = 0"), stages=("launches_short",)
    )
    assert report.reduction.after["input_bytes"] >= 199 * 4


def test_a_kernel_that_the_failure_does_not_need_is_left_out(user):
    report = user.minify(script(user, "plain", "faults.on_op('erf', faults.off_by_one)"), stages=("faulty",))
    assert ops_of(report) == ["erf"] and "triton" not in report.reduction.text
