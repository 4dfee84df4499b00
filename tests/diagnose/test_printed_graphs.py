"""Every form in which people have graphs loads, with the right ops and inputs, and runs."""

import json
import shutil
from pathlib import Path

import pytest
from conftest import GRAPHS, ops_of, statuses, tensors_of

from reprokit.model.errors import CannotTest
from reprokit.model.tensors import Literal, Random, Recorded
from reprokit.read.overview import overview
from reprokit.read.target import read_target
from reprokit.render import repro as render

X = {"inputs": ("x=f32[2,4]",)}
CPU = {"device": "cpu"}
MYLIB = """
import torch

@torch.library.custom_op("mylib::scale", mutates_args=())
def scale(x: torch.Tensor, factor: float) -> torch.Tensor:
    return x * factor

@scale.register_fake
def _(x, factor):
    return torch.empty_like(x, dtype=torch.%s)
"""
# For each sample: the ops of its graphs, the shapes that the first reads, what it is refused for, and what mends that.
SAMPLES = {
    "2022_torchinductor_4tuple.py": ([4], [(2, 3), (2, 3)]),
    "2022_torchdynamo_5tuple_modules.py": ([4], [(2, 3, 4), (2,), (4,), (4,), (2, 4)], "CUDA.*--device cpu", CPU),
    "2023_load_config_pickle.py": ([2], [(2, 5), (2, 3)]),
    "after_aot_accuracy_missing_storages.py": ([5], [(2, 3), (3,)]),
    "after_dynamo_with_storages/minifier_launcher.py": ([5], [(2, 3), (3,)]),
    "aoti_pt2/minifier_launcher.py": ([2], [(3, 4), (3,), (2, 4)]),
    "aoti_pt2/checkpoints/exported_program.pt2": ([2], [(3, 4), (3,), (2, 4)]),
    "runnable_forward_env_preamble.py": ([3], [(3, 4), (3,), (2, 4)]),
    "runnable_dynamic_shapes.py": ([7], [(3, 5), (30,)]),
    "runnable_dynamic_undefined_symbols.py": ([7], [(3, 5), (30,)]),
    "runnable_tensor_constants.py": ([4], [(2, 3), (3,), (18,)]),
    "runnable_embedding_bag_int_inputs.py": ([4], [(6,), (10, 4), (3,), (3,)]),
    "runnable_cuda_device.py": ([5], [(3, 4), (3,), (2, 4)], "line 21: .*CUDA.*--device cpu", CPU),
    "runnable_shared_storage_views.py": ([2], [(2, 3), (2, 3), ()]),
    "runnable_renamed_prim_and_rng.py": ([6], [(1, 1, 3, 3)]),
    "runnable_object_repr_config_custom_op.py": ([2], [(3,)], "line 24: .*mylib.*--import", {"imports": ("mylib",)}),
    "readable_backward.py": ([7], [(2, 4), (2, 3), (2, 3)]),
    "readable_dynamic_sym_args.py": ([7], [(4, 6), (48,)]),
    "readable_tensor_constants_no_values.py": ([4], [(2, 3), (3,), (18,)]),
    "readable_embedding_bag.py": ([4], [(6,), (10, 4), (3,), (3,)]),
    "readable_cond_subgraphs.py": ([7], [(2, 3)]),
    "readable_unbacked_symint.py": ([9], [(2, 3)]),
    "readable_flex_attention.py": ([5], [(1, 1, 4, 16)] * 3 + [(1,) * rank for rank in (4, 3, 3, 4, 3, 4, 3, 4)]),
    "readable_dynamo_autocast_setitem.py": ([10], [(2, 4), (4, 3)]),
    "readable_joint_pytree.py": ([7], [(3,), (3,)]),
    "readable_bare_forward.py": ([3], [(2, 3), (3,)]),
    "log_six_graphs.log": ([1, 1, 2, 1, 1, 2], [(3,)]),
    "log_two_ranks_interleaved_cuda.log": ([1, 1], [(3,)], "--device cpu", CPU),
    "log_torch_trace_structured.log": ([2, 2], [(3,)]),
    "issue_markdown_fence.md": ([7], [(2, 4), (2, 3), (2, 3)]),
    "graph_nodes_aten.txt": ([9], [(2, 4), (2,)], "x_1, y_1.*--input", {"inputs": ("x_1=f32[2,4]", "y_1=f64[2]")}),
    "graph_nodes_2022_call_module.txt": (
        [2],
        [(2, 4), (3, 4), (3,)],
        "line 3: .*module fc.*--input 'fc=",
        {"inputs": ("x=f32[2,4]", "fc=Linear(4, 3)")},
    ),
    "print_graphmodule.txt": ([2], [(2, 4), (3, 4), (3,)], "no shape for x.*--input", X),
    "exported_program_print.txt": ([2], [(3, 4), (3,), (4, 4)]),
    "to_folder/module.py": ([2], [(2, 4), (3, 4), (3,)], "no shape for x.*--input", X),
    "to_folder": ([2], [(2, 4), (3, 4), (3,)], "no shape for x.*--input", X),
}
TESTED_BELOW = {"runnable_cond_lambda_syntax_error.py", "runnable_triton_kernel_cuda.py"}
SCRIPTS = {"kernelbench_model.py", "script_module_compile.py"}


