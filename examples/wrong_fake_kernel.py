"""A model file whose custom op has a wrong fake kernel. Try `reprokit check wrong_fake_kernel.py --fake`."""

import torch


@torch.library.custom_op("example::flip_rows", mutates_args=())
def flip_rows(x: torch.Tensor) -> torch.Tensor:
    return x.flip(0).contiguous()


@flip_rows.register_fake
def _(x):
    return torch.empty_like(x)  # keeps the input's strides, where the real op gives contiguous ones


def model(x):
    return flip_rows(x.t().sin()).cos()


inputs = (torch.randn(4, 6),)
