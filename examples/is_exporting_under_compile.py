"""With PyTorch 2.11, `torch.compiler.is_exporting()` is true under a plain torch.compile."""

import torch


def shifted(x):
    return x + 1 if torch.compiler.is_exporting() else x


x = torch.zeros(2)
print("eager:", shifted(x))
print("compiled:", torch.compile(shifted, backend="eager")(x))
