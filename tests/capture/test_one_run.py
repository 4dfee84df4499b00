"""A program runs once, as it would without reprokit, and is judged by the calls that it really made."""

import json
import os
import subprocess
import sys
import threading
from itertools import pairwise

import pytest
from conftest import ROOT, statuses

from reprokit.model.errors import CannotTest
from reprokit.protocol.sampling import Sampler, cost_of_graph

WRONG = """
def wrong(gm, example_inputs):
    return lambda *args: [out + 1 for out in gm(*args)]
"""
COUNTS_ITS_RUNS = "open('runs.log', 'a').write('run\\n')\n"


def runs(user):
    return (user.folder / "runs.log").read_text().count("\n")


def from_call(number, fault):
    """A backend that rounds in its own way, and then goes wrong."""
    return f"""
def late(gm, example_inputs):
    calls = [0]

    def run(*args):
        calls[0] += 1
        outputs = [out * (1 + 1e-7) for out in gm(*args)]
        return [{fault} for out in outputs] if calls[0] >= {number} else outputs

    return run
"""


def test_a_replay_changes_no_file(user):
    report = user.check("""
        import os, pathlib

        @torch.compile(backend="eager")
        def step(x):
            y = x.sin()
            with open("steps.log", "a") as log:
                log.write("step\\n")
            torch.save(y, "last.pt")
            return y.cos()

        @torch.compile(backend="eager")
        def tidy(x):
            pathlib.Path("lock").unlink(missing_ok=True)
            os.system("echo step >> shell.log")
            return x.exp()

        for size in (2, 3, 4):
            step(torch.ones(size))
        tidy(torch.ones(2))
        pathlib.Path("lock").touch()
    """)
    import torch

    assert report.verdict is None and report.error is None
    assert (user.folder / "steps.log").read_text() == "step\n" * 3 and (
        user.folder / "shell.log"
    ).read_text() == "step\n"
    assert (user.folder / "lock").exists() and len(torch.load(user.folder / "last.pt")) == 4


def test_minify_runs_the_program_once(user):
    report = user.minify(
        COUNTS_ITS_RUNS + WRONG + "torch.compile(lambda x: x.sin().cos(), backend=wrong)(torch.ones(3))"
    )
    assert report.verdict.label == "wrong/values" and runs(user) == 1


FAILS_ONLY_COMPILED = """
seen = []
torch.compile(lambda x: x.sin(), backend=lambda gm, _: seen.append(gm) or gm)(torch.ones(2))
assert not seen
"""


def test_a_program_that_fails_only_when_compiled_is_not_healthy(user):
    report = user.check(FAILS_ONLY_COMPILED, untestable=True)
    assert report.verdict is None and "does not without the compiler" in report.error
    assert any("was run again" in note for note in report.notes)


def test_a_program_that_changed_a_file_is_run_again_without_changing_it(user):
    report = user.check(COUNTS_ITS_RUNS + "torch.compile(lambda x: x.sin(), backend='eager')(torch.ones(2))\n1 / 0")
    assert report.error is None and runs(user) == 1 and any("ended early" in note for note in report.notes)


def test_a_second_run_can_use_a_temporary_folder(user):
    source = """
        import pathlib, tempfile
        with tempfile.TemporaryDirectory() as folder:
            pathlib.Path(folder, "header.hpp").touch()
        torch.compile(lambda x: x.sin(), backend="eager")(torch.ones(2))
        1 / 0
    """
    report = user.check(source)
    assert report.error is None and any("was run again" in note for note in report.notes)


