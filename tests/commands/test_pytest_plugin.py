"""`pytest --reprokit` on a suite that knows nothing of reprokit."""

import os
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from conftest import ROOT

from reprokit.commands.suite.checks import folder_name

SUITE = """
import faults
import pytest
import torch

def activation(x):
    return torch.erf(x.sin()) * 2

# Compiled once for all tests, and wrong only for large values.
shared = torch.compile(activation, backend=faults.on_op("erf", faults.off_by_one, lambda x: x.min() > 0.9))
shared(torch.zeros(3))

def test_small_values():
    assert shared(torch.zeros(3)).shape == (3,)

def test_silently_wrong(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert shared(torch.full((3,), 1.5)).shape == (3,)

def test_raises():
    torch.compile(lambda x: x.cos().tanh(), backend=faults.on_op("tanh", faults.raises))(torch.ones(2))

def test_expects_an_error():
    with pytest.raises(Exception):
        torch.compile(lambda x: x @ x, backend="eager")(torch.ones(2, 3))

def test_fails_by_itself():
    assert shared(torch.zeros(3)).shape == (4,)

@pytest.mark.xfail
def test_known():
    assert shared(torch.full((3,), 1.5)).max() < 2

def test_compiles_nothing():
    pass
"""


def run_pytest(user, *arguments, **variables):
    """The plugin is named, since the tests may run without reprokit being installed."""
    plugins = ("-p", "reprokit.commands.suite.plugin", "-p", "xdist.plugin")
    return user.python("-m", "pytest", *plugins, *arguments, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **variables})


@pytest.mark.parametrize("processes", [pytest.param("0", marks=pytest.mark.long), "2"])
def test_failures_get_repros(user, processes):
    user.write(SUITE, "test_model.py")
    done = run_pytest(user, "--reprokit", "-n", processes, "--junitxml=results.xml")
    assert "3 failed, 3 passed, 1 xfailed" in done.stdout, done.stdout + done.stderr
    cases = ElementTree.parse("results.xml").iter("testcase")
    failures = {case.get("name"): case.find("failure").text for case in cases if case.find("failure") is not None}
    assert "faulty/values" in failures["test_silently_wrong"] and "class Repro" in failures["test_silently_wrong"]
    assert "planted fault" in failures["test_raises"] and "class Repro" in failures["test_raises"]
    assert "class Repro" not in failures["test_fails_by_itself"]
    assert "healthy: 2, diverges: 2, warning: 0" in done.stdout
    assert re.search(r"not checked: \S+test_expects_an_error: a compiled call raises", done.stdout)
    assert re.search(r"not checked: \S+test_known: it is skipped or xfail", done.stdout)
    assert "as modules were imported" in done.stdout

    repros = re.findall(r"(?m)^diverges: \S+ (\S+), (\S+)$", done.stdout)
    assert sorted(Path().glob("reprokit_out/*/repro.py")) == sorted(Path(path) for _, path in repros)
    for label, path in repros:
        assert f"REPRODUCED: {label}" in user.python(path).stdout
    assert not list(Path("reprokit_out").rglob("test_*.py"))


LIBRARY = """
import torch

WIDTHS = {}

class Box:
    def __init__(self, x):
        self.x, self._made_by = x, ("compiler", None) if torch.compiler.is_compiling() else ("eager", 1)

def boxed(x):
    if not torch.compiler.is_compiling():
        WIDTHS[type(x)] = x.shape[-1]
    return Box(x)
"""
STRANGERS_SUITE = """
import logging, logging.handlers, unittest
import faults, library, numpy, pytest, torch, torch._dynamo.testing
import reprokit.commands.minify

reprokit.commands.minify.SECONDS_FOR_A_VERDICT = 0
logging.getLogger("reprokit").addHandler(log := logging.handlers.BufferingHandler(10**6))
logging.getLogger("reprokit").setLevel("INFO")
shared = torch.compile(lambda x: x.sin().erf(), backend=faults.on_op("erf", faults.off_by_one, lambda x: x.min() > 0.9))

def test_first_use():
    shared(torch.zeros(3))

def test_same_graph():
    assert any(record.getMessage().startswith("fake on") for record in log.buffer)
    log.flush()
    shared(torch.full((3,), 0.5))

def test_same_graph_is_wrong():
    assert not any(record.getMessage().startswith("fake on") for record in log.buffer)
    shared(torch.full((3,), 1.5))

def test_library_that_keeps_other_books():
    torch.compile(lambda x, f: f(x * 2), backend="eager")(torch.ones(2), library.boxed)

@pytest.mark.parametrize("fault", [lambda result, x: result, faults.off_by_one], ids=["right", "wrong"])
def test_after_an_error(fault):
    with pytest.raises(Exception):
        torch.compile(lambda x: x.tanh(), backend=faults.on_op("tanh", faults.raises))(torch.ones(2))
    torch.compile(lambda x: x.cos(), backend=faults.on_op("cos", fault))(torch.ones(2))

def test_torchs_helper():
    torch._dynamo.testing.standard_test(unittest.TestCase(), lambda x: x.exp(), 1)

def test_op_of_a_scoped_library():
    with torch.library._scoped_library("scoped", "FRAGMENT") as lib:
        lib.define("twice(Tensor x) -> Tensor")
        lib.impl("twice", lambda x: x * 2, "CompositeImplicitAutograd")
        torch.compile(lambda x: torch.ops.scoped.twice(x), backend="eager")(torch.ones(2))

def test_only_compiled():
    def f(x):
        assert torch.compiler.is_compiling()
        return x.sqrt()
    torch.compile(f, backend="eager")(torch.ones(2))

def test_two_sites_of_a_graph_that_cannot_be_written_out():
    compiled = torch.compile(lambda x, n: x + 7 % n, backend="eager", dynamic=True)
    compiled(torch.ones(3), numpy.int64(4))
    compiled(torch.ones(3), numpy.int64(4))

def test_export():
    torch._dynamo.export(lambda x: x.log())(torch.ones(2))
"""


