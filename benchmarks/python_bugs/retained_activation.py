"""A saliency map reads the gradient of an activation that the compiled function returned. (pytorch/pytorch#91468)"""

import torch


@torch.compile
def features_and_score(x):
    features = (x * 2).sin()
    return features, features.square().sum()


features, score = features_and_score(torch.arange(3.0, requires_grad=True))
features.retain_grad()
score.backward()
print(features.grad)
