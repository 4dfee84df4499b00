"""What earlier releases wrote still opens. The files in tests/stored are never edited or written again."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from conftest import ROOT, ops_of

from reprokit.commands.sweep.run import SweepRequest, sweep
from reprokit.minify import state
from reprokit.minify.output import Output
from reprokit.model.options import Options
from reprokit.pool.client import Client
from reprokit.protocol.store import key_of
from reprokit.report.progress import Progress

WRITTEN_WITH = "2.13.0+cpu"
# Format 1 names a sweep's journal after the hash of this, and of the torch version.
SWEEP_OPTIONS = {
    **dict.fromkeys(["backend", "device", "dynamic", "backward", "rtol", "atol", "jobs", "timeout", "memory_limit"]),
    **dict.fromkeys(["match", "repeat", "max_calls", "predicate", "graph", "default_symbol"]),
    **{name: [] for name in ("stages", "imports", "symbols", "inputs")},
    **{"fake": True, "seed": 0, "fallback_kernels": True, "nan": False, "trust": False},
}


@pytest.fixture(autouse=True)
def stored(user):
    for release in ("format_1", "369f08d"):
        shutil.copytree(ROOT / "tests/stored" / release, user.folder, dirs_exist_ok=True)
    yield
    user.pool.dismiss_idle()  # they have imported the stored ops


@pytest.fixture
def torch_version(user):
    return Client.set_up(user.pool, user.folder, Options()).machine.torch


@pytest.mark.smoke
def test_a_repro_and_its_report(user):
    report = user.check_file("done/repro.py", expect=Path("done/report.json"), stages=("off_by_one",))
    assert (report.verdict.label, report.error) == ("off_by_one/values", None)
    assert json.loads(Path("done/report.json").read_text())["verdict"].keys() <= report.as_json()["verdict"].keys()


def test_a_repro_keeps_its_predicate(user):
    assert user.check_file("done/predicate_repro.py").verdict.stage == "predicate"


def test_resume_state(user, torch_version):
    folder = Path("unfinished/.reprokit")
    (folder / "start.json").write_text((folder / "start.json").read_text().replace(WRITTEN_WITH, torch_version))
    answered = [json.loads(line)[0] for line in (folder / "answers.jsonl").read_text().splitlines() if line]
    asked = []
    with pytest.MonkeyPatch.context() as patch:
        get = state.Journal.get
        patch.setattr(state.Journal, "get", lambda journal, key: asked.append(key) or get(journal, key))
        report = user.minify_file("model.py", folder="unfinished", resume=True, stages=("off_by_one",), jobs=1)
    assert (ops_of(report), report.reduction.verified, report.reduction.before["ops"]) == (["erf"], True, 3)
    assert answered and set(answered) <= set(asked)
    assert not Path("unfinished/inputs.pt").exists()


def test_resume_state_whose_error_has_no_site(user, monkeypatch):
    """The first release pinned an error by its gist alone."""
    script = user.script("""
        def backend(gm, inputs):
            assert not any(node.target == "erf" for node in gm.graph.nodes), "failed with error code 3"
            return gm

        torch.compile(lambda x: x.sin().erf().cos(), backend=backend)(torch.randn(2))
    """)
    with monkeypatch.context() as patch:
        patch.setattr(Output, "discard_state", lambda output: None)
        patch.setattr(Output, "start_state", lambda output: None)
        user.minify_file(script, reduce=False, stages=("backend",))
    start = Path("out/.reprokit/start.json")
    without_sites = json.loads(start.read_text(), object_hook=lambda held: {k: held[k] for k in held if k != "site"})
    start.write_text(json.dumps({**without_sites, "format": 1}))
    report = user.minify_file(script, resume=True, stages=("backend",))
    assert (ops_of(report), report.reduction.verified) == (["erf"], True) and "code 3" in report.verdict.site


@pytest.mark.smoke
def test_a_sweep_baseline(user):
    request = SweepRequest(ops="ops:OPS", baseline=Path("baseline.json"))
    report = sweep(user.pool, Options(fake=True), request, Progress())
    assert ([group.operators for group in report.groups], report.new) == ([["stored.twice"]], [])


@pytest.mark.smoke
def test_a_sweep_journal(user, torch_version):
    def folder(version):
        identity = {**SWEEP_OPTIONS, "what": [[], "ops:OPS", [], [1, 1], None, version]}
        return Path("sweep", f".sweep-{key_of(json.dumps(identity, sort_keys=True).encode())}")

    folder(WRITTEN_WITH).rename(folder(torch_version))
    request = SweepRequest(ops="ops:OPS", output=Path("sweep"), resume=True)
    report = sweep(user.pool, Options(fake=True), request, Progress())
    assert "1 operator(s) are taken from the interrupted sweep" in report.notes
    assert [group.example.divergence.label for group in report.groups] == ["fake/metadata"]


def test_a_recording(user, torch_version):
    """Its snapshots hold a socket, a sparse tensor, operators, compiled and disabled functions, and an export."""
    report = user.check_file("recording", trust=True)
    assert (report.verdict.label, report.where, report.calls) == ("off_by_one/values", "call 3, at job.py:43", 3)
    if (torch_version, sys.version_info[:2]) == (WRITTEN_WITH, (3, 11)):
        assert (report.notes, report.coverage.compared) == ([], 3)
    else:
        assert f"it was recorded with torch {WRITTEN_WITH} on Python 3.11" in report.notes


@pytest.mark.smoke
def test_a_costs_baseline(user):
    report = user.check_file("breaks.py", baseline=Path("costs.json"), fail_on=("graph_break",))
    assert [(cost.kind, cost.is_known) for cost in report.costs] == [("graph_break", True)]
    assert (report.fails, report.error) == (False, None)
