# reprokit repro, format 1
# Exits 1 while the bug is there, 0 once it is gone, and 125 where it cannot be tested.
# off_by_one/values with torch 2.13.0+cpu on CPU (AVX512)
# outputs[0]: 2 of 2 elements differ: eager gives -0.317491, compiled 0.6825089
import os
import pathlib
import sys

try:
    import torch
    import time
except ImportError as error:
    print("cannot be tested:", error)
    sys.exit(125)

DATA = torch.load(pathlib.Path(__file__).with_name("inputs.pt"), weights_only=True)


def off_by_one(gm, example_inputs):
    ops = [node.target for node in gm.graph.nodes if node.op.startswith('call')]
    while len(ops) == 1 and os.environ.get('HANG'):
        time.sleep(0.1)
    return lambda *args: [out + ('erf' in ops) for out in gm(*args)]


class Repro(torch.nn.Module):
    def forward(self, x):
        sin = x.sin()
        erf = sin.erf()
        return (erf,)


def make_args():
    torch.manual_seed(0)
    x = DATA["1c6ff3e99889f013.float32"].view((2,)).to("cpu", copy=True)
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
        torch.testing.assert_close(actual, expected, rtol=2e-05, atol=9e-06, equal_nan=True)
    except AssertionError:
        print("REPRODUCED: off_by_one/values", flush=True)
        raise
