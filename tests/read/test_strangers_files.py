"""A generated file is data. Nothing in it runs unless the user says so."""

import io
import os
import pickle
import re
import shutil
import zipfile
from pathlib import Path

import pytest
from conftest import GRAPHS, ops_of, statuses

from reprokit.model.errors import CannotTest, Unreadable
from reprokit.protocol.environment import case_env
from reprokit.read.target import read_target
from reprokit.render import repro as render

RUNNABLE = (GRAPHS / "runnable_forward_env_preamble.py").read_text()
TANH = "torch.ops.aten.tanh.default(addmm)"
TOUCH = "__import__('pathlib').Path('ran').touch()"


class Payload:
    def __reduce__(self):
        return os.mkdir, (os.path.abspath("ran"),)


@pytest.fixture(autouse=True)
def nothing_ran(user):
    yield
    assert not (user.folder / "ran").exists()


@pytest.mark.parametrize(
    "call",
    [
        TOUCH,
        "torch.save(addmm, 'ran')",
        "torch.os.mkdir('ran')",
        "torch.hub.os.mkdir('ran')",
        "torch.from_file('ran', True, 4)",
        "torch.ops.aten.from_file.default('ran', True, 4)",
        "torch.ops.aten.save(addmm, 'ran')",
        "torch.ops.load_library('ran')",
        "torch.ops.aten.sin.default._op.__class__(addmm)",
        "torch.ops.higher_order.wrap(torch.ops.aten.from_file.default, 'ran', True, 4)",
        "torch.nn.functional.handle_torch_function(addmm)",
        "addmm.numpy().tofile('ran')",
        "addmm.__class__.__init__.__globals__",
        "addmm.__reduce_ex__(2)",
        "getattr(addmm, 'numpy')",
        "eval('1')",
        "(lambda: 1)()",
        "[x for x in addmm]",
        "f'{addmm}'",
    ],
)
@pytest.mark.smoke
def test_only_tensor_operators_are_called(user, call):
    with pytest.raises(Unreadable, match="line 32: "):
        user.check_file(user.write(RUNNABLE.replace(TANH, call)), fake=True)


def test_code_around_the_graph_is_not_run(user, monkeypatch):
    for name, _ in case_env():
        monkeypatch.delenv(name)
    text = f"{TOUCH}\ndef mine():\n    pass\n{RUNNABLE}\n{TOUCH}\n".replace("super().__init__()", f"self.a = {TOUCH}")
    report = user.check_file(user.write(text), fake=True)
    assert statuses(report)["fake"] == "ok"
    assert any("from line 2 on, which was not run" in note for note in report.notes)
    assert report.table.case.settings.env == ()


def test_config_cannot_name_programs_or_files(user):
    lines = [
        "torch._inductor.config.cpp.cxx = ('mkdir',)",
        "torch._inductor.config.profile_bandwidth_output = 'ran'",
        "torch._inductor.config.cpp.inject_relu_bug_TESTING_ONLY = 'a\"; b'",
        f"torch._inductor.config.max_autotune = {TOUCH}",
        f"torch._dynamo.config.load_config({pickle.dumps({'a': Payload(), 'specialize_int': True}, 2)!r})",
    ]
    report = user.check_file(user.write("\n".join([*lines, RUNNABLE])), fake=True)
    assert [line.text for line in report.table.case.setup] == ["torch._dynamo.config.specialize_int = True"]
    assert any("cpp.cxx" in note for note in report.notes)


def test_text_stays_text(user):
    attack = f'\\"); {TOUCH} # \\n{TOUCH}'
    user.write(
        f'def forward(self, run: "f32[2]", make_args: "f32[2]"):\n'
        f"    # File: [bold]```.py:1 in f, code: ''' {TOUCH}\n"
        f'    check = torch.ops.aten._assert_async.msg(run.sum() < 1e9, "{attack}")\n'
        f"    Repro = run.erf() + make_args\n"
        f"    return (Repro,)\n"
    )
    user.write("import faults\nbackend = faults.on_op('erf', faults.off_by_one)", "mine.py")
    report = user.minify_file("model.py", reduce=False, backend="mine:backend", stages=("faulty",))
    assert report.reduction.verified
    (message,) = re.findall(r'"(.*)"', render.runnable(report.table.case).body)
    assert message.split() == ["__import__", "pathlib", ".Path", "ran", ".touch"] * 2