def alone(name):
    """A copy without the other samples, which would fill its gaps."""
    top = Path(name).parts[0]
    (shutil.copytree if (GRAPHS / top).is_dir() else shutil.copy)(GRAPHS / top, top)
    return name


def sample(name):
    return (GRAPHS / name).read_text()


def test_no_sample_is_left_out():
    assert {Path(name).parts[0] for name in SAMPLES} | TESTED_BELOW | SCRIPTS == {p.name for p in GRAPHS.iterdir()}


@pytest.mark.parametrize("name", SAMPLES)
def test_sample(user, name):
    ops, shapes, refusal, remedy = (*SAMPLES[name], None, {})[:4]
    user.write(MYLIB % "float32", "mylib.py")
    assert [row["ops"] for row in overview(read_target(alone(name)))] == ops
    if refusal and not (remedy is CPU and user.pool.fork_server(()).has_gpu):
        with pytest.raises(CannotTest, match=refusal):
            user.check_file(name)
    report = user.check_file(name, stages=("fake", "aot_eager"), **remedy)
    assert (report.findings, report.graphs, statuses(report)["aot_eager"]) == ([], len(ops), "ok")
    assert report.table.case.program.ops == ops[0]
    assert [tensor.shape for tensor in tensors_of(report)] == shapes


@pytest.mark.parametrize("name", sorted(SCRIPTS))
def test_ordinary_samples_are_run(user, name):
    assert not read_target(alone(name)).graphs
    assert statuses(user.check_file(name, fake=True))["fake"] == "ok"


@pytest.mark.parametrize("name", ["runnable_renamed_prim_and_rng.py", "readable_flex_attention.py"])
def test_inductors_own_ops_raise_no_alarm(user, name):
    report = user.check_file(alone(name), stages=("inductor",))
    assert (report.findings, statuses(report)["inductor"]) == ([], "ok")


def test_a_missing_subgraph_comes_from_a_sibling(user):
    with pytest.raises(CannotTest, match=r"line 19: .*true_graph_0.*beside it"):
        user.check_file(alone("runnable_cond_lambda_syntax_error.py"))
    user.write(sample("readable_cond_subgraphs.py").replace("aten.gt", "aten.lt"), "another_graph.py")
    with pytest.raises(CannotTest, match="true_graph_0"):
        user.check_file("runnable_cond_lambda_syntax_error.py")
    user.write(sample("readable_cond_subgraphs.py"), "fx_graph_readable.py")
    report = user.check_file("runnable_cond_lambda_syntax_error.py", stages=("aot_eager",))
    assert ops_of(report) == ["sum", "gt", "cond", "sin", "cos", "mul", "getitem"]
    assert len(read_target(".").graphs) == 3


def test_a_triton_kernel_needs_trust(user):
    with pytest.raises(CannotTest, match=r"line 16: .*--trust"):
        user.check_file(alone("runnable_triton_kernel_cuda.py"))
    flat = "\n".join(line.lstrip() for line in sample("runnable_triton_kernel_cuda.py").splitlines())
    with pytest.raises(CannotTest, match=r"line 16: .*lost its indentation"):
        user.check_file(user.write(flat), trust=True)


def test_a_trusted_triton_kernel_runs(user, needs_cuda):
    report = user.check_file(alone("runnable_triton_kernel_cuda.py"), trust=True)
    assert set(statuses(report).values()) == {"ok"}


@pytest.mark.long
def test_config_lines_matter_and_the_repro_stands_alone(user):
    report = user.minify_file(alone("after_aot_accuracy_missing_storages.py"))
    assert (report.verdict.label, ops_of(report), report.reduction.verified) == ("inductor/values", ["relu"], True)
    assert "/home/user" not in report.reduction.text


