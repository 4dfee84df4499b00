"""A cache's move_to_end is lost, so it would evict the entry that was just used. (pytorch/pytorch#198189)"""

from collections import OrderedDict

import torch


@torch.compile
def scaled(x, scales):
    scales.move_to_end("query")
    return x * 0.125


scales = OrderedDict(query=0.125, key=0.25)
scaled(torch.ones(2, 4), scales)
print(list(scales))
