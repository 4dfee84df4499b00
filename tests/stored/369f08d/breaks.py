import torch


@torch.compile(backend="eager")
def step(x):
    x = x.sin()
    torch._dynamo.graph_break()
    return x.cos()


step(torch.ones(2))
