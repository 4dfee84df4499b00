"""What older releases printed, graphs that are printed twice, and files that are no exported program."""

import zipfile

import pytest
import torch
from conftest import GRAPHS

from reprokit.model.errors import CannotTest
from reprokit.read.documents import read_text
from reprokit.read.listing import Spec, Symbolic
from reprokit.read.target import read_target

GRAPH = """TRACED GRAPH
 ===== __compiled_fn_0 =====
 <eval_with_key>.0 class GraphModule(torch.nn.Module):
    def forward(self, s0 : torch.SymInt, L_x_ : torch.Tensor, L_ids_ : torch.Tensor, L_keep_ : torch.Tensor):
        l_x_ = L_x_
        l_ids_ = L_ids_
        l_keep_ = L_keep_
        rows = l_x_[l_ids_];  l_x_ = l_ids_ = None
        where = torch.where(l_keep_, rows, s0);  l_keep_ = rows = None
        return (where,)
"""
SIZES = """TRACED GRAPH TENSOR SIZES
===== __compiled_fn_0 =====
l_x_: (s0, 3)
l_x_ (concrete): (8, 3)
l_ids_: (5,)
l_keep_: ()
rows: (5, 3)
"""


def logged(text):
    prefix = "[2023-11-02 10:00:00,301] [0/0] torch._dynamo.output_graph.__graph_code: [DEBUG] "
    return "".join(prefix + line for line in text.splitlines(keepends=True))


def graphs_in(text):
    return read_text(text.encode(), "log").graphs


@pytest.mark.parametrize("saved", [logged, str])
def test_the_table_of_sizes(saved):
    (found,) = graphs_in(saved(GRAPH + SIZES))
    listing = found.read()
    tensors = [Spec("float32", ("s0", 3)), Spec("int64", (5,)), Spec("bool", ())]
    assert list(listing.inputs.values()) == [Symbolic("s0"), *tensors]
    assert listing.stated.symbols == {"s0": 8}


def test_guessed_dtypes_are_said_and_never_blamed(user):
    report = user.check_file(user.write(logged(GRAPH + SIZES), "a.log"), fake=True)
    assert report.verdict is None and "dtypes (int64" in report.notes[0]
    user.write(logged(GRAPH.replace("rows, s0", "rows << 1, s0") + SIZES), "b.log")
    with pytest.raises(CannotTest, match="gives no dtypes"):
        user.check_file("b.log", fake=True)
    assert user.check_file("b.log", fake=True, inputs=("L_x_=i32[8,3]",)).verdict is None


def test_a_graph_that_is_printed_twice_is_listed_once():
    again = (GRAPH + SIZES).replace("fn_0", "fn_1")
    assert [found.line for found in graphs_in(logged(GRAPH + SIZES + again))] == [3]
    assert len(graphs_in(logged(GRAPH + SIZES + again.replace("(8, 3)", "(9, 3)")))) == 2
    log = (GRAPHS / "log_six_graphs.log").read_text()
    assert [found.line for found in graphs_in(log + log)] == [found.line for found in graphs_in(log)]


def test_a_graph_is_listed_once_whatever_its_comments_and_line_breaks():
    """A trace has each of AOTAutograd's graphs in this way, and again as Inductor gets it."""
    described = """ ===== Forward graph 0 =====
class GraphModule(torch.nn.Module):
    def forward(
        self,
        x: "f32[4]",  # PlainAOTInput(idx=0)
    ):
        # File: model.py:2 in f, code: return x.sin()
        sin: "f32[4]" = torch.ops.aten.sin.default(x)
        return (
            sin,  # PlainAOTOutput(idx=0)
            x,  # SavedForBackwardsAOTOutput(idx=0)
        )
"""
    plain = """ ===== BEFORE POST GRAD =====
class GraphModule(torch.nn.Module):
    def forward(self, x: "f32[4]"):
        sin: "f32[4]" = torch.ops.aten.sin.default(x)
        return (sin, x)
"""
    assert [found.title for found in graphs_in(logged(described + plain))] == ["Forward graph 0"]
    assert len(graphs_in(logged(described + plain.replace("(sin, x)", "(x, sin)")))) == 2


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_accuracy_backends(backend):
    footer = f'minifier(mod, args, module_fails=partial(isolate_fails, compiler_name="{backend}_accuracy"))\n'
    (found,) = graphs_in((GRAPHS / "readable_bare_forward.py").read_text() + footer)
    assert (found.read().stated.backend, found.read().stated.training) == (backend, False)


SAVED = GRAPHS / "aoti_pt2/checkpoints/exported_program.pt2"


def zipped(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def edited(path, *changes):
    with zipfile.ZipFile(SAVED) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    for old, new in changes:
        members = {name: data.replace(old, new) for name, data in members.items()}
    zipped(path, members)


UNKNOWN = (b'"as_tensor"', b'"as_novelty"')
CAUSES = {
    "it is empty": lambda path: path.touch(),
    "Git LFS": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
    "web page": lambda path: path.write_text("\n<!DOCTYPE html>"),
    "cut-off": lambda path: path.write_bytes(SAVED.read_bytes()[:999]),
    "bytes are damaged": lambda path: path.write_bytes(SAVED.read_bytes().replace(b"graph_module", b"graph_modulx")),
    "from torch.save": lambda path: torch.save(torch.ones(1), path),
    "it is a pickle. ": lambda path: torch.save(torch.ones(1), path, _use_new_zipfile_serialization=False),
    "TorchScript": lambda path: zipped(path, {"m/data.pkl": "", "m/constants.pkl": ""}),
    "AOTInductor compiled": lambda path: zipped(path, {"m/data/aotinductor/model/a.so": ""}),
    "file inside": lambda path: zipped(path, {"model.pt2": SAVED.read_bytes()}),
    "holds no exported program": lambda path: zipped(path, {"notes.txt": ""}),
    "a newer torch": lambda path: edited(path, UNKNOWN, (b'"major": 8', b'"major": 99')),
    "part that reprokit cannot read": lambda path: edited(path, UNKNOWN),
}


@pytest.mark.parametrize("cause", CAUSES)
def test_why_an_archive_cannot_be_read(tmp_path, cause):
    CAUSES[cause](tmp_path / "model.pt2")
    with pytest.raises(CannotTest) as refusal:
        read_target(str(tmp_path / "model.pt2")).graphs[0].read()
    assert [other for other in CAUSES if other in str(refusal.value)] == [cause]
