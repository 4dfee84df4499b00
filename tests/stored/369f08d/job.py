import socket

import torch


@torch.library.custom_op("stored::halved", mutates_args=())
def halved(x: torch.Tensor) -> torch.Tensor:
    return x / 2


@halved.register_fake
def _(x):
    return torch.empty_like(x)


def off_by_one(gm, example_inputs):
    has_erf = any(node.target == "erf" for node in gm.graph.nodes)
    return lambda *args: [out + has_erf for out in gm(*args)]


@torch.compiler.disable
def total(x):
    return x.sum()


inner = torch.compile(lambda x: x.cos(), backend="eager")


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)
        self.link, self.mask, self.op = socket.socket(), torch.eye(2).to_sparse(), torch.ops.aten.sin.default

    def forward(self, x):
        return self.op(inner(halved(self.layer(x)))) * total(x)


x = torch.linspace(0, 1, 4)
with torch.no_grad():
    torch.compile(Model(), backend="eager")(x)
torch.export.export(torch.nn.Tanh(), (x,))
torch.compile(lambda x: x.exp().erf(), backend=off_by_one)(x)
