"""Faults that a check which quietly does not run would hide, and healthy programs that look faulty."""

import json
from dataclasses import replace

import pytest
from conftest import ops_of

from reprokit.diagnose.program.graphs import Graph
from reprokit.model.errors import CannotTest

WRONG = "torch.compile(lambda x: x.erf(), backend=faults.on_op('erf', faults.off_by_one))(torch.ones(3))"
RIGHT = "torch.compile(lambda x: x.erf(), backend='eager')(torch.ones(3))"


def from_call(number, result="out + 1", before="pass"):
    return f"""
def late(gm, example_inputs):
    calls = []

    def run(*args):
        calls.append(1)
        outputs = gm(*args)
        if len(calls) < {number}:
            return outputs
        {before}
        return [{result} for out in outputs]

    return run
"""


def checks(report):
    return {(site.line, entry.check): entry.reason or entry.result for site in report.sites for entry in site.checks}


def test_the_report_says_what_was_tested_at_each_site(user):
    report = user.check("""
        f = torch.compile(lambda x: x.erf(), backend="eager")
        for _ in range(4):
            f(torch.randn(3, requires_grad=True)).sum().backward()
        f(torch.randn(3))
    """)
    first, second = json.loads(json.dumps(report.as_json()))["sites"]
    assert (report.as_json()["status"], first["line"], first["calls"], second["calls"]) == ("healthy", 7, 4, 1)
    assert {"check": "gradients", "result": "passed", "calls": 4, "reason": None, "message": None} in first["checks"]
    assert checks(report)[8, "gradients"] == "no_backward"
    assert "Tested: of 5 calls at 2 sites: outputs 5" in repr(report)


def test_a_transposed_weight_does_not_cost_the_exact_comparisons(user):
    report = user.check("""
        layer = nn.Linear(4, 4)
        torch.compile(lambda x: x.relu() @ layer.weight.T + layer.weight.mT)(torch.randn(4, 4))
    """)
    assert (checks(report)[6, "passes"], checks(report)[6, "kernels"]) == ("passed", "passed")


def test_a_tensor_of_a_symbolic_size_is_traced_again(user):
    report = user.check("""
        f = torch.compile(lambda x: x.erf() * torch.tensor(len(x) // 2), backend="aot_eager", dynamic=True)
        f(torch.randn(6))
    """)
    assert not any("cannot trace" in note for note in report.notes)
    assert checks(report)[6, "stages"] == "passed"


def test_a_graph_that_workers_compile_only_in_part_does_not_pass_for_the_whole(user, monkeypatch):
    """Without its config, Dynamo breaks this graph, as it does one with torch.func.grad in torch 2.11."""
    monkeypatch.setattr(Graph, "_as_asked", lambda self, case: replace(case, setup=()))
    report = user.check("""
        torch._dynamo.config.capture_dynamic_output_shape_ops = True
        torch.compile(lambda x: x.erf().nonzero() + 1)(torch.randn(6))
    """)
    assert (checks(report)[6, "passes"], checks(report)[6, "kernels"]) == ("not_recompilable", "not_recompilable")


def test_dropout_in_inference_mode_is_no_finding(user):
    report = user.check("""
        with torch.inference_mode():
            torch.compile(lambda x: nn.functional.dropout(x.erf(), training=False), backend="eager")(torch.randn(6))
    """)
    assert not report.findings and checks(report)[6, "fake"] == "passed"


def test_a_wrong_write_to_a_large_inference_tensor(user):
    report = user.check(f"""{from_call(5, "out", "max(args, key=torch.numel)[-1] += 1")}
f = torch.compile(lambda cache, x: (cache[:2].add_(x), x * 2)[1], backend=late)
with torch.inference_mode():
    cache = torch.zeros(2**19)
    for _ in range(6):
        f(cache, torch.ones(2))
""")
    assert report.verdict.label == "late/mutation"


def test_a_fault_in_the_last_third_of_a_large_models_run(user):
    loop = "for _ in range(45):\n    f(x)"
    source = f"x = torch.ones(2**24)\nf = torch.compile(lambda x: x[:4].erf(), backend=late)\n{loop}"
    assert user.check(from_call(31) + source, stages=("late",)).verdict.label == "late/values"


def test_a_real_difference_counts_although_no_worker_makes_it_again(user):
    report = user.check("""
        import os

        @torch.library.custom_op("earned::twice", mutates_args=())
        def twice(x: torch.Tensor) -> torch.Tensor:
            return x + x

        twice.register_fake(torch.empty_like)
        MARK = os.path.abspath("warm")

        def wrong_while_cold(gm, example_inputs):
            shift = 0 if os.path.exists(MARK) else 9
            if shift:
                open(MARK, "w").close()
            return lambda *args: [out + shift for out in gm(*args)]

        torch.compile(lambda x: twice(x).erf(), backend=wrong_while_cold)(torch.ones(3))
    """)
    assert (report.status, report.verdict.label) == ("diverges", "wrong_while_cold/values")


