"""What AOTAutograd and backends must keep, and the closer looks at a verdict."""

from pathlib import Path

import pytest
from conftest import ROOT, ops_of, statuses

from reprokit.model.errors import CannotTest

AOT = """
from functorch.compile import min_cut_rematerialization_partition as min_cut
from torch._dynamo.backends.common import aot_autograd

def right(gm, inputs):
    return gm.forward

def wrong(gm, inputs):
    for node in gm.graph.find_nodes(op="call_function", target=torch.ops.aten.%s.default):
        node.target = torch.ops.aten.tanh.default
    gm.recompile()
    return gm.forward

def mine(gm, inputs):
    return aot_autograd(fw_compiler=%s, bw_compiler=%s, partition_fn=min_cut)(gm, inputs)

def f(x):
    y = (x * 2).exp()
    y = (y + 1).sin()
    return y * 3

torch.compile(f, backend=mine)(torch.randn(8, requires_grad=True)).sum().backward()
"""


def test_explain_finds_the_op_whose_values_go_wrong(user):
    report = user.check(AOT % ("sin", "wrong", "right"), explain=True, stages=("mine",))
    assert [(row.op, row.exceeds_rounding) for row in report.errors.rows] == [
        *[("mul", False), ("exp", False), ("add", False)],
        *[("sin", True), ("mul", True)],
    ]
    assert report.errors.first.eager_error < 1e-4 < report.errors.first.stage_error
    assert "<- first above rounding" in str(report)
    assert (report.graph_at_fault.at_fault, report.graph_at_fault.partitioners_differ) == ("forward", False)


def test_explain_finds_the_op_whose_gradient_goes_wrong(user):
    report = user.check(AOT % ("cos", "right", "wrong"), explain=True, stages=("mine",))
    assert (report.verdict.kind, report.errors.of, report.errors.first.op) == ("gradients", "gradients", "sin")
    assert report.errors.rows[0].op == "mul"
    assert report.graph_at_fault.at_fault == "backward"


def test_explain_finds_an_error_that_needs_fusion(user):
    report = user.check(
        """
        def fusing(gm, inputs):
            erf = next(iter(gm.graph.find_nodes(op="call_method", target="erf")), None)
            hidden = erf and len(erf.args[0].users) == 1
            return faults.on_op("erf", faults.off_by_one, lambda x: hidden)(gm, inputs)

        torch.compile(lambda x: x.sin().cos().erf().exp().abs().neg(), backend=fusing)(torch.randn(4))
        """,
        explain=True,
        stages=("fusing",),
    )
    assert report.errors.first.op == "erf"


def test_a_fault_of_a_joint_graph_pass_is_not_the_partitioners(user):
    user.write((ROOT / "tests/planted.py").read_text(), "planted.py")
    report = user.check("""
        import planted
        torch._inductor.config.joint_custom_post_pass = planted.scaling(planted.aten.relu.default, 2)
        torch.compile(lambda x: x.relu().sin())(torch.rand(4, requires_grad=True)).sum().backward()
    """)
    assert report.graph_at_fault.partitioners_differ is False


def test_a_fault_that_needs_one_partitioner(user):
    spoils = "lambda *args, **how: [(graph, wrong(graph, ()))[0] for graph in min_cut(*args, **how)]"
    source = (AOT % ("cos", "right", "right")).replace("partition_fn=min_cut", f"partition_fn={spoils}")
    assert user.check(source, stages=("mine",)).graph_at_fault.partitioners_differ is True


