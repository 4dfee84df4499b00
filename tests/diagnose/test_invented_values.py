"""Values that a file lacks are valid, varied, and keep eager finite."""

import pytest
import torch
from conftest import ROOT

from reprokit.commands.check import client_for
from reprokit.diagnose.assemble import assemble
from reprokit.model.options import Options
from reprokit.read.target import read_target
from reprokit.recorder.values.snapshot import StoredData
from reprokit.render.repro import runnable


@pytest.fixture
def invent(user):
    def invent(inputs, *lines):
        if lines:
            body = "".join(f"    {line.replace('aten.', 'torch.ops.aten.')}\n" for line in lines)
            user.write(f"def forward(self, {inputs}):\n{body}    return (y,)\n")
        target = read_target("model.py" if lines else inputs)
        client = client_for(user.pool, target, Options(), user.pool.scratch / user.folder.name)
        case = assemble(client, target, target.graphs[0].read()).case
        names = {"DATA": StoredData(client.store)}
        exec(runnable(case).body, names)
        return names["make_args"](), names["run"](names["Repro"]())[0]

    return invent


def test_bag_indices_and_offsets(invent):
    (indices, _, offsets, tokens), _ = invent(str(ROOT / "tests/graphs/readable_embedding_bag.py"))
    assert offsets.tolist() == [0, 2, 4]
    assert all(0 <= values.min() < values.max() < 10 for values in (indices, tokens))


def test_indices_are_bounded_by_shapes_inside_the_graph(invent):
    (_, ids), _ = invent(
        'x: "f32[12, 50]", ids: "i64[40, 9]"', "w = x.view(300, 2)", "i = ids.t() + 2", "y = aten.embedding(w, i)"
    )
    assert ids.min() >= 0 and 250 < ids.max() < 298


def test_writes_go_to_distinct_places(invent):
    (_, index, _), _ = invent('x: "f32[5, 30]", i: "i64[5, 20]", v: "f32[5, 20]"', "y = aten.scatter.src(x, 1, i, v)")
    assert all(len(set(row)) == 20 for row in index.tolist())


@pytest.mark.parametrize("size", [2, 100])
def test_masks_are_mixed(invent, size):
    masks, _ = invent(f'm: "b8[{size}]", attention_mask: "i64[{size}]"', "y = m * attention_mask")
    assert all(set(mask.int().tolist()) == {0, 1} for mask in masks)


@pytest.mark.parametrize(
    ("inputs", "lines"),
    [
        ('v: "f32[64]"', ["a = v + 1e-05", "y = aten.rsqrt(a)"]),
        ('x: "f32[64]", d: "i64[64]"', ["y = x.acos() + 5 // d"]),
        ('x: "f32[2, 9, 9]"', ["y = torch.linalg.cholesky(x)"]),
        ('x: "f16[64, 64]", w: "f16[64, 64]"', ["y = x", *["y = y @ w"] * 12]),
        ('x: "f32[4, 7]", t: "i64[4]"', ["y = torch.nn.functional.cross_entropy(x, t)"]),
    ],
)
def test_eager_stays_finite(invent, inputs, lines):
    args, output = invent(inputs, *lines)
    assert output.isfinite().all() and output.any()
    assert len(torch.unique(args[0])) > 8


@pytest.mark.parametrize(
    ("inputs", "lines", "count"),
    [
        ('m: "b8[8, 6]", x: "f32[8, 6, 4]", v: "f32[s3, 4]"', ["y = aten.index_put.default(x, [m], v)"], 4),
        ('m: "b8[40]", x: "f32[40]", v: "f32[7]"', ["n = ~m", "y = x[n] + v"], 33),
        (
            'm: "b8[900]", k: "b8[30]", u: "f32[11]", v: "f32[5]"',
            ["a = m.nonzero()[:, 0] + u", "y = k.nonzero()[:, 0] + v + a.sum()"],
            11,
        ),
        (
            'm: "i64[2, 20]", x: "f32[2, 20, 3]", v: "f32[2, 3, 3]"',
            ["e = m == 99", "w = v.view(-1, 3)", "y = x[e] + w"],
            6,
        ),
    ],
    ids=["written", "negated", "two masks", "image tokens"],
)
def test_a_size_that_is_the_count_of_a_mask(invent, inputs, lines, count):
    (mask, *_), _ = invent(inputs, *lines)
    assert (mask if mask.dtype == torch.bool else mask == 99).sum() == count
