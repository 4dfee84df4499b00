"""Real environments, built from a local index of small wheels that stand in for torch."""

import json
import os
import zipfile
from pathlib import Path

import pytest

from reprokit.commands.bisect.environments import version_key
from reprokit.commands.bisect.versions import VersionsRequest, bisect_versions
from reprokit.core.options import Options
from reprokit.core.progress import Progress
from reprokit.read.target import read_target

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


@pytest.fixture
def run(user, monkeypatch):
    Path("index/torch").mkdir(parents=True)
    for version, body in RELEASES.items():
        with zipfile.ZipFile(f"index/torch/torch-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr("torch/__init__.py", f"__version__ = {version!r}\ndef compile():\n    {body}\n")
            needs = "" if body else "Requires-Dist: absent-package\n"
            info = f"torch-{version}.dist-info"
            wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n{needs}")
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{info}/RECORD", "")
    Path("index/torch/index.html").write_text(
        "".join(f'<a href="{p.name}">{p.name}</a>' for p in Path("index/torch").iterdir())
    )
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", "/dev/null")
    user.write(REPRO, "repro.py")

    def run(progress=None, **request):
        request = VersionsRequest(index_url=(user.folder / "index").as_uri(), cache_dir=Path("cache"), **request)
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
