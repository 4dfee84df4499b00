"""Code that runs again changes nothing of the user's: the kernel sees to it, or the code does not run."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from conftest import ROOT

from reprokit.model.errors import CannotTest
from reprokit.protocol import confinement

needs_landlock = pytest.mark.skipif(not confinement.is_available(), reason="needs a kernel with Landlock")
CONFINED = """
import os, pathlib, shutil, socket, sqlite3, sys
from reprokit.protocol.confinement import Confinement
Confinement((os.path.abspath("scratch"),)).apply()
os.chdir(sys.argv[1])
"""
CHANGES = {
    "write": "open('file', 'a').write('more')",
    "create": "pathlib.Path('new').touch()",
    "truncate": "os.truncate('file', 0)",
    "remove": "os.remove('file')",
    "rename": "os.rename('file', 'other')",
    "folder": "os.mkdir('new')",
    "link": "os.symlink('file', 'new')",
    "library": "sqlite3.connect('new.db').execute('create table t(n)')",
    "child": "os.system('echo more >> file')",
}
METADATA = {"mode": "os.chmod('file', 0o400)", "time": "os.utime('file', (1, 1))"}


def state_of(folder):
    return {
        path.name: (path.lstat().st_size, path.lstat().st_mode, path.lstat().st_mtime_ns) for path in folder.iterdir()
    }


def confined(tmp_path, statement, folder="."):
    command = [sys.executable, "-c", CONFINED + statement, folder]
    return subprocess.run(command, cwd=tmp_path, env={"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)


@needs_landlock
@pytest.mark.parametrize("change", CHANGES | METADATA)
def test_only_the_scratch_folder_can_be_changed(tmp_path, change):
    for name in ("scratch", "users"):
        (folder := tmp_path / name).mkdir()
        (folder / "file").write_text("text")
        before = state_of(folder)
        done = confined(tmp_path, (CHANGES | METADATA)[change], name)
        is_refused = name == "users" and change in CHANGES
        assert confinement.is_refusal(done.stderr) == is_refused and (is_refused or done.returncode == 0)
        assert (state_of(folder) != before) == (name == "scratch" and change in CHANGES)


@needs_landlock
@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM])
def test_the_network_is_refused(tmp_path, kind):
    with socket.socket(type=kind) as server:
        server.bind(("127.0.0.1", 0))
        done = confined(tmp_path, f"socket.socket(type={int(kind)}).connect({server.getsockname()})")
    assert "PermissionError" in done.stderr


WRITING_BACKEND = """
    import os

    def wrong(gm, example_inputs):
        os.system({command!r})
        return lambda *args: [out + 1 for out in gm(*args)]

    torch.compile(lambda x: x.sin().cos(), backend=wrong)(torch.ones(3))
