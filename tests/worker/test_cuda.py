import pytest
from conftest import ops_of, statuses

pytestmark = pytest.mark.usefixtures("needs_cuda")


def test_a_triton_bug_needs_cuda(user):
    report = user.minify("""
        torch._inductor.config.triton.inject_relu_bug_TESTING_ONLY = "accuracy"
        torch.compile(lambda x: x.sin().relu().cos())(torch.randn(8, 8, device="cuda"))
    """)
    assert (report.verdict.label, ops_of(report)) == ("inductor/values", ["relu"])
    assert "CUDA" in report.reduction.needs
    assert user.python("out/repro.py", env={"CUDA_VISIBLE_DEVICES": ""}).returncode == 125


def test_a_bug_moves_to_the_cpu_unless_the_device_is_pinned(user):
    source = "torch.compile(lambda x: x.erf(), backend=faults.on_op('erf', faults.off_by_one))(torch.randn(4, device='cuda'))"
    assert user.minify(source).table.case.devices == {"cpu"}
    assert user.minify(source, device="cuda", folder="pinned").table.case.devices == {"cuda"}


def test_device_moves_a_cpu_script(user):
    source = """
        backend = faults.on_op("erf", faults.off_by_one, lambda x: x.is_cuda)
        torch.compile(lambda x: (x + torch.ones(4, device=x.device) + torch.arange(4)).erf(), backend=backend)(torch.randn(4))
    """
    assert user.check(source).verdict is None
    assert user.check(source, device="cuda").verdict.kind == "values"


def test_a_device_side_assert_costs_one_worker(user):
    report = user.minify("""
        def out_of_range(result, x):
            return result.flatten()[torch.tensor([10**6], device=x.device)].expand_as(result)

        torch.compile(faults.Stack().cuda(), backend=faults.on_op("erf", out_of_range))(torch.randn(4, 8, device="cuda"))
    """)
    assert (report.verdict.kind, ops_of(report)) == ("error", ["erf"])
    assert "device-side assert" in report.verdict.message


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("stages", [(), pytest.param(("all",), marks=pytest.mark.long)], ids=["default", "all"])
def test_healthy_training(user, mode, dtype, stages):
    # The sizes are multiples of 8, since Inductor may pad any other matmul, and its result then has other strides.
    source = f"""
        torch.set_float32_matmul_precision("high")
        model = nn.Sequential(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), nn.Linear(64, 8)).cuda()
        optimizer, compiled = torch.optim.SGD(model.parameters(), 0.1), torch.compile(model, mode={mode!r})
        for _ in range(4):
            with torch.autocast("cuda", torch.{dtype}, enabled={dtype != "float32"}):
                loss = compiled(torch.randn(8, 16, 64, device="cuda")).float().square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    """
    report = user.check(source, stages=stages)
    assert not report.findings, "\n".join(f"{found}\n{found.detail}" for found in report.findings)
    ran = statuses(report) if stages else ("eager", "fake", "inductor")
    assert {statuses(report)[stage] for stage in ran} == {"ok"}
    assert report.coverage.inspection.graphs and report.coverage.inspection.buffers


@pytest.mark.parametrize(("factor", "verdict"), [(1, None), (1.05, "values")])
def test_attention_may_be_taken_in_tf32(user, factor, verdict):
    # A bias on the keys changes nothing, so its gradient is a cancelling sum. With one head, the strides agree.
    report = user.check(f"""
        torch.set_float32_matmul_precision("high")
        unfused = lambda y, q, k, v: (q @ k.mT / 32**0.5).softmax(-1) @ v * {factor}
        attend = lambda q, k, v, bias: nn.functional.scaled_dot_product_attention(q, k + bias, v)
        inputs = [torch.randn(4, 1, size, 32, device="cuda", requires_grad=True) for size in (200, 200, 200, 1)]
        torch.compile(attend, backend=faults.on_op("scaled_dot_product_attention", unfused))(*inputs).sum().backward()
    """)
    assert (report.verdict and report.verdict.kind) == verdict


def test_convolutions_may_be_taken_in_tf32_in_inference_mode(user):
    report = user.check("""
        model = nn.Sequential(*(nn.Conv2d(size, 32, 3) for size in (4, 32, 32))).cuda()
        exactly = lambda y, *args: torch.conv2d(*(a.double() if torch.is_tensor(a) else a for a in args)).float()
        with torch.inference_mode():
            torch.compile(model, backend=faults.on_op("conv2d", exactly))(torch.randn(8, 4, 32, 32, device="cuda"))
    """)
    assert not report.findings


@pytest.mark.parametrize(("offset", "ran_there"), [("1", True), ("torch.ones(4)", False)])
def test_a_kernelbench_model_runs_on_the_device_if_it_can(user, offset, ran_there):
    user.script(f"""
        class Model(nn.Linear):
            def forward(self, x):
                return (super().forward(x) + {offset}).erf()

        get_inputs, get_init_inputs = lambda: [torch.randn(2, 4)], lambda: [4, 4]
    """)
    report = user.check_file("model.py", device="cuda")
    assert report.verdict is None
    assert ("AOTAutograd" in report.compile_times[0].phases) == ran_there


def test_the_programs_code_is_what_runs_for_a_graph_that_names_its_device(user):
    report = user.check("""
        torch.compile(lambda x: (x + torch.arange(8, device=x.device)).erf())(torch.randn(8, device="cuda"))
    """)
    assert report.verdict is None and report.table.outcome("inductor").ran_programs_code


@pytest.mark.parametrize(("fault", "verdict"), [("lambda result, x: result", None), ("faults.off_by_one", "values")])
def test_a_call_that_loads_its_weight_on_a_side_stream(user, fault, verdict):
    report = user.check(f"""
        side, weight = torch.cuda.Stream(), torch.randn(8, 8).pin_memory()

        def f(x):
            with torch.cuda.stream(side):
                loaded = weight.to("cuda", non_blocking=True)
            side.synchronize()
            return (x @ loaded).erf()

        torch.compile(f, backend=faults.on_op("erf", {fault}))(torch.randn(4, 8, device="cuda"))
    """)
    assert (report.verdict and report.verdict.kind) == verdict
