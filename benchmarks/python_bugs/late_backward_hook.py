"""A hook that clips gradients is added after the first step, and never runs. (pytorch/pytorch#115750)"""

import torch
from torch import nn

torch.manual_seed(0)
layer = nn.Linear(3, 3)


@torch.compile
def score(x):
    return layer(x).tanh().sum()


for _ in range(2):
    x = torch.ones(3, requires_grad=True)
    score(x).backward()
    print(x.grad)
    layer.register_full_backward_hook(lambda module, into, out: (into[0].clamp(-0.01, 0.01),))