def test_stated_backend_gradients_and_saved_values_are_kept(user):
    report = user.check_file(alone("after_dynamo_with_storages/minifier_launcher.py"))
    assert report.verdict.label == "relu_compile_error_TESTING_ONLY/error"
    assert report.table.case.settings.backward
    assert [(type(t.data), t.requires_grad) for t in tensors_of(report)] == [(Recorded, True), (Recorded, False)]
    assert not any("invented" in note for note in report.notes)


def test_old_settings(user):
    case = user.check_file(alone("2022_torchdynamo_5tuple_modules.py"), fake=True, **CPU).table.case
    assert (case.settings.backend, case.settings.autocast) == ("aot_eager", (("cpu", "float16"),))
    report = user.check_file(alone("2023_load_config_pickle.py"), fake=True)
    assert "torch._inductor.config.fallback_random = True" in [line.text for line in report.table.case.setup]
    assert any("no longer has" in note and "specialize_int_float" in note for note in report.notes)


def test_layouts_and_constants_are_kept(user):
    views = tensors_of(user.check_file(alone("runnable_shared_storage_views.py"), fake=True))
    assert [(t.stride, t.offset) for t in views] == [((1, 4), 1), ((0, 1), 8), ((), 11)]
    assert len({t.storage for t in views}) == 1 and views[0].storage
    _, small, large = tensors_of(user.check_file(alone("runnable_tensor_constants.py"), fake=True))
    assert (small.data, large.data) == (Literal((0.5, -1.25, float("inf"))), Random(0, 3))
    _, weight, _ = tensors_of(user.check_file(alone("to_folder"), fake=True, **X))
    assert isinstance(weight.data, Recorded) and weight.parameter


@pytest.mark.parametrize(
    ("name", "options", "shape"),
    [
        ("runnable_dynamic_shapes.py", {"symbols": (("s77", 10),)}, (10, 5)),
        ("runnable_dynamic_undefined_symbols.py", {"symbols": (("s1", 7),)}, (3, 7)),
        ("readable_dynamic_sym_args.py", {"symbols": (("s77", 2),), "default_symbol": 9}, (2, 9)),
    ],
)
def test_symbols_can_be_set_and_stay_dynamic(user, name, options, shape):
    user.write(
        "import torch\n"
        "def sees(gm, inputs):\n"
        "    assert sum(isinstance(value, torch.SymInt) for value in inputs) < 2, 'two symbols'\n"
        "    return gm\n",
        "mine.py",
    )
    report = user.check_file(alone(name), backend="mine:sees", stages=("sees",), **options)
    assert tensors_of(report)[0].shape == shape
    assert "two symbols" in report.verdict.message


def test_minify_takes_the_first_graph_that_diverges(user):
    user.write("import faults\nbackend = faults.on_op('mul.Tensor', faults.off_by_one)", "mine.py")
    report = user.minify_file(alone("log_six_graphs.log"), backend="mine:backend", stages=("faulty",))
    assert report.where.startswith("graph 3 (Backward graph 0)")
    assert (ops_of(report), report.origins[0][1].code) == (["mul"], "y = x.sin()")
    assert user.check_file("log_six_graphs.log", backend="mine:backend", graph=4).verdict is None


def test_an_imported_op_travels_in_the_repro(user):
    user.write(MYLIB % "float64", "lib/mylib.py")
    report = user.minify_file(alone("runnable_object_repr_config_custom_op.py"), imports=("lib/mylib.py",), fake=True)
    assert (report.verdict.op, report.reduction.verified) == ("mylib.scale", True)


def test_a_recurrent_network_shrinks_as_a_whole(user):
    sizes = [size for width in (24, 24, 32, 32) for size in ((64, width), (64, 16), (64,), (64,))]
    names = [f"w{index}" for index in range(16)]
    inputs = ", ".join(f'{name}: "f32{list(size)}"' for name, size in zip(names, sizes, strict=True))
    user.write(
        f'def forward(self, {inputs}, x: "f32[9, 3, 24]", h: "f32[4, 3, 16]"):\n'
        f"    c = torch.zeros(4, 3, 16)\n"
        f"    lstm = torch.lstm(x, (h, c), [{', '.join(names)}], True, 2, 0.0, True, True, False)\n"
        f"    return (lstm,)\n"
    )
    user.write("import faults\nbackend = faults.on_op('lstm', faults.segfaults, lambda x, *_: len(x) > 1)", "mine.py")
    report = user.minify_file("model.py", backend="mine:backend", stages=("faulty",))
    assert [t.shape for t in tensors_of(report)] == [(4, 1), (4, 1), (2, 1, 1), (1, 1, 1), (1, 1, 1)]


