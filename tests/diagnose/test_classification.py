"""Each stage and kind of the contract, on planted faults."""

import json

import pytest
from conftest import statuses

CUSTOM_OP = """
@torch.library.custom_op("demo::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return (x * 2).contiguous()

@twice.register_fake
def _(x):
    return {fake}

torch.compile(lambda x: twice(x.sin()).cos(), backend="aot_eager")(torch.ones(3, 4))
"""


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("faults.segfaults", "crash"),
        ("faults.raises", "error"),
        ("lambda y, x: y[:1]", "metadata"),
        ("lambda y, x: y.double()", "metadata"),
        ("lambda y, x: y * 1.001", "values"),
        ("lambda y, x: y.where(x < 0, float('nan'))", "values"),
        ("lambda y, x: (x.data.add_(1), y)[1]", "mutation"),
        ("lambda y, x: y.t().contiguous().t()", "metadata"),
        ("lambda y, x: y.detach()", "metadata"),
        ("lambda y, x: y.detach() + (y - y.detach()) * 1.01", "gradients"),
        ("lambda y, x: y.detach() + (y - y.detach()).flip(0)", "gradients"),
    ],
)
def test_kinds(user, fault, kind):
    report = user.check(f"""
        f = torch.compile(lambda x: x.erf(), backend=faults.on_op("erf", {fault}))
        f(torch.randn(3, 4, requires_grad=True)).sum().backward()
    """)
    assert report.verdict.label == f"faulty/{kind}"
    assert [status for stage, status in statuses(report).items() if stage != "faulty"] == ["ok"] * 5


@pytest.mark.smoke
def test_aliasing(user):
    source = "torch.compile(lambda x: x.clone(), backend=faults.on_op('clone', lambda y, x: x))(torch.ones(2))"
    assert user.check(source).verdict.label == "faulty/aliasing"


def test_missing_error(user):
    report = user.minify("""
        def lenient(gm, example_inputs):
            return lambda *args: gm(*(arg if arg.is_floating_point() else arg * 0 for arg in args))

        torch.compile(lambda x, i: x.sin().index_select(0, i).cos(), backend=lenient)(torch.ones(4), torch.tensor([1, 9]))
    """)
    assert report.verdict.label == "lenient/missing_error"
    assert report.reduction.after["ops"] == 1


@pytest.mark.long
def test_timeout(user):
    source = "torch.compile(lambda x: x.erf(), backend=faults.on_op('erf', faults.hangs))(torch.ones(1))"
    assert user.minify(source, timeout=4, stages=("faulty",)).verdict.label == "faulty/timeout"


@pytest.mark.parametrize("failing", ["x.sin() @ torch.ones(7)", "x.sin()[x.long() + 9]"], ids=["shapes", "data"])
def test_a_model_that_fails_in_eager(user, failing):
    report = user.minify(f"torch.compile(lambda x: ({failing}).cos(), backend='eager')(torch.ones(3))")
    assert report.verdict.label == "eager/error"
    assert report.reduction.after["ops"] == 1
    assert user.check_file("out/repro.py", backend="eager").verdict.label == "eager/error"


def test_a_model_that_crashes_in_eager(user):
    report = user.minify("""
        @torch.library.custom_op("demo::boom", mutates_args=())
        def boom(x: torch.Tensor) -> torch.Tensor:
            return faults.segfaults(x)

        boom.register_fake(lambda x: x.clone())
        torch.compile(lambda x: boom(x.sin()).cos())(torch.ones(3))
    """)
    assert (report.verdict.label, report.reduction.after["ops"]) == ("eager/crash", 1)


@pytest.mark.parametrize(
    ("fake", "field"),
    [("x.new_empty(4, 3).t()", "stride"), ("x.double()", "dtype"), ("x.new_empty(3, 5)", "shape")],
)
def test_a_wrong_fake_is_named(user, fake, field):
    report = user.check(CUSTOM_OP.format(fake=fake), fake=True)
    assert (report.verdict.label, report.verdict.op) == ("fake/metadata", "demo.twice")
    assert field in report.verdict.message
    assert statuses(report) == {"eager": "ok", "fake": "diverged", "dynamo": "skipped", "aot_eager": "skipped"}


def test_a_right_fake_raises_no_alarm(user):
    assert user.check(CUSTOM_OP.format(fake="x.new_empty(x.shape)")).findings == []


def test_a_fake_repro_carries_its_op_and_is_classified_again(user):
    report = user.minify(CUSTOM_OP.format(fake="x.new_empty(x.shape[::-1]).t()"))
    assert (report.verdict.label, report.reduction.after) == (
        "fake/metadata",
        {"ops": 1, "inputs": 1, "input_bytes": 16},
    )
    assert user.check_file("out/repro.py", fake=True).verdict.op == "demo.twice"


