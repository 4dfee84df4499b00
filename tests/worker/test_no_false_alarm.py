"""Rounding and open results are no divergence, and do not hide one that is there."""

import pytest
from conftest import statuses

HEALTHY = {
    "cancelling sum": (
        "lambda x: torch.cat([torch.cat([x, -x]).sum()[None], x[:7]])",
        "torch.randn(200_000) * 1e3",
    ),
    "empty": ("lambda x: (torch.empty_like(x), torch.empty(64, dtype=torch.int64), x + 1)", "torch.randn(64)"),
    "ties": ("lambda x: (x.topk(5).indices, x.sort().indices, x.argmax())", "torch.randint(3, (64,)).float()"),
    "thresholds in bfloat16": (
        "lambda x: ((x * 1.7 + 0.3).floor(), x * 3.1 > x.flip(0), (x.sin() * 2.5).argmax(-1))",
        "torch.randn(64, 64).bfloat16()",
    ),
    "dropout": ("lambda x: nn.functional.dropout(x.t().sin(), 0.5) + torch.rand_like(x.t())", "torch.randn(16, 24)"),
    "draws that are used in another order": (
        "lambda x: (lambda a, b, c: ((x + c).tanh() @ x + b).tanh() @ x + a)(*(torch.rand_like(x) for _ in range(3)))",
        "torch.randn(16, 16)",
    ),
    "a draw that is not used": (
        "lambda x: (nn.functional.dropout(x * 2), torch.rand(16, 16) + x, torch.randperm(4))[1]",
        "torch.randn(16, 16)",
    ),
    "an overflow that only eager has": (
        "lambda x: (x.masked_fill(x < 0, -65504) - 1e4).log_softmax(-1)",
        "torch.randn(8, 8).half()",
    ),
    "roots of sums that cancel": (
        "lambda x: (x.pow(2).sum(1)[:, None] + x.pow(2).sum(1) - 2 * x @ x.T).sqrt()",
        "torch.randn(30, 16)",
    ),
    "special values": ("lambda x: x.log() / x", "torch.tensor([0.0, -1.0, float('inf'), float('nan'), 2.0])"),
}


@pytest.mark.parametrize(("function", "data"), HEALTHY.values(), ids=HEALTHY)
def test_inductor_is_not_blamed(user, function, data):
    assert user.check(f"torch.compile({function})({data})", stages=("inductor",)).findings == []


@pytest.mark.parametrize(
    ("op", "function", "other_answer"),
    [
        ("sum", "lambda x: torch.cat([x.sum()[None], x[1:16:2]])", "lambda y, x: x[::2].sum() + x[1::2].sum()"),
        ("topk", "lambda x: x.topk(4)[1]", "lambda y, x, k: (y[0], len(x) - 1 - x.flip(0).topk(k)[1])"),
        ("empty_like", "lambda x: torch.empty_like(x) * 2", "lambda y, x: y.fill_(7)"),
        ("resize_", "lambda x: x[:4].clone().resize_(9) * 2", "lambda y, x, size: (y[4:].fill_(7), y)[1]"),
    ],
)
def test_another_honest_answer_is_accepted(user, op, function, other_answer):
    data = "torch.tensor([1e8, 1.0, -1e8, -1.0] * 64)"
    source = f"torch.compile({function}, backend=faults.on_op({op!r}, {other_answer}))({data})"
    assert user.check(source).findings == []


