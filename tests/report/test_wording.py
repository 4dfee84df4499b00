"""The answer names tensors, ops and patterns as the user and PyTorch do, and says why something did not run."""

import ast
import json
import re
import signal
from pathlib import Path

import pytest
import report_schema
import torch._inductor.config
from conftest import ROOT

from reprokit.compat.compilation import applied_patterns
from reprokit.model.collectives import is_about_a_peer
from reprokit.model.guards import FailedGuard
from reprokit.pool.client import death_as_divergence
from reprokit.pool.process import Died
from reprokit.render.layout import with_short_lines

TRAINING = """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.ModuleDict({"proj": nn.Linear(4, 4, bias=False)})])

    def forward(self, x):
        return self.blocks[0]["proj"](x).erf()
"""


def test_a_tensor_goes_by_its_name_in_the_model(user):
    backend = "faults.on_op('erf', lambda y, x: y + (x - x.detach()))"
    report = user.check(f"{TRAINING}\ntorch.compile(Model(), backend={backend})(torch.randn(2, 4)).sum().backward()")
    assert report.verdict.message.startswith("blocks.0.proj.weight.grad: ") and "args[" not in repr(report)
    assert all(stage["message"] for stage in report.as_json()["stages"] if stage["status"] == "skipped")


def test_a_graph_that_is_passed_over_for_an_earlier_fault_says_so(user):
    # With more jobs it is compared before the first is known to fail.
    report = user.minify("""
        torch.compile(lambda x: x.erf(), backend=faults.on_op("erf", faults.off_by_one))(torch.ones(2))
        torch.compile(lambda x: x.cos(), backend="eager")(torch.ones(2))
    """, jobs=1)  # fmt: skip
    assert [entry.reason for entry in report.sites[1].checks if entry.check == "outputs"] == ["after_finding"]


def test_minify_mentions_the_failure_that_it_did_not_reduce(user):
    report = user.minify(f"""{TRAINING}
model = torch.compile(Model(), backend=faults.on_op("erf", faults.off_by_one))
with torch.no_grad():
    model(torch.randn(2, 4))
model(torch.randn(2, 4)).sum().backward()
""")
    assert report.where.startswith("call 1") and any(re.match("call 2.* fails too", note) for note in report.notes)
    assert (report.verdict.op, report.verdict.source.code) == ("erf", 'return self.blocks[0]["proj"](x).erf()')
    assert all(stage["message"] for stage in report.as_json()["stages"] if stage["status"] == "skipped")


def test_a_pattern_goes_by_its_name(user):
    report = user.minify("""
        from torch._inductor import pattern_matcher as pm

        patterns = pm.PatternMatcherPass()

        @pm.register_graph_pattern(pm.CallFunction(torch.ops.aten.erf.default, pm.CallFunction(torch.ops.aten.mul.Tensor, pm.Arg(), 2)), pass_dict=patterns)
        def drop_the_factor(match, x):
            match.replace_by_example(lambda x: x.erf(), [x])

        torch._inductor.config.post_grad_custom_post_pass = patterns.apply

        def f(x):
            doubled = x.sin() * 2
            return doubled.erf().cos()

        torch.compile(f)(torch.randn(8))
    """)
    assert report.blame.name == "drop_the_factor"
    assert report.as_json()["source"][0]["op"] == report.verdict.op == "erf"
    assert "drop_the_factor" in Path("out/issue.md").read_text().partition("\n")[0]