def test_a_pickle_beside_the_file_needs_trust(user):
    shutil.copytree(GRAPHS / "after_dynamo_with_storages", "launcher")
    shutil.copytree(GRAPHS / "to_folder", "folder")
    for path in (*Path("launcher/checkpoints/storages").iterdir(), Path("folder/state_dict.pt")):
        path.write_bytes(pickle.dumps(Payload(), 2))
    for name, inputs in (("launcher/minifier_launcher.py", ()), ("folder", ("x=f32[2,4]",))):
        with pytest.raises(CannotTest, match=r"unpickling.*--trust"):
            user.check_file(name, fake=True, inputs=inputs)


@pytest.mark.parametrize(
    ("old", "new", "refusal"),
    [
        (b'"use_pickle": false', b'"use_pickle": true', r"unpickling.*--trust"),
        (b"torch.ops.aten.tanh.default", b"torch.os.mkdir", "not a tensor operator"),
        (b'{"as_int": 2}', b'{"as_expr": {"expr_str": "%s"}}' % TOUCH.encode(), "cannot be computed"),
    ],
)
def test_an_archive_is_neither_unpickled_nor_evaluated(user, old, new, refusal):
    original = zipfile.ZipFile(io.BytesIO((GRAPHS / "aoti_pt2/checkpoints/exported_program.pt2").read_bytes()))
    with zipfile.ZipFile("model.pt2", "w") as archive:
        for name in original.namelist():
            is_data = name.endswith(("weight_0", "model.pt"))
            data = pickle.dumps(Payload(), 2).ljust(48) if is_data else original.read(name).replace(old, new)
            archive.writestr(name, data)
    with pytest.raises(CannotTest, match=refusal):
        user.check_file("model.pt2", fake=True)


def test_trust_runs_what_cannot_be_read(user):
    user.write(RUNNABLE.replace(f"tanh = {TANH}", "tanh = [addmm.erf() for _ in range(1)][0]"))
    refused = user.cli("check", "model.py")
    assert refused.returncode == 125 and "--trust" in refused.stderr
    assert ops_of(user.check_file("model.py", trust=True, fake=True)) == ["permute", "addmm", "erf"]


def test_a_script_in_markdown_needs_trust(user):
    script = "import torch, faults\ntorch.compile(torch.erf, backend=faults.on_op('erf', faults.raises))(torch.ones(2))"
    user.write(
        f"Run:\n```sh\npython x.py\n```\nwith\n> ```python\n> {script}\n> ```\n".replace("\ntorch.c", "\n> torch.c"),
        "a.md",
    )
    with pytest.raises(CannotTest, match="--trust"):
        read_target("a.md")
    assert user.check_file("a.md", trust=True, stages=("faulty",)).verdict.label == "faulty/error"


def test_a_script_from_stdin_needs_trust(user):
    with Path(user.write(f"import torch\n{TOUCH}")).open() as script:
        refused = user.cli("check", "-", stdin=script)
    assert refused.returncode == 125 and "--trust" in refused.stderr


@pytest.mark.parametrize("mark", ["def load_args(reader):\n    pass", "run_repro(mod, load)", "minifier(mod, args)"])
def test_a_marked_file_never_falls_back_to_running(user, mark):
    with pytest.raises(Unreadable, match="line 2: "):
        read_target(user.write(f"{TOUCH}\n{mark}\n"))


@pytest.mark.parametrize(
    "text",
    [
        "def load_args():\n    pass",
        "def run_repro():\n    pass\nrun_repro()",
        f'LOG = """\n{(GRAPHS / "log_six_graphs.log").read_text()}\n"""',
        f"'''\n{(GRAPHS / 'readable_backward.py').read_text()}'''",
        "SEEN = 'W1225 03:58:57.820000 4533 torch/x.py:2835] a warning'",
        "def forward(x):\n    y = torch.ops.aten.sin.default(x);  x = None\n    return y\ntorch.compile(forward)",
        "class M(torch.nn.Module):\n    def forward(self, x):\n        return torch.ops.aten.sin(x)",
    ],
    ids=["load_args", "run_repro", "quoted log", "quoted graph", "quoted line", "pasted graph", "calls an op"],
)
def test_ordinary_scripts_are_not_taken_for_generated(user, text):
    assert not read_target(user.write(f"import torch\n{text}\n")).is_generated


@pytest.mark.parametrize(
    "text",
    [
        f"a = \"'''\"\n{RUNNABLE}\nb = \"'''\"",
        "class Repro(torch.nn.Module):\n    def forward(self, x):\n        return x\n"
        "args = [\n    ((2,), (1,), torch.float32, 'cpu'),\n]",
        "def forward(self, x):\n    # File: a.py:1, code: torch.compile(f)\n    y = x.sin();  x = None\n    return y",
    ],
    ids=["between quotes", "reformatted", "compile in a comment"],
)
def test_marks_are_seen_through_disguises(user, text):
    assert read_target(user.write(f"{TOUCH}\n{text}\n"), trust=True).graphs