def test_a_wrong_fake_in_the_backward_pass(user):
    report = user.minify(
        """
        library = torch.library.Library("demo", "DEF")
        library.define("slope(Tensor x) -> Tensor")
        library.impl("slope", lambda x: x * 2, "CPU")
        torch.library.register_fake("demo::slope", lambda x: x.half())

        @torch.library.custom_op("demo2::twice", mutates_args=())
        def twice(x: torch.Tensor) -> torch.Tensor:
            return x * 2

        twice.register_fake(lambda x: x.clone())
        twice.register_autograd(lambda ctx, gradient: torch.ops.demo.slope(gradient))
        torch.compile(lambda x: twice(x).sin())(torch.ones(3, requires_grad=True)).sum().backward()
        """,
        fake=True,
    )
    assert report.verdict.op == "demo.slope"
    assert "twice" not in report.reduction.text


def test_a_fake_that_breaks_dynamo_is_the_likely_cause(user):
    source = CUSTOM_OP.format(fake="x.new_empty(x.shape[::-1]).t()").replace(".cos()", ".view(-1).cos()")
    report = user.minify(source)
    assert (report.verdict.label, report.reduction.after["ops"]) == ("dynamo/error", 2)
    assert report.likely_cause.op == "demo.twice"


def test_data_dependent_ops_are_unsupported_not_wrong(user):
    report = user.check("torch.compile(lambda x: x.nonzero() + 1, backend='eager', fullgraph=True)(torch.ones(3))")
    assert (report.verdict, statuses(report)["fake"]) == (None, "unsupported")


def test_ops_between_graphs_meet_fake_tensors_too(user):
    alone = user.check("torch.compile(lambda x: x.nonzero())(torch.ones(3))", fake=True)
    assert (alone.verdict, statuses(alone)["fake"]) == (None, "unsupported")
    hidden = CUSTOM_OP.format(fake="x.double()").replace(
        "twice(x.sin())", "torch.compiler.disable(lambda x: twice(x))(x.sin())"
    )
    assert user.check(hidden).verdict.op == "demo.twice"


def test_the_ladder_ends_at_the_backend_and_runs_whole(user):
    report = user.check("""
        torch._inductor.config.cpp.inject_relu_bug_TESTING_ONLY = "accuracy"
        torch.compile(lambda x: x.relu())(torch.randn(4))
    """)
    assert report.verdict.label == "inductor/values"
    assert list(statuses(report)) == ["eager", "fake", "dynamo", "aot_eager", "aot_eager_decomp_partition", "inductor"]
    only = user.check_file("model.py", stages=("aot_eager",))
    assert [stage for stage, status in statuses(only).items() if status != "skipped"] == ["eager", "aot_eager"]


def test_backward_and_dynamic_can_be_asked_for(user):
    source = """
        def static_only(gm, example_inputs):
            assert not any(isinstance(value, torch.SymInt) for value in example_inputs)
            return faults.on_op("erf", lambda y, x: y.detach() + 2 * (y - y.detach()))(gm, example_inputs)

        torch.compile(lambda x: x.erf(), backend=static_only)(torch.randn(5))
    """
    assert user.check(source).verdict is None
    assert user.check(source, backward=True).verdict.kind == "gradients"
    assert (
        user.check(
            source.replace("randn(5))", "randn(5, requires_grad=True)).sum().backward()"), backward=False
        ).verdict
        is None
    )
    assert user.check(source, dynamic=True).verdict.kind == "error"


def test_tolerances_can_be_given(user):
    source = "torch.compile(lambda x: x.erf(), backend=faults.on_op('erf', lambda y, x: y * {}))(torch.ones(3))"
    assert user.check(source.format(1.001), rtol=0.01).verdict is None
    assert user.check(source.format(1.000001), rtol=0, atol=0).verdict.kind == "values"


def test_expect_and_match_tell_failures_apart(user):
    source = "torch.compile(lambda x: x.erf(), backend=faults.on_op('erf', {}))(torch.ones(3))"
    expect = user.folder / "report.json"
    expect.write_text(json.dumps(user.check(source.format("faults.raises")).as_json()))
    assert user.check_file("model.py", expect=expect, match="planted").error is None
    assert "not as --match says" in user.check_file("model.py", match="something else", untestable=True).error
    assert "another way" in user.check(source.format("lambda y, x: [][0]"), expect=expect, untestable=True).error
    healthy = user.check(source.format("lambda y, x: y"), expect=expect)
    assert (healthy.verdict, healthy.error) == (None, None)


@pytest.mark.parametrize(
    "check", ["if x.sum() > 0: raise IndexError", "x = x[x.long()]"], ids=["in Python", "in a graph"]
)
def test_an_error_of_eagers_that_the_program_catches_is_a_warning(user, check):
    source = f"""
        @torch.compile(backend="aot_eager")
        def step(x):
            {check}
            return x.erf()

        for value in (-1, 5, -1):
            try:
                step(torch.ones(2) * value)
            except {{}}:
                pass
    """
    caught = user.check(source.format("IndexError"))
    assert (caught.status, caught.verdict.label, caught.verdict.is_warning) == ("healthy", "eager/error", True)
    assert user.check(source.format("KeyError")).status == "diverges"
    assert user.check(source.format("IndexError").replace("-1", "5")).status == "diverges"
