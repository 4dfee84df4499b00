"""Compare the GPU memory of `reprokit check` with that of the plain script, for one run of zoo.py.

It adds up what torch's allocator has reserved in all processes at one time. CUDA's contexts are not in that.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from models import ZOO, script_arguments

REPORTER = """
import os, sys, threading, time

def report():
    while not getattr(sys.modules.get("torch.cuda"), "_initialized", False):
        time.sleep(0.05)
    file = os.open(f"{os.path.dirname(__file__)}/__pycache__/reserved-{os.getpid()}", os.O_CREAT | os.O_WRONLY)
    while True:
        os.pwrite(file, b"%20d" % sys.modules["torch.cuda"].memory_reserved(), 0)
        time.sleep(0.05)

def start():
    threading.Thread(target=report, daemon=True).start()

start()
os.register_at_fork(after_in_child=start)
"""


def peak_of(*arguments):
    """Run Python, and return the most bytes that its processes held together, with the share of each."""
    with tempfile.TemporaryDirectory() as folder:
        (reports := Path(folder, "__pycache__")).mkdir()  # reprokit lets workers write in a cache
        Path(folder, "sitecustomize.py").write_text(REPORTER)
        path = os.pathsep.join([folder, *filter(None, [os.environ.get("PYTHONPATH")])])
        process, peak = subprocess.Popen([sys.executable, *arguments], env=os.environ | {"PYTHONPATH": path}), []
        while process.poll() is None:
            files = [file for file in reports.glob("reserved-*") if psutil.pid_exists(int(file.name[9:]))]
            peak = max(peak, [int(file.read_bytes() or 0) for file in files], key=sum)
            time.sleep(0.05)
    return sum(peak), ", ".join(f"{share / 1e9:.1f}" for share in peak)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="as for models.py")
    parser.add_argument("options", nargs=argparse.REMAINDER, help="of reprokit check")
    chosen = parser.parse_args()
    script = script_arguments(chosen.run)
    plain, _ = peak_of(ZOO, *script)
    print(f"script {plain / 1e9:.1f} GB", flush=True)
    checked, shares = peak_of("-m", "reprokit", "check", *chosen.options, ZOO, "--", *script)
    print(f"check {checked / 1e9:.1f} GB ({shares}), a ratio of {checked / plain:.1f}")


if __name__ == "__main__":
    main()