def test_what_other_projects_suites_do(user):
    """The time limit has passed from the start, and so ends each reduction but no check."""
    user.write(LIBRARY, "src/library.py")
    user.write(STRANGERS_SUITE, "test_model.py")
    done = run_pytest(
        user, "--reprokit", "--reprokit-time-limit=0", "--show-capture=no", PYTHONPATH=f"{ROOT}{os.pathsep}src"
    )
    assert "2 failed, 9 passed" in done.stdout and "healthy: 7, diverges: 2" in done.stdout, done.stdout + done.stderr
    assert re.findall(r"(?m)^(diverges|warning|not checked): \S+::(\S+):", done.stdout) == [
        ("diverges", "test_after_an_error[wrong]"),
        ("diverges", "test_same_graph_is_wrong"),
        ("warning", "test_only_compiled"),
        ("not checked", "test_after_an_error[right]"),
        ("not checked", "test_after_an_error[wrong]"),
        ("not checked", "test_export"),
    ]
    assert "the time limit passed, so the repro may not be minimal" in done.stdout
    assert len(list(Path().glob("reprokit_out/*/repro.py"))) == 2


WATCHFUL_SUITE = """
import threading
from unittest import mock
import pytest, torch

@pytest.fixture(autouse=True)
def no_thread_is_left():
    before = set(threading.enumerate())
    yield
    assert set(threading.enumerate()) <= before

def test_another_rank():
    with mock.patch("torch.distributed.is_initialized", lambda: True), mock.patch("torch.distributed.get_rank", lambda: 1):
        torch.compile(lambda x: x.exp(), backend="eager")(torch.ones(2))

@pytest.fixture(scope="module")
def loss():
    return torch.compile(lambda x: x.sin().sum(), backend="aot_eager")(torch.ones(2, requires_grad=True))

def test_forward(loss):
    assert loss > 0

def test_backward(loss):
    torch.compile(lambda x: x.log(), backend="eager")(torch.ones(2))
    loss.backward()

def test_backward_fails():
    x = torch.ones(2, requires_grad=True) * 2
    y = torch.compile(lambda x: x.exp().exp(), backend="aot_eager_decomp_partition")(x)
    x.add_(1)  # which only the compiled code has saved
    y.sum().backward()

lost = torch.compile(lambda x: x.cos(), backend="eager")

def test_its_graph_is_lost():
    with mock.patch("reprokit.recorder.graphs.ReachWatch", side_effect=OSError("no room")):
        lost(torch.ones(2))

def test_runs_the_lost_graph():
    lost(torch.ones(2))
    torch.compile(lambda x: x.tanh(), backend="eager")(torch.ones(2))
"""


def test_what_one_test_leaves_to_the_next(user):
    user.write(WATCHFUL_SUITE, "test_model.py")
    done = run_pytest(user, "--reprokit")
    assert "1 failed, 5 passed" in done.stdout and "healthy: 3, diverges: 0" in done.stdout, done.stdout + done.stderr
    not_checked = dict(re.findall(r"(?m)^not checked: \S+::(\S+): (.+)", done.stdout))
    assert list(not_checked) == [
        "test_backward",
        "test_backward_fails",
        "test_its_graph_is_lost",
        "test_runs_the_lost_graph",
    ]
    assert "a call that an earlier test" in not_checked["test_backward"]
    assert "one of its graphs could not be recorded" in not_checked["test_runs_the_lost_graph"]


