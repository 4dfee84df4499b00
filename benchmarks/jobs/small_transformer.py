"""Train a transformer of two layers, whose steps take a few milliseconds."""

import os

import torch
from torch import nn

layer = nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True)
model = nn.Sequential(nn.Embedding(100, 64), nn.TransformerEncoder(layer, 2), nn.Linear(64, 100))
compiled, optimizer = torch.compile(model), torch.optim.AdamW(model.parameters(), 1e-3)
for _ in range(int(os.environ.get("STEPS", 3))):
    tokens = torch.randint(100, (8, 16))
    nn.functional.cross_entropy(compiled(tokens).flatten(0, 1), tokens.flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
