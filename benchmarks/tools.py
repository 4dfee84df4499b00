"""Run reprokit, or PyTorch's minifier, on the model.py in a folder, and measure it."""

from __future__ import annotations

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil

_SAMPLE_SECONDS = 0.25


@dataclass
class Result:
    seconds: float = 0.0  # until a repro has been run
    afterwards: float = 0.0  # seconds more for reprokit's workaround
    peak_bytes: int = 0  # of the largest single process
    outcome: str = "verified"
    queries: int | None = None
    ops: int | None = None
    input_bytes: int | None = None
    report: dict = field(default_factory=dict)


class OutOfTime(Exception):
    pass


def python(folder: Path, result: Result, arguments: list[str], limit: float, **env: str) -> tuple[int, str]:
    """Run Python, and add its time and memory to the result. `limit` is for all of the result's commands together."""
    log, start, family = folder / "log.txt", time.monotonic(), set()
    with log.open("w") as output:
        process = psutil.Popen(
            [sys.executable, *arguments], cwd=folder, env=os.environ | env, stdout=output, stderr=output
        )
    try:
        while result.seconds + time.monotonic() - start < limit:
            with contextlib.suppress(psutil.Error):
                family = {process, *process.children(recursive=True)}
                result.peak_bytes = max(result.peak_bytes, *(member.memory_info().rss for member in family))
            with contextlib.suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                return process.wait(_SAMPLE_SECONDS), log.read_text(errors="replace")
        for member in family:
            with contextlib.suppress(psutil.Error):
                member.kill()
        raise OutOfTime
    finally:
        result.seconds += time.monotonic() - start


def run_script(folder: Path) -> Result:
    result = Result()
    python(folder, result, ["model.py"], 1800)
    return result


def run_reprokit(folder: Path, *options: str) -> Result:
    result = Result()
    status, output = python(
        folder, result, ["-m", "reprokit", "minify", "model.py", "-o", "out", "--force", *options], 1800
    )
    if status:
        raise SystemExit(f"reprokit minify exits {status}. Does this torch have the bug?\n{output[-1000:]}")
    result.report = report = json.loads((folder / "out/report.json").read_text())
    result.afterwards = report["seconds"] - report["timing"]["verified"]
    result.seconds -= result.afterwards
    result.queries, result.ops, result.input_bytes = (
        report["queries"],
        report["after"]["ops"],
        report["after"]["input_bytes"],
    )
    return result


def run_pytorch_minifier(folder: Path, wrong_values: bool, isolate: bool, limit: float) -> Result:
    """Run the three documented steps: the script with TORCHDYNAMO_REPRO_AFTER, its launcher, and the repro."""
    result, level = Result(), "4" if wrong_values else "2"
    try:
        python(folder, result, ["model.py"], limit, TORCHDYNAMO_REPRO_AFTER="aot", TORCHDYNAMO_REPRO_LEVEL=level)
        launcher = max(folder.rglob("minifier_launcher.py"), key=os.path.getmtime, default=None)
        if launcher is None:
            result.outcome = "wrote no launcher"
            return result
        (folder / "repro.py").unlink(missing_ok=True)
        flags = [] if isolate else ["--no-isolate"]
        _, output = python(folder, result, [str(launcher), "minify", *flags], limit)
        if not (folder / "repro.py").exists():
            result.outcome = "wrote no repro"
            return result
        status, _ = python(folder, result, ["repro.py"], limit)
    except OutOfTime:
        result.outcome = "stopped"
        return result
    repro = (folder / "repro.py").read_text()
    result.outcome = "verified" if status else "its repro passes"
    result.queries = int(made[-1]) if (made := re.findall(r"Made (\d+) queries", output)) else None
    result.ops = len(re.findall(r"^ +\w+ = (?:torch\.ops\.|\w+\[)", repro, re.M))
    result.input_bytes = sum(map(int, re.findall(r"reader\.storage\([^,]+, (\d+)", repro)))
    return result
