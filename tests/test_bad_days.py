"""Targets and machines that misbehave: a clear result, and nothing left behind."""

import json
import signal
import time
from pathlib import Path

import psutil
import pytest

from reprokit.errors import CannotTest
from reprokit.reduction.output import open_output

CALL = "torch.compile(torch.erf, backend=faults.on_op('erf', faults.raises))(torch.ones(3))\n"


@pytest.mark.parametrize(
    "habit",
    [
        "import os, time\nif os.fork() == 0:\n    time.sleep(600)",
        "import os\nos.chdir('/')",
        "print('flood ' * 10**6, end='')\nfor _ in range(10**5):\n    print('more')",
        "for _ in torch.utils.data.DataLoader(range(4), num_workers=2):\n    pass",
    ],
    ids=["forks", "changes directory", "floods stdout", "data loader"],
)
def test_a_target_with_habits(user, habit):
    report = user.minify(f"{habit}\n{CALL}", stages=("faulty",), folder="a b/\u00e9t\u00e9")
    assert (report.verdict.label, report.repro.parent.name) == ("faulty/error", "\u00e9t\u00e9")


@pytest.mark.parametrize("place", ["script", "backend"])
def test_a_target_that_eats_all_memory(user, place):
    eats = "def eats(*args):\n    held = []\n    while len(held) < 100:\n        held.append(bytearray(b'x' * 2**25))\n"
    source = eats + ("eats()\n" + CALL if place == "script" else CALL.replace("faults.raises", "eats"))
    with pytest.raises(CannotTest, match="over --memory-limit"):
        user.check(source, memory_limit=1500 * 2**20, stages=("faulty",))


def test_two_runs_in_one_folder(user):
    with open_output(Path("out")), pytest.raises(CannotTest, match="another reprokit is writing"):
        user.minify(CALL)


def test_an_output_folder_that_cannot_be_made(user):
    with pytest.raises(CannotTest, match=r"cannot use .* as the output folder"):
        user.minify(CALL, folder="faults.py/out")


def test_no_cpp_compiler_is_no_bug_of_inductors(user):
    user.script("torch.compile(torch.erf)(torch.ones(3))")
    done = user.cli("check", "model.py", "--stage", "inductor", env={"CXX": "/no/such/compiler"})
    assert done.returncode == 125 and "Install a C++ compiler" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_process(user, number):
    user.script(CALL.replace("faults.raises", "lambda *_: (open('started', 'w'), faults.hangs(None))"))
    Path("tmp").mkdir()
    process = user.start(
        "-m", "reprokit", "check", "model.py", "--stage", "faulty", env={"TMPDIR": str(user.folder / "tmp")}
    )
    while not Path("started").exists() and process.poll() is None:
        time.sleep(0.05)
    workers = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(number)
    process.communicate(timeout=60)
    _, alive = psutil.wait_procs(workers, timeout=20)
    assert workers and not [worker for worker in alive if worker.status() != psutil.STATUS_ZOMBIE]
    if number == signal.SIGTERM:
        assert process.returncode == 130 and not list(Path("tmp").glob("reprokit-*"))


def test_a_module_under_spawned_workers(user):
    user.write("", "app/__init__.py")
    user.write("SIZE = 3", "app/sizes.py")
    user.write(
        f"import sys, torch, faults\nfrom .sizes import SIZE\nassert sys.argv[1:] == ['-m']\n{CALL}", "app/__main__.py"
    )
    done = user.cli(
        "check", "-m", "app", "--stage", "faulty", "--json", "--", "-m", env={"REPROKIT_START_METHOD": "spawn"}
    )
    assert (done.returncode, json.loads(done.stdout)["verdict"]["kind"]) == (1, "error")
    with pytest.raises(CannotTest, match=r"no module app\.absent"):
        user.check_file("-m app.absent")
