"""With PyTorch 2.13, `tensor += array` changes the caller's tensor when compiled, and makes a new one in eager."""

import numpy
import torch


def shifted(tensor, array):
    tensor += array
    return tensor


for name, function in (("eager", shifted), ("compiled", torch.compile(shifted, backend="eager"))):
    given = torch.zeros(1)
    function(given, numpy.ones(1, numpy.float32))
    print(f"{name}: {given}")