WAYS_IN = {
    "torch.compiler.compile": "torch.compiler.compile(f, backend=wrong)(x)",
    "forced backend": "g = torch.compile(f, backend='eager')\n"
    "with torch.compiler.set_stance('default', force_backend=wrong): g(x)",
    "twice": "torch.compile(torch.compile(f, backend='eager'), backend=wrong)(x)",
    "thread": "import threading\nt = threading.Thread(target=torch.compile(f, backend=wrong), args=(x,))\nt.start()",
    "backward hook": "y = x.requires_grad_() * 2\ny.register_hook(torch.compile(f, backend=wrong))\ny.sum().backward()",
    "compiled autograd": "y = f(x.requires_grad_()).sum()\n"
    "with torch._dynamo.compiled_autograd._enable(torch.compile(backend=wrong)): y.backward()",
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_every_way_into_the_compiler(user, way):
    report = user.check(WRONG + "def f(x):\n    return x.sin()\nx = torch.ones(3)\n" + WAYS_IN[way])
    assert report.verdict.label == "wrong/values"


@pytest.mark.parametrize("backward", ["loss.backward()", "x.grad = torch.autograd.grad(loss, x)[0]"])
@pytest.mark.parametrize(("factor", "result"), [(1, "passed"), (2, "failed")])
def test_gradients_are_compared_where_the_compiled_step_asks_for_them(user, backward, factor, result):
    report = user.check(f"""
        steeper = faults.steeper_erf({factor})

        @torch.compile(backend=steeper)
        def step(x):
            loss = x.erf().sum()
            {backward}

        step(torch.ones(3, requires_grad=True))
    """)
    assert {entry.check: entry.result for entry in report.sites[0].checks}["gradients"] == result


@pytest.mark.parametrize(("factor", "verdict"), [(1, None), (2, "faulty/gradients")])
def test_the_gradients_of_a_forward_graph_under_compiled_autograd(user, factor, verdict):
    report = user.check(f"""
        steeper = faults.steeper_erf({factor})
        loss = torch.compile(lambda x: x.erf().sum(), backend=steeper)(torch.ones(3, requires_grad=True))
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()
    """)
    assert (report.verdict and report.verdict.label) == verdict


@pytest.mark.parametrize(("factor", "result"), [(1, "passed"), (2, "failed")])
def test_gradients_are_compared_if_only_a_call_outside_the_sample_has_any(user, factor, result):
    report = user.check(f"""
        steeper = faults.steeper_erf({factor})
        step, x = torch.compile(lambda x: x.erf().sum(), backend=steeper), torch.ones(3, requires_grad=True)
        losses = [step(x) for _ in range(700)]
        losses[657].backward()
    """)
    assert {entry.check: entry.result for entry in report.sites[0].checks}["gradients"] == result


@pytest.mark.parametrize(("factor", "verdict"), [(1, None), (2, "faulty/gradients")])
def test_batched_gradients(user, factor, verdict):
    report = user.check(f"""
        steeper = faults.steeper_erf({factor})
        torch.autograd.functional.jacobian(torch.compile(torch.erf, backend=steeper), torch.ones(3), vectorize=True)
    """)
    assert (report.verdict and report.verdict.label) == verdict


def test_a_function_that_is_disabled_again_is_not_compiled(user):
    report = user.check(
        WRONG + "f = torch.compiler.disable(torch.compile(lambda x: x.sin(), backend=wrong))\n"
        "assert torch.equal(f(torch.ones(2)), torch.ones(2).sin())\n"
        "torch.compile(lambda x: x.cos(), backend='eager')(torch.ones(2))"
    )
    assert report.verdict is None and report.error is None and report.calls == 1


def test_a_command_whose_shell_script_sets_pythonpath(user):
    user.write(f"import torch\n{WRONG}\nf = torch.compile(lambda x: x.tanh(), backend=wrong)", "lib/engine.py")
    user.write("import engine, torch\nengine.f(torch.ones(2))", "serve.py")
    user.write("PYTHONPATH=lib python serve.py && echo run >> runs.log", "launch.sh")
    path = {"PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])}
    if not os.path.exists(os.path.join(os.path.dirname(sys.executable), "python")):
        os.symlink(sys.executable, user.folder / "python")
        path["PATH"] += f"{os.pathsep}{user.folder}"
    done = user.cli("minify", "--json", "--", "sh", "launch.sh", env=path)
    report = json.loads(done.stdout)
    assert done.returncode == 0 and report["verdict"]["stage"] == "wrong" and report["verified"] and runs(user) == 1


def test_a_pytest_node_with_its_fixtures(user):
    source = f"""import pytest, torch
{WRONG}
@pytest.fixture
def x():
    return torch.ones(3)

@pytest.mark.parametrize("backend", ["eager", wrong])
def test_it(x, backend):
    torch.compile(lambda x: x.sin(), backend=backend)(x)
"""
    user.write(source, "test_net.py")
    assert user.check_file("test_net.py::test_it[wrong]").verdict.label == "wrong/values"


def test_a_command_that_cannot_start(user):
    with pytest.raises(CannotTest, match="no-such-program cannot be started"):
        user.check_file("--", ("no-such-program",))
    with pytest.raises(CannotTest, match="made no compiled call"):
        user.check_file("--", ("true",))


def test_a_command_that_cannot_be_started_leaves_no_thread_watching_its_ranks(user):
    before = set(threading.enumerate())
    with pytest.raises(CannotTest, match="cannot be started"):
        user.check_file("--", ("no-such-program",))
    assert not [thread for thread in set(threading.enumerate()) - before if "_look_for_ranks" in thread.name]


LOOP = "f = torch.compile(lambda x: x.tanh(), backend=late)\nfor step in range({}):\n    f(torch.ones(4))"


def test_a_late_fault_is_in_the_sample(user):
    report = user.check(from_call(2500, "out + 1") + LOOP.format(3000))
    assert report.verdict.label == "late/values" and report.coverage.calls == 3000


def test_coverage_accounts_for_every_call(user):
    coverage = user.check(from_call(10**9, "out") + LOOP.format(3000)).as_json()["coverage"]
    assert coverage["calls"] == 3000 and 100 < coverage["compared"] < 700
    assert coverage["compared"] + sum(entry["calls"] for entry in coverage["not_compared"]) == 3000


@pytest.mark.long
def test_one_call_that_turns_nan_is_seen(user):
    report = user.check(from_call(1901, "out * (torch.nan if calls[0] == 1901 else 1)") + LOOP.format(2000))
    assert report.verdict.kind == "values" and report.where.startswith("call 1901,")


@pytest.mark.long
def test_every_call_finds_a_single_wrong_one(user):
    report = user.check(from_call(901, "out + (calls[0] == 901)") + LOOP.format(1000), every_call=True)
    assert report.where.startswith("call 901,")


@pytest.mark.parametrize("ops", [1, 100, 10_000])
def test_the_sample_grows_slowly_and_never_stops(ops):
    sampler, taken = Sampler(), []
    for call in range(200_000):
        if sampler.wants_next():
            sampler.recorded(cost_of_graph(ops, 1000))
            taken.append(call)
    assert taken[:3] == [0, 1, 2] and len(taken) < 800
    # Wherever the run ends, its last quarter has a call in the sample.
    assert all(last + 1 >= 0.74 * following for last, following in pairwise([*taken, 200_000]) if last > 9)


def test_strides_are_a_warning_and_hide_nothing(user):
    loop = "f = torch.compile(lambda x: x.tanh(), backend=late)\nfor _ in range(6):\n    f(torch.ones(4, 5).t())"
    source = from_call(1, "out.contiguous() + (calls[0] >= {})")
    wrong = user.check(source.replace("{}", "5") + loop).as_json()
    assert [(f["kind"], f["severity"]) for f in wrong["findings"]] == [("values", "error"), ("metadata", "warning")]
    assert wrong["verdict"]["kind"] == "values"
    harmless = source.replace("{}", "99") + loop
    report = user.check(harmless)
    assert (report.status, report.verdict.label) == ("healthy", "late/metadata")
    assert user.check(harmless, fail_on=("warning",)).status == "diverges"
    assert user.check(harmless, fail_on=("warning",), ignore=("strides",)).status == "healthy"


def test_a_fault_that_needs_the_real_cotangents(user):
    report = user.minify("""
        class Clips(torch.autograd.Function):
            forward = staticmethod(lambda ctx, y: y.clone())
            backward = staticmethod(lambda ctx, g: g.clamp(-100, 100))

        def clips(gm, example_inputs):
            return lambda *args: [Clips.apply(out) for out in gm(*args)]

        x = torch.ones(4, requires_grad=True)
        (torch.compile(lambda x: x.sin(), backend=clips)(x).sum() * 65536).backward()
    """)
    assert report.verdict.label == "clips/gradients"


@pytest.mark.long
def test_a_frozen_dropout_mask(user):
    report = user.minify("""
        def reseeds(gm, example_inputs):
            return lambda *args: torch.manual_seed(7) and gm(*args)

        torch.compile(lambda x: nn.functional.dropout(x, 0.5), backend=reseeds)(torch.ones(64))
    """)
    assert report.verdict.label == "reseeds/values" and "same for every seed" in report.verdict.message


def test_an_output_that_the_next_call_overwrites(user):
    report = user.minify("""
        def reuses(gm, example_inputs):
            static = []

            def run(*args):
                outputs = gm(*args)
                static.extend(out.clone() for out in outputs if not static)
                return tuple(kept.copy_(out) for kept, out in zip(static, outputs))

            return run

        f = torch.compile(lambda x: x.tanh(), backend=reuses)
        results = [f(torch.randn(8)) for _ in range(3)]
    """)
    assert report.verdict.label == "reuses/values"


def test_cuda_graphs_that_overwrite_a_result(user, needs_cuda):
    source = """
        f = torch.compile(lambda x: x.sin() * 2, mode="reduce-overhead")
        results = [f(torch.randn(8, device="cuda")){} for _ in range(4)]
        torch.stack(results)
    """
    assert user.check(source.format(".clone()")).verdict is None
    assert "overwritten" in user.check(source.format("")).verdict.message


@pytest.mark.long
def test_a_clock_is_no_finding(user):
    report = user.check("""
        import os, time

        @torch.compile(backend="eager")
        def step(x):
            return x.sin() + time.perf_counter() % 1 * 1000, time.time_ns(), os.getpid()

        for _ in range(3):
            step(torch.ones(2))
    """)
    assert report.verdict is None and report.error is None


def test_a_stale_scalar_is_found(user):
    report = user.check("""
        torch._dynamo.config.specialize_float = True
        scale = 2.0
        f = torch.compile(lambda x: x * scale, backend="eager", options={"guard_filter_fn": lambda guards: [False] * len(guards)})
        f(torch.ones(2))
        scale = 3.0
        f(torch.ones(2))
    """)
    assert report.verdict.label == "dynamo/values" and report.where.startswith("call 2,")


@pytest.mark.long
def test_marks_travel(user):
    report = user.minify("""
        def guards(gm, example_inputs):
            for node in gm.graph.find_nodes(op="placeholder"):
                if torch.is_tensor(value := node.meta["example_value"]):
                    bool(value.shape[0] > 100)
            return gm

        x = torch.randn(5, 3)
        torch._dynamo.decorators.mark_unbacked(x, 0)
        torch.compile(lambda x: x.sin(), backend=guards, fullgraph=True)(x)
    """)
    assert "mark_unbacked(x, 0)" in report.reduction.text


@pytest.mark.long
def test_an_export_keeps_its_dims_and_its_module(user, new_python):
    report = user.minify("""
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.scale = nn.Parameter(torch.ones(1))

            def forward(self, x):
                return x * self.scale if x.shape[0] > 4 else x

        torch.export.export(Model(), (torch.ones(8),), dynamic_shapes={"x": {0: torch.export.Dim("b", min=2, max=64)}})
    """)
    assert report.verdict.label == "export/error" and 'Dim("b", min=2, max=64)' in report.reduction.text


def test_a_fault_of_the_recorder_leaves_the_program_alone(user):
    source = """
        from reprokit.recorder.outbox import Outbox
        writing = Outbox.writing
        Outbox.writing = lambda self, wanted: 1 / (not wanted) and writing(self, wanted)
        torch.save(torch.compile(lambda x: x.sin(), backend="eager")(torch.ones(2)), "result.pt")
    """
    with pytest.raises(CannotTest, match="ZeroDivisionError"):
        user.check(source)
    assert (user.folder / "result.pt").exists()


def test_a_python_that_has_no_reprokit_installed_is_observed(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    (inbox := tmp_path / "inbox").mkdir()
    environment = {"PYTHONPATH": str(ROOT / "reprokit/capture/script/boot"), "REPROKIT_INBOX": str(inbox)}
    command = [tmp_path / "bare/bin/python", "-c", "open('written', 'w')"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)
    assert done.stderr == "" and str(tmp_path / "written") in next(inbox.glob("files-*")).read_text()


def test_a_connection_reset_outside_any_job_is_the_backends_error(user):
    report = user.check("""
        def remote(gm, inputs):
            raise ConnectionResetError(104, "Connection reset by peer")

        torch.compile(torch.sin, backend=remote)(torch.ones(2))
    """)
    assert (report.verdict.label, report.verdict.exception) == ("remote/error", "ConnectionResetError")


@pytest.mark.parametrize("other", ["batch", "2 * batch"])
def test_an_export_whose_inputs_share_an_unbounded_dim(user, other):
    report = user.check(f"""
        class Model(nn.Module):
            def forward(self, x, y):
                return torch.cat([x, y])

        batch = torch.export.Dim("batch")
        inputs = lambda batch: (torch.ones(batch), torch.ones({other}))
        torch.export.export(Model(), inputs(3), dynamic_shapes=({{0: batch}}, {{0: {other}}})).module()(*inputs(5))
    """)
    assert report.findings == [] and statuses(report)["export"] == "ok"