def test_a_replay_that_crashes_is_not_a_pass(user):
    source = """
        import ctypes, os

        @torch.compiler.disable
        def only_here(pid):
            if pid != os.getpid():
                ctypes.string_at(0)

        def f(x, pid):
            only_here(pid)
            return x.erf()

        torch.compile(f, backend="eager")(torch.ones(3), os.getpid())
    """
    assert "replay_crashed" in checks(user.check(source, untestable=True)).values()


@pytest.mark.parametrize("limit", ["RLIMIT_FSIZE", "no memory"])
def test_a_call_that_could_not_be_recorded_is_not_a_pass(user, limit):
    lack = {
        "RLIMIT_FSIZE": "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2**12, -1))",
        "no memory": "from reprokit.recorder.results import ResultWatch; ResultWatch.observe = lambda *a: b'.' * 2**60",
    }
    loop = f"for call in range(6):\n    if call == 4:\n        {lack[limit]}\n    f(torch.randn(2**12))"
    with pytest.raises(CannotTest, match=r"could not be recorded|disk"):
        user.check(f"{from_call(5)}f = torch.compile(lambda x: x.erf(), backend=late)\n{loop}")


def test_a_python_that_loses_the_recorder(user):
    user.write(f"import torch, time\n{RIGHT}\ntime.sleep(1)", "second.py")
    unseen = "subprocess.run([sys.executable, 'second.py'], env={**os.environ, 'PYTHONPATH': '.'}, check=True)"
    assert (
        "second.py` uses torch, and was not"
        in user.check(f"import os, subprocess, sys\n{RIGHT}\n{unseen}", untestable=True).error
    )


def test_a_folder_has_the_scripts_that_import_compile(user):
    user.write("from torch import compile, ones\nimport faults\n" + WRONG.replace("torch.", ""), "scripts/wrong.py")
    user.write((user.folder / "faults.py").read_text(), "scripts/faults.py")
    assert user.cli("check", "scripts", "--stage", "faulty").returncode == 1


@pytest.mark.parametrize("switch", ["TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"])
def test_a_compiler_that_is_off_is_not_a_healthy_one(user, switch):
    user.minify(WRONG.replace("backend=", "fullgraph=True, backend="), reduce=False, stages=("faulty",))
    done = user.python("out/repro.py", env={switch: "1"})
    assert done.returncode == 0 and "turned off" in done.stdout
    done = user.cli("check", "model.py", env={switch: "1"})
    assert done.returncode == 125 and switch in done.stdout + done.stderr


def test_a_backend_that_never_advances_the_generator(user):
    report = user.check("""
        def forgetful(gm, example_inputs):
            def run(*args):
                with torch.random.fork_rng([]):
                    return gm(*args)

            return run

        f = torch.compile(lambda x: nn.functional.dropout(x), backend=forgetful)
        for _ in range(3):
            f(torch.ones(64))
    """)
    assert report.verdict.stage == "forgetful" and report.status == "diverges"


def test_a_backend_that_invalidates_its_earlier_outputs(user):
    report = user.check("""
        def recycling(gm, example_inputs):
            earlier = []

            def run(*args):
                while earlier:
                    torch._C._set_storage_access_error_msg(earlier.pop(), "overwritten by a later run")
                earlier.extend(outputs := gm(*args))
                return outputs

            return run

        f = torch.compile(lambda x: x.erf(), backend=recycling)
        first, second = f(torch.ones(3)), f(torch.ones(3))
        print(first + second)
    """)
    assert (report.status, report.verdict.stage) == ("diverges", "recycling")


# No false alarm


def test_forks_do_not_meet_each_others_results(user):
    report = user.check("""
        torch.set_num_threads(1)  # as in the workers, which could not compile again where there is a GPU
        f = torch.compile(lambda x: x.erf(), backend="eager")
        f(torch.ones(3))

        class Samples(torch.utils.data.Dataset):
            def __len__(self):
                return 12

            def __getitem__(self, index):
                return f(torch.full((3,), index / 12))

        list(torch.utils.data.DataLoader(Samples(), num_workers=3, multiprocessing_context="fork"))
    """)
    assert (report.findings, report.calls, report.coverage.compared) == ([], 13, 13)


def test_a_program_that_replaces_itself(user, new_python):
    again = "if len(sys.argv) == 1:\n    os.execv(sys.executable, [sys.executable, __file__, 'again'])"
    report = user.check(f"import os, sys\n{RIGHT}\n{again}")
    assert (report.findings, report.calls) == ([], 2)


def test_weights_that_another_thread_writes_during_a_call(user):
    report = user.check("""
        import threading, time

        layer, done = nn.Linear(4, 4), threading.Event()

        def slow(gm, example_inputs):
            return lambda *args: (time.sleep(0.05), gm(*args))[1]

        def learn():
            while not done.wait(0.002):
                layer.weight.data.add_(1)

        f, learner = torch.compile(layer, backend=slow), threading.Thread(target=learn)
        with torch.no_grad():
            for call in range(8):
                if call == 4:
                    learner.start()
                f(torch.ones(4))
        done.set()
    """)
    assert report.findings == [] and "another thread" in repr(report)


