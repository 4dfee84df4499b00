"""The Python API on live objects, as under pytest and in a notebook."""

import copy
import random

import faults
import numpy
import pytest
import torch
from conftest import ops_of, statuses

import reprokit
from reprokit.commands import api
from reprokit.compat.precision import current_precision


@pytest.fixture(autouse=True)
def shared_workers(user, monkeypatch):
    monkeypatch.setattr(api, "current_pool", lambda: user.pool)


@pytest.mark.parametrize("make", [faults.Stack, lambda: torch.fx.symbolic_trace(faults.Stack()), lambda: torch.erf])
def test_modules_graphs_and_functions(make):
    backend = faults.on_op("erf", faults.off_by_one)
    report = reprokit.check(make(), (torch.randn(2, 8),), backend=backend, stages="faulty")
    assert isinstance(report, reprokit.Report) and report.verdict.label == "faulty/values"


@pytest.mark.parametrize("model", [lambda x: x.erf(), faults.Stack()], ids=["function", "module"])
def test_a_compiled_model_keeps_its_settings(model):
    compiled = torch.compile(model, backend=faults.on_op("erf", faults.off_by_one), dynamic=True, fullgraph=True)
    report = reprokit.check(compiled, torch.randn(8), stages="faulty")
    settings = report.table.case.settings
    assert (report.verdict.kind, settings.dynamic, settings.fullgraph) == ("values", True, True)


def test_the_callers_state_is_left_alone():
    model, x = torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Dropout(inplace=True)), torch.randn(4, 3)
    state, rng, optimize = copy.deepcopy(model.state_dict()), torch.get_rng_state(), torch._dynamo.optimize
    for _ in range(10):  # more than Dynamo compiles one function
        report = reprokit.assert_consistent(model, x, backend="eager", backward=True)
    assert statuses(report)["dynamo"] == "ok"
    torch.testing.assert_close(model.state_dict(), state)
    assert torch.equal(rng, torch.get_rng_state()) and optimize is torch._dynamo.optimize
    assert model[0].weight.grad is None


