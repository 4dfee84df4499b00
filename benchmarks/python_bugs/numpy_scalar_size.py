"""A size that NumPy's floor computes cannot be rounded. (pytorch/pytorch#141258)"""

import numpy as np
import torch


@torch.compile
def first_frames(x):
    return x[: round(np.floor(2.6))] * 2


print(first_frames(torch.ones(5)))
