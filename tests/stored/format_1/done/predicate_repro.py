# reprokit repro, format 1
# Exits 1 while the bug is there, 0 once it is gone, and 125 where it cannot be tested.
# predicate/values with torch 2.13.0+cpu on CPU (AVX512)
# the predicate holds
# does not matter: the recorded values, sizes, float32 or float64
import sys

try:
    import torch
    from torch._dynamo.testing import rand_strided
except ImportError as error:
    print("cannot be tested:", error)
    sys.exit(125)


def has_erf(gm, args):
    return any(('erf' in str(node.target) for node in gm.graph.nodes))


class Repro(torch.nn.Module):
    def forward(self, x):
        erf = x.erf()
        return (erf,)


def as_graph(model):
    try:
        return torch.fx.symbolic_trace(model)
    except Exception:
        return model


def make_args():
    torch.manual_seed(0)
    x = rand_strided((1,), (1,))
    return [x]


def run(fn):
    args = make_args()
    outputs = fn(*args)
    return outputs


if __name__ == "__main__":
    if has_erf(as_graph(Repro()), make_args()):
        print("REPRODUCED: predicate/values", flush=True)
        sys.exit(1)
