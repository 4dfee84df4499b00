import os
import time

import torch


@torch.library.custom_op("stored::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


@torch.library.custom_op("stored::waits", mutates_args=())
def waits(x: torch.Tensor) -> torch.Tensor:
    time.sleep(600 * bool(os.environ.get("HANG")))
    return x * 2


twice.register_fake(lambda x: x.double())
waits.register_fake(lambda x: x * 2)
OPS = [(twice, [torch.ones(2)]), (waits, [torch.ones(2)])]
