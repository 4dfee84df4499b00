"""Faults inside Inductor that are smaller than the rounding of a deep bfloat16 model, and such a model."""

import torch
from torch import nn
from torch._inductor import lowering
from torch._inductor.virtualized import ops

aten = torch.ops.aten


def scaling(target, factor=1.01, when=lambda value: True):
    """A pass that scales the result of an op."""

    def scale(graph):
        for node in [node for node in graph.nodes if node.target is target]:
            if when(node.meta.get("val")):
                with graph.inserting_after(node):
                    scaled = graph.call_function(aten.mul.Tensor, (node, factor))
                scaled.meta = dict(node.meta)
                node.replace_all_uses_with(scaled, lambda user, scaled=scaled: user is not scaled)

    return scale


def scaled_relu(factor=1.01):
    return lowering.make_pointwise(lambda x: ops.mul(ops.relu(x), ops.constant(factor, torch.float32)))


class Deep(nn.Module):
    """Residual layers, of which only the second has a relu."""

    def __init__(self, layers=4):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(layers))

    def forward(self, x):
        for number, layer in enumerate(self.layers):
            hidden = layer(nn.functional.layer_norm(x, (32,)))
            if number == 1:
                hidden = torch.relu(hidden)
            x = x + hidden @ layer.weight
        return x
