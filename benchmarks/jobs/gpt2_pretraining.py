"""GPT-2 small, compiled whole, under bfloat16 autocast with gradient accumulation."""

import os
import statistics
import time

import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm1, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, vocabulary=50304, width=768):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(1024, width)
        self.blocks = nn.Sequential(*(Block(width, 12) for _ in range(12)), nn.LayerNorm(width))
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, ids, targets):
        x = self.blocks(self.tokens(ids) + self.positions.weight[: ids.shape[1]])
        return F.cross_entropy(F.linear(x, self.tokens.weight).flatten(0, 1), targets.flatten())


torch.manual_seed(0)
torch.set_float32_matmul_precision("high")
model = torch.compile(GPT().cuda())
optimizer = torch.optim.AdamW(model.parameters(), 6e-4, fused=True)
times = []
for step in range(int(os.environ.get("STEPS", 100))):
    start = time.monotonic()
    for _ in range(4):
        ids = torch.randint(2000, (12, 1025), device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(ids[:, :-1].contiguous(), ids[:, 1:].contiguous()) / 4
        loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    value = loss.item()
    times.append(time.monotonic() - start)
    if step < 5 or step % 20 == 0:
        print(f"step {step} loss {4 * value:.4f} {times[-1]:.2f} s", flush=True)
print(f"steps took {sum(times):.1f} s; peak {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")
print(f"a steady step takes {statistics.median(times[len(times) // 2 :]):.4f} s")
