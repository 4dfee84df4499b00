"""Plant a fault whose smallest form is known, and demand exactly that."""

import math

import pytest
from conftest import ops_of, statuses, tensors_of

from reprokit.minify.reducer import Reducer
from reprokit.model.case import Source
from reprokit.model.errors import Cancelled
from reprokit.model.tensors import Random


@pytest.mark.long
def test_one_op_in_many_layers(user):
    source = "torch.compile(faults.Stack({}), backend=faults.on_op('erf', faults.off_by_one))(torch.randn(4, 8))"
    small = user.minify(source.format(4))
    assert (ops_of(small), small.reduction.after["input_bytes"], tensors_of(small)[0].data) == (["erf"], 4, Random())
    assert [(ops, location.code) for ops, location in small.origins] == [("erf", "x = torch.erf(x)")]
    assert "the recorded values" in small.reduction.irrelevant
    large = user.minify(source.format(40), folder="large")
    assert large.reduction.queries <= 1.5 * small.reduction.queries


def test_a_pair_thirty_ops_apart(user):
    report = user.minify("""
        def pair(gm, example_inputs):
            tainted = set()
            for node in gm.graph.nodes:
                if node.target == "erf" or tainted & set(node.all_input_nodes):
                    tainted.add(node)
                    if node.target == "atan":
                        raise RuntimeError("atan after erf")
            return gm.forward

        def f(x):
            x = x.abs().erf()
            for _ in range(10):
                x = (x.sin() + 1) * 0.5
            return x.atan().exp()

        torch.compile(f, backend=pair)(torch.randn(6, 6))
    """)
    assert ops_of(report) == ["erf", "atan"]


def test_a_size_threshold_and_a_dtype(user):
    report = user.minify("""
        backend = faults.on_op("neg", faults.off_by_one, lambda x: x.dtype == torch.int8 and x.numel() > 32)
        torch.compile(lambda x: (x + 1).neg() * 2, backend=backend)(torch.randint(9, (200,), dtype=torch.int8))
    """)
    assert [(tensor.shape, tensor.dtype) for tensor in tensors_of(report)] == [((33,), "int8")]
    assert sorted(report.reduction.needs) == ["33 elements in add_out (passes at 32)", "int8"]
    assert {"strides", "dynamic shapes"} <= set(report.reduction.irrelevant)


def test_tied_sizes_and_size_arguments(user):
    report = user.minify("""
        def whole(gm, example_inputs):
            if {"matmul", "view", "expand"} <= {faults.named(node) for node in gm.graph.nodes}:
                return faults.on_op("matmul", faults.raises, lambda a, b: a.size(1) > 16)(gm, example_inputs)
            return gm.forward

        f = lambda a, b: (a @ b).view(12, 4, 10).expand(5, 12, 4, 10)
        torch.compile(f, backend=whole)(torch.randn(12, 64), torch.randn(64, 40))
    """)
    assert sorted(tensor.numel for tensor in tensors_of(report))[-2:] == [17, 17]


def test_a_stride(user):
    report = user.minify("""
        backend = faults.on_op("erf", faults.off_by_one, lambda x: x.dim() > 1 and not x.is_contiguous())
        torch.compile(lambda x: x.sin().transpose(1, 2).erf().sum(0), backend=backend)(torch.randn(5, 6, 7).double())
    """)
    assert [(t.shape, t.stride, t.dtype) for t in tensors_of(report)] == [((2, 2), (1, 2), "float32")]
    assert "strides (1, 2) for transpose_out" in report.reduction.needs
    assert "strides" not in report.reduction.irrelevant


def test_one_value(user):
    report = user.minify("""
        x = torch.rand(30, 40)
        x[17, 23] = 0.3125
        torch.compile(lambda x: x.erf().cos(), backend=faults.on_op("erf", faults.raises, lambda x: (x == 0.3125).any()))(x)
    """)
    assert [tensor.data.values for tensor in tensors_of(report)] == [(0.3125,)]
    assert "0.3125 in x" in report.reduction.needs
    assert not (user.folder / "out/inputs.pt").exists()


@pytest.mark.parametrize("value", ["nan", "0.3125"])
def test_one_value_in_a_tensor_that_must_stay_large(user, value):
    report = user.minify(f"""
        x = torch.rand(128)
        x[77] = float("{value}")
        when = lambda x: len(x) == 128 and (x.isnan() | (x == 0.3125)).any()
        torch.compile(lambda x: x.erf(), backend=faults.on_op("erf", faults.raises, when))(x)
    """)
    ((index, planted),) = tensors_of(report)[0].planted
    assert index == (77,)
    assert math.isnan(planted) if value == "nan" else planted == 0.3125
    assert not (user.folder / "out/inputs.pt").exists()


