"""The torch-free handling of cases and tensors, checked against torch."""

import json
import random

import pytest
import torch

from reprokit.model.case import Case, Settings, Statement
from reprokit.model.elements import elements, rearranged, shortest, similar_strides
from reprokit.model.graph import Build, Code, Device, Graph, Location, Node, Ref
from reprokit.model.outcome import gist, marker
from reprokit.model.tensors import Filled, Literal, Tensor, itemsize
from reprokit.protocol import codec
from reprokit.protocol.store import Store
from reprokit.recorder.values.snapshot import Snapshots, StoredData
from reprokit.render import repro as render
from reprokit.render.text import code_block, comment, public, table_cell

DTYPES = [
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.float64,
    torch.int8,
    torch.int64,
    torch.bool,
    torch.complex64,
]


def made_again(tensors, store):
    names = tuple(f"x{index}" for index in range(len(tensors)))
    case = Case(Graph(names, (), ()), ()).with_calls([tuple(tensors)])
    namespace = {"DATA": StoredData(store)}
    exec(render.runnable(case).body, namespace)
    return namespace["make_args"]()


def random_view(rng):
    tensor = (torch.randn([rng.randint(2, 5) for _ in range(rng.randint(1, 4))]) * 9).to(rng.choice(DTYPES))
    tensor = tensor.permute(rng.sample(range(tensor.dim()), tensor.dim()))
    tensor = tensor[tuple(slice(rng.randint(0, 1), None, rng.randint(1, 2)) for _ in tensor.shape)]
    return tensor.expand(3, *tensor.shape) if rng.random() < 0.3 else tensor


@pytest.mark.parametrize("seed", range(40))
def test_recorded_tensors_come_back_and_shrink_like_slices(seed, tmp_path):
    rng, store = random.Random(seed), Store(tmp_path)
    view = random_view(rng)
    recorded = Snapshots(store).take(view)
    (again,) = made_again([recorded], store)
    assert torch.equal(again, view)
    assert (again.stride(), again.storage_offset()) == (view.stride(), view.storage_offset())
    assert itemsize(recorded.dtype) == view.element_size()
    assert elements(recorded, store) == view.flatten().tolist()

    shape = tuple(rng.randint(1, size) for size in view.shape)
    start = [old - new for old, new in zip(view.shape, shape, strict=True)]
    (smaller,) = made_again([rearranged(recorded, store, shape, similar_strides(recorded, shape), 0, start)], store)
    assert torch.equal(smaller, view[tuple(slice(first, None) for first in start)])


def test_sharing_and_duplicates_come_back(tmp_path):
    store, base = Store(tmp_path), torch.arange(10.0)
    snapshots, left, right = Snapshots(store), base[:6], base[4:]
    snapshots.expect([left, right])
    first, second, third, other = made_again([snapshots.take(t) for t in (left, right, left, base.clone())], store)
    first.zero_()
    assert third is first
    assert second.tolist() == [0, 0, 6, 7, 8, 9]
    assert other.sum() == 45


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_short_numbers_are_the_same_numbers(dtype):
    values = (torch.randn(300, generator=torch.Generator().manual_seed(0)) * 100).to(getattr(torch, dtype))
    assert torch.equal(torch.tensor([shortest(value, dtype) for value in values.tolist()], dtype=values.dtype), values)
    assert shortest(torch.tensor(1.4, dtype=values.dtype).item(), dtype) == 1.4


def test_cases_survive_json():
    inner = Graph(("a",), (Node("b", ".sin", (Ref("a"),)),), [Ref("b")])
    arguments = (
        Ref("x"),
        (slice(1, None), Code("...")),
        [-0.0, float("nan"), 2j, True],
        inner,
        Build("f", (1,), {"k": {1: "s"}}),
    )
    graph = Graph(("x",), (Node("y", "torch.op", arguments, {"device": Device("cuda")}),), (Ref("y"),))
    tensor = Tensor((2,), (1,), "float32", "cpu", Literal((float("inf"), -0.0)), planted=(((0,), 1),))
    case = Case(
        graph,
        ((tensor,),),
        Settings(options={"a": 1}, autocast=(("cpu", "bfloat16"),)),
        (Statement("a = 1", "config"),),
    )
    assert codec.decode(json.loads(json.dumps(codec.encode(case)))).digest == case.digest


def test_digests_tell_apart_what_equality_does_not():
    cases = [
        Case(Graph(("x",), (), ()), ((Tensor((), (), "float32", "cpu", Filled(v)),),)) for v in (0.0, -0.0, 0, False)
    ]
    assert len({case.digest for case in cases}) == 4


def test_a_gist_survives_shrinking_but_tells_errors_apart():
    assert gist("buf12 has size (4, 16, s27) in /tmp/a/b.py") == gist("buf0 has size (1,) in /home/x/c.py")
    assert gist("cannot lower tanh_7 of l_self_weight_") == gist("cannot lower tanh of l_x_")
    assert gist("buf0 has no size") != gist("buf0 has no stride")
    assert marker("Expected 4 dimensions for the weight of buf3") == "dimensions for the weight of"


def test_foreign_text_stays_text(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2hunter2")
    assert comment("a\nimport os\r\x00") == "# a import os"
    assert table_cell("a | `b`\n<c>") == "`` a \\| `b` <c> ``"
    assert code_block("```\nx").startswith("````\n")
    assert public('File "/home/ann/work/model.py": hunter2hunter2, 1/2') == 'File "model.py": [redacted $MY_TOKEN], 1/2'


@pytest.mark.parametrize("name", ["WANDB_KEY", "BASIC_AUTH", "AWS_ACCESS_KEY_ID", "db_password", "API_TOKENS"])
def test_the_value_of_a_secret_variable_is_redacted(monkeypatch, name):
    monkeypatch.setenv(name, "hunter2hunter2")
    assert public("refused: hunter2hunter2") == f"refused: [redacted ${name}]"


@pytest.mark.parametrize(("name", "value"), [("TOKENIZER", "gpt2"), ("MAX_TOKENS", "32768")])
def test_a_tokenizer_and_a_number_of_tokens_are_not_redacted(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert public(f"wrong for {value}") == f"wrong for {value}"


def test_a_frame_without_source_does_not_take_the_next_frame_for_its_code():
    stack = '  File "<string>", line 3, in run\n  File "model.py", line 7, in forward\n    y = x + 1\n'
    assert Location.all_in(stack) == [Location("<string>", 3, ""), Location("model.py", 7, "y = x + 1")]
