"""The user's names in a repro, and the bug report beside it."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from reprokit.minify.documents import GITHUB_LIMIT, issue
from reprokit.model.graph import plain_name
from reprokit.render.text import public

MODEL = """
class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.scale = nn.Linear(4, 4), nn.Parameter(torch.ones(4))

    def forward(self, hidden, position_bias):
        scores = hidden.sin()
        return torch.addcmul(self.q_proj(hidden), scores, self.scale).lerp(position_bias, 0.5)

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.ModuleDict({"self_attn": Attention()}) for _ in range(1))

    def forward(self, x, position_bias):
        return self.layers[0]["self_attn"](x, position_bias)

torch.compile(Model(), backend=faults.on_op("addcmul", faults.raises))(torch.randn(2, 4), torch.randn(2, 4))
"""


@pytest.mark.parametrize(
    ("dynamos", "plain"),
    [
        ("l_self_modules_layers_modules_6_modules_self_attn_modules_q_proj_parameters_weight_", "q_proj_weight"),
        ("l_self_modules_layers_modules_6_parameters_bias_", "layers_6_bias"),
        ("l_fn_modules_0_buffers_running_mean_", "layer_0_running_mean"),
        ("l_self_parameters_scale_", "scale"),
        ("l_attention_mask_", "attention_mask"),
    ],
)
def test_inputs_are_named_as_in_the_model(dynamos, plain):
    assert plain_name(dynamos) == plain


def test_the_repro_and_the_report(user):
    report = user.minify(MODEL, stages=("faulty",))
    assert "def forward(self, self_attn_scale, q_proj_out, scores):" in report.reduction.text
    assert re.search(
        r"addcmul\(q_proj_out, scores, self_attn_scale\)  # in layers\.0\.self_attn\n", report.reduction.text
    )

    text = Path("out/issue.md").read_text()
    title, description, logs, versions = re.split(r"(?m)^### (?:🐛 Describe the bug|Error logs|Versions)\n", text)
    assert title.strip() == "# `[faulty]` `addcmul` raises RuntimeError"
    assert report.reduction.text in description and "Does not matter" in description
    quoted = re.findall(r'File "repro.py", line (\d+), in .*\n +(.*)', logs)
    assert quoted and all(report.reduction.text.splitlines()[int(line) - 1].strip() == code for line, code in quoted)
    assert "Traceback (most recent call last)" in logs and 'File "torch/_dynamo/eval_frame.py"' in logs
    assert "PyTorch version: " in versions and "Versions of relevant libraries" in versions
    assert f"{Path.home()}/" not in text and str(user.folder) not in text

    whole = report.reduction
    for long, kept in ((["output", "environment"], True), (["text"], False)):
        report.reduction = replace(
            whole, **{name: "\N{GRINNING FACE}\n" * 50_000 + getattr(whole, name) for name in long}
        )
        text = issue(report, has_data=False)
        assert len(text.replace("\n", "\r\n").encode("utf-16-le")) // 2 < GITHUB_LIMIT
        assert (whole.text in text, "Attach `repro.py`" in text) == (kept, not kept)
        assert "planted fault" in text.partition("### Error logs")[2]


def test_a_child_of_a_sequential_is_called_a_layer(user):
    script = """
        class Clip(nn.Module):
            def forward(self, x):
                return x.relu()

        model = nn.Sequential(nn.Tanh(), Clip())
        torch.compile(model, backend=faults.on_op("relu", faults.raises))(torch.ones(2))
    """
    report = user.minify(script, stages=("faulty",))
    assert "  # in layer 1\n" in report.reduction.text and "(relu in layer 1)" in str(report)
    assert report.as_json()["source"][0]["module"] == "1"


def test_an_op_of_a_module_that_all_layers_share_is_placed_by_its_layer(user):
    library = """
        import torch

        class Rotate(torch.nn.Module):
            def forward(self, x):
                return x.erf()

        rotate = Rotate()

        class Layer(torch.nn.Module):
            def forward(self, x):
                return rotate(x.sin())
    """
    user.write(library, "library.py")
    script = """
        import library

        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = nn.ModuleList([library.Layer()])

            def forward(self, x):
                return library.rotate(self.layers[0](x))

        torch.compile(Model(), backend=faults.on_op("sin", faults.raises))(torch.ones(2))
    """
    nodes = user.check(script, stages=("faulty",)).table.case.graph.nodes
    assert [node.location.module for node in nodes] == ["layers.0", "layers.0", "library.rotate"]


def test_a_home_folder_is_left_out_wherever_it_stands(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ann lee")
    text = "HOME=/home/ann lee, '/home/ann lee/.venv/lib/site-packages/torch/fx/graph.py', file:///home/ann lee/a.py"
    assert "ann" not in public(text) and "'torch/fx/graph.py'" in public(text)
