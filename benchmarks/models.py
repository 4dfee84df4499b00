"""Check the models of zoo.py for false alarms, and minify a fault planted in each.

A run is name:device:precision, then any of :pretrained, :random or :tiny; a :mode of torch.compile; :inference; and a
:factor by which one layer is to be wrong, in a :backend, :pass or :kernel, as in gpt2:cpu:float32:tiny:1.01:pass.
"""

import argparse
import contextlib
import json
import os
import queue
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

ZOO = Path(__file__).with_name("zoo.py").absolute()
OPTIONS = dict.fromkeys(("pretrained", "random", "tiny"), "--weights")
OPTIONS |= dict.fromkeys(("backend", "pass", "kernel"), "--place")


def script_arguments(run):
    name, device, precision, *rest = run.split(":")
    words = [name, device, precision]
    for word in rest:
        option = OPTIONS.get(word, "--fault" if "." in word else "--mode")
        words += ["--inference"] if word == "inference" else [option, word]
    return words


def memory_of(process):
    """Return the memory of a process tree, mapped files included. A page that several processes share counts once."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            with contextlib.suppress(psutil.Error, OSError):
                total += member.memory_full_info().pss
    return total


def measure(run, cores=None, against=None):
    """Run reprokit and return its report, with the run's `peak_bytes` and, for a fault, the `planted_line`."""
    script, pinned = script_arguments(run), ["taskset", "-c", cores] if cores else []
    planted, peak = "--fault" in script and not {"pass", "kernel"} & set(script), 0
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
        command = ["minify", "-o", folder, "--stage", "planted"] if planted else ["check"]
        command += ["--against", against] if against else []
        words = [*pinned, sys.executable, "-m", "reprokit", *command, ZOO, "--json", "--", *script]
        process = psutil.Popen(words, stdout=output, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            start = time.thread_time()
            peak = max(peak, memory_of(process))
            time.sleep(max(0.2, 15 * (time.thread_time() - start)))  # looking must not slow the run down
        output.seek(0)
        report = {**json.load(output), "peak_bytes": peak}
    if planted:
        where = subprocess.run([*pinned, sys.executable, ZOO, *script, "--where"], capture_output=True, text=True)
        report["planted_line"] = where.stdout.partition("\n")[0]
    return report


def names_the_line(report):
    return report["planted_line"] in [f"{line['file']}:{line['line']}" for line in report["source"]]


def row(run, report):
    found = [f"{finding['stage']}/{finding['kind']}: {finding['message']}" for finding in report["findings"]]
    result = report["error"] or "; ".join(found) or "nothing"
    if blame := report["blame"]:
        result += f"; blames the {blame['level']} {blame['name']}"
    if "after" in report and not report["error"]:
        line = f"{'names' if names_the_line(report) else 'MISSES'} {Path(report['planted_line']).name}"
        result = f"{report['before']['ops']} to {report['after']['ops']} ops; {line}"
    return f"| {run} | {report['seconds']:.0f} s | {report['peak_bytes'] / 1e9:.1f} GB | {result[:500]} |"


def fill_the_gpu(room):
    import torch

    return torch.empty(int(torch.cuda.mem_get_info()[0] - room), dtype=torch.uint8, device="cuda")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--jobs", type=int, default=1, help="runs at once; they share out the cores")
    parser.add_argument("--keep", type=Path, help="a folder for the reports")
    parser.add_argument("--gpu-room", type=float, metavar="GB", help="hold all of the GPU's memory but this much")
    parser.add_argument("--against", help="as for reprokit")
    chosen = parser.parse_args()
    _held = chosen.gpu_room and fill_the_gpu(chosen.gpu_room * 1e9)
    cores, shares = sorted(os.sched_getaffinity(0)), queue.SimpleQueue()
    for job in range(chosen.jobs):
        shares.put(",".join(map(str, cores[job :: chosen.jobs])))

    def one(run):
        share = shares.get()
        try:
            report = measure(run, share, chosen.against)
        finally:
            shares.put(share)
        if chosen.keep:
            (chosen.keep / f"{run.replace(':', '-')}.json").write_text(json.dumps(report))
        print(row(run, report), flush=True)

    with ThreadPoolExecutor(chosen.jobs) as threads:
        list(threads.map(one, chosen.runs))


if __name__ == "__main__":
    main()
