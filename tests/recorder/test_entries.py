"""Compiled code that is entered without torch.compile's function, or that comes from a file or a cache."""

import re
import textwrap

import pytest
import torch

from reprokit import compat
from reprokit.model.errors import CannotTest

pytestmark = pytest.mark.usefixtures("new_python")

HEALTHY_CALL = "torch.compile(lambda x: x.sin(), backend='eager')(torch.ones(4))\n"
A_PASS = """
import torch._inductor.config
from torch._inductor.custom_graph_pass import CustomGraphPass

class Swap(CustomGraphPass):
    def __init__(self, old, new):
        self.old, self.new = old, new

    def __call__(self, graph):
        for node in graph.find_nodes(op="call_function", target=self.old):
            node.target = self.new

    def uuid(self):
        return None

torch._inductor.config.post_grad_custom_post_pass = Swap(torch.ops.aten.erf.default, torch.ops.aten.cos.default)
"""
A_GRAPH = """
import torch._inductor
from torch.fx.experimental.proxy_tensor import make_fx

x = torch.randn(4)
graph = make_fx(lambda x: (x * 2).erf() + 1)(x)
"""
DIRECT = {
    "standalone_compile": "torch._inductor.standalone_compile(graph, [x], dynamic_shapes='from_example_inputs')",
    "compile": "torch._inductor.compile(graph, [x])",
}


def test_a_pass_object_travels_with_its_attributes(user):
    report = user.minify(A_PASS + "torch.compile(lambda x: (x * 2).erf())(torch.randn(4))", workaround=False)
    assert report.verdict.label == "inductor/values" and "Swap" in report.blame.name


def test_a_setting_that_cannot_travel_yields_no_ok(user):
    report = user.check("""
        import re, torch._inductor.config

        class Reporting:
            def __init__(self):
                self.wanted = re.compile("erf")

            def __call__(self, graph):
                pass

        torch._inductor.config.post_grad_custom_post_pass = Reporting()
        torch.compile(lambda x: x.erf())(torch.randn(4))
    """)
    entries = {entry.check: entry for entry in report.sites[0].checks}
    assert (entries["outputs"].result, entries["stages"].reason) == ("passed", "not_recompilable")
    assert "post_grad_custom_post_pass" in entries["stages"].message


@pytest.mark.parametrize("entry", DIRECT)
def test_a_graph_that_goes_straight_to_inductor(user, entry):
    calls = f"compiled = {DIRECT[entry]}\ncompiled(x)\n"
    healthy = user.check(A_GRAPH + calls)
    assert [(site.entry, site.calls) for site in healthy.sites] == [(entry, 1)] * 2 and not healthy.findings
    report = user.minify(A_PASS + HEALTHY_CALL + A_GRAPH + calls, workaround=False)
    assert (report.verdict.label, report.reduction.after["ops"]) == ("inductor/values", 1)
    assert f"torch._inductor.{entry}" in report.reduction.text


def test_an_artifact_without_a_reference_is_named_and_not_healthy(user):
    saving = f"{DIRECT['standalone_compile']}.save(path='artifact.bin')\n"
    loading = "torch._inductor.CompiledArtifact.load(path='artifact.bin')(x)\n"
    graph = A_GRAPH.replace("lambda x: (x * 2).erf() + 1", "lambda x: [x.erf()]")
    report = user.check(HEALTHY_CALL + graph + saving + loading, untestable=True)
    assert "without its graph or source" in report.error and report.sites[-1].line == 12


PRECOMPILED = """
import torch._dynamo

torch._dynamo.config.enable_aot_compile = True
SCALE = torch.ones(4)

def scaled(x):
    return x.erf() * SCALE

torch.compile(scaled, fullgraph=True).aot_compile(((torch.ones(4),), {})).save_compiled_function("f.bin")
with open("f.bin", "rb") as file:
    loaded = torch.compiler.load_compiled_function(file, f_globals=globals())
loaded(torch.randn(4))
"""


@pytest.mark.long
def test_a_precompiled_function_is_compared_with_its_source(user):
    healthy = user.check(PRECOMPILED + "loaded(torch.randn(4))")
    assert (healthy.findings, healthy.coverage.compared, healthy.sites[0].entry) == ([], 2, "aot_compile")
    report = user.minify(PRECOMPILED + "SCALE = torch.zeros(4)\nloaded(torch.randn(4))", workaround=False)
    assert report.verdict.label == "dynamo/values" and str(report.blame).startswith("a missing guard on SCALE")
    assert "aot_compile" in report.reduction.text


def test_a_missing_guard_is_named(user):
    report = user.check("""
        OPTIONS = {"factor": 2}

        @torch.compiler.assume_constant_result
        def factor():
            return OPTIONS["factor"]

        f = torch.compile(lambda x: x * factor(), backend="eager")
        f(torch.ones(2)), f(torch.ones(2))
        OPTIONS["factor"] = 3
        f(torch.ones(2))
    """)
    assert report.blame.level == "guard" and "factor" in report.blame.name


def packaged(calls, load="aoti_load_package"):
    return textwrap.dedent(f"""
        import torch._inductor

        class Running(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("total", torch.zeros(16))

            def forward(self, x):
                self.total.add_(x)
                return self.total.erf()

        model = Running()
        torch._inductor.aoti_compile_and_package(torch.export.export(model, (torch.ones(16),)), package_path="m.pt2")
        serve = torch._inductor.{load}("m.pt2")
        for _ in range({calls}):
            serve(torch.randn(16)), model(torch.randn(16))
    """)


