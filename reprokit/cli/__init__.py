"""The commands and their exit status. Imports are late, so that --help answers at once."""

from __future__ import annotations

import re
from dataclasses import fields
from pathlib import Path
from typing import Any

import click
from click import option

import reprokit
from reprokit.cli import parameters
from reprokit.cli.bisecting import bisect
from reprokit.cli.parameters import COUNT, PATH, POSITIVE, WithScriptArguments, flag
from reprokit.status import DIVERGES, NO_DIVERGENCE, NOTHING_TO_MINIFY


def _taken(given: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: given.pop(name) for name in names}


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(reprokit.__version__, prog_name="reprokit")
def main() -> None:
    """Turn a torch.compile failure into a few-line repro, and name the stage to blame.

    TARGET is a script that calls torch.compile, -m package.module, a model file, file.py:factory, or a repro: these
    are run, more than once. Or it is what PyTorch printed or generated (a graph, a log, a .pt2 file): that is only
    read. - is stdin.
    """


main.add_command(bisect)


@main.command(cls=WithScriptArguments)
@click.argument("specs", nargs=-1, required=True, metavar="TARGET...")
@parameters.listing
@parameters.on_a_target
@option("--expect", type=PATH, metavar="REPORT.json", help="Exit 125 if it fails in another way.")
@flag("--explain", help="Show where along the graph the error first exceeds rounding.")
@option("--dump-graphs", type=PATH, metavar="DIR", help="Save each stage's graphs, kernels and logs.")
@option("--junit", type=PATH, metavar="FILE", help="Write the results as JUnit XML.")
def check(**given: Any) -> None:
    """Say which stage diverges from eager, and how. A folder stands for the repros in it.

    Exits 1 if a target diverges, else 125 if one cannot be tested, else 0.
    """
    from reprokit.cli.checking import check_targets

    check_targets(own=_taken(given, "expect", "explain", "dump_graphs"), **given)


@main.command(cls=WithScriptArguments)
@parameters.target
@parameters.writing
@option("--level", type=click.Choice(["torch", "aten"]), default="torch", help="aten: go on in the ATen graph.")
@option("--time-limit", type=POSITIVE, metavar="SECONDS", help="Then verify the best repro so far, and stop.")
@flag("--resume", help="Go on with an unfinished run.")
@flag("--bisect", help="Also find the compiler pass at fault, and a workaround.")
def minify(**given: Any) -> None:
    """Write the smallest repro.py that fails the same way.

    Exits 0 with a verified repro, 3 if nothing diverges, and 125 if no repro can be made and verified.
    """
    from reprokit.cli.running import on_target

    own = _taken(given, "output", "force", "level", "time_limit", "resume", "bisect")
    on_target(reprokit.minify, lambda report: 0 if report.verdict else NOTHING_TO_MINIFY, own, **given)


@main.command(cls=WithScriptArguments)
@parameters.target
@parameters.writing
def render(**given: Any) -> None:
    """Write a repro.py of the whole graph, without reducing it."""
    from reprokit.cli.running import on_target

    own = {**_taken(given, "output", "force"), "reduce": False}
    on_target(reprokit.minify, lambda report: 0, own, **given)


def _shard(context: click.Context, parameter: click.Parameter, value: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d+)/(\d+)", value)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise click.BadParameter("use I/N with I from 1 to N, as in 1/4")
    return int(found[1]), int(found[2])


def _dtypes(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name.removeprefix("torch.") for value in values for name in value.split(",")))


@main.command()
@click.argument("patterns", nargs=-1, metavar="[OP_PATTERN]...")
@option("--ops", metavar="MODULE:LIST", help="Your own (op, samples) pairs, in place of PyTorch's OpInfo database.")
@option("--dtype", "dtypes", multiple=True, metavar="NAME", callback=_dtypes, help="Repeatable. Default: float32.")
@option("--shard", default="1/1", metavar="I/N", callback=_shard, help="Take every Nth operator, from the Ith on.")
@option("--max-samples", type=COUNT, metavar="N", help="Of each operator, before its layouts are varied.")
@flag("--minify", help="Write a repro for each new finding.")
@option("-o", "--output", type=PATH, default=Path("reprokit_sweep"), metavar="DIR", help="Default: reprokit_sweep.")
@option("--baseline", type=PATH, metavar="FILE", help="Known failures, which do not count.")
@flag("--update-baseline", help="Write this sweep's findings into the baseline, and exit 0.")
@flag("--resume", help="Go on with an interrupted sweep.")
@parameters.testing
@parameters.as_json
def sweep(as_json: bool, **given: Any) -> None:
    """Run operators down the stages, with their samples in several layouts.

    OP_PATTERN is a name or a glob. Exits 0 without new findings, 1 with any, and 125 if nothing can be tested.
    """
    from reprokit import api
    from reprokit.cli.running import checked_options, execute
    from reprokit.sweep.result import SweepReport
    from reprokit.sweep.run import SweepRequest, sweep

    request = SweepRequest(**_taken(given, *(field.name for field in fields(SweepRequest))))
    options = checked_options(given)
    if request.update_baseline and not request.baseline:
        raise click.UsageError("--update-baseline needs --baseline FILE")
    execute(
        lambda progress: sweep(api.current_pool(), options, request, progress),
        lambda report: DIVERGES if report.new and not request.update_baseline else NO_DIVERGENCE,
        as_json,
        SweepReport,
    )
