"""No text of a parsed file becomes code in what Dynamo and Inductor generate."""

import json
import random
import zipfile
from pathlib import Path

import pytest
from conftest import GRAPHS, statuses

from reprokit.model.errors import CannotTest, Unreadable

# Each leaves one kind of literal or comment, runs a payload, and opens the same kind again.
ESCAPES = [
    "''' + ({python} or '') + r'''",
    '""" + ({python} or "") + """',
    "' + ({python} or '') + '",
    '" + ({python} or "") + "',
    "{{{python}}}",
    "\n{python}\n",
    "\r{python}\r",
    "{python}",
    '"), 0)); {cpp}; (1 ? 0 : (throw std::runtime_error("',
    "*/ {cpp}; /*",
]
FILLERS = ["", "\\", "\\\n", "%", "#", "??/", " ", "\0", "\u2028", "\uff07"]

GRAPH = """
def forward(self, x: "f32[4]"):
    total = torch.ops.aten.sum.default(x)
    ok = torch.ops.aten.lt.Scalar(total, 1000.0)
    {line}
    y = torch.ops.aten.sin.default(x)
    return (y,)
"""
MESSAGES = [
    "a = torch.ops.aten._assert_async.msg(ok, {text!r})",
    "a = torch.ops.aten._assert_async.msg(ok, assert_msg={text!r})",
    "a = torch._assert_async(ok, {text!r})",
    "a = torch._assert(ok, {text!r})",
    "a = torch.ops.aten._assert_scalar.default(True, {text!r})",
    "# File: {line}.py:1 in f, code: {line}",
]
ELSEWHERE = [
    "m = {text!r} + ''; a = torch.ops.aten._assert_async.msg(ok, m)",
    "m = {form!r} % {codes}; a = torch.ops.aten._assert_async.msg(ok, m)",
    "m = max({text!r}, ''); a = torch.ops.aten._assert_async.msg(ok, m)",
    "m = {{{text!r}: 1}}; a = torch.ops.aten._assert_async.msg(ok, max(m))",
    "x = torch.ops.aten.gelu.default(x, approximate={text!r})",
    "x = torch.ops.aten.full.default([4], {text!r})",
]


@pytest.fixture
def canary(user):
    yield user.folder / "ran"
    assert not (user.folder / "ran").exists()


def hostile(seed, canary):
    """Every escape once over the seeds, each among random fillers."""
    chance = random.Random(seed)
    payloads = {"python": f"open({str(canary)!r}, 'w').close()", "cpp": f'fopen("{canary}", "w")'}
    return chance.choice(FILLERS) + ESCAPES[seed % len(ESCAPES)].format(**payloads) + chance.choice(FILLERS)


def graph_with(line, text):
    one_line = "".join(char for char in text if char.isprintable())
    return GRAPH.format(line=line.format(text=text, line=one_line, form="%c" * len(text), codes=tuple(map(ord, text))))


@pytest.mark.parametrize("seed", range(len(ESCAPES)))
def test_a_message_goes_through_inductor_as_text(user, canary, seed):
    lines = random.Random(seed).sample(MESSAGES[1:], 2)
    text = hostile(seed, canary)
    Path("graph.txt").write_text(graph_with("\n    ".join([MESSAGES[0], *lines]), text))
    assert statuses(user.check_file("graph.txt", stages=("inductor",)))["inductor"] == "ok"


@pytest.mark.parametrize("line", ELSEWHERE)
@pytest.mark.parametrize("seed", range(0, 30, 7))
def test_any_other_string_is_refused(user, canary, line, seed):
    Path("graph.txt").write_text(graph_with(line, hostile(seed, canary)))
    with pytest.raises(Unreadable, match=r"line 5: the string .* could end up in generated code"):
        user.check_file("graph.txt", stages=("inductor",))


def test_ordinary_strings_are_compiled(user):
    line = "x = torch.einsum('...i,i->...i', torch.ops.aten.gelu.default(x, approximate='tanh'), x)"
    Path("graph.txt").write_text(GRAPH.format(line=line))
    assert statuses(user.check_file("graph.txt", stages=("inductor",)))["inductor"] == "ok"


@pytest.mark.parametrize("seed", range(3))
def test_a_setting_holds_no_code(user, canary, seed):
    names = ["cpp.inject_relu_bug_TESTING_ONLY", "triton.descriptive_names", "cpp.descriptive_names", "cpu_backend"]
    text = hostile(seed * 4, canary)
    settings = "".join(f"torch._inductor.config.{name} = {text!r}\n" for name in names)
    Path("graph.txt").write_text(settings + GRAPH.format(line="x = x.relu()"))
    report = user.check_file("graph.txt", stages=("inductor",))
    assert (statuses(report)["inductor"], report.table.case.setup) == ("ok", ())


def archive_with(change):
    with (
        zipfile.ZipFile(GRAPHS / "aoti_pt2/checkpoints/exported_program.pt2") as original,
        zipfile.ZipFile("model.pt2", "w") as archive,
    ):
        for name in original.namelist():
            data = original.read(name)
            if name.endswith("models/model.json"):
                change((program := json.loads(data))["graph_module"])
                data = json.dumps(program)
            archive.writestr(name, data)
    return "model.pt2"


def add_input(module, argument):
    module["graph"]["inputs"].append(argument)
    module["signature"]["input_specs"].append({"constant_input": {"name": "extra", "value": argument}})


def test_an_archive_holds_no_code_in_its_keywords_and_inputs(user, canary):
    text = hostile(0, canary)
    keyword = {"name": text, "arg": {"as_int": 1}, "kind": 2}
    changes = {
        "the string": lambda module: module["graph"]["nodes"][0]["inputs"].append(keyword),
        "generated code": lambda module: add_input(module, {"as_string": text}),
        "an input is an operator": lambda module: add_input(module, {"as_operator": "load_library.__call__"}),
    }
    for refusal, change in changes.items():
        with pytest.raises(CannotTest, match=refusal):
            user.check_file(archive_with(change), stages=("inductor",))
