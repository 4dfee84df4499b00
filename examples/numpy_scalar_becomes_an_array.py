"""With PyTorch 2.13, a compiled function returns an array where NumPy returns a scalar, which is a float."""

import numpy
import torch


def total(values):
    return values.sum()


for name, function in (("eager", total), ("compiled", torch.compile(total, backend="eager"))):
    result = function(numpy.ones(3))
    print(f"{name}: {type(result).__name__}, a float: {isinstance(result, float)}")
