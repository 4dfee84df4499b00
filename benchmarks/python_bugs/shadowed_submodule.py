"""An adapter that shadows a registered submodule is not run. (pytorch/pytorch#197859)"""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.activation = nn.LayerNorm(4), nn.ReLU()

    def forward(self, x):
        return x + self.activation(self.norm(x))


block, x = Block(), torch.arange(4.0)
compiled = torch.compile(block)
with torch.no_grad():
    compiled(x)
    vars(block)["activation"] = nn.Tanh()
    print(compiled(x))
