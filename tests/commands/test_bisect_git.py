"""Real repositories whose backend breaks at some commit."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from conftest import ROOT

from reprokit.commands import cost_baseline
from reprokit.commands.bisect.checkout import checkout_of
from reprokit.commands.bisect.commits import GitRequest, bisect_commits
from reprokit.commands.bisect.repository import Repository
from reprokit.model.errors import CannotTest
from reprokit.model.options import Options
from reprokit.read.target import read_target
from reprokit.report.progress import Progress

BACKENDS = {
    "good": "return gm",
    "bad": "return lambda *args: [out + 1 for out in gm(*args)]",
    "other": "raise KeyError('another bug')",
    "broken": "return (",
}
SCRIPT = "import torch\nfrom mylib import backend\ntorch.compile(torch.erf, backend=backend)(torch.ones(3))\n"
QUICK = Options(stages=("backend",))


class Repo:
    """The package lies below the root, where only the script's folder or an editable install would find it."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "app/mylib").mkdir(parents=True)
        (folder / "app/repro.py").write_text(SCRIPT)
        self.git("init", "-q", "-b", "main")
        self.count = 0

    def git(self, *arguments, **how):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
        return subprocess.run(
            ["git", *identity, *arguments], cwd=self.folder, check=True, capture_output=True, text=True, **how
        ).stdout.strip()

    def commit(self, kind=None):
        self.count += 1
        Path(self.folder, f"change_{self.count}").touch()
        if kind:
            (self.folder / "app/mylib/__init__.py").write_text(f"def backend(gm, inputs):\n    {BACKENDS[kind]}\n")
        self.git("add", "--all", "--", ".", ":!app/repro.py", ":!*.pyc")
        self.git("commit", "-qm", f"[{self.count}] `{kind}`")
        return self.git("rev-parse", "HEAD")

    def commits(self, *kinds):
        return [self.commit(kind) for kind in kinds]

    def state(self):
        index = (self.folder / ".git/index").read_bytes()
        return index, [
            self.git(*words.split()) for words in ("--no-optional-locks status -sb", "worktree list", "rev-parse HEAD")
        ]

    def bisect(self, good, options=QUICK, **request):
        return bisect_commits(read_target("app/repro.py"), options, GitRequest(good, **request), Progress())


@pytest.fixture
def repo(user, monkeypatch):
    made = Repo(user.folder / "my repo")
    monkeypatch.chdir(made.folder)
    return made


def test_the_commit_that_brought_a_graph_break(repo):
    Path("app/repro.py").write_text("import torch, mylib\ntorch.compile(mylib.f, backend='eager')(torch.ones(3))\n")
    commits = []
    for between in ("pass", "print(x)"):
        Path("app/mylib/__init__.py").write_text(f"def f(x):\n    x = x.sin()\n    {between}\n    return x.cos()\n")
        commits.append(repo.commit())
    report = repo.bisect(commits[0], Options(fail_on=("graph_break",)))
    assert (report.culprit, report.failure.label) == (commits[1], "cost/graph_break")


@pytest.mark.long
def test_merges_and_an_unrelated_bug(repo):
    first = repo.commit("good")
    repo.git("checkout", "-qb", "side")
    _, culprit = repo.commits("good", "bad")
    repo.git("checkout", "-q", "main")
    repo.commits(None, "other", "good")
    repo.git("merge", "-q", "--no-edit", "side")
    Path("change_1").write_text("not yet committed")
    before = repo.state()
    report = repo.bisect(first)
    assert (report.culprit, report.status, report.failure.label) == (culprit, 0, "backend/values")
    assert repo.state() == before and not list(repo.folder.rglob("*.pyc"))
    assert "`` [3] `bad` (Test, " in report.as_markdown()


@pytest.mark.long
def test_untestable_commits_next_to_the_culprit_leave_a_range(repo):
    first, *suspects = repo.commits("good", "other", "broken", "bad")
    report = repo.bisect(
        first, build="echo built > built.txt && python -m compileall -q app/mylib".replace("python", sys.executable)
    )
    assert (report.culprit, report.range, report.status) == (None, suspects, 3)
    details = {tested.point: tested.detail for tested in report.tested}
    assert "KeyError" in details[suspects[0]] and "does not build" in details[suspects[1]]
    assert not Path("built.txt").exists()


@pytest.mark.long
def test_find_fix_in_place(repo):
    first, _, fix = repo.commits("bad", "bad", "good")
    Path("change_1").write_text("not yet committed")
    assert "would lose your changes" in repo.bisect(None, bad=first, find_fix=True, in_place=True).error
    repo.git("checkout", "change_1")
    before = repo.state()[1]
    assert repo.bisect(None, bad=first, find_fix=True, in_place=True).culprit == fix
    assert repo.state()[1] == before


@pytest.mark.smoke
def test_ends_that_do_not_differ(repo):
    first, last = repo.commits("good", "good")
    assert repo.bisect(first).status == 1
    assert "--find-fix" in repo.bisect(last, bad=first).error
    assert "not a commit" in repo.bisect("--help").error


def test_a_shallow_clone(repo, user):
    first, *_ = repo.commits("good", "bad", "bad")
    repo.git("clone", "-q", "--depth", "1", repo.folder.as_uri(), "../shallow")
    assert "git fetch --unshallow" in repo.bisect(first, repo=user.folder / "shallow").error


def test_ctrl_c_leaves_nothing_behind(repo, user):
    first, _ = repo.commits("good", "bad")
    before, started = repo.state(), user.folder / "started"
    process = user.start(
        "-m", "reprokit", "bisect", "git", "app/repro.py", "--good", first, "--build", f"pwd > '{started}'; sleep 600"
    )
    while not (started.exists() and started.read_text()) and process.poll() is None:
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=60)
    assert (process.returncode, repo.state()) == (130, before)
    assert not Path(started.read_text().strip()).exists()


