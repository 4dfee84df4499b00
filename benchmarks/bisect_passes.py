"""Time `reprokit bisect passes` on a minified repro, and three ways to use PyTorch's CompilerBisector.

Usage: bisect_passes.py MINIFIED_REPRO.py WHOLE_REPRO.py, from `reprokit minify` and `reprokit render` of one script.
Each starts in a new process with an empty kernel cache.
"""

import json
import os
import subprocess
import sys
import tempfile
import time

IN_PROCESS = """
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
    minified, whole = sys.argv[1:]
    ours, printed = timed("-m", "reprokit", "bisect", "passes", minified, "--json")
    print(f"| reprokit | minified | {ours:.0f} | 1 | {json.loads(printed)['culprit']} |", flush=True)
    others = [
        ("do_bisect", "minified", ["-c", IN_PROCESS, minified]),
        ("its command line", "minified", ["-m", "torch._inductor.compiler_bisector", "run", sys.executable, minified]),
        ("do_bisect", "whole", ["-c", IN_PROCESS, whole]),
    ]
    for name, case, arguments in others:
        seconds, printed = timed(*arguments)
        answer = [line for line in printed.splitlines() if line.startswith(("RESULT", "Binary search completed"))]
        print(f"| {name} | {case} | {seconds:.0f} | {seconds / ours:.1f} | {''.join(answer[-1:])[:120]} |", flush=True)


if __name__ == "__main__":
    main()