def test_dump_graphs(user):
    source = "torch.compile(lambda x: x.sin())(torch.ones(4, requires_grad=True)).sum().backward()"
    user.check(source, dump_graphs=Path("dump"), stages=("aot_eager", "inductor"))
    names = [path.name[3:] for path in sorted(Path("dump/inductor").glob("*.py"))]
    assert {"dynamo_graph.py", "joint_graph.py", "forward_graph.py", "backward_graph.py", "kernels.py"} <= set(names)
    assert "kernel" in next(Path("dump/inductor").glob("*kernels.py")).read_text()
    assert Path("dump/inductor/log.txt").stat().st_size
    assert user.check_file(str(next(Path("dump/aot_eager").glob("*backward*"))), fake=True).graphs == 1
    user.check_file("model.py", dump_graphs=Path("dump"), stages=("dynamo",))
    assert not Path("dump/inductor").exists()
    with pytest.raises(CannotTest, match="holds other files"):
        user.check_file("model.py", dump_graphs=Path("."))


BAKES = """
def bakes(gm, inputs):
    first = []
    def run(*args):
        first.append(%s)
        return %s
    return run

torch.compile(%s, backend=bakes, dynamic=%s)(torch.randn(5))
"""


@pytest.mark.parametrize(
    ("parts", "calls"),
    [
        (("gm(*args)", "[out.clone() for out in first[0]]", "torch.sin", False), 2),
        (("len(args[-1])", "[gm(*args)[0][: first[0] - 2]]", "lambda x: x[:-2].sin()", True), None),
        (("len(args[-1])", "[gm(*args)[0] * first[0] / len(args[-1])]", "torch.sin", True), 2),
    ],
    ids=["values", "harmless", "sizes"],
)
def test_baked_in_constants(user, parts, calls):
    if calls is None:
        assert user.check(BAKES % parts, stages=("bakes",)).verdict is None
        return
    report = user.minify(BAKES % parts, stages=("bakes",))
    assert (report.verdict.label, len(report.table.case.calls)) == ("bakes/values", calls)


@pytest.mark.parametrize(
    ("body", "run", "kind"),
    [
        ("x + torch.rand(5)", "[args[0] + NOISE]", "values"),
        ("x + 1", "(torch.rand(1), gm(*args))[1]", "mutation"),
        ("x + torch.rand(5)", "(torch.rand(1), gm(*args))[1]", None),
    ],
    ids=["drawn once", "disturbed", "other numbers"],
)
def test_random_numbers(user, body, run, kind):
    source = f"""
        NOISE = torch.full((5,), 0.5)
        def mine(gm, inputs):
            return lambda *args: {run}
        torch.compile(lambda x: {body}, backend=mine)(torch.randn(5))
    """
    verdict = (user.minify if kind else user.check)(source, stages=("mine",)).verdict
    assert (verdict and verdict.kind) == kind


def test_other_random_numbers_may_give_other_sizes(user):
    source = """
        torch._dynamo.config.capture_dynamic_output_shape_ops = True
        def draws_more(gm, inputs):
            return lambda *args: (torch.rand(500), gm(*args))[1]
        torch.compile(lambda x: x[torch.rand(5000) > 0.5], backend=draws_more, fullgraph=True)(torch.randn(5000))
    """
    assert user.check(source).findings == []


def test_a_fault_that_equal_elements_hide(user):
    source = """
        stays = faults.on_op("flip", lambda result, x, *dims: x.clone())
        torch.compile(lambda x: x.flip(0), backend=stays)(torch.ones(5))
    """
    assert user.check(source).verdict.label == "faulty/values"


@pytest.mark.parametrize(
    "call",
    [
        "compiled(lambda d: {'a': [d['x'][0].sin(), (d['y'] * 2, 3)]})({'x': [x], 'y': y})['a'][0].sum().backward()",
        "compiled(lambda a, b: a * b)(x, x).sum().backward()",
        "compiled(lambda a, b: (a.sin(), b.detach() + 1, a.argmax()))(x, y)[0].sum().backward()",
        "compiled(lambda a, b: a.mul_(2) + b)(x.clone(), y).sum().backward()",
        "compiled(lambda a: a.resize_(2, 3).add_(1))(torch.ones(6))",
        "compiled(lambda a: a.t_() + 1)(torch.ones(2, 3))",
        "compiled(torch.func.vmap(torch.func.grad(lambda a: a.sin().sum())))(torch.randn(3, 4))",
        "compiled(lambda a: torch.nn.functional.dropout(a) + torch.rand(4))(x).sum().backward()",
    ],
    ids=["nested", "twice", "no gradient", "mutated", "resized", "restrided", "torch.func", "rng"],
)
def test_what_aot_autograd_keeps_raises_no_alarm(user, call):
    report = user.check(
        "x, y = torch.randn(4, requires_grad=True), torch.randn(4, requires_grad=True)\n"
        f"compiled = lambda f: torch.compile(f, backend='aot_eager')\n{call}"
    )
    assert (report.findings, statuses(report)["aot_eager"]) == ([], "ok")