@pytest.mark.parametrize(
    ("function", "change"),
    [
        ("lambda x: x * outside()", "mock.patch.dict(os.environ, FACTOR='3')"),
        ("lambda x: nn.functional.silu(x)", "mock.patch('torch.nn.functional.silu', torch.erf)"),
    ],
)
def test_surroundings_that_change_between_calls(user, function, change):
    report = user.check(f"""
        import os
        from unittest import mock

        outside = torch.compiler.disable(lambda: float(os.environ.get("FACTOR", 2)))
        f = torch.compile({function}, backend="eager")
        for call in range(6):
            with {change} if call in (2, 3) else mock.patch.dict({{}}):
                f(torch.ones(3))
    """)
    assert report.findings == []


@pytest.mark.parametrize(("items", "is_wrong"), [("[x + 1, x + 2]", False), ("[x + 1, x + SHIFT()]", True)])
def test_an_iterator_is_judged_by_its_items(user, items, is_wrong):
    report = user.check(f"""
        import itertools

        SHIFT = lambda: 2 + torch.compiler.is_compiling()
        print(list(torch.compile(lambda x: itertools.accumulate({items}), backend="eager")(torch.ones(3))))
    """)
    assert bool(report.findings) == is_wrong


def test_a_fault_on_fakes_that_the_program_does_not_meet_is_a_warning(user):
    source = """
        @torch.library.custom_op("earned::misfaked", mutates_args=())
        def misfaked(x: torch.Tensor) -> torch.Tensor:
            return x.clone()

        misfaked.register_fake(lambda x: x.double())
        torch.compile(lambda x: misfaked(x.sin()).cos(), backend="eager")(torch.ones(3))
    """
    report = user.check(source)
    assert report.status == "healthy" and [f["severity"] for f in report.as_json()["findings"]] == ["warning"]
    assert user.check(source, fake=True).status == user.check(source, fail_on=("warning",)).status == "diverges"
    assert user.minify(source).verdict.stage == "fake" and user.check_file("out/repro.py").status == "diverges"


# The failure that the run met


def test_wrong_values_under_jvp_are_not_displaced_by_a_crash_in_reprokit(user):
    report = user.check("""
        def scaled(gm, example_inputs):
            return lambda *args: [out * 2 for out in gm(*args)]

        weight = torch.randn(3, 3)
        f = lambda x, v: torch.func.jvp(lambda t: (t @ weight).sum(-1), (x,), (v,))[1]
        torch.compile(f, backend=scaled)(torch.randn(2, 3), torch.randn(2, 3))
    """)
    assert report.verdict.label == "scaled/values"


def test_a_reduction_keeps_to_the_raise_that_the_run_met(user):
    report = user.minify("""
        def picky(gm, example_inputs):
            if len([node for node in gm.graph.nodes if node.op == "call_method"]) > 2:
                raise RuntimeError("limit 1 is broken")
            raise RuntimeError("limit 2 is broken")

        torch.compile(lambda x: x.sin().cos().erf().exp().tanh(), backend=picky)(torch.ones(3))
    """)
    assert "limit 1" in report.verdict.message and len(ops_of(report)) == 3


def test_a_fault_that_needs_automatic_dynamic_shapes(user):
    report = user.minify(
        """
        def wrong_if_dynamic(gm, example_inputs):
            shift = any(isinstance(arg, torch.SymInt) for arg in example_inputs)
            return lambda *args: [out + shift for out in gm(*args)]

        f = torch.compile(lambda x: x.erf(), backend=wrong_if_dynamic)
        f(torch.ones(3)), f(torch.ones(5))
    """,
        workaround=True,
    )
    assert "dynamic shapes" not in report.reduction.irrelevant and "dynamic=False" in report.workaround


def test_a_reduction_does_not_end_in_a_division_by_zero(user):
    report = user.minify("""
        def blunt(gm, example_inputs):
            return lambda *args: [out.nan_to_num(0, 0, 0) + 1 for out in gm(*args)]

        torch.compile(lambda x: x / (x.shape[0] // 4), backend=blunt, dynamic=True)(torch.ones(9))
    """)
    assert "eager gives inf" not in report.verdict.message


def test_render_writes_the_tolerances_that_it_is_given(user):
    report = user.minify_file(user.script(RIGHT), reduce=False, rtol=0, atol=0)
    assert "rtol=0, atol=0" in report.repro.read_text()


def test_python_that_reads_a_context_variable_is_tested(user):
    report = user.check("""
        import contextvars

        scale, unset = contextvars.ContextVar("scale"), contextvars.ContextVar("unset")
        scale.set(3)
        torch.compile(lambda x: x.sin() * scale.get() * unset.get(2), backend="eager")(torch.ones(3))
    """)
    assert {entry.check: entry.result for entry in report.sites[0].checks}["python_state"] == "passed"
