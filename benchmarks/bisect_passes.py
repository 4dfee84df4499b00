"""`reprokit bisect passes` beside PyTorch's CompilerBisector, on repros that reprokit has minified.

Usage: bisect_passes.py REPRO.py...   Both start in a new process with an empty kernel cache.
"""

import json
import os
import subprocess
import sys
import tempfile
import time

# The documented way to use it: a function that is true where the result is right.
PYTORCH = """
import runpy, sys, torch
from torch._inductor.compiler_bisector import CompilerBisector

runs = 0

def is_right():
    global runs
    runs += 1
    torch._dynamo.reset()
    try:
        runpy.run_path(sys.argv[1], run_name="__main__")
    except (Exception, SystemExit) as error:
        return isinstance(error, SystemExit) and not error.code
    return True

found = CompilerBisector.do_bisect(is_right)
print("RESULT", runs, found and f"{found.subsystem}: {found.debug_info}")
"""


def timed(*arguments: str) -> tuple[float, str]:
    with tempfile.TemporaryDirectory() as cache:  # PyTorch's bisector deletes the folder that it is given
        environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": cache}
        start = time.monotonic()
        done = subprocess.run(
            [sys.executable, *arguments], env=environment, capture_output=True, text=True, check=False
        )
        return time.monotonic() - start, done.stdout


def main() -> None:
    for repro in sys.argv[1:]:
        ours, printed = timed("-m", "reprokit", "bisect", "passes", repro, "--json")
        report = json.loads(printed)
        theirs, printed = timed("-c", PYTORCH, repro)
        runs, _, answer = printed.rpartition("RESULT ")[2].strip().partition(" ")
        print(f"| {repro} | {ours:.0f} s, {report['queries']} runs: {report['culprit']} ", end="")
        print(f"| {theirs:.0f} s, {runs[:20]} runs: {answer[:80]} | {theirs / ours:.1f} |", flush=True)


if __name__ == "__main__":
    main()