STATEFUL_LIBRARY = """
import os

with open(os.environ["IMPORTS"], "a") as file:
    file.write("imported\\n")
scale = 1

def scaled(x):
    return x * scale

def set_scale(x):
    global scale
    scale = 2
    return x + 1
"""
STATEFUL_SUITE = """
import os, pathlib
import faults, library, pytest, torch

@pytest.mark.parametrize("size", [2, 3, 4])
def test_scaled(size):
    torch.compile(library.scaled, backend="eager", dynamic=False)(torch.ones(size))

def test_sets_the_scale(monkeypatch):
    assert pathlib.Path(os.environ["IMPORTS"]).read_text().count("imported") == 2  # here, and in one worker
    monkeypatch.setattr(library, "scale", 1)
    torch.compile(library.set_scale, backend="eager")(torch.ones(2))

def test_after_it():
    torch.compile(library.scaled, backend="eager", dynamic=False)(torch.ones(5))
"""


def test_one_worker_replays_all_tests_and_what_they_leave_in_it_is_no_finding(user):
    user.write(STATEFUL_LIBRARY, "src/library.py")
    user.write(STATEFUL_SUITE, "test_model.py")
    done = run_pytest(user, "--reprokit", PYTHONPATH=f"{ROOT}{os.pathsep}src", IMPORTS=str(user.shared("imports")))
    assert "5 passed" in done.stdout and "healthy: 5, diverges: 0, warning: 0, not checked: 0" in done.stdout, (
        done.stdout
    )
    assert user.shared("imports").read_text().count("imported") > 2


SUITE_WITH_CHILDREN = """
import atexit, multiprocessing, os, signal, subprocess, sys
import pytest, torch

def work():
    torch.compile(torch.sin, backend="eager")(torch.ones(2))

def serve(requests):
    while requests.recv():
        work()
        requests.send("done")

@pytest.fixture(scope="module")
def server():
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=serve, args=(theirs,), daemon=True).start()
    return ours

def test_in_pytest():
    work()

def test_in_a_fork():
    (child := multiprocessing.get_context("fork").Process(target=work)).start()
    child.join()

def test_in_a_script():
    subprocess.run([sys.executable, "-c", "import test_model; test_model.work()"], check=True)

def test_without_torch():
    subprocess.run([sys.executable, "-c", "import time; time.sleep(1)"], check=True)

@pytest.mark.parametrize("turn", [1, 2])
def test_in_a_server(server, turn, request):
    def ask():
        server.send("work")
        assert server.recv() == "done"

    ask()
    if turn == 1:
        request.addfinalizer(ask)
    else:  # only a stopped process is sure to be idle
        [child] = multiprocessing.active_children()
        atexit.register(child.kill)
        os.kill(child.pid, signal.SIGSTOP)
        os.waitpid(child.pid, os.WUNTRACED)

def test_beside_an_idle_server():
    pass
"""


def test_a_test_that_compiles_in_a_new_process_is_listed(user):
    user.write(SUITE_WITH_CHILDREN, "test_model.py")
    done = run_pytest(user, "--reprokit")
    assert "7 passed" in done.stdout and "healthy: 2, diverges: 0" in done.stdout, done.stdout + done.stderr
    assert re.findall(r"(?m)^not checked: \S+::(\S+): it uses torch in a new process", done.stdout) == [
        "test_in_a_script",
        "test_in_a_server[1]",
        "test_in_a_server[2]",
    ]


@pytest.mark.parametrize(
    "nodeid, name",
    [
        ("tests/test_model.py::TestLoss::test_mean", "test_model-TestLoss_test_mean"),
        ("tests/test_model.py::test_load[org/model]", "test_model-test_load_org_model"),
        ("test_model.py::test_load[../..]", "test_model-test_load_.._.."),
    ],
)
def test_a_folder_is_named_after_its_test(nodeid, name):
    assert folder_name(nodeid) == name


@pytest.mark.smoke
def test_nothing_is_imported_until_it_is_needed(user):
    user.write("import sys\ndef test_modules():\n    print('loaded:', *sys.modules)", "test_modules.py")
    plain, asked = (run_pytest(user, "-s", *options).stdout for options in ((), ("--reprokit",)))
    assert "reprokit.commands.suite.plugin" in plain and not re.search(r" (torch|rich|reprokit\.model)\b", plain)
    assert not re.search(r" torch\b", asked) and "no test made a compiled call" in asked
