"""A Llama of 1.2 billion parameters trained in bfloat16, block by block, with the GPU well filled."""

import os
import statistics
import time

import torch
import transformers as hf

STEPS, BATCH = int(os.environ.get("STEPS", 40)), int(os.environ.get("BATCH", 8))
if os.environ.get("FAULT"):

    def drop_scale(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.rsqrt.default)[-1:]:
            with graph.inserting_after(node):
                off = graph.call_function(torch.ops.aten.mul.Tensor, (node, 1.01))
            off.meta.update(node.meta)
            node.replace_all_uses_with(off, lambda user, off=off: user is not off)

    torch._inductor.config.post_grad_custom_post_pass = drop_scale

torch.manual_seed(0)
config = hf.LlamaConfig(
    vocab_size=128256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    tie_word_embeddings=True,
    use_cache=False,
    max_position_embeddings=4096,
)
with torch.device("cuda"):
    model = hf.LlamaForCausalLM(config).bfloat16()
if os.environ.get("WHOLE"):
    model.compile()
else:
    for layer in model.model.layers:
        layer.compile()
optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
times = []
for step in range(STEPS):
    start = time.monotonic()
    ids = torch.randint(config.vocab_size, (BATCH, 2048), device="cuda")
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    value = loss.item()
    times.append(time.monotonic() - start)
    print(f"step {step} loss {value:.4f} {times[-1]:.2f} s", flush=True)
print(f"steps took {sum(times):.1f} s; peak {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")
print(f"a steady step takes {statistics.median(times[len(times) // 2 :]):.4f} s")