@pytest.mark.slow
@pytest.mark.parametrize("dropout", [lambda x: x, lambda x: torch.dropout(x, 0.1, False)], ids=["plain", "dropout"])
def test_one_of_torchs_patterns_has_its_place(dropout):
    matched = []
    with applied_patterns(lambda name, place, nodes: matched.append((name, place))):
        attend = torch.compile(lambda q, k, v: dropout((q @ k.transpose(-2, -1) / 4.0).softmax(-1)) @ v)
        with torch._inductor.config.patch(fx_graph_cache=False), torch.no_grad():
            attend(*torch.randn(3, 2, 2, 8, 16).clone().unbind())
    name, place = next(each for each in matched if "_sfdp_pattern" in each[0])
    file, line = place.split(":")
    assert name.startswith("fuse_attention: ") and not any("wrapper" in each for each, _ in matched)
    assert name.split()[1] in (Path(torch.__file__).parent.parent / file).read_text().splitlines()[int(line) - 1]


def test_the_python_around_dropout_is_tested(user):
    report = user.check("""
        model = torch.compile(nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Tanh()))
        for _ in range(4):
            model(torch.randn(8, 4)).sum().backward()
    """)
    state = next(entry for entry in report.sites[0].checks if entry.check == "python_state")
    assert (state.result, state.calls) == ("passed", 4)


def test_a_skipped_function_is_the_worst_cost_and_evaluation_is_normal(user):
    report = user.check("""
        layer = nn.Dropout()

        def looping(x):
            for _ in range(3):
                x = x.sin()
                print(end="")
            return x

        step = torch.compile(lambda x: layer(x), backend="eager")
        step(torch.ones(3))
        layer.eval()
        step(torch.ones(3))
        torch.compile(looping, backend="eager")(torch.ones(3))
    """)
    skipped, evaluation = report.as_json()["costs"]
    assert skipped["message"].startswith("Dynamo compiles none of looping") and not skipped["normal"]
    assert evaluation["normal"] and "which is normal" in evaluation["message"] and not evaluation["hint"]


def test_a_guard_on_global_state_is_put_in_words():
    assert str(FailedGuard.parse("0/0: GLOBAL_STATE changed: autocast ")) == "torch's autocast changes"


@pytest.mark.parametrize("prefix", ["[E102 06:49:01.123456789 Logging.cpp:7] ", "F0102 06:49:01.12 4242 x.cc:7] "])
def test_a_crash_has_no_time_stamp(prefix):
    found = death_as_divergence("inductor", Died(-signal.SIGABRT, None), f"more\n{prefix}Check failed")
    assert found.message == "the process died of SIGABRT: Check failed"


def test_the_header_of_a_crash_says_how_it_ends(user):
    report = user.minify(
        "torch.compile(lambda x: x.erf(), backend=faults.on_op('erf', faults.segfaults))(torch.ones(2))"
    )
    assert report.reduction.text.splitlines()[1].startswith("# Ends with SIGSEGV")


def test_long_lines_are_broken_and_mean_the_same():
    source = f"def f():\n    return [{[x / 7 for x in range(64)]}, f'{{(1, 2)}}', 'a, b'], 3  # c, d\n"
    short = with_short_lines(source)
    assert max(map(len, short.splitlines())) < 130 and ast.dump(ast.parse(short)) == ast.dump(ast.parse(source))


@pytest.mark.parametrize(
    ("error", "is_a_peers"),
    [
        ("RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:4", True),
        ("DistBackendError: NCCL error: remote process exited or there was a network error", True),
        ("ConnectionResetError: [Errno 104] Connection reset by peer", False),
        ("DistBackendError: NCCL error in: NCCLUtils.cpp:77, invalid usage", False),
    ],
)
def test_only_a_lost_rank_excuses_an_error(error, is_a_peers):
    assert is_about_a_peer(error) == is_a_peers


def test_the_shipped_schema_is_that_of_the_types():
    assert json.loads(report_schema.SHIPPED.read_text()) == report_schema.from_the_types(), "run `make schema`"


def test_the_skill_names_only_options_that_exist():
    skill, cli = ((ROOT / "reprokit" / name).read_text() for name in ("SKILL.md", "cli.py"))
    assert skill.startswith("---\nname: reprokit\ndescription: ")
    assert [option for option in re.findall(r"--[a-z][a-z-]+", skill) if f'"{option}' not in cli] == []