IN_PIECES = {
    "regional": """
from torch._dynamo.backends.common import aot_autograd
from torch.fx.passes.regional_inductor import regional_inductor

backend = aot_autograd(fw_compiler=regional_inductor, bw_compiler=regional_inductor)

def function(x):
    with torch.fx.traceback.annotate({"compile_with_inductor": 0}):
        y = (x * 2).erf()
    return y.sin()
""",
    "piecewise": """
import torch._inductor
from torch.fx.passes.split_module import split_module

def backend(graph, inputs):
    pieces = split_module(graph, None, lambda node: int(node.target == "sin"))
    compiled = torch._inductor.standalone_compile(pieces.submod_0, inputs, dynamic_shapes="from_tracing_context")
    return lambda *args: (pieces.submod_1(compiled(*args)),)

def function(x):
    return (x * 2).erf().sin()
""",
}


@pytest.mark.parametrize("source", IN_PIECES.values(), ids=IN_PIECES)
def test_a_backend_that_compiles_its_graph_in_pieces(user, source):
    source += "torch.compile(function, backend=backend)(torch.randn(8, requires_grad=True)).sum().backward()"
    report = user.check(source)
    assert (report.findings, report.notes, report.graphs, report.calls) == ([], [], 1, 1)
    assert user.check(A_PASS + source).verdict.kind == "values"


@pytest.mark.long
def test_a_package_that_keeps_its_own_buffers(user):
    report = user.check(packaged(4))
    assert report.findings == [] and report.sites[-1].checks[0].calls == 4
    for load in ("aoti_load_package", "package.load_package"):
        assert user.check(A_PASS + packaged(4, load)).verdict.label == "aoti/values"
    with pytest.raises(CannotTest, match="without its graph or source"):
        user.check(f"import torch._inductor\n{HEALTHY_CALL}torch._inductor.aoti_load_package('m.pt2')(torch.ones(16))")
    library = "import glob, shutil\nshutil.unpack_archive('m.pt2', 'm', 'zip')\n(so,) = glob.glob('m/**/*.so', recursive=True)\n"
    with pytest.raises(CannotTest, match="without its graph or source"):
        user.check(f"{library}{HEALTHY_CALL}torch._export.aot_load(so, 'cpu')(torch.ones(16))")


def test_a_worker_builds_no_package_where_the_program_builds_its_own(user):
    script, cache = user.script("model, inputs = torch.sin, [torch.rand(7)]"), user.folder / "cache"
    result = user.cli("check", script, "--stage", "aoti", env={"TORCHINDUCTOR_CACHE_DIR": str(cache)})
    assert result.returncode == 0 and re.search(r"(?m)^aoti +ok", result.stdout), result.stdout + result.stderr
    assert list(cache.rglob("*.wrapper.*")) == []


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("norm", [torch.nn.BatchNorm1d, torch.nn.InstanceNorm1d])
def test_only_a_norm_that_trains_changes_the_buffers_of_its_package(norm, training):
    program = torch.export.export(norm(3, track_running_stats=True).train(training), (torch.randn(2, 3, 4),))
    assert compat.inductor.changes_buffers(program) is training
    assert compat.inductor.changes_buffers(program.run_decompositions({})) is training


@pytest.mark.long
@pytest.mark.parametrize("step", ["self.total.add_(x)", "pass"])
def test_a_package_of_a_model_with_a_hook_has_a_repro(user, step):
    hook = "model.register_forward_hook(lambda module, inputs, output: output + 1)"
    source = packaged(2).replace("model = Running()", f"model = Running()\n{hook}")
    source = source.replace("self.total.add_(x)", step).replace("self.total.erf()", "(self.total + x).erf()")
    report = user.minify(A_PASS + source, reduce=False, workaround=False)
    assert report.verdict.label == "aoti/values"


@pytest.mark.long
def test_a_fault_of_a_package_with_its_own_buffers_has_a_repro(user):
    wrong_later = A_PASS.replace("erf.default, torch.ops.aten.cos", "sqrt.default, torch.ops.aten.rsqrt")
    report = user.minify(
        wrong_later
        + textwrap.dedent("""
            class Counting(nn.Module):
                def __init__(self):
                    super().__init__()
                    self.register_buffer("seen", torch.zeros(16))

                def forward(self, x):
                    return x * self.seen.add_(1).sqrt()

            program = torch.export.export(Counting(), (torch.ones(16),))
            package = torch._inductor.aoti_compile_and_package(program, package_path="m.pt2")
            serve = torch._inductor.aoti_load_package(package)
            serve(torch.ones(16)), serve(torch.ones(16))
        """),
        reduce=False,
    )
    assert report.verdict.label == "aoti/values" and "aoti_compile_and_package" in report.reduction.text


@pytest.mark.long
def test_a_stale_cache_entry_is_blamed_and_left_alone(user, tmp_path):
    source = """
        @torch.library.custom_op("entries::same", mutates_args=())
        def same(x: torch.Tensor) -> torch.Tensor:
            return x.clone()

        same.register_fake(torch.empty_like)
        same.register_autograd(lambda ctx, grad: grad * {})
        torch.compile(lambda x: same(x).erf())(torch.randn(4, requires_grad=True)).sum().backward()
    """
    cache = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    assert user.python(user.script(source.format(2)), env=cache).returncode == 0
    entries = {path: path.read_bytes() for path in tmp_path.glob("cache/aotautograd/*/*")}
    done = user.cli("check", user.script(source.format(3)), env=cache)
    (key,) = {path.parent.name for path in entries}
    assert done.returncode == 1 and f"Blame: the cache AOTAutogradCache, entry {key}" in done.stdout
    assert re.search(r"(?m)^  -.*mul.*, 2\).*\n(.*\n)*?  \+.*mul.*, 3\)", done.stdout)
    assert "Workaround: export TORCHINDUCTOR_FX_GRAPH_CACHE=0" in done.stdout
    assert entries == {path: path.read_bytes() for path in tmp_path.glob("cache/aotautograd/*/*")}
