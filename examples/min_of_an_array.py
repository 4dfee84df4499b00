"""With PyTorch 2.13, Python's `min` of an array and a number returns when compiled, and raises in eager."""

import numpy
import torch


def capped(values):
    return min(values, 1)


for name, function in (("eager", capped), ("compiled", torch.compile(capped, backend="eager"))):
    try:
        print(f"{name}: {function(numpy.arange(3))}")
    except ValueError as error:
        print(f"{name}: ValueError: {error}")
