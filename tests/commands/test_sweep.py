import json
import signal
import time
from pathlib import Path

import pytest

from reprokit.commands.sweep.run import SweepRequest, sweep
from reprokit.model.errors import CannotTest
from reprokit.model.options import Options
from reprokit.report.progress import Progress

OPS = """
import os, time, torch, faults

def op(name, fake, real=lambda x: x * 2):
    def function(x: torch.Tensor) -> torch.Tensor:
        return real(x)
    made = torch.library.custom_op(f"mine::{name}", function, mutates_args=())
    made.register_fake(fake)
    return made

@torch.library.custom_op("mine::rows", mutates_args=())
def rows(x: torch.Tensor) -> torch.Tensor:
    return x * 2

@rows.register_fake
def _(x):
    return %s

good = op("good", lambda x: x * 2)
crashes = op("crashes", lambda x: x * 2, lambda x: faults.segfaults(x) if x.stride() == (1, 3) else x * 2)
samples = [(torch.randn(3, 4),), (torch.randn(2, 3, 4, 5),)]
OPS = [(good, samples), (rows, lambda device, dtype: [torch.ones(3, 4, dtype=dtype)]), (crashes, samples), (torch.erf, samples)]
"""
CONTIGUOUS = "x.new_empty(x.shape)"


@pytest.fixture
def run(user):
    user.write(OPS % CONTIGUOUS, "ops.py")

    def run(*patterns, ops="ops:OPS", options=None, **request):
        chosen = Options(**(options or {"fake": True}))
        return sweep(user.pool, chosen, SweepRequest(patterns, ops, **request), Progress())

    yield run
    user.pool.dismiss_idle()  # they have imported this test's ops


@pytest.mark.smoke
def test_layouts_find_a_wrong_fake_and_a_crash_costs_one_sample(run):
    report = run().as_json()
    assert [(f["op"], f["stage"], f["kind"], f["layout"]) for f in report["findings"]] == [
        ("mine.crashes", "eager", "crash", "transposed"),
        ("mine.rows", "fake", "metadata", "transposed"),
    ]
    assert (report["operators"], report["samples"]) == (4, 9 + 4 + 8 + 9)
    assert not Path("reprokit_sweep").exists()


def test_shards_split_the_operators(run):
    shards = [{swept.unit.operator for swept in run("good", "r*", "erf", shard=(i, 2)).swept} for i in (1, 2)]
    assert shards == [{"erf", "mine.rows"}, {"mine.good"}]


@pytest.mark.long
def test_compiling_stages_and_minify(run, user):
    user.write(
        "import faults\nbackend = faults.on_op('erf', faults.off_by_one, lambda x: not x.is_contiguous())", "b.py"
    )
    options = {"backend": "b:backend", "stages": ("fake", "faulty"), "backward": True}
    report = run("erf", options=options, minify=True, max_samples=1)
    (group,) = report.groups
    assert (group.example.divergence.label, group.example.layout) == ("faulty/values", "transposed")
    assert "REPRODUCED: faulty/values" in user.python(str(group.repro)).stdout


def test_a_baseline_makes_it_a_gate(run, user):
    path = Path("known.json")
    with pytest.raises(CannotTest, match="--update-baseline writes it"):
        run(baseline=path)
    run("rows", "crashes", baseline=path, update_baseline=True)
    known = run("rows", baseline=path)
    assert (known.new, len(known.groups), known.now_passing) == ([], 1, [])
    assert len(run("rows", baseline=path, dtypes=("float64",)).new) == 1
    user.pool.dismiss_idle()
    user.write(OPS % "torch.empty_like(x * 2)", "ops.py")
    assert [entry.operator for entry in run("rows", baseline=path, update_baseline=True).now_passing] == ["mine.rows"]
    assert [entry["operator"] for entry in json.loads(path.read_text())["known"]] == ["mine.crashes"]


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"ops": "ops:absent"}, "cannot be loaded"),
        ({"ops": "ops:samples"}, "must be \\(op, samples\\)"),
        ({"dtypes": ("float31",)}, "no such dtype"),
        ({"resume": True}, "no unfinished sweep"),
    ],
)
def test_bad_requests(run, request_, message):
    with pytest.raises(CannotTest, match=message):
        run(**request_)


def test_pytorchs_own_operators(run):
    report = run("channel_shuffle", "sin", "linalg.det", ops=None)
    assert {swept.unit.operator for swept in report.swept} == {"nn.functional.channel_shuffle", "sin", "linalg.det"}
    assert {name for group in report.groups for name in group.operators} <= {"nn.functional.channel_shuffle"}
    assert all(swept.tested for swept in report.swept)
    with pytest.raises(CannotTest, match="matches 'no_such'"):
        run("no_such", ops=None)


def test_an_interrupted_sweep_resumes(user):
    waits = 'waits = op("waits", lambda x: x * 2, lambda x: (time.sleep(600 * os.path.exists("wait")), x * 2)[1])'
    user.write(f"{OPS % CONTIGUOUS}\n{waits}\nOPS = [OPS[1], (waits, samples)]", "ops.py")
    user.write("", "wait")
    command = ("sweep", "--fake", "--ops", "ops:OPS", "--jobs", "1", "--json")
    process = user.start("-m", "reprokit", *command)
    while not list(Path().glob("reprokit_sweep/.*/operators.jsonl")) and process.poll() is None:
        time.sleep(0.1)
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=60)
    assert process.returncode == 130
    Path("wait").unlink()
    done = user.cli(*command, "--resume")
    report = json.loads(done.stdout)
    assert (done.returncode, report["verdict"]["op"], report["operators"]) == (1, "mine.rows", 2)
    assert report["notes"] == ["1 operator(s) are taken from the interrupted sweep"]
