"""Each workaround is pasted into the script as it says, and the script must then be healthy."""

import re
from pathlib import Path

import pytest

MODEL = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(4, 4)

    @staticmethod
    def gate(h):
        return torch.{op}(h)

    def forward(self, x):
        return x + self.gate(self.proj(x))

model = nn.Sequential(Block(), Block())
torch.compile(model{arguments})(torch.randn(3, 4))
"""
FAULTY = ", backend=faults.on_op('erf', faults.off_by_one)"


def with_decorator(report):
    line = int(re.search(r"at model\.py:(\d+)", report.tested_workaround.use)[1])
    lines = Path("model.py").read_text().splitlines()
    lines.insert(line - 1, re.match(r"\s*", lines[line - 1])[0] + report.workaround)
    return "\n".join(lines)


def test_the_one_function_to_leave_uncompiled(user):
    report = user.minify(MODEL.format(op="erf", arguments=FAULTY), workaround=True)
    assert report.workaround == "@torch.compiler.disable" == report.as_json()["workaround"]
    assert "above `def gate`" in str(report).splitlines()[-1] and "recorded call" in report.as_json()["workaround_use"]
    assert user.check_file(user.write(with_decorator(report)), stages=("faulty",)).verdict is None


def test_a_function_that_helps_only_the_repro_is_not_offered(user):
    source = MODEL.format(op="erf", arguments=FAULTY).replace("x + self", "x.erf() + self")
    report = user.minify(source.replace("nn.Sequential(Block(), Block())", "Block()"), workaround=True)
    assert report.workaround == "torch.compile(..., backend='aot_eager_decomp_partition')"


def test_a_function_of_a_package(user):
    user.write("import torch\ndef gate(h):\n    return torch.erf(h)", "site-packages/gates.py")
    source = f"import gates\ntorch.compile(lambda x: gates.gate(x.sin()).cos(){FAULTY})(torch.ones(3))"
    done = user.cli(
        "minify",
        user.script(source),
        "--stage",
        "faulty",
        env={"PYTHONPATH": f"{user.folder / 'site-packages'}:{Path(__file__).parents[2]}"},
    )
    assert "Workaround: import gates; gates.gate = torch.compiler.disable(gates.gate)\n" in done.stdout, done.stdout


@pytest.mark.long
def test_a_setting_of_the_users_is_undone(user):
    fault = "import torch._inductor.config\ntorch._inductor.config.cpp.inject_relu_bug_TESTING_ONLY = 'accuracy'\n"
    model = MODEL.format(op="relu", arguments="")
    report = user.minify(fault + model, workaround=True)
    assert report.workaround == "torch._inductor.config.cpp.inject_relu_bug_TESTING_ONLY = None"
    assert user.check(fault + report.workaround + model, stages=("inductor",)).verdict is None


def test_fullgraph(user):
    source = "def f(x):\n    print('step')\n    return x + 1\ntorch.compile(f, backend='eager', fullgraph=True)(torch.ones(2))"
    assert user.minify(source, workaround=True).workaround == "torch.compile(..., fullgraph=False)"


def test_a_failure_in_eager_has_none(user):
    report = user.minify("torch.compile(lambda x: x @ x, backend='eager')(torch.ones(2, 3))", workaround=True)
    assert report.workaround is None and not any("workaround" in note for note in report.notes)