def test_an_export_of_a_model_that_holds_one_list_twice(user):
    report = user.check("""
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.keys = self.shown_keys = ["x"]

            def forward(self, x):
                return x.sin()

        example, model = torch.ones(2), Model()
        exported = torch.export.export(model, (example,), strict=False).module()
        model.shown_keys = model.keys
        exported(example)
    """)
    assert report.findings == []


CHANGED_AFTER_EXPORT = """
model, x = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).eval(), torch.randn(4, 3)
exported = torch.export.export(model, (x,)).module()
{}
exported(x)
"""


@pytest.mark.parametrize(
    "change",
    [
        "model.train()",
        "model[0] = nn.Linear(3, 3)",
        "model[0].bias = nn.Parameter(torch.ones(3))",
        "model[0].bias.data.add_(1)",
        "model[0].register_forward_hook(lambda module, inputs, output: output * 2)",
        "model.forward = exported",
    ],
)
def test_an_export_is_compared_with_the_model_as_it_was_exported(user, change):
    report = user.check(CHANGED_AFTER_EXPORT.format(change))
    outputs = next(entry for entry in report.sites[-1].checks if entry.check == "outputs")
    assert (report.findings, outputs.result) == ([], "passed")


def test_an_export_is_not_blamed_for_what_was_done_to_it_afterwards(user):
    change = "exported.register_forward_hook(lambda module, inputs, output: output * 2)"
    with pytest.raises(CannotTest, match="may have been changed since"):
        user.check(CHANGED_AFTER_EXPORT.format(change))


def test_a_later_change_to_the_model_does_not_hide_a_wrong_export(user):
    report = user.check("""
        class Model(nn.Module):
            factor = 2

            def forward(self, x):
                return x * (self.factor if getattr(x, "is_scaled", False) else 1)

        model, other = Model(), torch.ones(3)
        exported = torch.export.export(model, (torch.ones(3),)).module()
        model.factor, other.is_scaled = 1, True
        exported(other)
    """)
    assert report.verdict.label == "export/values"


def test_an_export_that_is_wrong_only_for_other_inputs(user):
    report = user.check("""
        class Model(nn.Module):
            def forward(self, x):
                return x * (2 if getattr(x, "is_doubled", False) else 1)

        exported, other = torch.export.export(Model(), (torch.ones(3),)).module(), torch.ones(3)
        other.is_doubled = True
        exported(other)
    """)
    assert report.verdict.label == "export/values"


def test_export_runs_only_when_asked_and_minifies(user):
    source = """
        @torch.library.custom_op("demo::twice", mutates_args=())
        def twice(x: torch.Tensor) -> torch.Tensor:
            return x * 2

        twice.register_fake(lambda x: x.new_empty(x.shape[0] + torch.compiler.is_exporting()))
        model, inputs = (lambda x: (twice(x.sin()) + x).cos()), [torch.randn(4)]
    """
    assert "export" not in statuses(user.check("model, inputs = torch.sin, [torch.ones(2)]", fake=True))
    healthy = user.check("model, inputs = faults.Stack(), [torch.ones(8)]", stages=("export",), backward=True)
    assert statuses(healthy)["export"] == "ok"
    report = user.minify(source, stages=("export",))
    assert (report.verdict.label, ops_of(report)) == ("export/error", ["twice", "add"])