ALL_NEEDED = """
    when = lambda x: len(x) == {0} and (x[1:] >= x[:-1]).all() and len(x.unique()) > {0} // 2 and x[0] > 0.2
    torch.compile(lambda x: x.erf(), backend=faults.on_op("erf", faults.off_by_one, when))(torch.rand({0}).add(0.5).sort()[0])
"""


def test_data_that_fits_in_an_issue_is_inside_the_repro(user):
    report = user.minify(ALL_NEEDED.format(100))
    issue = (user.folder / "out/issue.md").read_text()
    assert not (user.folder / "out/inputs.pt").exists() and "Attach" not in issue
    assert report.reduction.text.strip() in issue and any("values recorded" in note for note in report.notes)
    assert user.check_file("out/repro.py").verdict.label == "faulty/values"


def test_data_that_is_all_needed_is_shipped_and_said_so(user):
    report = user.minify(ALL_NEEDED.format(20_000))
    assert (user.folder / "out/inputs.pt").exists()
    assert "weights_only=True" in report.reduction.text
    assert any("inputs.pt holds values" in note for note in report.notes)


@pytest.mark.long
def test_one_config_flag(user):
    report = user.minify("""
        import torch._inductor.config as config
        config.cpp.inject_relu_bug_TESTING_ONLY = "compile_error"
        config.max_fusion_size = 32
        torch._dynamo.config.specialize_int = True
        torch.set_float32_matmul_precision("high")
        with torch.autocast("cpu"):
            torch.compile(lambda x: x.sin().relu() + 1, dynamic=True)(torch.randn(9, requires_grad=True)).sum().backward()
    """)
    case, flag = report.table.case, 'torch._inductor.config.cpp.inject_relu_bug_TESTING_ONLY = "compile_error"'
    assert (ops_of(report), [statement.text for statement in case.setup]) == (["relu"], [flag])
    assert case.settings.complexity == 0
    assert flag in report.reduction.needs
    assert report.verdict.message.startswith("CppCompileError: error: ")


def test_arguments(user):
    report = user.minify("""
        backend = faults.on_op("cat", faults.raises, lambda tensors, *_: len(tensors) > 1)
        torch.compile(lambda *xs: torch.cat(xs, dim=0), backend=backend)(*(torch.ones(3) for _ in range(7)))
    """)
    (cat,) = report.table.case.graph.nodes
    assert (len(cat.args[0]), cat.kwargs) == (2, {})


def test_mutations_and_mode_switches_are_not_dead_code(user):
    report = user.minify("""
        def f(x):
            y = x.sin()
            y[:2].mul_(0)
            with torch.no_grad(), torch.autocast("cpu"):
                return y.erf().cos()

        when = lambda x: torch.is_autocast_enabled("cpu") and (x == 0).any()
        torch.compile(f, backend=faults.on_op("erf", faults.raises, when))(torch.randn(5))
    """)
    assert ops_of(report) == ["_enter_autocast", "erf", "_exit_autocast"]


SUBGRAPHS = {
    "cond": "torch.cond(x.sum() > -99, inner, lambda x: x.cos(), (x,))",
    "checkpoint": "torch.utils.checkpoint.checkpoint(inner, x, use_reentrant=False)",
    "nested compile region": "region(region(x))",
    "autograd.Function": "Inner.apply(x)",
}
INSIDE = """
import torch.utils.checkpoint

def inner(x):
    return x.sin().erf().exp()

region = torch.compiler.nested_compile_region(lambda x: inner(x))

class Inner(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return inner(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()

def dislikes_erf(gm, example_inputs):
    if any(node.target == "erf" for module in list(gm.modules())[{skip}:] for node in module.graph.nodes):
        raise RuntimeError("erf")
    return gm.forward

torch.compile(lambda x: {call}.tanh(), backend=dislikes_erf)(torch.randn(4, requires_grad=True))
"""


@pytest.mark.parametrize("call", SUBGRAPHS.values(), ids=SUBGRAPHS)
def test_subgraphs_are_inlined(user, call):
    assert ops_of(user.minify(INSIDE.format(skip=0, call=call))) == ["erf"]


def test_a_subgraph_that_is_needed_is_reduced_inside(user):
    assert ops_of(user.minify(INSIDE.format(skip=1, call=SUBGRAPHS["checkpoint"]))) == [
        "checkpoint",
        "erf",
    ]


