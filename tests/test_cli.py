"""The contract as a shell sees it: output, exit status, files, and what is left behind."""

import json
import os
import pty
import signal
import time

import psutil
import pytest
from conftest import assert_gone

from reprokit.model.errors import CannotTest

ERF = """
print("the script's own output")
torch.compile(faults.Stack(), backend=faults.on_op("erf", {}))(torch.randn(4, 8))
"""
AWKWARD = r"""
def awkward(result, *args):
    raise ValueError('[/bold] ``` "it\'s" | {{ x }} ' + __import__("os").path.expanduser("~/secret/place.py"))
"""
# Every compilation is logged. While the file `gate` exists, those of a one-op graph hang.
GATED = """
import os, time
LOG, GATE = {log!r}, {gate!r}

def gated(gm, example_inputs):
    ops = [node for node in gm.graph.nodes if node.op.startswith("call")]
    with open(LOG, "a") as log:
        print(len(ops), file=log)
    while len(ops) == 1 and os.path.exists(GATE):
        time.sleep(0.1)
    return faults.on_op("erf", faults.off_by_one)(gm, example_inputs)

torch.compile(faults.Stack(), backend=gated)(torch.randn(4, 8))
"""


@pytest.mark.smoke
def test_the_supervisor_does_not_import_torch(user):
    code = "import sys, reprokit.commands.running, reprokit.commands.sweep.run; sys.exit('torch' in sys.modules)"
    assert user.python("-c", code).returncode == 0


