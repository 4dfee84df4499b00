"""Measure `reprokit check` against plain `python` on the programs in jobs/, with one warm cache."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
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


def measure(folder: Path, variables: dict[str, str], *arguments: str) -> Counter[str]:
    """Return the seconds, and the peaks of host memory, GPU memory and disk above what was in use before."""

    def in_use() -> Counter[str]:
        return Counter(host=psutil.virtual_memory().used, gpu=gpu_bytes(), disk=shutil.disk_usage(folder).used)

    environment = os.environ | variables | {"TMPDIR": str(folder), "TORCHINDUCTOR_CACHE_DIR": str(folder / "cache")}
    before, peaks, start = in_use(), Counter[str](), time.monotonic()
    with (folder / "out.txt").open("w") as out, (folder / "log.txt").open("w") as log:
        process = subprocess.Popen([sys.executable, *arguments], cwd=folder, env=environment, stdout=out, stderr=log)
    while process.poll() is None:
        peaks |= in_use() - before
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(0.25)
    if process.returncode and "reprokit" not in arguments:
        sys.exit((folder / "log.txt").read_text())
    return peaks + Counter(seconds=time.monotonic() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=ON_CPU, help="NAME[:VARIABLE=VALUE]...")
    print("| Job | Seconds | Ratio | Host, GB | GPU, GB | Disk, GB | Status | Calls compared |")
    print("|---|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder, warm = Path(name), set()
        for job in parser.parse_args().jobs:
            file, *settings = job.split(":")
            script, variables = str(JOBS / f"{file}.py"), dict(setting.split("=") for setting in settings)
            if (graphs := (file, *(each for each in settings if not each.startswith("STEPS=")))) not in warm:
                warm.add(graphs)
                measure(folder, variables | {"STEPS": "1"}, script)
            plain = measure(folder, variables, script)
            checked = measure(folder, variables, "-m", "reprokit", "check", "--json", script)
            report = json.loads((folder / "out.txt").read_text())
            times = f"{plain['seconds']:.0f}, {checked['seconds']:.0f}", f"{checked['seconds'] / plain['seconds']:.1f}"
            peaks = (f"{plain[what] / 1e9:.1f}, {checked[what] / 1e9:.1f}" for what in ("host", "gpu"))
            calls = f"{(report['coverage'] or {}).get('compared', 0)} of {report['calls']}"
            cells = (job, *times, *peaks, f"{checked['disk'] / 1e9:.1f}", report["status"], calls)
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