def test_a_cut_off_log_is_never_called_healthy(user):
    user.write("".join(sample("log_six_graphs.log").splitlines(keepends=True)[:-2]), "cut.log")
    with pytest.raises(CannotTest, match=r"graph 6 cannot be tested: cut.log, line 54: .*cut off.*other 5"):
        user.check_file("cut.log", fake=True)
    assert user.check_file("cut.log", fake=True, graph=5).verdict is None


@pytest.mark.parametrize(
    ("call", "options", "message"),
    [
        ("torch.ops.aten.gelu_fast.default(x)", {}, "line 2: torch .* has no torch.ops.aten.gelu_fast"),
        ("torch.ops.aten.sin.default(x, 1, 2)", {}, "line 2: .*takes other arguments"),
        ("torch.ops._c10d_functional.all_reduce.default(x, 'sum', '0')", {}, "line 2: .*collective"),
        ("torch.ops.aten.view.default(x, [3, 7])", {}, "line 2: .*s0=4 were guessed.*--sym"),
        ("x + y", {}, "line 2: y is used before it is defined"),
        ("x + 1", {"symbols": (("s9", 2),)}, "--sym s9: .*It has: s0"),
        ("x + 1", {"inputs": ("z=f32[2]",)}, "--input z: .*It has: x"),
        ("x + 1", {"graph": 2}, "holds 1 graph"),
        ("x + 1", {"default_symbol": 10**13}, "more than this machine has"),
    ],
)
def test_what_cannot_work_names_the_line_and_the_remedy(user, call, options, message):
    user.write(f'def forward(self, x: "f32[s0, 3]"):\n    y = {call}\n    return (y,)')
    with pytest.raises(CannotTest, match=message):
        user.check_file("model.py", fake=True, **options)


def test_a_graph_that_fails_whatever_its_values_has_the_verdict_eager(user):
    user.write('def forward(self, x: "f32[2, 3][3, 1]cpu"):\n    y = torch.ops.aten.mm.default(x, x)\n    return (y,)')
    assert user.check_file("model.py", fake=True).verdict.label == "eager/error"
    user.write('def forward(self, x: "f32[]"):\n    y = torch.ops.aten._assert_async.default(x == 7)\n    return ()')
    with pytest.raises(CannotTest, match="No valid values"):
        user.check_file("model.py", fake=True)


def test_a_healthy_graph_renders(user):
    report = user.minify_file(alone("readable_dynamic_sym_args.py"), reduce=False, stages=("aot_eager",))
    assert report.reduction.before == report.reduction.after
    assert "arg2.size(0)" in render.runnable(report.table.case).body
    assert user.python("out/repro.py").returncode == 0


def test_list_and_stdin_on_the_command_line(user):
    with (GRAPHS / "log_two_ranks_interleaved_cuda.log").open() as log:
        listed = user.cli("check", "-", "--list", stdin=log)
    assert (listed.returncode, listed.stdout.splitlines()[1]) == (
        0,
        "2  stdin:6  Forward graph 0, rank 1  1 op, 1 input",
    )
    with (GRAPHS / "aoti_pt2/checkpoints/exported_program.pt2").open("rb") as archive:
        checked = user.cli("check", "-", "--fake", "--json", stdin=archive)
    assert (checked.returncode, json.loads(checked.stdout)["graphs"]) == (0, 1)
    assert user.cli("check", "-", "--input", "x=[").returncode == 2


def test_the_list_names_the_symbols_that_sym_takes(user):
    listed = user.cli("check", str(GRAPHS / "readable_dynamic_sym_args.py"), "--list")
    assert listed.stdout.endswith("4 inputs, symbols s77 s27\n")


def test_a_graph_with_inductors_own_random_ops_renders_a_script_that_passes(user):
    user.write("""
        def forward(self, x: "f16[4, 8]cuda:0"):
            seeds = torch.ops.prims.inductor_seeds.default(1, device(type='cuda', index=0))
            seed = torch.ops.prims.inductor_lookup_seed.default(seeds, 0)
            drawn = torch.ops.prims.inductor_random.default([4, 8], seed, 'rand')
            return (torch.ops.aten.mul.Tensor(drawn, x),)
    """)
    report = user.minify_file("model.py", reduce=False, device="cpu")
    assert "compares no values" in report.notes[-1]
    done = user.python(str(report.repro))
    assert done.returncode == 0, done.stderr