@pytest.mark.smoke
def test_help_does_not_import_torch(user):
    done = user.python("-X", "importtime", "-m", "reprokit", "minify", "--help")
    assert done.returncode == 0
    assert "--time-limit" in done.stdout
    assert " torch" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["check", "absent.py"], 125, "absent.py does not exist"),
        (["check", "."], 125, "the folder . holds no"),
        (["minify", "broken.py"], 125, "broken.py, line 1: SyntaxError"),
        (["check", "faults.py", "--expect", "faults.py"], 125, "not a reprokit report"),
        (["minify", "faults.py", "--resume"], 125, "no unfinished run"),
        (["minify", "faults.py", "-o", "faults.py"], 125, "output folder"),
        (["check", "faults.py", "--device", "tpu"], 2, "cpu, cuda or cuda:N"),
        (["check", "faults.py", "--match", "("], 2, "not a regular expression"),
    ],
)
@pytest.mark.smoke
def test_bad_input(user, arguments, status, message):
    user.write("def f(:", "broken.py")
    done = user.cli(*arguments)
    assert (done.returncode, done.stdout) == (status, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.smoke
def test_minify_end_to_end(user):
    user.script(AWKWARD + ERF.format("awkward"))
    out = user.folder / "ö u t"
    done = user.cli("minify", "model.py", "-o", str(out), "--json")
    report = json.loads(done.stdout)
    assert done.returncode == 0
    assert "the script's own output" in done.stderr
    assert report == json.loads((out / "report.json").read_text())
    assert (report["schema"], report["verified"], report["verdict"]["kind"]) == (1, True, "error")
    assert (report["before"]["ops"], report["after"]) == (17, {"ops": 1, "inputs": 1, "input_bytes": 4})
    assert [row["status"] for row in report["stages"]] == ["ok"] * 5 + ["diverged"]
    assert sorted(path.name for path in out.iterdir()) == ["issue.md", "report.json", "repro.py", "test_repro.py"]

    issue = (out / "issue.md").read_text()
    assert "````python\n" in issue
    assert '| `faulty` | error | ```` ValueError: [/bold] ``` "it\'s" \\| {{ x }} place.py ```` |' in issue
    assert os.path.expanduser("~/secret") not in issue
    assert str(user.folder) not in issue

    regression = user.python("-m", "pytest", "-q", str(out / "test_repro.py"))
    assert regression.returncode == 1
    assert "REPRODUCED: faulty/error" in regression.stdout
    assert user.python(str(out / "repro.py"), env={"TORCHDYNAMO_DISABLE": "1"}).returncode == 0

    written = (out / "repro.py").read_text()
    again = user.cli("minify", "model.py", "-o", str(out))
    assert (again.returncode, (out / "repro.py").read_text()) == (125, written)
    assert "--force" in again.stderr


@pytest.mark.long
def test_check_on_a_terminal(user):
    user.script(AWKWARD + ERF.format("awkward"))
    ours, theirs = pty.openpty()
    process = user.start(
        "-m", "reprokit", "check", "model.py", stdout=theirs, stderr=theirs, env={"TERM": "xterm", "COLUMNS": "200"}
    )
    os.close(theirs)
    shown = b""
    with pytest.raises(OSError):  # how a terminal ends
        while True:
            shown += os.read(ours, 4096)
    assert process.wait() == 1
    assert b"checking graph 1 of 1" in shown
    assert b"[/bold] ```" in shown
    assert b"\x1b[" in shown


@pytest.mark.long
def test_nothing_to_minify(user):
    user.script(ERF.format("lambda y, x: y"))
    done = user.cli("minify", "model.py")
    assert done.returncode == 3
    assert "no divergence" in done.stdout
    assert not list(user.folder.glob("reprokit_out*"))


@pytest.mark.smoke
def test_render_keeps_the_whole_graph(user):
    user.script(ERF.format("faults.off_by_one"))
    report = user.minify_file("model.py", reduce=False)
    assert (report.reduction.verified, report.reduction.after["ops"]) == (True, 17)
    user.script(ERF.format("lambda y, x: y"))
    assert user.minify_file("model.py", folder="healthy", reduce=False).verdict is None
    assert user.python("healthy/repro.py").returncode == 0


@pytest.mark.long
def test_the_repro_is_the_same_for_any_jobs(user):
    source = ERF.format("faults.off_by_one, lambda x: x.numel() > 5")
    one, four = (user.minify(source, folder=f"out{jobs}", jobs=jobs, stages=("faulty",)).reduction for jobs in (1, 4))
    assert (one.text, one.queries) == (four.text, four.queries)


@pytest.mark.long
def test_a_failure_that_needs_the_workers_is_not_shipped(user):
    user.script(ERF.format("faults.off_by_one, lambda x: 'reprokit' in __import__('sys').modules"))
    report = user.minify_file("model.py", reduce=False)
    assert "no repro could be verified" in report.error
    assert not report.reduction.verified
    assert not (user.folder / "out/repro.py").exists()


def test_a_flaky_failure(user):
    source = "torch.compile(lambda x: x.sin().erf().cos(), backend=faults.on_op('erf', faults.off_by_one, {}))(torch.ones(1))"
    report = user.minify(
        "import os\n" + source.format("lambda x: os.urandom(1)[0] < 150"),
        repeat=30,
        stages=("faulty",),
    )
    failures, runs = report.reduction.rate
    assert 0 < failures < runs
    assert report.reduction.after["ops"] == 1


class Gated:
    def __init__(self, user):
        self.user, self.log, self.gate = user, user.shared("log"), user.folder / "gate"
        self.gate.touch()
        user.script(GATED.format(log=str(self.log), gate=str(self.gate)))

    def compiled(self):
        return self.log.read_text().split() if self.log.exists() else []

    def start_and_wait(self):
        """Returns the supervisor and all that it has started, once a worker hangs."""
        (self.user.folder / "tmp").mkdir()
        environment = {"TMPDIR": str(self.user.folder / "tmp")}
        process = self.user.start(
            "-m", "reprokit", "minify", "model.py", "-o", "out", "--stage", "gated", "--jobs", "1", env=environment
        )
        while "1" not in self.compiled():
            assert process.poll() is None, process.communicate()
            time.sleep(0.1)
        variables = ((p, p.info["environ"] or {}) for p in psutil.process_iter(["environ"]))
        family = [p for p, own in variables if own.get("TMPDIR", "").startswith(environment["TMPDIR"])]
        assert len(family) >= 4
        return process, family


def test_ctrl_c_leaves_the_best_repro_and_nothing_else(user):
    process, family = Gated(user).start_and_wait()
    with pytest.raises(CannotTest, match="another reprokit is writing"):
        user.minify_file("model.py")
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    assert_gone(family)
    assert not list((user.folder / "tmp").glob("reprokit-*"))
    report = json.loads((user.folder / "out/report.json").read_text())
    assert (report["verified"], report["complete"]) == (False, False)
    assert "REPRODUCED: gated/values" in user.python("out/repro.py").stdout


@pytest.mark.long
def test_resume_after_kill_9_repeats_no_query(user):
    gated = Gated(user)
    process, family = gated.start_and_wait()
    process.kill()
    process.wait()
    assert_gone(family)
    assert "def forward" in (user.folder / "out/repro.py").read_text()
    gated.gate.unlink()
    before = len(gated.compiled())
    with pytest.raises(CannotTest, match="--seed changed"):
        user.minify_file("model.py", resume=True, stages=("gated",), seed=1)
    report = user.minify_file("model.py", resume=True, stages=("gated",), jobs=1)
    assert (report.reduction.verified, report.reduction.after["ops"]) == (True, 1)
    assert set(gated.compiled()[before:]) == {"1"}  # the larger graphs were all answered before
    assert not (user.folder / "out/.reprokit").exists()


def test_the_time_limit_ends_with_a_verified_repro(user):
    Gated(user)
    report = user.minify_file("model.py", time_limit=6, stages=("gated",))
    assert (report.reduction.verified, report.reduction.complete, report.error) == (True, False, None)
    assert (user.folder / "out/.reprokit/start.json").exists()


def test_a_worker_that_is_killed_from_outside_is_no_crash(user):
    marker = user.shared("killed")
    source = f"""
        import os

        def once(result, x):
            if __name__ != "__main__" and not os.path.exists({str(marker)!r}):
                open({str(marker)!r}, "w").close()
                os.kill(os.getpid(), 9)
            return result

        torch.compile(lambda x: x.erf(), backend=faults.on_op("erf", once))(torch.ones(2))
    """
    assert user.check(source).findings == []
    assert marker.exists()


def test_verbose_logs_each_query(user):
    user.script("model, inputs = torch.erf, [torch.ones(2)]")
    done = user.cli("check", "model.py", "--fake", "-v")
    assert done.returncode == 0 and "fake on 1 ops, 1 calls: ok" in done.stderr