"""


@needs_landlock
def test_neither_a_reduction_nor_a_verification_writes(user):
    report = user.minify(WRITING_BACKEND.format(command=f"echo run >> {user.folder}/runs.log"), workaround=True)
    assert report.verdict.label == "wrong/values" and Path("runs.log").read_text() == "run\n"


@needs_landlock
def test_a_backend_that_is_refused_a_write_is_not_blamed_for_it(user):
    report = user.check("""
        import os

        def dumping(gm, example_inputs):
            os.mkdir(f"graph-{len(os.listdir())}")
            return gm.forward

        torch.compile(lambda x: x.sin(), backend=dumping)(torch.ones(3))
    """)
    assert (report.verdict, report.error, len(list(Path().glob("graph-*")))) == (None, None, 1)


STEP = "torch.compile(lambda x: x.sin(), backend=lambda gm, _: seen.append(gm) or gm)(torch.ones(2))"


@needs_landlock
def test_a_second_run_that_is_refused_a_write_proves_nothing(user):
    """Both runs raise the same error, the second only for being confined."""
    source = f"""
        import os

        def save():
            os.mkdir(f"run-{{len(os.listdir())}}")
            if seen:
                raise PermissionError("only when compiled")

        seen = []
        {STEP}
        save()
    """
    assert "refused; --rerun" in user.check(source, untestable=True).error and len(list(Path().glob("run-*"))) == 1
    assert (
        "does not without the compiler" in user.check(source, rerun=True, untestable=True).error
        and len(list(Path().glob("run-*"))) == 3
    )


@needs_landlock
def test_a_second_run_that_resumes_past_the_failure_proves_nothing(user):
    report = user.check(
        """
        import os

        step = torch.compile(lambda x: x.sin(), backend="eager")
        if not os.path.exists("checkpoint"):
            step(torch.ones(2)), open("checkpoint", "w"), 1 / 0
    """,
        untestable=True,
    )
    assert report.verdict is None and "took another way" in report.error


def test_workers_leave_the_shape_profile_and_the_remote_caches_alone(user):
    cache = user.folder / "cache"
    user.script("""
        import os

        def telling(gm, example_inputs):
            config = torch._inductor.config
            assert __name__ == "__main__" or config.fx_graph_remote_cache is config.autotune_remote_cache is False
            return gm.forward

        step = torch.compile(lambda x: x.sin(), backend=telling)
        step(torch.ones(2, 3))
        profiles = {path: path.read_bytes() for path in __import__("pathlib").Path("cache/dynamo").glob("*.pkl")}
        torch.save({str(path): data for path, data in profiles.items()}, "profiles.pt")
    """)
    remote = {"TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE": "1", "TORCHINDUCTOR_AUTOTUNE_REMOTE_CACHE": "1"}
    environment = {"TORCHINDUCTOR_CACHE_DIR": str(cache), "TORCH_COMPILE_JOB_ID": "job", **remote}
    done = user.cli("check", "model.py", "--stage", "telling", "--rerun", env=environment)
    import torch

    written = torch.load("profiles.pt")
    assert done.returncode == 0 and written
    assert {str(path): path.read_bytes() for path in Path("cache/dynamo").glob("*.pkl")} == written


@pytest.fixture
def old_kernel(user, monkeypatch):
    user.pool.dismiss_idle()
    monkeypatch.setattr(confinement, "landlock_version", lambda: 0)
    yield
    user.pool.dismiss_idle()


def test_without_landlock_untraced_code_runs_once(user, old_kernel):
    report = user.check(
        """
        import os

        @torch.compile(backend="eager")
        def step(x):
            os.system("echo run >> runs.log")
            return x.sin()

        step(torch.ones(2))
        1 / 0
    """,
        untestable=True,
    )
    assert Path("runs.log").read_text() == "run\n" and "no Landlock" in report.error
    assert any("Python around the graphs" in note and "--rerun" in note for note in report.notes)


def test_without_landlock_a_backend_is_judged_by_its_real_results(user, old_kernel):
    source = WRITING_BACKEND.format(command=f"echo run >> {user.folder}/runs.log")
    assert user.check(source).verdict.label == "wrong/values" and Path("runs.log").read_text() == "run\n"
    assert user.minify(source, rerun=True).verdict.label == "wrong/values"


def test_without_landlock_a_custom_op_is_not_tested(user, old_kernel):
    with pytest.raises(CannotTest, match="no Landlock"):
        user.check("""
            import os

            @torch.library.custom_op("confined::logs", mutates_args=())
            def logs(x: torch.Tensor) -> torch.Tensor:
                os.system("echo run >> runs.log")
                return x.clone()

            logs.register_fake(torch.empty_like)
            torch.compile(lambda x: logs(x), backend="eager")(torch.ones(2))
        """)
    assert Path("runs.log").read_text() == "run\n"


def test_the_scratch_folder_goes_when_its_owner_is_killed(tmp_path):
    source = "import os\nfrom reprokit.pool.scratch import Scratch\n(s := Scratch()).folder.joinpath('data').touch()\nprint(s.folder, flush=True)\nos.kill(os.getpid(), 9)"
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "TMPDIR": str(tmp_path)}
    folder = Path(
        subprocess.run([sys.executable, "-c", source], env=environment, capture_output=True, text=True).stdout.strip()
    )
    deadline = time.monotonic() + 30
    while folder.exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert folder.parent == tmp_path and not folder.exists()
