"""Train a stack of equal layers with large activations. By default each has 34 MB."""

import os

import torch
from torch import nn

STEPS, LAYERS, ROWS = (int(os.environ.get(*each)) for each in (("STEPS", 2), ("LAYERS", 24), ("ROWS", 32768)))
WIDTH = 256


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + nn.functional.gelu(self.linear(self.norm(x)))


model = torch.compile(nn.Sequential(*(Layer() for _ in range(LAYERS))))
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
for _ in range(STEPS):
    model(torch.randn(ROWS, WIDTH)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
