"""Measure how the time and memory of reading a log or a graph grow at ten times the size.

Linear work gives at most 10.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PREFIX = "V0102 03:04:05.678000 99 torch/_dynamo/output_graph.py:1] [0/0] [__graph_code] "


def graph(nodes: int) -> str:
    lines = ["class GraphModule(torch.nn.Module):", '    def forward(self, v0: "f32[4, 4]"):']
    lines += [f'        v{n + 1}: "f32[4, 4]" = torch.ops.aten.sin.default(v{n});  v{n} = None' for n in range(nodes)]
    return "\n".join([*lines, f"        return (v{nodes},)\n"])


def log(megabytes: int) -> str:
    """Return a log of this size in which a tenth of the lines belong to graphs."""
    piece = "".join(f"{PREFIX}{line}\n" for line in [*graph(97).splitlines(), *["TRACE LOAD_FAST x [(]"] * 900])
    # Each graph has an input of its own size, or it would be listed once.
    return "".join(piece.replace("f32[4, 4]", f"f32[{n + 1}, 4]", 1) for n in range(megabytes * 10**6 // len(piece)))


def measure(path: Path, option: str) -> tuple[float, float]:
    start = time.monotonic()
    command = [sys.executable, "-m", "reprokit", "check", str(path), option]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed")
    return time.monotonic() - start, usage.ru_maxrss / 1024


def main() -> None:
    rows = [("200 MB log", log, 200, "--list"), *(("50,000 nodes", graph, 50_000, o) for o in ("--list", "--fake"))]
    with tempfile.TemporaryDirectory() as folder:
        for name, make, size, option in rows:
            results = []
            for amount in (size // 10, size):
                # In a process of its own, since a child's peak memory starts from its parent's.
                if os.fork() == 0:
                    Path(folder, "input").write_text(make(amount))
                    os._exit(0)
                os.wait()
                results.append(measure(Path(folder, "input"), option))
            (small_time, small_memory), (seconds, memory) = results
            print(
                f"| {name} | `{option}` | {seconds:.0f} s | {seconds / small_time:.1f} | {memory / small_memory:.1f} |"
            )


if __name__ == "__main__":
    main()