@pytest.mark.parametrize(
    ("function", "data", "fault"),
    [
        ("lambda x: x.erf() * 1e-9", "torch.randn(8)", "lambda y, x: y * 1.01"),
        ("lambda x: x.erf() * x.exp()", "torch.tensor([80.0, 1.0])", "lambda y, x: y * torch.tensor([1, 1.01])"),
        ("lambda x: x.erf()", "torch.randn(64).bfloat16()", "lambda y, x: y * 1.15"),
        ("lambda x: (x.erf(), torch.empty_like(x))", "torch.randn(8)", "faults.off_by_one"),
        ("lambda x: x.erf().resize_(16)", "torch.randn(8)", "faults.off_by_one"),
        ("lambda x: nn.functional.dropout(x.erf(), 0.5)", "torch.randn(64)", "lambda y, x: y * 1.01"),
        ("lambda x: (x.erf() * 100).long()", "torch.randn(64)", "lambda y, x: y + 0.01"),
        ("lambda x: x.to(torch.float16).erf().float()", "torch.randn(64)", "lambda y, x: y * 1.05"),
        ("faults.Stack(12)", "torch.randn(4, 8)", "lambda y, x: y * 1.001"),
        (
            "lambda x: x.erf()[(x > 0).float().histc(2, 0, 1).cumsum(0).long() - 1]",
            "torch.randn(1203)",
            "lambda y, x: y * 1.01",
        ),
        ("lambda x: x.erf()[(x[:301] < 9).float().sum().long().view(1)]", "torch.randn(400)", "lambda y, x: y * 1.01"),
    ],
    ids=[
        "tiny",
        "beside a huge one",
        "bfloat16",
        "beside empty",
        "before a resize",
        "under dropout",
        "integers",
        "casts",
        "deep",
        "histogram",
        "count",
    ],
)
def test_a_small_fault_is_seen(user, function, data, fault):
    source = f"torch.compile({function}, backend=faults.on_op('erf', {fault}))({data})"
    assert user.check(source, stages=("faulty",)).verdict.kind == "values"


def test_a_transform_of_a_large_weight_is_judged_in_float64(user):
    """Eager overflows in float16. Only the run in float64 shows that the other result is the right one."""
    source = """
        weight = nn.Parameter(torch.full((1024, 1024), 1.0).half())
        loss = lambda weight, x: ((x @ weight.t()).square() / 1e6).half().sum()
        wide = faults.on_op("square", lambda y, x: x.float().square())
        step = torch.compile(torch.func.grad_and_value(loss), backend=wide)
        for _ in range(2):
            with torch.no_grad():
                step(weight, torch.rand(2, 1024).half())
    """
    assert user.check(source).findings == []


def test_a_large_difference_that_rounding_explains_is_mentioned(user):
    backend = "faults.on_op('sum', lambda y, x: x[::2].sum() + x[1::2].sum() + 1)"
    source = f"torch.compile(lambda x: {{}}, backend={backend})(torch.tensor([1e8, 1.0, -1e8, -1.0] * 64))"
    report = user.check(source.format("torch.cat([x.sum()[None], x[1:16:2]])"))
    assert (
        report.findings == []
        and "of its largest element. Rounding alone moves it as far" in report.table.outcome("faulty").message
    )
    # Where that is all of the output, nothing has been tested.
    report = user.check(source.format("x.sum()"), untestable=True)
    assert report.findings == [] and "rounding alone moves it as far" in report.error


ASKS = """
    def compiling():
        return torch.compiler.is_compiling()

    def f(x):
        return torch.vmap(torch.erf)(x * {} if compiling() else x)

    torch.compile(f, backend={})(torch.randn(3, 2))
"""


def test_code_that_asks_whether_it_is_compiled_is_not_blamed_for_another_fault(user):
    report = user.minify(ASKS.format(1, "faults.on_op('erf', faults.off_by_one)"), stages=("faulty",))
    assert "is_compiling" not in report.reduction.text


def test_code_that_computes_otherwise_when_compiled_is_told_so(user):
    verdict = user.check(ASKS.format(2, "'eager'")).verdict
    assert verdict.label == "dynamo/values" and "another path when torch.compiler.is_compiling()" in verdict.message


def test_training_under_autocast(user):
    report = user.check("""
        model = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 4))
        optimizer, compiled = torch.optim.SGD(model.parameters(), 0.1), torch.compile(model)
        for _ in range(3):
            with torch.autocast("cpu"):
                loss = compiled(torch.randn(8, 16)).float().square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    """)
    assert (report.findings, report.calls) == ([], 3)


