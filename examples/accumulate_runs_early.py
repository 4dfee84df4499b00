"""With PyTorch 2.13, a compiled function runs the steps of an `itertools.accumulate` that it only returns."""

import itertools

import torch


def running_sums(x, steps):
    return itertools.accumulate([x, x], lambda total, term: steps.append("added") or total + term)


for name, function in (("eager", running_sums), ("compiled", torch.compile(running_sums, backend="eager"))):
    function(torch.ones(1), steps := [])
    print(f"{name}: {steps}")
