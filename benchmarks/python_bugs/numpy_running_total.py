"""NumPy sums small integers in int64. Compiled, the total wraps around. (pytorch/pytorch#198056)"""

import numpy as np
import torch


@torch.compile
def offsets(lengths):
    return np.cumsum(np.abs(lengths))


print(offsets(np.array([100, 90, -80], dtype=np.int8)))