def test_weights_that_are_trained_inside_one_autocast_block(user):
    script = user.script("""
        model = nn.Linear(4, 4)
        optimizer, compiled = torch.optim.SGD(model.parameters(), 1.0), torch.compile(model, backend="eager")
        with torch.autocast("cpu"):
            for _ in range(2):
                compiled(torch.ones(4)).float().sum().backward()
                optimizer.step()
    """)
    report = user.check_file(script, untestable=True)
    assert report.findings == [] and "keeps using its old cast" in report.error


CHANGED_BEFORE_BACKWARD = """
    weight, scale, x = nn.Parameter(torch.randn(4)), torch.randn(4), torch.randn(4, requires_grad=True)
    compiled = torch.compile(lambda x, weight, scale: ((x * weight * scale).sin() @ x.outer(x)).exp(), backend={backend})
    for _ in range(5):
        y = compiled(x, weight, scale)
        {change}
        y.sum().backward()
"""


@pytest.mark.parametrize(
    "change",
    [
        "weight.data.mul_(1.1)",
        "weight.data = weight.data + 1",
        "scale.numpy()[0] += 1",
        "y.data.mul_(2)",
        "y.grad_fn.register_prehook(lambda gradients: (gradients[0] * 2,))",
        "torch.autocast('cpu')(y.sum().backward)(); continue",
    ],
)
def test_what_a_program_does_between_a_call_and_its_backward_pass(user, change):
    report = user.check(CHANGED_BEFORE_BACKWARD.format(backend="'eager'", change=change))
    (gradients,) = (entry for entry in report.sites[0].checks if entry.check == "gradients")
    assert (report.findings, gradients.reason) == ([], "mixed_gradients")


def test_wrong_gradients_are_seen_although_an_input_changes(user):
    backend = "faults.on_op('sin', lambda y, x: y.detach() + (y - y.detach()) * 1.1)"
    report = user.check(CHANGED_BEFORE_BACKWARD.format(backend=backend, change="weight.data.mul_(2)"))
    assert report.verdict.label == "faulty/gradients"


def test_a_hook_that_is_registered_in_the_graph_runs_in_workers(user):
    report = user.minify("""
        def f(x):
            y = x.sin()
            y.register_hook(lambda gradient: gradient * 3)
            return y.erf()

        backend = faults.on_op("erf", faults.raises)
        torch.compile(f, backend=backend)(torch.ones(3, requires_grad=True))
    """, reduce=False)  # fmt: skip
    assert report.verdict.label == "faulty/error"


def test_a_dict_that_is_filled_from_a_set_has_any_order(user):
    report = user.check("""
        def f(x, names):
            return {name: x + 1 for name in set(names)}

        torch.compile(f, backend="eager")(torch.ones(2), list("hgfedcbaponmlkji"))
    """)
    assert report.findings == []


def test_numpys_numbers_that_dynamo_draws_from_torch(user):
    script = user.script("""
        import numpy
        torch.compile(lambda x: x + torch.from_numpy(numpy.random.rand(4)), backend="eager")(torch.zeros(4))
    """)
    report = user.check_file(script, untestable=True)
    assert report.findings == [] and "NumPy's rand" in report.error


def test_a_backward_pass_that_comes_after_later_calls(user):
    # A bias before a norm has no effect, so its gradient is nothing but rounding.
    report = user.check("""
        nearly = faults.on_op("linear", lambda y, *_: y * (1 + 2**-22))
        first = torch.compile(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8)), backend=nearly)
        second = torch.compile(torch.erf, backend=nearly)
        second(first(torch.randn(6, 4))).sum().backward()
    """)
    assert (report.findings, report.notes) == ([], [])


def test_a_script_that_never_repeats_itself(user):
    report = user.check("""
        import os
        shift = torch.tensor(list(os.urandom(8))).float()
        torch.compile(lambda x: (x + shift, os.getpid()), backend="aot_eager")(torch.ones(8))
    """)
    assert report.findings == []


