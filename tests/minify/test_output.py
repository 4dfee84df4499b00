"""The user's files in the output folder."""

import json
from pathlib import Path

import pytest

from reprokit.minify.output import open_output
from reprokit.model.errors import CannotTest

WRONG = "torch.compile(torch.erf, backend=faults.on_op('erf', faults.off_by_one))(x)"
WRITES = """
import os
os.makedirs("out", exist_ok={exist_ok})
torch.save(x := torch.ones(2), "out/inputs.pt")
open("out/report.json", "w").write("mine")
"""


def render(user, source, **request):
    user.script(source)
    return user.minify_file("model.py", stages=("faulty",), reduce=False, **request)


@pytest.mark.parametrize("force", [False, True])
def test_files_that_the_script_writes_there_are_kept(user, force):
    if force:
        user.write("earlier", "out/report.json")
    report = render(user, WRITES.format(exist_ok=force) + WRONG, force=force)
    assert Path("out/report.json").read_text() == "mine" and Path("out/inputs.pt").exists()
    assert (report.reduction.verified, report.repro) == (True, user.folder / "out/reprokit_out/repro.py")
    assert any("out/reprokit_out" in note for note in report.notes)


def test_force_keeps_a_file_that_the_target_reads(user):
    user.write("[1.0, 2.0]", "report.json")
    report = render(user, f"x = torch.tensor(eval(open('report.json').read()))\n{WRONG}", folder=".", force=True)
    assert (Path("report.json").read_text(), report.repro.parent.name) == ("[1.0, 2.0]", "reprokit_out")


def test_force_replaces_what_it_writes_and_removes_nothing(user):
    for name in ("repro.py", "report.json", "inputs.pt", "unverified_repro.py"):
        user.write("earlier", f"out/{name}")
    user.script(f"x = torch.ones(2)\n{WRONG}")
    user.write("earlier", "out/notes.txt")
    with pytest.raises(CannotTest, match=r"holds repro\.py, inputs\.pt, .*--force"):
        user.minify_file("model.py")
    with open_output(Path("out"), force=True) as output:
        output.write("report.json", "{}")
    assert json.loads(Path("out/report.json").read_text()) == {}
    assert {path.read_text() for path in Path("out").iterdir() if path.name != "report.json"} == {"earlier"}


def test_a_repro_without_data_leaves_the_users_inputs(user):
    user.write("mine", "out/inputs.pt")
    user.script(f"x = torch.ones(2)\n{WRONG}")
    report = user.minify_file("model.py", stages=("faulty",), force=True)
    assert "inputs.pt" not in report.reduction.text + Path("out/issue.md").read_text()
    assert Path("out/inputs.pt").read_text() == "mine" and any("left as they were" in note for note in report.notes)


def test_a_file_that_turns_up_later_is_not_written_over(user):
    with open_output(Path("out")) as output:
        output.write("repro.py", "first")
        output.write("repro.py", "second")
        Path("out/repro.py").write_text("edited")
        with pytest.raises(CannotTest, match="was not written by this run"):
            output.write("repro.py", "third")
    assert Path("out/repro.py").read_text() == "edited"
