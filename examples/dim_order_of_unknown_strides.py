"""With PyTorch 2.13, `dim_order` is wrong for strides that come from a tensor. It needs no reprokit to see it."""

import torch

torch._dynamo.config.capture_scalar_outputs = True


def order(strides):
    rows, columns = strides.tolist()
    return torch.empty_strided((2, 2), (rows, columns)).dim_order()


compiled = torch.compile(order, backend="eager", fullgraph=True)
for strides in ([2, 1], [1, 2]):
    print(f"strides {strides}: eager {order(torch.tensor(strides))}, compiled {compiled(torch.tensor(strides))}")
