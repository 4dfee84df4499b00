"""Properties of the readers: what PyTorch prints reads back the same, however it was saved, and damage is refused."""

import html
import random
import re

import pytest
import torch
from conftest import GRAPHS
from torch._dynamo.repro.after_aot import generate_compiler_repro_string
from torch.fx.experimental.proxy_tensor import make_fx

from reprokit.capture.callables import normalised
from reprokit.capture.fx import ConvertedGraph
from reprokit.capture.printed.operators import vet
from reprokit.capture.printed.retrace import traceable, with_current_names
from reprokit.model.case import Case
from reprokit.model.errors import CannotTest
from reprokit.model.graph import Ref, map_leaves
from reprokit.model.options import Options
from reprokit.read import code, limits, symbols
from reprokit.read.bind import bind
from reprokit.read.documents import read_text
from reprokit.read.listing import BadLine, Spec
from reprokit.read.needs import needs_of
from reprokit.read.target import read_target
from reprokit.render.repro import runnable

TEXTS = {
    path.name: path.read_text()
    for path in sorted(GRAPHS.iterdir())
    if path.is_file() and path.name not in ("kernelbench_model.py", "script_module_compile.py")
}
STEPS = [
    lambda a, b, n: a + b * n,
    lambda a, b, n: torch.nn.functional.gelu(a, approximate="tanh"),
    lambda a, b, n: a.clamp(-float("inf"), n),
    lambda a, b, n: torch.where(a > n, b, float("nan")),
    lambda a, b, n: a.max(1, keepdim=True)[0] - b,
    lambda a, b, n: torch.cat([a, b], 0)[1:5],
    lambda a, b, n: a.double().t().contiguous().float(),
    lambda a, b, n: a + torch.full((4,), n, device="cpu"),
    lambda a, b, n: a[:, torch.arange(4).flip(0)],
    lambda a, b, n: torch.div(a, b, rounding_mode="floor"),
    lambda a, b, n: a.split([1, 3], 1)[0] * b,
    lambda a, b, n: (a * complex(n, -2)).abs(),
]


