import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from reprokit.commands.ci import targets_in

HEALTHY = "import torch\ntorch.compile(torch.sin, backend='eager')(torch.ones(2))"
MESSAGE = "<a> & `b` | [bold]c\\x1b\\x00"
RAISES = f"import torch\ndef mine(gm, inputs):\n    raise ValueError('{MESSAGE}')\ntorch.compile(torch.sin, backend=mine)(torch.ones(2))"


@pytest.mark.long
def test_several_targets_with_junit_and_a_summary(user):
    for name, source in {
        "a.py": HEALTHY,
        "b/repro.py": RAISES,
        "c.py": "import absent\nmodel, inputs = 1, []",
        "helper.py": "x = 1",
    }.items():
        user.write(source, f"repros/{name}")
    done = user.cli(
        "check", "repros", "missing.py", "--junit", "out/junit.xml", "--json", env={"GITHUB_STEP_SUMMARY": "summary"}
    )
    report = json.loads(done.stdout)
    assert (done.returncode, report["verdict"]["stage"]) == (1, "mine")
    suite = ElementTree.parse("out/junit.xml").getroot()[0]
    assert [(case.get("name"), [child.tag for child in case][:1]) for case in suite] == [
        *[("repros/a.py", ["system-out"]), ("repros/b/repro.py", ["failure"])],
        *[("repros/c.py", ["error"]), ("missing.py", ["error"])],
    ]
    assert "gradients were not tested" in suite[0][0].text
    assert "<a> & `b` | [bold]c" in suite[1][0].get("message")
    assert "`` ValueError: <a> & `b` \\| [bold]c ``" in Path("summary").read_text()
    assert user.cli("check", "repros/a.py", "missing.py", "--fake").returncode == 125


def test_a_folder_that_pytorch_wrote_is_one_target(user):
    user.write(HEALTHY, "debug/run/output_code.py")
    user.write("", "debug/run/fx_graph_runnable.py")
    assert targets_in("debug") == ["debug"]
    user.write("model.compile(fullgraph=True)", "debug/mine.py")
    user.write(HEALTHY, "debug/venv/lib/theirs.py")
    user.write("", "debug/venv/pyvenv.cfg")
    assert targets_in("debug") == ["debug/mine.py", "debug/run"]