@pytest.mark.smoke
def test_assert_consistent_names_the_op():
    @torch.library.custom_op("api::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(lambda x: x.double())
    with pytest.raises(AssertionError, match=r"fake/metadata: api.twice: dtype(.|\n)*test_api.py"):
        reprokit.assert_consistent(
            lambda x, *, k: twice(x) * k, [torch.ones(2, requires_grad=True) * 2], {"k": 2}, fake=True
        )


def test_minify_with_a_predicate():
    limit = 0.5

    def is_large(model, args):
        return any(node.target is torch.erf for node in model.graph.nodes) and args[0].numel() > limit * 4

    report = reprokit.minify(faults.Stack(), torch.randn(3, 8), predicate=is_large, output="out")
    assert (ops_of(report), report.reduction.verified, report.repro.name) == (["erf"], True, "repro.py")
    assert reprokit.minify(torch.sin, torch.ones(2), nan=True).repro is None


def test_changed_config_travels():
    with torch._dynamo.config.patch(specialize_int=True):
        report = reprokit.check(torch.sin, torch.ones(2), fake=True)
    assert [line.text for line in report.table.case.setup if line.role == "config"] == [
        "torch._dynamo.config.specialize_int = True"
    ]


def test_bad_calls():
    with pytest.raises(TypeError, match="unexpected option 'fkae'"):
        reprokit.check(torch.sin, torch.ones(2), fkae=True)
    with pytest.raises(TypeError, match="model is a int"):
        reprokit.check(3)
    with pytest.raises(reprokit.CannotTest, match="Name a registered backend"):
        reprokit.check(torch.sin, torch.ones(2), backend="absent")
    with pytest.raises(reprokit.CannotTest, match="captured no graph"):
        reprokit.assert_consistent(lambda x: 1, torch.ones(2))


@pytest.mark.long
def test_in_a_notebook(user):
    pytest.importorskip("IPython")
    cells = [
        "import torch, reprokit\n%precision 3",
        "@torch.library.custom_op('cell::twice', mutates_args=())\ndef twice(x: torch.Tensor) -> torch.Tensor:\n    return x * 2",
        "@twice.register_fake\ndef _(x):\n    return x.half()",
        "class Net(torch.nn.Module):\n    def forward(self, x):\n        return twice(x.sin()).cos()",
        "reprokit.minify(Net(), torch.ones(3), fake=True, output='out')",
    ]
    user.write(
        "from IPython import InteractiveShell\nshell = InteractiveShell.instance()\n"
        f"for cell in {cells!r}:\n    shell.run_cell(cell, store_history=True).raise_error()\n",
        "notebook.py",
    )
    done = user.python("notebook.py", env={"IPYTHONDIR": str(user.folder)})
    assert "cell.twice: dtype" in done.stdout and "(verified with plain python)" in done.stdout, (
        done.stdout + done.stderr
    )
    assert "return twice(x.sin()).cos()" in done.stdout


def test_one_argument_for_a_script(user):
    user.script("import sys\nassert sys.argv[1:] == ['--fast']\nmodel, inputs = torch.sin, [torch.ones(2)]")
    assert statuses(reprokit.check("model.py", "--fast", fake=True))["fake"] == "ok"


@pytest.mark.parametrize("first", ["reprokit", "reprokit.minify.reducer"])
def test_minify_stays_the_function(user, first):
    code = f"import {first}, reprokit.minify.edit, reprokit; assert reprokit.minify.__name__ == 'minify'"
    assert user.python("-c", code).returncode == 0


def test_the_callers_compiled_code_is_neither_used_nor_lost():
    graphs = []

    def counting(gm, inputs):
        graphs.append(gm)
        return gm

    def inner(x):
        torch._dynamo.graph_break()
        return x.erf()

    def model(x):
        return inner(x.sin()) + 1

    compiled, layers = torch.compile(model, backend=counting), torch.nn.Sequential(torch.nn.Tanh())
    compiled_layers = torch.compile(layers, backend=counting)
    compiled(torch.ones(3)), compiled_layers(torch.ones(3))
    before, counters = len(graphs), copy.deepcopy(torch._dynamo.utils.counters)
    with torch._dynamo.config.patch(recompile_limit=1):
        report = reprokit.check(model, torch.ones(5), backend=faults.on_op("erf", faults.off_by_one), stages="faulty")
        assert report.verdict.label == "faulty/values"
        reprokit.assert_consistent(layers, torch.ones(5), backend="eager")
    assert torch._dynamo.utils.counters == counters
    assert len(torch._dynamo.eval_frame._debug_get_cache_entry_list(model.__code__)) == 1
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(torch.ones(3)), compiled_layers(torch.ones(3))
    assert len(graphs) == before


def test_what_a_closure_reaches_and_the_settings_are_put_back():
    net = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
    net[0].weight.grad = gradient = torch.ones(3, 3)

    @torch.compiler.disable
    def meddle():
        torch.set_float32_matmul_precision("medium")
        torch.backends.cudnn.benchmark = True
        torch._dynamo.config.specialize_int = True
        return random.random() + numpy.random.rand()

    def step(x):
        meddle()
        net(x).square().sum().backward()
        return x + 1

    def state():
        generators = random.getstate(), numpy.random.get_state()[1].tolist(), numpy.random.get_state()[2]
        settings = current_precision(), torch.backends.cudnn.benchmark, torch._dynamo.config.specialize_int
        return generators, settings, {name: value.tolist() for name, value in net.state_dict().items()}

    before = state()
    reprokit.check(step, torch.randn(4, 3), backend="eager")
    assert state() == before
    assert net[0].weight.grad is gradient and gradient.eq(1).all() and net[0].bias.grad is None