class Drawn(torch.nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.seed = seed

    def forward(self, x, y):
        chance, values = random.Random(self.seed), [x, y]
        for _ in range(chance.randint(1, 12)):
            number = chance.choice([-1.5, 2.0, 1e-05, 1e20])
            values.append(chance.choice(STEPS)(values[-1], chance.choice(values), number))
        return values[-1], chance.choice(values[2:])


def canonical(graph):
    """Without names, and without the unused results that some dialects leave out."""
    nodes = [normalised(node) for node in graph.nodes if node.op != "getitem" or node.name in graph.used]
    inputs = [name for name in graph.inputs if name in graph.used]
    numbers = {name: index for index, name in enumerate([*inputs, *(node.name for node in nodes)])}
    parts = [[(node.target, node.args, sorted(node.kwargs.items())) for node in nodes], graph.outputs]
    return repr(map_leaves(parts, lambda leaf: f"%{numbers[leaf.name]}" if isinstance(leaf, Ref) else leaf))


def as_log(text):
    prefix = "[rank3]:V0102 03:04:05.678000 99 torch/x.py:1] [0/0] [__aot_graphs] "
    return "".join(f"{prefix}{line}\nsome other output\n" for line in text.splitlines())


def only_listing(path):
    (found,) = read_target(str(path)).graphs
    return found.read()


@pytest.mark.parametrize("seed", range(12))
def test_a_random_graph_reads_back_from_every_dialect(tmp_path, seed):
    args = (torch.randn(4, 4), torch.randn(4, 4).t())
    module = make_fx(Drawn(seed), tracing_mode="fake")(*args)
    program = torch.export.export(Drawn(seed), args)
    readable = module.print_readable(False, include_stride=True, include_device=True)
    coloured = module.print_readable(False, include_stride=True, include_device=True, colored=True)
    described = [readable, coloured, as_log(readable), generate_compiler_repro_string(module, args)]
    printed = [(text, module) for text in (*described, str(module), str(module.graph))]
    for text, source in [*printed, (str(program), program.graph_module)]:
        (tmp_path / "graph").write_text(text)
        listing = only_listing(tmp_path / "graph")
        assert canonical(listing.graph) == canonical(ConvertedGraph(source, None, False).graph), text
        if text in described:
            layouts = [(spec.dtype, spec.shape, spec.stride, spec.device) for spec in listing.inputs.values()]
            assert layouts == [("float32", (4, 4), (4, 1), "cpu"), ("float32", (4, 4), (1, 4), "cpu")]
    torch.export.save(program, tmp_path / "saved.pt2")
    expected = canonical(ConvertedGraph(torch.export.load(tmp_path / "saved.pt2").graph_module, None, False).graph)
    assert canonical(only_listing(tmp_path / "saved.pt2").graph) == expected


def each_line(change):
    return lambda text: "".join(change(line) + "\n" for line in text.splitlines()).encode()


SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a bom": lambda text: text.encode("utf-16-be"),
    "tabs": each_line(lambda line: re.sub("^( {4})+", lambda spaces: "\t" * (len(spaces[0]) // 4), line)),
    "indented": each_line(lambda line: "      " + line),
    "flush left": each_line(str.lstrip),
    "quoted twice": each_line(lambda line: "> > " + line),
    "coloured": each_line(lambda line: f"\x1b[1;31m{line}\x1b[0m"),
    "from a web page": each_line(lambda line: line.replace("  ", "\xa0 ") + "  "),
    "from a CI service": each_line(lambda line: "2025-01-02T03:04:05.6789012Z " + line),
    "numbered": lambda text: "".join(f"{n:6}\t{line}\n" for n, line in enumerate(text.splitlines(), 1)).encode(),
    "in a diff": each_line(lambda line: "+" + line),
    "html": lambda text: f"<pre><code>{html.escape(text)}</code></pre>&lt;".encode(),
    "title": lambda text: f"It's the graph (from my run:\n{text}\nThanks!".encode(),
    "fenced": lambda text: f"See:\n~~~py\n{text}\n~~~\nand `with torch.no_grad():`.".encode(),
}


def contents(data):
    listings = [found.read() for found in read_text(data, "file").graphs]
    return [
        (canonical(listing.graph), [v for v in listing.inputs.values() if isinstance(v, Spec)], listing.stated)
        for listing in listings
    ]


@pytest.mark.parametrize("way", SAVED_AS)
def test_every_sample_reads_the_same_however_it_was_saved(way):
    for name, text in TEXTS.items():
        assert contents(SAVED_AS[way](text)) == contents(text.encode()) != [], name


def mangled(text, chance):
    for _ in range(chance.randint(1, 3)):
        at, lines = chance.randrange(len(text) + 1), text.splitlines(keepends=True) or [""]
        line = chance.randrange(len(lines))
        words = re.split(r"(\w+)", text)
        word = chance.randrange(len(words))
        junk = chance.choice(["(", ")", "]", '"', "'''", ",", "\n", "\\", "-", "*", ".", "\0", "=", ";", "%", "None"])
        text = chance.choice(
            [
                text[:at],
                text[at:],
                text[:at] + junk + text[at:],
                text[:at] + text[at + chance.randint(1, 12) :],
                "".join(lines[:line] + lines[line + 1 :]),
                "".join(lines[: line + 1] + lines[line:]),
                text.replace("\n", " ", chance.randint(1, 60)),
                *["".join([*words[:word], chance.choice([*words, "0", "-1", "[]"]), *words[word + 1 :]])] * 4,
            ]
        )
    return text


@pytest.mark.parametrize("name", TEXTS)
def test_mangled_text_is_read_or_refused_cleanly(tmp_path, name):
    chance, refused = random.Random(name), 0
    for _ in range(150):
        (tmp_path / "graph").write_text(mangled(TEXTS[name], chance))
        try:
            for found in read_target(str(tmp_path / "graph")).graphs:
                listing = found.read()
                listing.graph = with_current_names(listing)
                vet(listing)
                listing.graph, _ = traceable(listing, trust=False)
                values, _ = next(symbols.candidates(listing, Options()))
                case = bind(listing, Case(listing.graph, ()), values).case
                needs_of(case.graph, {name: tensor.shape for name, tensor in case.tensors().items()}, set())
                if all(isinstance(listing.inputs[name], Spec) for name in case.graph.inputs):
                    compile(runnable(case).body, "repro", "exec")
        except (CannotTest, BadLine):
            refused += 1
    assert refused > 10


def test_a_damaged_archive_is_refused_cleanly(tmp_path):
    data, chance = (GRAPHS / "aoti_pt2/checkpoints/exported_program.pt2").read_bytes(), random.Random(0)
    for _ in range(50):
        (tmp_path / "cut.pt2").write_bytes(data[: chance.randrange(4, len(data) - 200)])
        with pytest.raises(CannotTest, match=r"cut-off|no exported program"):
            read_target(str(tmp_path / "cut.pt2"))


HEAD = 'def forward(self, x: "f32[2]"):\n'


def doubling(depth):
    text = ""
    for level in range(depth):
        text += f"class g{level}(torch.nn.Module):\n{HEAD}"
        text += f"y = torch.ops.higher_order.cond(x, self.g{level + 1}, self.g{level + 1}, (x,))\nreturn y\n"
    return f"{text}class g{depth}(torch.nn.Module):\n{HEAD}return x\n"


@pytest.mark.parametrize(
    "text",
    [
        f"{HEAD}y = {'[' * 40}x{']' * 40}\nreturn y",
        f"{HEAD}y = {'(' * 10**5}x{')' * 10**5}\nreturn y",
        f"{HEAD}y = x{' + x' * 10**5}\nreturn y",
        f"{HEAD}y = {'-' * 10**5}x\nreturn y",
        f"%y : [num_users=1] = call_function[target=torch.sin](args = ({'[' * 10**5},), kwargs = {{}})\nreturn y",
        doubling(30),
        doubling(2000),
    ],
    ids=["lists", "brackets", "sum", "signs", "node text", "subgraphs that double", "subgraphs"],
)
def test_deep_nesting_is_refused(text):
    with pytest.raises(CannotTest, match=r"line \d+: .*(limit|nest)"):
        read_text(text.encode(), "file").graphs[0].read()


def test_size_limits(tmp_path, monkeypatch):
    with (tmp_path / "huge.log").open("wb") as file:
        file.truncate(limits.MAX_FILE_BYTES + 1)
    with pytest.raises(CannotTest, match="larger than the limit"):
        read_target(str(tmp_path / "huge.log"))
    monkeypatch.setattr(code, "MAX_NODES", 10)
    with pytest.raises(CannotTest, match="more nodes than the limit"):
        read_text((HEAD + "x = x + 1\n" * 11 + "return x").encode(), "file").graphs[0].read()


def test_annotations_of_2023_have_no_quotes():
    text = "def forward(self, n: Sym(s0), x: f32[s0, 4], y: i64[]):\n    z: f32[] = x.sum();  x = None\n    return [z]"
    inputs = read_text(text.encode(), "file").graphs[0].read().inputs
    assert [inputs["x"], inputs["y"]] == [Spec("float32", ("s0", 4)), Spec("int64", ())]


def test_settings_come_from_code_and_not_from_comments():
    text = (
        "```\ntorch._inductor.config.max_autotune = True  # needed\n```\nand\n```\n"
        f"{HEAD}    return x\nwith torch.autocast('cpu'), torch.no_grad():\n"
        "    torch.compile(forward, options={'a': 1})(x)  # works with backend='eager'\n```"
    )
    stated = read_text(text.encode(), "file").graphs[0].read().stated
    assert (stated.backend, stated.options, stated.grad_mode) == (None, {"a": 1}, "no_grad")
    assert (stated.autocast, stated.config) == ((("cpu", "bfloat16"),), {"torch._inductor.config.max_autotune": True})