def test_a_scripts_own_assertion_that_fails_by_rounding_is_no_divergence(user):
    report = user.check(
        """
        f = lambda x: x.erf()
        nearly = faults.on_op("erf", lambda y, x: y * (1 + 2**-23))
        assert torch.equal(torch.compile(f, backend=nearly)(torch.ones(3)), f(torch.ones(3)))
    """
    )
    assert report.findings == [] and report.rounding.failed_assertion


def test_weights_that_drift_apart_by_rounding(user):
    report = user.check("""
        state = torch.full((4,), 0.3)
        nearly = faults.on_op("mul", lambda y, *_: y * (1 + 2**-23))
        step = torch.compile(lambda: 3.99 * state * (1 - state), backend=nearly)
        for _ in range(60):
            state.copy_(step())
    """)
    assert report.findings == []


def test_a_whole_training_step_adds_no_graphs_of_reprokits_own(user):
    report = user.check("""
        @torch.compile(backend="aot_eager")
        def step(model, x):
            model(x).sum().backward()

        step(nn.Linear(3, 3), torch.ones(3))
    """)
    assert (report.findings, report.graphs) == ([], 1)


def test_checkpointing_around_a_compiled_block(user):
    report = user.check("""
        from torch.utils.checkpoint import checkpoint
        block = torch.compile(lambda x: torch.compiler.disable(torch.tanh)(x.sin()), backend="aot_eager")
        torch.cuda.is_available() and torch.cuda.init()  # else Dynamo does, and checkpoint refuses that in its forward
        checkpoint(block, torch.ones(3, requires_grad=True), use_reentrant=False).sum().backward()
    """)
    assert (report.findings, report.calls) == ([], 2)  # the recomputation is a call too


def test_running_out_of_memory_once_is_no_bug(user):
    report = user.check(f"""
        import os

        def crowded(result, x):
            if __name__ != "__main__" and not os.path.exists({str(user.shared("tried"))!r}):
                os.mkdir({str(user.shared("tried"))!r})
                raise torch.OutOfMemoryError("CUDA out of memory")
            return result

        torch.compile(lambda x: x.erf(), backend=faults.on_op("erf", crowded))(torch.ones(2))
    """)
    assert report.findings == []
    assert user.shared("tried").exists()


def test_a_backward_pass_in_a_fork_of_the_warm_worker(user):
    source = "torch.compile(lambda x: x.sin())(torch.ones(3, requires_grad=True)).sum().backward()"
    assert statuses(user.check(source, stages=("inductor",)))["inductor"] == "ok"


def test_the_rounding_inside_a_norm_adds_up_in_later_sums(user):
    report = user.check(
        """
        def one_by_one(y, x, *_):
            mean = sum(x.unbind()) / len(x)
            return (x - mean) / (x.var(0, correction=0) + 1e-5).sqrt()

        f = lambda x: nn.functional.batch_norm(x, None, None, training=True).sum(0)
        torch.compile(f, backend=faults.on_op("batch_norm", one_by_one))(torch.randn(256, 8) + 100)
    """,
        stages=("faulty",),
    )
    assert report.findings == []


def test_a_cancelling_sum_in_place(user):
    source = """
        def other_order(y, total, dim, index, x):
            total[0] = x[::2].sum() + x[1::2].sum()
            return total

        f = lambda x: x.new_ones(8).index_add_(0, torch.zeros(len(x), dtype=torch.long), x)
        torch.compile(f, backend=faults.on_op("index_add_", other_order))(torch.tensor([1e8, -1e8, 1.0, 0.0] * 64))
    """
    assert user.check(source, stages=("faulty",)).findings == []


def test_wrong_running_statistics_are_seen(user):
    backend = "faults.on_op('batch_norm', lambda y, x, mean, *_: (mean.mul_(1.05), y)[1])"
    report = user.check(f"torch.compile(nn.BatchNorm1d(4), backend={backend})(torch.randn(8, 4))", stages=("faulty",))
    assert report.verdict.kind == "mutation"
