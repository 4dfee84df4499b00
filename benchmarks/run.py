"""Measure reprokit beside PyTorch's minifier, and print Markdown tables. See docs/performance.md."""

from __future__ import annotations

import os
import shutil
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click
from scripts import BUGS
from tools import Result, run_pytorch_minifier, run_reprokit, run_script

PARTS = ("minifier", "layers", "memory", "jobs")
PHASES = ("Script and diagnosis, s", "Reduction, s", "Verification, s", "Then the workaround, s")


class Bench:
    """Runs each tool from the same cache: that of a user who has just run the script and seen it fail."""

    def __init__(self, root: Path) -> None:
        self.work, self.cache, self.saved = root / "work", root / "cache", root / "saved"
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(self.cache)
        # Only kernels are cached: a cached graph would skip the hook by which PyTorch's minifier starts.
        os.environ.update(TORCHINDUCTOR_FX_GRAPH_CACHE="0", TORCHINDUCTOR_AUTOGRAD_CACHE="0")
        self.saved.mkdir()

    def empty_the_cache(self) -> None:
        shutil.rmtree(self.saved)
        self.saved.mkdir()

    def prepare(self, script: str) -> Result:
        self.script = script
        result = self.measure(run_script)
        shutil.rmtree(self.saved)
        shutil.copytree(self.cache, self.saved)
        return result

    def measure(self, tool: Callable[[Path], Result]) -> Result:
        for folder in (self.work, self.cache):
            shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(self.saved, self.cache)
        self.work.mkdir()
        (self.work / "model.py").write_text(self.script)
        return tool(self.work)


def row(*cells: object) -> None:
    print("| " + " | ".join("" if cell is None else str(cell) for cell in cells) + " |", flush=True)


def table(*titles: str) -> None:
    print()
    row(*titles)
    row(*["---"] * len(titles))


def megabytes(result: Result) -> int:
    return round(result.peak_bytes / 2**20)


def against_plain_runs(runs: dict[str, tuple[Result, Result, Result]]) -> None:
    """A first run has an empty kernel cache. reprokit starts from the cache that it leaves, as does a second."""
    table("Bug", "First run, s", "Second, s", "reprokit, s", "Times the first", "Times the second", *PHASES)
    for name, (first, second, ours) in runs.items():
        ratios = (f"{ours.seconds / plain.seconds:.1f}" for plain in (first, second))
        row(name, *(f"{result.seconds:.0f}" for result in (first, second, ours)), *ratios, *phases(ours))


def phases(result: Result) -> list[str]:
    timing = result.report["timing"]
    verifying = timing["verified"] - timing["diagnosis"] - timing["reduction"]
    return [f"{seconds:.0f}" for seconds in (timing["diagnosis"], timing["reduction"], verifying, result.afterwards)]


def against_the_minifier(bench: Bench, names: list[str], isolated: list[str], patience: float) -> None:
    table("Bug", "Tool", "Seconds", "Times reprokit's", "Queries", "Ops", "Input bytes", "Peak MB", "Outcome")
    ratios: dict[str, list[float]] = {"--no-isolate": [], "default": []}
    runs = {}
    for name in names:
        bench.empty_the_cache()
        runs[name] = bench.prepare(BUGS[name].script()), bench.measure(run_script), bench.measure(run_reprokit)
        ours = runs[name][-1]
        queries = f"{ours.queries} ({ours.report.get('graph_queries')})"
        row(
            name,
            "reprokit",
            f"{ours.seconds:.0f}",
            1,
            queries,
            ours.ops,
            ours.input_bytes,
            megabytes(ours),
            ours.outcome,
        )
        for mode in ("--no-isolate", "default") if name in isolated else ("--no-isolate",):
            tool = partial(
                run_pytorch_minifier,
                wrong_values=BUGS[name].wrong_values,
                isolate=mode == "default",
                limit=patience * ours.seconds,
            )
            theirs = bench.measure(tool)
            ratio = theirs.seconds / ours.seconds
            if theirs.outcome in ("verified", "stopped"):
                ratios[mode].append(ratio)
            shown = f"over {ratio:.1f}" if theirs.outcome == "stopped" else f"{ratio:.1f}"
            row(
                "",
                mode,
                f"{theirs.seconds:.0f}",
                shown,
                theirs.queries,
                theirs.ops,
                theirs.input_bytes,
                megabytes(theirs),
                theirs.outcome,
            )
    for mode, values in ratios.items():
        if values:
            print(f"\nMedian against {mode}: {statistics.median(values):.1f} times, over {len(values)} bugs.")
    against_plain_runs(runs)


