import os
import time

import torch


def off_by_one(gm, example_inputs):
    ops = [node.target for node in gm.graph.nodes if node.op.startswith("call")]
    while len(ops) == 1 and os.environ.get("HANG"):
        time.sleep(0.1)
    return lambda *args: [out + ("erf" in ops) for out in gm(*args)]


torch.compile(lambda x: x.sin().erf().cos(), backend=off_by_one)(torch.randn(2))
