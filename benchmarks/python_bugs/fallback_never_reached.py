"""A function falls back on the pseudo-inverse if inv raises. Compiled, the error escapes. (pytorch/pytorch#175608)"""

import torch


@torch.compile
def inverse(matrix):
    try:
        return torch.linalg.inv(matrix)
    except RuntimeError:
        return torch.linalg.pinv(matrix)


print(inverse(torch.eye(2, 3)))