def with_more_layers(bench: Bench, name: str) -> None:
    table("Layers", "Ops", "Queries", "To the minimal graph", "Seconds", "Supervisor CPU seconds")
    for layers in (4, 40):
        bench.prepare(BUGS[name].script(layers=layers))
        result = bench.measure(run_reprokit)
        report = result.report
        row(
            layers,
            report["before"]["ops"],
            result.queries,
            report["graph_queries"],
            f"{result.seconds:.0f}",
            report["timing"]["supervisor_cpu"],
        )


def with_a_large_model(bench: Bench, name: str) -> None:
    table("Input MB", "The script's peak MB", "reprokit's largest process, MB", "Ratio")
    script = bench.prepare(BUGS[name].script(layers=8, width=1024, tokens=128))
    ours = bench.measure(run_reprokit)
    row(
        round(ours.report["before"]["input_bytes"] / 2**20),
        megabytes(script),
        megabytes(ours),
        f"{ours.peak_bytes / script.peak_bytes:.2f}",
    )


def with_more_jobs(bench: Bench, names: list[str], jobs: int) -> None:
    """An edit is built on the last accepted one, so no number of jobs can go below the time of those queries."""
    table("Bug", "--jobs", *PHASES[:3], "Accepted queries, s", "To a verified repro, s", "Speed-up", "Same repro")
    for name in names:
        bench.prepare(BUGS[name].script())
        runs = []
        for count in (1, jobs):
            options = ("--no-workaround", "--jobs", str(count), "--device", BUGS[name].device)
            result = bench.measure(lambda folder, options=options: run_reprokit(folder, *options))
            repro = (bench.work / "out/repro.py").read_text()
            runs.append((result.seconds, repro))
            alone, first_repro = runs[0]
            row(
                name,
                count,
                *phases(result)[:3],
                result.report["timing"]["accepted"],
                f"{result.seconds:.0f}",
                f"{alone / result.seconds:.1f}",
                "yes" if repro == first_repro else "no",
            )


@click.command()
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu")
@click.option("--part", "parts", type=click.Choice(PARTS), multiple=True, help="Default: all.")
@click.option("--bug", "bugs", type=click.Choice(list(BUGS)), multiple=True, help="Default: all of the device.")
@click.option(
    "--isolated", type=click.Choice(list(BUGS)), multiple=True, help="Run the slow default mode on these only."
)
@click.option("--patience", default=12.0, help="Stop PyTorch's minifier at this many times reprokit's time.")
def main(
    device: str, parts: tuple[str, ...], bugs: tuple[str, ...], isolated: tuple[str, ...], patience: float
) -> None:
    names = list(bugs) or [name for name, bug in BUGS.items() if bug.device == device]
    with tempfile.TemporaryDirectory() as root:
        bench = Bench(Path(root))
        measurements = {
            "minifier": lambda: against_the_minifier(bench, names, list(isolated) or names, patience),
            "layers": lambda: with_more_layers(bench, names[0]),
            "memory": lambda: with_a_large_model(bench, names[0]),
            "jobs": lambda: with_more_jobs(bench, names[:2], min(os.cpu_count() or 1, 8)),
        }
        for part in parts or PARTS:
            measurements[part]()


if __name__ == "__main__":
    main()
