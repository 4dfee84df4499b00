"""A class that the call defines loses what was added to it before a graph break. (pytorch/pytorch#192872)"""

import torch

torch._dynamo.config.enable_trace_load_build_class = True


@torch.compile
def averaged(x):
    class Steps:
        taken = []  # noqa: RUF012

    Steps.taken.append("sin")
    x = x.sin()
    print("halfway")
    Steps.taken.append("cos")
    return x.cos() / len(Steps.taken)


print(averaged(torch.ones(2)))
