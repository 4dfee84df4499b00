"""With PyTorch 2.13, an element of `shape_as_tensor` is an int when it is compiled for dynamic shapes."""

import torch


def one_more(x):
    return 1 + torch._shape_as_tensor(x)[0]


for name, function in (("eager", one_more), ("compiled", torch.compile(one_more, backend="eager", dynamic=True))):
    print(f"{name}: {function(torch.ones(6))!r}")
