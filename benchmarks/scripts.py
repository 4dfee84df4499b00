"""User scripts with a real PyTorch bug inside a transformer. They compare nothing and name no failure."""

from dataclasses import dataclass

TEMPLATE = """\
import torch
from torch import nn

torch.manual_seed(0)
torch.set_default_device("{device}")
WIDTH, HEADS = {width}, 4


def odd_part({parameters}):
    {body}


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, h):
        q, k, v = self.qkv(self.first(h)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        h = h + self.out(attended.transpose(1, 2).flatten(2))
        return h + self.down(nn.functional.gelu(self.up(self.second(h))))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(100, WIDTH), nn.Linear(WIDTH, 100)
        self.early, self.late = (nn.Sequential(*(Layer() for _ in range({layers} // 2))) for _ in range(2))
        self.register_buffer("mix", torch.linspace(0.5, 3.0, WIDTH))

    def forward(self, tokens, *extra):
        h = self.early(self.embed(tokens))
        side = odd_part(*extra).float().nan_to_num(5.0, 9.0, -9.0).asinh().flatten()
        return self.head(self.late(h + (side[:, None] * self.mix).sin().mean(0)))


model, tokens, extra = Model(), torch.randint(100, (2, {tokens})), [{inputs}]
torch.set_default_device(None)
with torch.no_grad():
    torch.compile(model, dynamic={dynamic})(tokens, *extra)
"""


@dataclass(frozen=True)
class Bug:
    parameters: str
    body: str
    inputs: str
    wrong_values: bool  # else it raises
    device: str = "cpu"
    dynamic: bool | None = None

    def script(self, layers: int = 4, width: int = 64, tokens: int = 16) -> str:
        return TEMPLATE.format(**vars(self), layers=layers, width=width, tokens=tokens)


# The CPU bugs show with torch 2.13, the CUDA one with 2.11. The numbers are those of PyTorch's tracker.
BUGS = {
    "index_put_softmax": Bug(  # 188228
        "x",
        "i, bias = torch.arange(16), torch.full((16, 16), -50.0)\n"
        "    bias[i[None], i[:, None]] = 1.0\n"
        "    return (x + bias).softmax(-1)",
        "torch.randn(16, 16)",
        wrong_values=False,
    ),
    "negative_zero": Bug(  # 189799
        "x", "return (x + torch.zeros_like(x)).reciprocal()", "torch.tensor([2.0, -0.0, 0.5, -4.0])", wrong_values=True
    ),
    "symbolic_bool": Bug(  # 197810
        "x", "return x * float(x.size(1) % 3 == 1)", "torch.randn(2, 7)", wrong_values=False, dynamic=True
    ),
    "softmax_over_heads": Bug(  # 196468
        "q, k, v",
        "return (q @ k.transpose(-2, -1) / 3.0).softmax(1) @ v",
        "torch.randn(2, 3, 5, 8), torch.randn(2, 3, 6, 8), torch.randn(2, 3, 6, 8)",
        wrong_values=True,
    ),
    "uint8_abs": Bug(  # 187018
        "x",
        "y = x.abs().neg()\n    return torch.cat([y, y]).sum()",
        "torch.tensor([130, 7, 250], dtype=torch.uint8)",
        wrong_values=True,
    ),
    "split_scan": Bug(  # 180221
        "x, bias", "return (x + bias).cumsum(1)", "torch.randn(1, 160, 64), torch.randn(64)", False, device="cuda"
    ),
}
