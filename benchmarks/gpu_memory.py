"""Compare the GPU memory of `reprokit check` with that of the plain script, for one run of zoo.py.

It reads the whole device's memory in use, CUDA contexts included, so nothing else may use the GPU.
"""

import argparse
import subprocess
import sys
import time

import torch
from models import ZOO, script_arguments


def peak_of(*arguments):
    """Run Python, and return by how many bytes the free memory fell at most."""
    idle = least = torch.cuda.mem_get_info()[0]
    process = subprocess.Popen([sys.executable, *arguments])
    while process.poll() is None:
        least = min(least, torch.cuda.mem_get_info()[0])
        time.sleep(0.02)
    return idle - least


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="as for models.py")
    parser.add_argument("options", nargs=argparse.REMAINDER, help="of reprokit check")
    chosen = parser.parse_args()
    script = script_arguments(chosen.run)
    plain = peak_of(ZOO, *script)
    print(f"script {plain / 1e9:.1f} GB", flush=True)
    checked = peak_of("-m", "reprokit", "check", *chosen.options, ZOO, "--", *script)
    print(f"check {checked / 1e9:.1f} GB, a ratio of {checked / plain:.1f}")


if __name__ == "__main__":
    main()
