import json
import os

import pytest
from conftest import ops_of

from reprokit.commands import cost_baseline
from reprokit.commands.ci import check_targets
from reprokit.model.costs import Cost
from reprokit.model.errors import CannotTest
from reprokit.model.graph import Location
from reprokit.model.guards import FailedGuard
from reprokit.model.outcome import Kind
from reprokit.report.progress import Progress

BREAKS = """
def scale(x):
    return x * x.sum().item()

def halve(x):
    for _ in range(3):
        if x.max() > 0:
            x = x / 2
    return x

def f(x):
    return halve(scale(x.sin()).cos()).relu()

torch.compile(f, backend="eager")(torch.randn(4))
"""
WARM_UP = """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.step = nn.Linear(8, 8), 0

    def forward(self, x):
        self.step += 1
        return self.layer(x).relu() * self.step

torch._dynamo.config.recompile_limit = 4
model = torch.compile(Model(), backend="eager")
for _ in range(6):
    model(torch.randn(4, 8))
"""
WASTEFUL = """
KEPT = []

def wasteful(gm, inputs):
    def run(*args):
        if any(node.target is torch.erf for node in gm.graph.nodes):
            {}
        return gm(*args)
    return run

model = torch.compile(faults.Stack(2), backend=wasteful)
with torch.no_grad():
    for _ in range(10):
        model(torch.randn(4, 8))
"""


def listed(report):
    return [(cost["kind"], cost["code"], cost["count"]) for cost in report.as_json()["costs"]]


def test_each_break_is_listed_once_with_its_line_and_a_tested_remedy(user):
    report = user.check(BREAKS, costs=True)
    assert sorted(listed(report)) == [
        ("graph_break", "if x.max() > 0:", 2),
        ("graph_break", "return x * x.sum().item()", 2),
    ]
    branch, item = sorted(report.costs, key=lambda cost: cost.at.code)
    assert "Tested: `torch._dynamo.config.capture_scalar_outputs = True`" in item.hint and "from 2 to 1" in item.hint
    assert branch.hint.startswith("Not tried")
    assert not (report.fails or report.findings) and len(report.compile_times) == report.graphs


def test_a_recompilation_names_the_value_and_the_limit(user):
    report = user.check(WARM_UP, costs=True)
    assert listed(report) == [("recompile", "self.step += 1", 3)]
    assert "self.step changes, as from 0 to 1; the limit is reached" in report.costs[0].message
    assert "`self.step = torch.tensor(self.step)` before the call" in report.costs[0].hint
    assert "from 2 to 0" in report.costs[0].hint


def test_a_size_that_changes_gets_mark_dynamic(user):
    (cost,) = user.check(
        "f = torch.compile(lambda x: x.sin(), backend='eager')\nf(torch.ones(3)), f(torch.ones(5))", costs=True
    ).costs
    assert "the size of x in dimension 0 changes, as from 3 to 5" in cost.message
    assert "`torch._dynamo.mark_dynamic(x, 0)`" in cost.hint and "from 1 to 0" in cost.hint


def test_only_new_costs_fail_the_gate(user):
    baseline, junit = user.folder / "ci/costs.json", user.folder / "junit.xml"

    def gate(source, new_baseline=None, **options):
        def check(name):
            return user.check_file(name, fail_on=("graph_break",), **options)

        return check_targets((user.script(source),), check, junit, Progress(), new_baseline)

    assert not gate(BREAKS, baseline).fails
    moved = "# a comment\n\n" + BREAKS.replace("    return halve(", "    print(x)\n    return halve(")
    assert [cost.at.code for cost in gate(moved, baseline=baseline).failing_costs] == ["print(x)"]
    assert 'type="cost/graph_break"' in junit.read_text()


def test_a_plain_check_measures_nothing_and_tries_no_remedy(user):
    assert user.check(WASTEFUL.format("KEPT.append(torch.ones(2**21))")).costs == []
    (cost,) = user.check(WARM_UP).costs
    assert cost.count == 3 and cost.hint.startswith("Not tried: `self.step = torch.tensor(self.step)`")


