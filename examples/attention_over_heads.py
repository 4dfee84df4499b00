"""A small model that gives wrong numbers under torch.compile in PyTorch 2.13 (pytorch/pytorch#196468).

Its router takes a softmax over heads. Inductor mistakes that for attention, and normalises over keys.
"""

import torch
from torch import nn

WIDTH, HEADS = 48, 3


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, h):
        return h + self.down(nn.functional.silu(self.up(self.norm(h))))


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, h):
        q, k, v = self.qkv(h).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4).contiguous()
        scores = q @ k.transpose(-2, -1) / 4.0
        routed = scores.softmax(1) @ v
        return h + routed.transpose(1, 2).flatten(2)


model = nn.Sequential(nn.Embedding(100, WIDTH), *(Block() for _ in range(4)), Router(), *(Block() for _ in range(4)))
with torch.no_grad():
    print(torch.compile(model)(torch.randint(100, (2, 16))).shape)
