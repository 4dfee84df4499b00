"""Planted faults. Tests put this file beside a script, so repros must carry what they use of it."""

import torch


def named(node):
    return getattr(node.target, "__name__", node.target)


def on_op(op, fault, when=lambda *args: True):
    """A backend that passes the result of `op` through `fault(result, *args)` where `when(*args)` holds."""

    def faulty(gm, example_inputs):
        class Faulty(torch.fx.Interpreter):
            def run_node(self, node):
                args, _ = self.fetch_args_kwargs_from_env(node)
                result = super().run_node(node)
                is_the_op = node.op.startswith("call") and named(node) == op
                return fault(result, *args) if is_the_op and when(*args) else result

        return Faulty(gm).run

    return faulty


def steeper_erf(factor):
    """A backend whose `erf` has the right values, and gradients that are `factor` times too large."""
    return on_op("erf", lambda y, x: y.detach() + factor * (y - y.detach()))


def off_by_one(result, *args):
    return result + 1


def raises(result, *args):
    raise RuntimeError(f"planted fault at size {result.numel()}")


def segfaults(result, *args):
    import ctypes

    ctypes.string_at(0)


def hangs(result, *args):
    import time

    time.sleep(600)


class Stack(torch.nn.Module):
    """Layers around one `torch.erf`."""

    def __init__(self, layers=4):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(layers))

    def forward(self, x):
        for number, layer in enumerate(self.layers):
            x = x + layer(x).tanh() * 0.5
            if number == len(self.layers) // 2:
                x = torch.erf(x)
        return x
