"""Per-sample use of a function that was compiled with fullgraph raises. (pytorch/pytorch#176077)"""

import torch


@torch.compile(fullgraph=True)
def distance(point, centre):
    return (point - centre).square().sum().sqrt()


print(torch.vmap(distance, in_dims=(0, None))(torch.ones(5, 3), torch.zeros(3)))