def test_plain_git_bisect_run(repo, user):
    first, _, culprit, last = repo.commits("good", "good", "bad", "bad")
    Path("../expected.json").write_text(json.dumps({"schema": 1, "verdict": {"stage": "backend", "kind": "values"}}))
    repo.git("bisect", "start", last, first)
    check = [
        sys.executable,
        "-m",
        "reprokit",
        "check",
        "app/repro.py",
        "--stage",
        "backend",
        "--expect",
        "../expected.json",
    ]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": "1"}
    assert f"{culprit} is the first bad commit" in repo.git("bisect", "run", *check, env=environment)


@pytest.mark.long
def test_the_actions_own_script(repo, user):
    target = "app/a $(touch ran) `b`.py"
    Path("app/repro.py").rename(target)
    first, culprit = repo.commits("good", "bad")
    environment = {
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        **{"INPUT_TARGET": target, "INPUT_OPTIONS": "--stage backend\n--match=.*", "INPUT_BASE": first},
        **{"GITHUB_STEP_SUMMARY": "../summary", "GITHUB_OUTPUT": "../outputs"},
    }
    done = subprocess.run(
        ["bash", ROOT / "action/run.sh"], env=environment, capture_output=True, text=True, check=False
    )
    assert (done.returncode, Path("../outputs").read_text()) == (1, f"status=1\nculprit={culprit}\n"), done.stderr
    assert {"repro.py", "issue.md", "junit.xml", "bisect.md"} <= {path.name for path in Path("reprokit_out").iterdir()}
    assert all(part in Path("../summary").read_text() for part in ("**diverges:**", "#### Repro", culprit))
    assert not Path("ran").exists()


def test_the_action_interpolates_nothing_into_its_shell():
    commands = [line for line in (ROOT / "action.yml").read_text().splitlines() if line.strip().startswith("run:")]
    assert len(commands) == 2 and not any("${{" in line or line.endswith("|") for line in commands)


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_actionlint(repo):
    Path(".github/workflows").mkdir(parents=True)
    shutil.copy(ROOT / "action.yml", ".")
    workflow = (ROOT / "examples/ci/github.yml").read_text()
    Path(".github/workflows/a.yml").write_text(workflow.replace("OWNER/reprokit@main", "./"))
    done = subprocess.run(["actionlint"], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (0, "")


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.long
def test_each_commit_gets_its_submodules(repo, user, in_place):
    """The backend is in a submodule whose origin is gone, as is that of one which the user never checked out."""
    library = Repo(user.folder / "library")
    points = library.commits("good", None, "bad", None)
    for name in ("vendor", "private"):
        repo.git("-c", "protocol.file.allow=always", "submodule", "add", str(library.folder), f"app/{name}")
    repo.git("submodule", "deinit", "--force", "app/private")
    Path("app/repro.py").write_text(SCRIPT.replace("from mylib", "from vendor.app.mylib"))
    commits = []
    for point in points:
        repo.git("-C", "app/vendor", "checkout", "-q", point)
        commits.append(repo.commit())
    repo.git("-C", "app/vendor", "checkout", "-q", "main")
    shutil.rmtree(library.folder)
    shutil.rmtree(".git/modules/app/private")
    before = repo.state()[1], Path(".git/config").read_text()
    assert repo.bisect(commits[0], in_place=in_place).culprit == commits[2]
    assert (repo.state()[1], Path(".git/config").read_text()) == before
    assert repo.git("-C", "app/vendor", "branch", "--show-current") == "main"


def test_submodules_that_are_nested_or_must_be_fetched(repo, user, monkeypatch):
    for name, value in {"COUNT": "1", "KEY_0": "protocol.file.allow", "VALUE_0": "always"}.items():
        monkeypatch.setenv(f"GIT_CONFIG_{name}", value)
    inner, outer = Repo(user.folder / "inner"), Repo(user.folder / "outer")
    inner.commit("good")
    outer.git("submodule", "add", "../inner", "deep")
    outer.commit()
    repo.git("submodule", "add", "../outer", "vendor")
    with_submodules = repo.commit()
    repo.git("rm", "-qf", "vendor")
    shutil.rmtree(".git/modules")
    user.write("a plain file", "my repo/vendor/file")
    without = repo.commit()
    with checkout_of(Repository(repo.folder), user.folder / "scratch", without, in_place=False) as checkout:
        for _ in range(2):
            checkout.switch(with_submodules)
            assert "return gm" in (checkout.folder / "vendor/deep/app/mylib/__init__.py").read_text()
            checkout.switch(without)
            assert [path.name for path in (checkout.folder / "vendor").iterdir()] == ["file"]
        shutil.rmtree(inner.folder)
        with pytest.raises(CannotTest, match="its submodule deep cannot be checked out"):
            checkout.switch(with_submodules)


def test_the_known_costs_of_a_committed_script(repo, user):
    script = "import torch\ndef f(x):\n    print('known')\n    {}\n    return x + 1\ntorch.compile(f, backend='eager')(torch.ones(2))\n"
    commits = []
    for line in ("pass", "torch._dynamo.graph_break()"):
        Path("app/repro.py").write_text(script.format(line))
        repo.git("add", "app/repro.py")
        commits.append(repo.commit())
        if line == "pass":
            cost_baseline.write(Path("costs.json"), user.check_file("app/repro.py").costs)
    assert repo.bisect(commits[0], Options(fail_on=("graph_break",)), baseline=Path("costs.json")).culprit == commits[1]
