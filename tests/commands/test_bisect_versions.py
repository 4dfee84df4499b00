"""Real environments, built from a local index of small wheels that stand in for torch."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import libcst
import pytest
from conftest import ROOT

from reprokit.commands.bisect import environments
from reprokit.commands.bisect.environments import version_key
from reprokit.commands.bisect.versions import VersionsRequest, bisect_versions
from reprokit.model.options import Options
from reprokit.read.target import read_target
from reprokit.report.progress import Progress

REPRO = """# reprokit repro, format 1
# inductor/error with torch 2.10.0 on CPU
# KeyError: 'old wording'
import torch
compiled = torch.compile
try:
    compiled()
except Exception as error:
    if "old wording" in str(error):
        print("REPRODUCED: inductor/error")
    raise
"""
RELEASES = {
    "2.8.0": "pass",
    "2.9.0": "pass",
    "2.9.1": "raise KeyError('new wording')",
    "2.10.0": "raise RuntimeError('KeyError: old wording')",
    "2.11.0": None,  # it does not install
    "2.12.0": "raise ValueError('another bug')",
    "2.13.0": "pass",
}


def make_index(name, releases):
    Path(name, "torch").mkdir(parents=True)
    for version, body in releases.items():
        with zipfile.ZipFile(f"{name}/torch/torch-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr("torch/__init__.py", f"__version__ = {version!r}\ndef compile():\n    {body}\n")
            needs = "" if body else "Requires-Dist: absent-package\n"
            info = f"torch-{version}.dist-info"
            wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n{needs}")
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{info}/RECORD", "")
    Path(name, "torch/index.html").write_text(
        "".join(f'<a href="{p.name}">{p.name}</a>' for p in Path(name, "torch").iterdir())
    )
    return Path(name).absolute().as_uri()


def find_uv_bin():
    return pytest.importorskip("uv").find_uv_bin()


@pytest.fixture
def installer(request, monkeypatch):
    uv = find_uv_bin() if getattr(request, "param", "pip") == "uv" else None
    monkeypatch.setattr(environments, "find_uv", lambda: uv)
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", "/dev/null")
    monkeypatch.setenv("UV_NO_CACHE", "1")


@pytest.fixture
def run(user, installer):
    index = make_index("index", RELEASES)
    user.write(REPRO, "repro.py")

    def run(progress=None, **request):
        request = VersionsRequest(**{"index_url": index, "cache_dir": Path("cache"), **request})
        return bisect_versions(read_target("repro.py"), Options(), request, progress or Progress())

    return run


def test_versions_are_in_the_order_of_their_release():
    ordered = ["2.9.1+cpu", "2.10.0.dev20250101", "2.10.0a0+git1", "2.10.0rc2", "2.10", "2.10.1"]
    assert sorted(set(ordered), key=version_key) == ordered


@pytest.mark.smoke
def test_the_first_bad_release_and_the_fix(run, user):
    class Listener(Progress):
        said = ""

        def announce(self, text):
            self.said = text

    listener = Listener()
    report = run(listener, good="2.8.0", bad="2.10.0")
    assert (report.culprit, report.failure.exception) == ("2.9.1", "KeyError")
    assert "may download 4 release(s)" in listener.said
    fix = run(listener, good="2.13.0", bad="2.10.0", find_fix=True, test_all=True)
    assert (fix.range, fix.status) == (["2.11.0", "2.12.0", "2.13.0"], 3)
    assert "does not install" in fix.tested[1].detail and "ValueError" in fix.tested[2].detail
    assert "may download 3 release(s)" in listener.said
    assert run(good="2.8.0", bad="2.9.0").status == 1
    assert "no torch 2.7.0" in run(good="2.7.0", bad="2.9.0").error

    folders = [
        str(folder) for folder in Path("cache").glob("torch-*") if folder.name.startswith(("torch-2.9", "torch-2.10"))
    ]
    done = user.cli("bisect", "versions", "--python", *folders, "repro.py", "--all", "--json")
    result = json.loads(done.stdout)
    assert (done.returncode, result["culprit"]) == (0, "2.9.1")
    assert [(row["point"], row["result"]) for row in result["tested"]] == [
        ("2.9.0", "good"),
        ("2.9.1", "bad"),
        ("2.10.0", "bad"),
    ]


both_installers = pytest.mark.parametrize("installer", ["pip", "uv"], indirect=True)


@both_installers
def test_settings_that_would_choose_another_torch(run, user, monkeypatch):
    user.write("torch==2.8.0", "pin.txt")
    user.write("[global]\nquiet = 3\nconstraint = pin.txt\n[install]\ndry-run = true", "pip.conf")
    settings = dict.fromkeys(("PIP_CONSTRAINT", "UV_CONSTRAINT", "UV_OVERRIDE"), "pin.txt")
    settings |= {"PIP_QUIET": "3", "PIP_TARGET": "elsewhere", "PIP_CONFIG_FILE": "pip.conf"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    assert run(good="2.9.0", bad="2.9.1").culprit == "2.9.1"
    assert not Path("elsewhere").exists()


@both_installers
def test_uvs_indexes_are_listed_and_used(run, user, monkeypatch):
    monkeypatch.setenv("UV_DEFAULT_INDEX", make_index("main", {"2.8.0": "pass"}))
    monkeypatch.setenv("UV_INDEX", "mine=" + make_index("mine", {"2.8.5": "raise KeyError('old wording')"}))
    assert run(good="2.8.0", index_url=None).culprit == "2.8.5"


@pytest.mark.parametrize("installer", ["uv"], indirect=True)
def test_the_index_that_is_named_comes_before_uvs(run, monkeypatch):
    monkeypatch.setenv("UV_INDEX", make_index("other", {"2.9.1": "pass"}))
    assert run(good="2.9.0", bad="2.9.1").culprit == "2.9.1"
    assert "absent-package" in run(good="2.9.0", bad="2.11.0").error


@pytest.mark.parametrize("installer", ["uv"], indirect=True)
def test_an_environment_with_another_torch_is_not_tested(run, user, monkeypatch):
    user.write('override-dependencies = ["torch==2.10.0"]', "uv.toml")
    assert "imports torch 2.10.0" in run(good="2.8.0", bad="2.9.0").error
    Path("uv.toml").unlink()
    assert run(good="2.8.0", bad="2.9.0").status == 1
    user.write("__version__ = '2.12.0'", "hiding/torch.py")
    monkeypatch.setenv("PYTHONPATH", str(user.folder / "hiding"))
    assert "imports torch 2.12.0" in run(good="2.8.0", bad="2.9.0").error


def test_the_action_keeps_the_jobs_torch(user, installer, monkeypatch):
    """The job's torch is older than reprokit asks for, and the index has one that would do."""
    for name in ("action", "reprokit"):
        shutil.copytree(ROOT / name, f"source/{name}")
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "source")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "job"], check=True)
    (packages,) = Path("job").glob("lib/*/site-packages")
    for path in {*Path(sysconfig.get_path("purelib")).iterdir(), *Path(libcst.__file__).parents[1].glob("libcst*")}:
        if not re.match(r"torch|__editable__|reprokit", path.name):
            (packages / path.name).symlink_to(path)
    monkeypatch.setenv("PIP_INDEX_URL", make_index("index", RELEASES))
    monkeypatch.setenv("PIP_NO_BUILD_ISOLATION", "0")  # pip reads that as --no-build-isolation
    monkeypatch.setenv("PATH", f"{user.folder / 'job/bin'}:{os.environ['PATH']}")
    monkeypatch.delenv("PYTHONPATH", raising=False)

    def shell(command):
        return subprocess.run(command, shell=True, capture_output=True, text=True, check=False)

    refused = shell("bash source/action/install.sh")
    assert refused.returncode == 125 and "has no torch" in refused.stderr
    done = shell("python -m pip install torch==2.9.0 && bash source/action/install.sh")
    assert done.returncode == 0, done.stderr
    assert shell("python -c 'import torch, reprokit; print(torch.__version__)'").stdout == "2.9.0\n"


def test_looking_for_pip_leaves_setuptools_to_inductor(user):
    look = "from reprokit.commands.bisect.environments import Environments; Environments(None, None)._pip"
    done = user.python("-c", f"{look}; import setuptools")
    assert done.returncode == 0, done.stderr
