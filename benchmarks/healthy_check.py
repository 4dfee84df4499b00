"""Time a healthy `reprokit check` against plain `python`, on one training script and one warm cache."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path

import psutil

SCRIPT = """
import sys, torch
from torch import nn

steps, device = int(sys.argv[1]), sys.argv[2]
layer = nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True)
model = nn.Sequential(nn.Embedding(100, 64), nn.TransformerEncoder(layer, 2), nn.Linear(64, 100)).to(device)
compiled, optimizer = torch.compile(model), torch.optim.AdamW(model.parameters(), 1e-3)
for step in range(steps):
    tokens = torch.randint(100, (8, 16), device=device)
    nn.functional.cross_entropy(compiled(tokens).flatten(0, 1), tokens.flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def measure(folder: Path, *arguments: str) -> tuple[float, int, int]:
    """Return the seconds, the peak memory of the largest process, and the peak size of temporary files."""
    environment = os.environ | {"TMPDIR": str(folder / "tmp"), "TORCHINDUCTOR_CACHE_DIR": str(folder / "cache")}
    start, memory, disk = time.monotonic(), 0, 0
    with (folder / "log.txt").open("w") as log:
        process = psutil.Popen([sys.executable, *arguments], cwd=folder, env=environment, stdout=log, stderr=log)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error, OSError):
            memory = max(memory, *(member.memory_info().rss for member in [process, *process.children(True)]))
            disk = max(disk, sum(file.stat().st_size for file in (folder / "tmp").rglob("*")))
        time.sleep(0.25)
    if process.returncode:
        sys.exit((folder / "log.txt").read_text())
    return time.monotonic() - start, memory, disk


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, nargs="+", default=[3, 3000])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "tmp").mkdir()
        (folder / "train.py").write_text(SCRIPT)
        print("| Steps | Cache | `python`, s | `check`, s | Ratio | Largest process, MB | Temporary files, MB |")
        print("|---|---|---|---|---|---|---|")
        for number, steps in enumerate([options.steps[0], *options.steps]):
            arguments = (str(steps), options.device)
            plain, _, _ = measure(folder, "train.py", *arguments)
            if number == 0:
                (folder / "cache").rename(folder / "used")
            checked, memory, disk = measure(folder, "-m", "reprokit", "check", "train.py", "--", *arguments)
            cells = (steps, "warm" if number else "empty", f"{plain:.0f}", f"{checked:.0f}", f"{checked / plain:.1f}")
            print("|", " | ".join(map(str, (*cells, memory >> 20, disk >> 20))), "|", flush=True)


if __name__ == "__main__":
    main()
