"""Rows of a Jacobian are taken by vmap over the backward pass of a compiled function. (pytorch/pytorch#138422)"""

import torch

x = torch.arange(3.0, requires_grad=True)
y = torch.compile(lambda x: x.sin() * x)(x)
print(torch.vmap(lambda row: torch.autograd.grad(y, x, row))(torch.eye(3)))