def test_a_script_that_exports(user):
    source = """
        class Branch(nn.Module):
            def forward(self, x):
                y = x.sin()
                return y if %s else -y

        torch.export.export(Branch(), (torch.ones(3),))
    """
    assert statuses(user.check(source % "x.dim()")) == {"eager": "ok", "fake": "ok", "export": "ok"}
    report = user.minify(source % "x.sum() > 0")
    assert report.verdict.label == "export/error"
    assert user.check_file("out/repro.py").verdict.label == "export/error"


@pytest.mark.long
def test_aoti(user):
    user.script("""
        import torch._inductor.config
        torch._inductor.config.cpp.inject_relu_bug_TESTING_ONLY = "compile_error"
        model, inputs = (lambda x: x.relu()), [torch.randn(1)]
    """)
    assert user.check_file("model.py", stages=("aoti",)).verdict.label == "aoti/error"
    healthy = user.check("model, inputs = nn.Linear(3, 2), [torch.randn(4, 3)]", stages=("aoti",))
    assert (healthy.findings, statuses(healthy)["aoti"]) == ([], "ok")


@pytest.mark.parametrize(
    ("body", "options", "op", "ops"),
    [
        ("(x.masked_fill(x > 0, -torch.inf).exp() - 2).log().sin()", {}, "aten.log", ["log"]),
        ("((x.abs() + 100).exp() * 0).cos()", {}, "aten.exp", ["exp"]),
        ("(x.cos() * 0).sqrt() + 1", {"backward": True}, "aten.div", ["sqrt"]),
        ("(print(), torch.compiler.disable(torch.log)(-x.abs()) + 1)[1]", {}, "aten.log", ["log"]),
    ],
    ids=["past a mask", "overflow", "backward", "between graphs"],
)
def test_nan_minifies_to_the_op_that_first_makes_one(user, body, options, op, ops):
    report = user.minify(f"model, inputs = (lambda x: {body}), [torch.randn(6)]", nan=True, **options)
    assert (report.verdict.stage, report.verdict.op, ops_of(report)) == ("nan", op, ops)


def test_nan_from_an_op_that_returns_nothing(user):
    source = "model, inputs = (lambda x: (y := x - 9, torch._foreach_sqrt_([y]), y + 1)[2]), [torch.ones(2)]"
    assert user.check(source, nan=True).verdict.op == "aten._foreach_sqrt_"


def test_a_nan_that_reaches_no_result_does_not_count(user):
    assert user.check("model, inputs = (lambda x: x.log().nan_to_num()), [-torch.ones(2)]", nan=True).verdict is None


def test_a_predicate_on_the_command_line(user):
    user.write(
        "def has_erf(gm, args):\n    return any('erf' in str(node.target) for node in gm.graph.nodes)", "mine.py"
    )
    report = user.minify("model, inputs = faults.Stack(), [torch.ones(8)]", predicate="mine:has_erf")
    assert (report.verdict.stage, ops_of(report)) == ("predicate", ["erf"])
    assert user.check_file("out/repro.py").verdict.stage == "predicate"
    with pytest.raises(CannotTest, match="--predicate mine:absent cannot be loaded"):
        user.check_file("model.py", predicate="mine:absent")


@pytest.mark.parametrize(
    "predicate",
    [
        "import operator\njudge = operator.is_not",
        "judge = lambda gm, args: len(args) > 0",
        "def above(limit):\n    return lambda gm, args: len(args) > limit\njudge = above(0)",
    ],
    ids=["dotted", "lambda", "closure"],
)
def test_a_repro_keeps_its_predicate(user, predicate):
    user.write(predicate, "mine.py")
    user.minify("model, inputs = torch.erf, [torch.ones(1)]", predicate="mine:judge")
    assert user.check_file("out/repro.py").verdict.stage == "predicate"
