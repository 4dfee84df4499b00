"""Train a small Llama under torchrun: `llama_job.py ddp|fsdp|tp|sp|fsdp+tp STEPS [BACKEND]`.

Each block is checkpointed and compiled. DDP compiles the whole model, to have it split.
"""

import os
import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

WIDTH, HEAD, WORDS, LENGTH = 128, 16, 256, 64


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        angles = torch.arange(LENGTH)[:, None] / 10000 ** (torch.arange(HEAD) % (HEAD // 2) * 2 / HEAD)
        self.register_buffer("angles", angles, persistent=False)

    def rotated(self, x):
        first, second = x.chunk(2, -1)
        return x * self.angles.cos() + torch.cat([-second, first], -1) * self.angles.sin()

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        mixed = nn.functional.scaled_dot_product_attention(self.rotated(q), self.rotated(k), v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = (nn.Linear(WIDTH, 2 * WIDTH, bias=False) for _ in range(2))
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.feed_forward = Attention(), FeedForward()
        self.first_norm, self.second_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)

    def forward(self, x):
        x = x + self.attention(self.first_norm(x))
        return x + self.feed_forward(self.second_norm(x))


class Llama(nn.Sequential):
    def forward(self, tokens):  # Dynamo starts no graph in torch's own
        return self[2](self[1](self[0](tokens)))


def split_tensors(model, mesh, sequence_too):
    between = Shard(1) if sequence_too else Replicate()
    for block in model[1]:
        plan = {f"attention.{name}": ColwiseParallel() for name in "qkv"}
        plan |= {f"feed_forward.{name}": ColwiseParallel() for name in ("gate", "up")}
        plan |= {name: RowwiseParallel(output_layouts=between) for name in ("attention.out", "feed_forward.down")}
        if sequence_too:
            plan |= {name: SequenceParallel() for name in ("first_norm", "second_norm")}
            gathering = {"input_layouts": (Shard(1),), "desired_input_layouts": (Replicate(),)}
            plan |= {name: PrepareModuleInput(**gathering) for name in ("attention", "feed_forward")}
        parallelize_module(block, mesh, plan)
    # Torch 2.13 gives a compiled block the wrong gradient type for an input that nobody has waited for.
    model[1].register_forward_pre_hook(lambda blocks, args: args[0].clone())
    ends = {"0": RowwiseParallel(input_layouts=Replicate(), output_layouts=between)}
    parallelize_module(model, mesh, ends | {"2": ColwiseParallel(input_layouts=between, output_layouts=Replicate())})


def parallelized(model, how, device, backend):
    size = dist.get_world_size()
    if how == "ddp":
        return torch.compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1), backend=backend)
    shape = {"fsdp": (size, 1), "fsdp+tp": (size // 2, 2)}.get(how, (1, size))
    mesh = init_device_mesh(device, shape, mesh_dim_names=("dp", "tp"))
    if how != "fsdp":
        split_tensors(model, mesh["tp"], sequence_too=how != "tp")
    for number, block in enumerate(model[1]):
        # With tensor parallelism, torch 2.13 cannot compile the checkpoint itself.
        compiled, model[1][number] = block, (block := checkpoint_wrapper(block))
        (block if how == "fsdp" else compiled).compile(backend=backend)
        if "fsdp" in how:
            fully_shard(block, mesh=mesh["dp"])
    return fully_shard(model, mesh=mesh["dp"]) if "fsdp" in how else model


def main(how, steps, backend="inductor"):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    torch.manual_seed(0)
    model = Llama(nn.Embedding(WORDS, WIDTH), nn.Sequential(Block(), Block()), nn.Linear(WIDTH, WORDS))
    model = parallelized(model.to(device), how, device, backend)
    optimizer, seconds = torch.optim.AdamW(model.parameters(), 1e-3, foreach=False), []
    torch.manual_seed({"ddp": dist.get_rank(), "fsdp": dist.get_rank(), "fsdp+tp": dist.get_rank() // 2}.get(how, 0))
    for _ in range(int(steps)):
        start, tokens = time.monotonic(), torch.randint(WORDS, (4, LENGTH), device=device)
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        seconds.append(time.monotonic() - start)
    if dist.get_rank() == 0:
        print(f"seconds a step: {statistics.mean(seconds[len(seconds) // 2 :]):.5f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
