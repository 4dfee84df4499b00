"""Compare the breaks and recompilations that `check` lists for Hugging Face models with what torch itself logs."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

SCRIPT = """
import sys, torch, transformers as hf

small = dict(vocab_size=100, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
model = {
    "Longformer": lambda: hf.LongformerModel(hf.LongformerConfig(**small, attention_window=4)),
    "OPT in training": lambda: hf.OPTModel(hf.OPTConfig(**small, ffn_dim=32, word_embed_proj_dim=32, layerdrop=0.1)),
}[sys.argv[1]]().train("training" in sys.argv[1])
compiled = torch.compile(model, backend="eager")
with torch.no_grad():
    for length in (8, 12):
        compiled(torch.randint(3, 100, (2, length)))
print("counted", torch._dynamo.utils.counters["graph_break"].total())
"""


def main() -> None:
    print("| Model | Breaks: listed | logged | in `counters` | Recompilations: listed | logged |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.py").write_text(SCRIPT)
        for name in sys.argv[1:] or ("Longformer", "OPT in training"):
            # Both from one run: the program's own log comes out on stderr.
            command = [sys.executable, "-m", "reprokit", "check", "--json", "--stage", "dynamo", "model.py", "--", name]
            environment = os.environ | {"TORCH_LOGS": "graph_breaks,recompiles"}
            done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
            costs = json.loads(done.stdout)["costs"]
            listed = [sum(c["count"] for c in costs if c["kind"] == kind) for kind in ("graph_break", "recompile")]
            logged = [done.stderr.count(text) for text in ("Graph Break Reason:", "Recompiling function")]
            counted = re.search(r"counted (\d+)", done.stderr)[1]
            print(
                "|", " | ".join(map(str, (name, listed[0], logged[0], counted, listed[1], logged[1]))), "|", flush=True
            )


if __name__ == "__main__":
    main()
