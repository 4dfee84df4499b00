"""Targets and machines that misbehave: a clear result, and nothing left behind."""

import json
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest
from conftest import ROOT, assert_gone
from markdown_it import MarkdownIt

from reprokit.diagnose.program import endings
from reprokit.minify.output import open_output
from reprokit.model.errors import CannotTest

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


def test_a_backend_that_eats_all_memory(user):
    eats = "def eats(*args):\n    held = []\n    while len(held) < 100:\n        held.append(bytearray(b'x' * 2**25))\n"
    source = eats + CALL.replace("faults.raises", "eats")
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
    assert workers
    assert_gone(workers)
    if number == signal.SIGTERM:
        assert process.returncode == 130 and not list(Path("tmp").glob("reprokit-*"))


@pytest.mark.long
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


def test_a_target_that_reads_stdin(user):
    with pytest.raises(CannotTest, match="no standard input"):
        user.check(f"input()\n{CALL}")


def test_a_target_that_hangs_outside_its_compiled_calls(user, monkeypatch):
    monkeypatch.setattr(endings, "START_UP", 1)
    with pytest.raises(CannotTest, match="no compiled call for 4 s"):
        user.check(f"faults.hangs(None)\n{CALL}", timeout=3)
    report = user.check("torch.compile(torch.erf, backend='eager')(torch.ones(3))\nfaults.hangs(None)", timeout=3)
    assert report.verdict is None and any("later calls were not tested" in note for note in report.notes)


def test_nothing_is_left_behind(user):
    user.script(f"""
import subprocess
daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
print(daemon.pid, file=open({str(user.folder / "pids")!r}, "a"), flush=True)
for _ in torch.utils.data.DataLoader(torch.ones(4), num_workers=1, persistent_workers=True):
    {CALL}""")
    before = {path: path.read_bytes() for path in Path().glob("*.py")}
    with tempfile.TemporaryDirectory() as temporary:  # pytest's own folders are too long for a socket
        done = user.cli("minify", "model.py", "--stage", "faulty", env={"TMPDIR": temporary})
        assert [path for path in Path(temporary).iterdir() if not path.name.startswith("torchinductor_")] == []
    assert done.returncode == 0 and before == {path: path.read_bytes() for path in Path().glob("*.py")}
    assert sorted(path.name for path in Path().iterdir()) == ["faults.py", "model.py", "pids", "reprokit_out"]
    assert not any(psutil.pid_exists(int(pid)) for pid in Path("pids").read_text().split())


def test_two_runs_that_name_no_folder_get_one_each(user):
    with open_output(None) as first, open_output(None) as second:
        assert (first.folder.name, second.folder.name) == ("reprokit_out", "reprokit_out_2")
    assert not list(Path().glob("reprokit_out*"))


def on_a_disk(options, command):
    """With a file system of its own at ./disk, which nothing outside the command sees."""
    Path("disk").mkdir()
    mount = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if subprocess.run(["sh", "-c", shlex.join([*mount, "mount -t tmpfs none disk"])], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    python = f"env PYTHONPATH={shlex.quote(str(ROOT))} {shlex.quote(sys.executable)}"
    line = f"mount -t tmpfs -o {options} none disk && {command.format(python=python)}"
    return subprocess.run([*mount, line], capture_output=True, text=True, timeout=400)


def test_a_read_only_output_folder(user):
    user.script(CALL)
    done = on_a_disk("ro", "{python} -m reprokit minify model.py -o disk")
    assert done.returncode == 125 and "Read-only file system. Choose another folder" in done.stderr


def test_a_full_disk_is_never_a_result(user):
    user.script("torch.compile(lambda x: x.repeat(2**20), backend='eager')(torch.ones(3))")
    done = on_a_disk("size=1m", "TMPDIR=$PWD/disk {python} -m reprokit check model.py; echo $? $(ls disk)")
    assert done.stdout.split()[0] == "125" and "reprokit-" not in done.stdout and "the disk is full" in done.stderr


@pytest.mark.long
def test_a_disk_that_fills_up_keeps_the_best_repro(user):
    user.script("torch.compile(faults.Stack(), backend=faults.on_op('erf', faults.off_by_one))(torch.ones(2, 8))")
    fill = "(until test -e disk/out/repro.py; do sleep 0.02; done; cat /dev/zero > disk/room 2> /dev/null) &"
    minify = "{python} -m reprokit minify model.py --stage faulty -o disk/out"
    then = "ls -A disk/out; rm disk/room; {python} disk/out/repro.py"
    done = on_a_disk("size=2m", f"{fill} {minify}; echo status $?; {then}; {minify} --resume")
    assert "status 125" in done.stdout and "the disk is full" in done.stderr and "partial" not in done.stdout
    assert done.stdout.index("REPRODUCED: faulty/values") < done.stdout.index("Wrote") and done.returncode == 0


@pytest.mark.long
def test_an_error_message_stays_text(user):
    text = "[bold red]x[/] [/y] `a` ``` \"q\" 'r' <b>&amp;</b> | {{ z }} \\n ]]> $(id)"
    user.script(f"def fails(*_):\n    raise ValueError({text!r})\n" + CALL.replace("faults.raises", "fails"))
    done = user.cli("check", "model.py", "--stage", "faulty", "--junit", "j.xml", env={"FORCE_COLOR": "1"})
    assert text in done.stdout and text in ElementTree.parse("j.xml").find(".//failure").get("message")
    report = user.minify_file("model.py", stages=("faulty",))
    assert report.reduction.verified and text in user.python("out/repro.py").stderr
    tokens = MarkdownIt().parse(Path("out/issue.md").read_text())
    inline = [child for token in tokens for child in token.children or ()]
    assert any(text in token.content for token in [*tokens, *inline] if token.type in ("fence", "code_inline"))
    assert not any("<b>" in token.content for token in inline if token.type == "html_inline")


def test_an_older_torch_is_refused(user):
    user.write("__version__ = '2.9.1+cu128'", "old/torch.py")
    user.script(CALL)
    old = {"PYTHONPATH": f"{user.folder / 'old'}:{ROOT}"}
    done = user.cli("check", "model.py", env=old)
    assert done.returncode == 125 and "2.9.1+cu128 is too old: reprokit needs 2.11" in done.stderr
    assert "too old" in user.python("-c", "import reprokit; reprokit.check(abs, (1,))", env=old).stderr
