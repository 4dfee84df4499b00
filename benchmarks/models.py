"""Check the models of zoo.py for false alarms, and minify a fault planted in each.

Usage: models.py [--jobs N] RUN...   where a run is name:device:precision, or name:device:precision:faulty-op.
"""

import argparse
import json
import os
import queue
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ZOO = Path(__file__).with_name("zoo.py").absolute()


def measure(run: str, cores: str, keep: Path | None) -> str:
    name, device, precision, *fault = run.split(":")
    with tempfile.TemporaryDirectory() as folder:
        command = ["minify", "-o", folder, "--stage", "planted"] if fault else ["check"]
        script = [name, device, precision, *(["--fault", *fault] if fault else [])]
        start = time.monotonic()
        words = ["taskset", "-c", cores, sys.executable, "-m", "reprokit", *command, ZOO, "--json", "--", *script]
        done = subprocess.run(words, capture_output=True, text=True, check=False)
        seconds = time.monotonic() - start
    if keep:
        (keep / f"{run.replace(':', '-')}.json").write_text(done.stdout)
    report = json.loads(done.stdout)
    found = [f"{finding['stage']}/{finding['kind']}: {finding['message']}" for finding in report["findings"]]
    result = report["error"] or "; ".join(found) or "nothing"
    if "after" in report:
        lines = [f"{Path(line['file']).name}:{line['line']} `{line['code']}`" for line in report["source"]]
        result = f"{report['before']['ops']} to {report['after']['ops']} ops, {', '.join(lines)}"
    return f"| {run} | {report['graphs']} | {seconds:.0f} | {result[:700]} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--jobs", type=int, default=1, help="runs at once; they share out the cores")
    parser.add_argument("--keep", type=Path, help="a folder for the reports")
    chosen = parser.parse_args()
    cores, shares = sorted(os.sched_getaffinity(0)), queue.SimpleQueue()
    for job in range(chosen.jobs):
        shares.put(",".join(map(str, cores[job :: chosen.jobs])))

    def one(run: str) -> None:
        share = shares.get()
        try:
            print(measure(run, share, chosen.keep), flush=True)
        finally:
            shares.put(share)

    with ThreadPoolExecutor(chosen.jobs) as threads:
        list(threads.map(one, chosen.runs))


if __name__ == "__main__":
    main()
