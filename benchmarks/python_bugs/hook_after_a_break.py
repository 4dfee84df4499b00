"""A hook on an activation misses the gradient from the ops before a graph break. (pytorch/pytorch#91468)"""

import torch


@torch.compile
def loss(x):
    hidden = x.sin()
    energy = hidden.square().sum()
    print("forward")
    hidden.register_hook(lambda gradient: gradient * 0.1)
    return energy


x = torch.arange(3.0, requires_grad=True)
loss(x).backward()
print(x.grad)
