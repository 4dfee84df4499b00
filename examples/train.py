"""A training job whose gradients are silently wrong under torch.compile in PyTorch 2.13 (pytorch/pytorch#198119).

With ceil_mode, Inductor's backward pass divides the windows at the edge by the whole kernel's area.
"""

import torch
from torch import nn


class Downsample(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv = nn.Conv2d(channels, 2 * channels, 3, padding=1)

    def pool(self, features):
        return nn.functional.avg_pool2d(features, 3, 2, ceil_mode=True)

    def forward(self, x):
        features = self.conv(x).tanh()
        return self.pool(features)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.down, self.head = nn.Conv2d(1, 4, 3, padding=1), Downsample(4), nn.Linear(8 * 4 * 4, 10)

    def forward(self, images):
        return self.head(self.down(self.stem(images).tanh()).flatten(1))


model = torch.compile(Classifier())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(5):
    images, labels = torch.randn(16, 1, 8, 8), torch.randint(10, (16,))
    loss = nn.functional.cross_entropy(model(images), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.3f}")
