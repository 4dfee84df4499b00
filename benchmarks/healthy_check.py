"""Measure `reprokit check` against plain `python` on the programs in jobs/. Each pair of figures is of those two."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

JOBS = Path(__file__).parent / "jobs"
ON_CPU = ["small_transformer:STEPS=3", "small_transformer:STEPS=3000", "deep_stack"]


def gpu_bytes() -> int:
    if not shutil.which("nvidia-smi"):
        return 0
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query).split())) << 20


def host_bytes() -> int:
    """Return the memory of all processes below this one, without mapped files. A shared page counts once."""
    total = 0
    for member in psutil.Process().children(recursive=True):
        with contextlib.suppress(OSError):
            sizes = re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", Path(f"/proc/{member.pid}/smaps_rollup").read_text())
            total += sum(map(int, sizes)) << 10
    return total


def measure(folder: Path, variables: dict[str, str], *arguments: str) -> Counter[str]:
    """Return the seconds, those of a steady step, and the peaks of host memory, GPU memory and disk."""

    def in_use() -> Counter[str]:
        return Counter(host=host_bytes(), gpu=gpu_bytes(), disk=shutil.disk_usage(folder).used)

    environment = os.environ | variables | {"TMPDIR": str(folder), "TORCHINDUCTOR_CACHE_DIR": str(folder / "cache")}
    before, peaks, start = in_use(), Counter[str](), time.monotonic()
    with (folder / "out.txt").open("w") as out, (folder / "log.txt").open("w") as log:
        process = subprocess.Popen([sys.executable, *arguments], cwd=folder, env=environment, stdout=out, stderr=log)
    while process.poll() is None:
        peaks |= in_use() - before
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(0.5)
    seconds, printed = time.monotonic() - start, (folder / "out.txt").read_text() + (folder / "log.txt").read_text()
    if process.returncode and "reprokit" not in arguments:
        sys.exit(printed)
    step = re.search(r"a steady step takes ([\d.]+)", printed)
    return peaks + Counter(seconds=seconds, step=float(step[1]) if step else 0)


def row(job: str, plain: Counter[str], checked: Counter[str], report: dict) -> str:
    times = f"{plain['seconds']:.0f}, {checked['seconds']:.0f}", f"{checked['seconds'] / plain['seconds']:.1f}"
    step = f"{checked['step'] / plain['step']:.2f}" if plain["step"] else ""
    peaks = (f"{plain[what] / 1e9:.1f}, {checked[what] / 1e9:.1f}" for what in ("host", "gpu"))
    calls = f"{(report['coverage'] or {}).get('compared', 0)} of {report['calls']}"
    return (
        "| " + " | ".join((job, *times, step, *peaks, f"{checked['disk'] / 1e9:.1f}", report["status"], calls)) + " |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=ON_CPU, help="NAME[:VARIABLE=VALUE]...")
    parser.add_argument("--cold", action="store_true", help="give each run empty caches, and not one warm one")
    parser.add_argument("--keep", type=Path, help="a folder for each check's report, and its log with timed queries")
    chosen = parser.parse_args()
    print("| Job | Seconds | Ratio | Steady step | Host, GB | GPU, GB | Disk, GB | Status | Calls compared |")
    print("|---" * 9 + "|")
    with tempfile.TemporaryDirectory() as name:
        folder, warm = Path(name), set()
        for job in chosen.jobs:
            file, *settings = job.split(":")
            script, variables = str(JOBS / f"{file}.py"), dict(setting.split("=") for setting in settings)
            graphs = (file, *(each for each in settings if not each.startswith("STEPS=")))
            if not (chosen.cold or graphs in warm):
                warm.add(graphs)
                measure(folder, variables | {"STEPS": "1"}, script)
            runs = []
            for arguments in ([], ["-m", "reprokit", "check", "--json", "-v"]):
                runs.append(measure(folder, variables, *arguments, script))
                if chosen.cold:
                    shutil.rmtree(folder / "cache")
            for kept in ("out.txt", "log.txt") if chosen.keep else ():
                shutil.copy(folder / kept, chosen.keep / f"{job.replace(':', '-')}-{kept}")
            print(row(job, *runs, json.loads((folder / "out.txt").read_text())), flush=True)


if __name__ == "__main__":
    main()