@pytest.mark.long
def test_flex_attention_is_reduced_inside(user):
    report = user.minify(
        """
        from torch.nn.attention.flex_attention import flex_attention

        def dislikes_erf(gm, example_inputs):
            if any(node.target == "erf" for module in gm.modules() for node in module.graph.nodes):
                raise RuntimeError("erf")
            return gm.forward

        f = lambda q: flex_attention(q.sin(), q, q, score_mod=lambda s, b, h, i, j: (s * 2).erf().exp())
        torch.compile(f, backend=dislikes_erf)(torch.randn(1, 1, 2, 2))
        """,
        stages=("dislikes_erf",),
    )
    assert ops_of(report)[:2] == ["flex_attention", "erf"]
    assert not {"sin", "mul", "exp"} & set(ops_of(report))


@pytest.mark.long
def test_level_aten_goes_on_in_the_backward_graph(user):
    report = user.minify(
        """
        from torch._dynamo.backends.common import aot_autograd
        wrong = faults.on_op("tanh_backward.default", faults.off_by_one)
        f = torch.compile(lambda x: x.sin().tanh(), backend=aot_autograd(fw_compiler=wrong))
        f(torch.randn(4, requires_grad=True)).sum().backward()
        """,
        level="aten",
    )
    assert [node.target for node in report.table.case.graph.nodes] == ["torch.ops.aten.tanh_backward.default"]
    assert report.verdict.kind == "values"


@pytest.mark.long
def test_a_dynamo_failure_is_reduced_in_the_source(user):
    report = user.minify(
        """
        class Part(nn.Module):
            def __init__(self):
                super().__init__()
                self.linear, self.unused, self.shift = nn.Linear(8, 8), nn.Linear(8, 8), 2

            def forward(self, x):
                y = self.linear(x).relu()
                for _ in range(2):
                    y = y.sin()
                y = y + self.shift * torch.compiler.is_compiling()
                return y.cos()

        torch.compile(nn.Sequential(faults.Stack(), Part(), faults.Stack()), backend="aot_eager")(torch.randn(4, 8))
    """,
    )
    program = report.table.case.program
    assert report.verdict.label == "dynamo/values"
    assert isinstance(program, Source)
    assert len(program.body.splitlines()) == 1
    assert report.reduction.before["ops"] > 30
    assert "Stack" not in report.reduction.text
    assert "Linear(in" not in report.reduction.text
    assert user.check_file("out/repro.py").verdict.label == "dynamo/values"


def test_a_graph_break_under_fullgraph(user):
    report = user.minify("""
        def helper(x):
            y = x.cos()
            if y.sum() > 0:
                y = y + 1
            return y.tanh()

        torch.compile(lambda x: helper(x.sin()) * 2, backend="eager", fullgraph=True)(torch.randn(5))
    """)
    assert report.verdict.label == "dynamo/error"
    assert "fullgraph" in report.reduction.needs
    assert not any(op in report.reduction.text for op in (".sin()", ".cos()", ".tanh()"))


def test_autocast_inside_a_graph_is_written_as_a_block(user):
    report = user.minify("""
        def f(x):
            with torch.autocast("cpu", torch.bfloat16):
                y = x.sin() @ x
                with torch.autocast("cpu", enabled=False):
                    y = y.cos()
            return y.float() + 1

        backend = faults.on_op("matmul", lambda y, *_: y + (y.dtype == torch.bfloat16))
        torch.compile(f, backend=backend)(torch.randn(4, 4))
    """)
    assert ops_of(report) == ["_enter_autocast", "matmul", "_exit_autocast"]
    assert 'with torch.autocast("cpu"' in report.reduction.text


ALSO_WRONG_UNDER_DYNAMO_AT_SIZE_ONE = """
    import sys

    @torch.compiler.allow_in_graph
    def shift(x):
        is_in_a_graph = sys._getframe(1).f_code.co_filename.startswith("<eval_with_key")
        return x + (is_in_a_graph and x.numel() == 1)

    torch.compile(lambda x: shift(x).neg(), backend=faults.on_op("shift", faults.off_by_one))(torch.randn(8))
"""


def test_wrong_values_do_not_slip_to_those_of_an_earlier_stage(user):
    report = user.minify(ALSO_WRONG_UNDER_DYNAMO_AT_SIZE_ONE)
    assert ([tensor.shape for tensor in tensors_of(report)], statuses(report)["dynamo"]) == ([(2,)], "ok")


def test_a_reduction_that_is_cut_short_does_not_slip_either(user, monkeypatch):
    reduce = Reducer.reduce

    def until_the_time_limit(self, phases):
        reduce(self, phases)
        raise Cancelled

    monkeypatch.setattr(Reducer, "reduce", until_the_time_limit)
    report = user.minify(ALSO_WRONG_UNDER_DYNAMO_AT_SIZE_ONE)
    assert ([tensor.shape for tensor in tensors_of(report)], statuses(report)["dynamo"]) == ([(8,)], "ok")
    assert "neg" not in report.reduction.text
    assert "a smaller repro was not kept: it already fails at the stage dynamo" in report.notes
