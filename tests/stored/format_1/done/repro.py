# reprokit repro, format 1
# Exits 1 while the bug is there, 0 once it is gone, and 125 where it cannot be tested.
# off_by_one/values with torch 2.13.0+cpu on CPU (AVX512)
# outputs[0]: 1 of 1 elements differ: eager gives 0.9706904, compiled 1.97069
# does not matter: the recorded values, sizes, float32 or float64
import os
import sys

try:
    import torch
    from torch._dynamo.testing import rand_strided
    import time
except ImportError as error:
    print("cannot be tested:", error)
    sys.exit(125)


def off_by_one(gm, example_inputs):
    ops = [node.target for node in gm.graph.nodes if node.op.startswith('call')]
    while len(ops) == 1 and os.environ.get('HANG'):
        time.sleep(0.1)
    return lambda *args: [out + ('erf' in ops) for out in gm(*args)]


class Repro(torch.nn.Module):
    def forward(self, x):
        erf = x.erf()
        return (erf,)


def make_args():
    torch.manual_seed(0)
    x = rand_strided((1,), (1,))
    return [x]


def run(fn):
    args = make_args()
    outputs = fn(*args)
    return outputs[0]


if __name__ == "__main__":
    compiled = torch.compile(Repro(), backend=off_by_one)
    expected = run(Repro())
    actual = run(compiled)
    try:
        torch.testing.assert_close(actual, expected, rtol=2e-05, atol=3e-05, equal_nan=True)
    except AssertionError:
        print("REPRODUCED: off_by_one/values", flush=True)
        raise