def test_a_leak_is_found(user):
    costs = user.check(WASTEFUL.format("KEPT.append(torch.ones(2**21))"), costs=True).costs
    (cost,) = (cost for cost in costs if cost.kind != "slow")
    assert cost.kind == "memory" and "grows by 8.0 MB" in cost.message


def test_what_the_program_keeps_itself_is_no_cost(user):
    source = WASTEFUL.format("pass").replace("model(torch.randn(4, 8))", "KEPT.append(model(torch.randn(2**16, 8)))")
    report = user.check(
        source.replace("KEPT = []", "").replace("with torch.no", "KEPT = []\nwith torch.no"), fail_on=("memory",)
    )
    assert (report.costs, report.error) == ([], None)


@pytest.mark.parametrize(
    ("kind", "waste"), [("slow", "__import__('time').sleep(0.03)"), ("memory", "torch.ones(2**24).sum()")]
)
def test_a_measured_cost_is_reduced_at_its_size(user, kind, waste):
    report = user.minify(WASTEFUL.format(waste), reduce_for=kind)
    assert (report.verdict.label, ops_of(report), report.findings) == (f"cost/{kind}", ["erf"], [])
    assert "(4, 8)" in report.reduction.text


@pytest.mark.parametrize(
    ("kind", "source", "gone"), [("recompile", WARM_UP, "Linear"), ("graph_break", BREAKS, "relu")]
)
def test_a_counted_cost_is_reduced(user, kind, source, gone):
    report = user.minify(source, reduce_for=kind)
    assert report.verdict.label == f"cost/{kind}" and gone not in report.reduction.text


def test_without_such_a_cost_there_is_nothing_to_minify(user):
    report = user.minify_file(user.script(BREAKS), reduce_for="recompile")
    assert (report.verdict, report.error, report.reduction) == (None, None, None)


def test_the_programs_own_nan_is_a_note(user):
    report = user.check("torch.compile(lambda x: x.sqrt(), backend='eager')(-torch.ones(2))")
    assert not report.findings and any("--nan" in note for note in report.notes)


@pytest.mark.parametrize(
    ("reason", "words"),
    [
        ("0/1: self._modules['a'].mode == 'train'  # if self.mode:  # m.py:3 in f", "the value of self.a.mode changes"),
        (
            "0/0: tensor 'x' dtype mismatch. expected Float, actual Half",
            "the dtype of x changes, as from Float to Half",
        ),
        ("2/0: ___check_obj_id(G['act'], 1403), type=<class 'function'>", "the identity of act changes"),
        ("0/0: GLOBAL_STATE changed: grad_mode ", "torch's grad mode changes"),
    ],
)
def test_a_failed_guard_is_put_in_plain_words(reason, words):
    assert str(FailedGuard.parse(reason)) == words


def test_a_baseline_counts_equal_lines_and_further_recompilations(tmp_path):
    def cost(kind, line, count=1):
        return Cost(kind, "what", "", Location(os.fspath(tmp_path / "model.py"), line, "f(x)"), count)

    cost_baseline.write(path := tmp_path / "costs.json", [cost(Kind.GRAPH_BREAK, 1), cost(Kind.RECOMPILE, 2, 2)])
    assert json.loads(path.read_text())["costs"][0]["file"] == "model.py"
    now = [cost(Kind.GRAPH_BREAK, 5), cost(Kind.GRAPH_BREAK, 9), cost(Kind.RECOMPILE, 6, 3)]
    marked = cost_baseline.with_known_marked(now, cost_baseline.read(path), path)
    assert sorted((each.at.line, each.is_known) for each in marked) == [(5, True), (6, False), (9, False)]


def test_another_file_is_not_taken_for_a_baseline(tmp_path):
    (path := tmp_path / "package.json").write_text('{"name": "mine"}')
    with pytest.raises(CannotTest, match="not a baseline"):
        check_targets(("model.py",), None, None, Progress(), path)


def test_a_graph_that_cannot_be_measured_does_not_pass_the_gate(user):
    source = (
        "import numpy\ntorch.compile(lambda x: torch.from_numpy(numpy.sin(x.numpy())), backend='eager')(torch.ones(3))"
    )
    assert "was not measured" in user.check(source, fail_on=("slow",), untestable=True).error
