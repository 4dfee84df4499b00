import json
import os
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import psutil
import pytest
import report_schema

from reprokit.commands import check as checking
from reprokit.commands.minify import minify
from reprokit.diagnose.program import watching
from reprokit.minify.minification import Request
from reprokit.model.errors import CannotTest
from reprokit.model.options import Options
from reprokit.pool.pool import Pool
from reprokit.protocol.environment import MEMORY_LIMIT, PROGRAM, ROLE, case_env
from reprokit.protocol.jobs import RunAsMain
from reprokit.read.target import read_target
from reprokit.report.progress import Progress

ROOT = Path(__file__).parent.parent
GRAPHS = ROOT / "tests/graphs"
FAULTS = (Path(__file__).parent / "faults.py").read_text()

# With it, torch raises where it would warn. The suite is the same everywhere, and a test of that sets it itself.
os.environ.pop("CI", None)
CACHE = tempfile.TemporaryDirectory(prefix="extensions-")
os.environ["TORCH_EXTENSIONS_DIR"] = CACHE.name


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test that starts workers is slow, unless it is one of the few passes through each command."""
    for item in items:
        if "pool" in item.fixturenames and not item.get_closest_marker("smoke"):
            item.add_marker("slow")


class WarmPool(Pool):
    """Starts scripts in a fork that has torch already. Commands, and all under `new_python`, start as for users."""

    starts_warm = True

    def start_program(self, job, output):
        if job.confinement or not (self.starts_warm and "runner import main" in job.command[-1]):
            return super().start_program(job, output)
        warm = None if not self.fork_server(case_env()).has_gpu else False
        worker, _ = self.fork(case_env(), output, warm, {ROLE: PROGRAM, MEMORY_LIMIT: ""})
        environment = {**job.environment, "WARM_START_FOLDER": str(job.cwd)}
        del environment["PYTHONPATH"]
        worker.send(RunAsMain(Path(__file__).with_name("warm_start.py"), environment))
        worker._connection.recv()
        return worker, worker._connection.recv()[1]


@pytest.fixture
def new_python(pool, monkeypatch):
    monkeypatch.setattr(pool, "starts_warm", False)


@pytest.fixture(scope="session")
def pool():
    """One import of torch serves every test."""
    with WarmPool() as pool:
        yield pool


@pytest.fixture
def needs_cuda(pool):
    if not pool.fork_server(case_env()).has_gpu:
        pytest.skip("needs a CUDA device")


class User:
    """Somebody in an empty folder with a script. `faults` lies beside it, as a module of their own."""

    def __init__(self, pool, folder):
        self.pool, self.folder = pool, folder
        self.write(FAULTS, "faults.py")

    def shared(self, name):
        """A file that confined code can really write, since it lies in a compiler's cache."""
        (folder := Path(CACHE.name, self.folder.name)).mkdir(exist_ok=True)
        return folder / name

    def write(self, source, name="model.py"):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
        return name

    def script(self, source):
        return self.write("import torch\nimport faults\nfrom torch import nn\n" + textwrap.dedent(source))

    def check(self, source, **options):
        return self.check_file(self.script(source), **options)

    def check_file(self, spec, arguments=(), untestable=False, **options):
        """Raises CannotTest for status 125, as the API does, so that every test for no alarm demands status 0."""
        extras = {
            name: options.pop(name) for name in ("expect", "explain", "dump_graphs", "baseline") if name in options
        }
        report = checking.check(
            self.pool,
            read_target(spec, arguments, options.get("trust", False)),
            Options(**options),
            Progress(),
            checking.Extras(**extras),
        )
        report_schema.validate(report.as_json())
        if untestable:
            assert report.status == "cannot_test"
        elif report.status not in ("healthy", "diverges"):
            raise CannotTest(report.error, report)
        return report

    def minify(self, source, **options):
        report = self.minify_file(self.script(source), **options)
        assert report.error is None
        assert report.reduction.verified
        return report

    def minify_file(self, spec, folder="out", progress=None, **given):
        request = {
            name: given.pop(name)
            for name in ("reduce", "level", "time_limit", "resume", "force", "bisect", "workaround")
            if name in given
        }
        target = read_target(spec, trust=given.get("trust", False))
        report = minify(self.pool, target, Options(**given), Request(Path(folder), **request), progress or Progress())
        report_schema.validate(report.as_json())
        return report

    def start(self, *arguments, **popen):
        environment = {**os.environ, "PYTHONPATH": str(ROOT), **popen.pop("env", {})}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, *arguments], env=environment, **{**pipes, **popen})

    def python(self, *arguments, **popen):
        process = self.start(*arguments, **popen)
        stdout, stderr = process.communicate(timeout=400)
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def cli(self, *arguments, **popen):
        result = self.python("-m", "reprokit", *arguments, **popen)
        if "--json" in arguments and result.stdout:
            report_schema.validate(json.loads(result.stdout))
        return result


@pytest.fixture
def user(pool, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return User(pool, tmp_path)


def assert_gone(processes):
    deadline = time.monotonic() + 20
    while alive := list(filter(is_alive, processes)):
        assert time.monotonic() < deadline, alive
        time.sleep(0.1)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:  # it ended between the two questions
        return False


def ops_of(report):
    return [node.op for node in report.table.case.graph.all_nodes()]


def tensors_of(report):
    return list(report.table.case.tensors().values())


def statuses(report):
    return {outcome.stage: outcome.status for outcome in report.table.outcomes}


@pytest.fixture(autouse=True)
def scripts_that_never_end_are_not_waited_for(monkeypatch):
    monkeypatch.setattr(watching, "SECONDS_TO_FINISH", 3)
