"""Options and exit status. Imports are late, so that --help answers at once."""

from __future__ import annotations

import json
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import click

import reprokit

if TYPE_CHECKING:
    from reprokit.execution.pool import Pool
    from reprokit.report import Report

NO_DIVERGENCE, DIVERGES, NOTHING_TO_MINIFY, CANNOT_TEST, INTERRUPTED = 0, 1, 3, 125, 130

_POSITIVE = click.FloatRange(min=0, min_open=True)


def _device(context: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
    if value is not None and not re.fullmatch(r"cpu|cuda(:\d+)?", value):
        raise click.BadParameter("use cpu, cuda or cuda:N")
    return value


def _regex(context: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
    try:
        re.compile(value or "")
    except re.error as error:
        raise click.BadParameter(f"not a regular expression: {error}") from None
    return value


def _symbols(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> tuple[Any, ...]:
    found = [re.fullmatch(r"(\w+)=(\d{1,18}(\.\d+)?)", item.strip()) for value in values for item in value.split(",")]
    if not all(found):
        raise click.BadParameter("use NAME=N, as in s0=10")
    return tuple((match[1], (float if match[3] else int)(match[2])) for match in found if match)


def _inputs(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    for value in values:
        from reprokit.read.complete import given_input

        try:
            given_input(value)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None
    return values


def _with(*decorators: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def apply(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


_shared = _with(
    click.argument("target"),
    click.argument("arguments", nargs=-1, metavar="[-- SCRIPT ARGUMENTS]"),
    click.option("--fake", is_flag=True, help="Run eager and fake tensors only."),
    click.option("--stage", "stages", multiple=True, metavar="NAME", help="Run eager and this stage only. Repeatable."),
    click.option(
        "--backend", metavar="NAME|MODULE:FUNCTION", help="The last stage. Default: the target's, else inductor."
    ),
    click.option("--device", metavar="cpu|cuda[:N]", callback=_device, help="Default: the target's own devices."),
    click.option("--dynamic/--no-dynamic", default=None, help="Dynamic shapes. Default: as the target does."),
    click.option("--backward/--no-backward", default=None, help="The backward pass. Default: as the target does."),
    click.option(
        "--rtol", type=click.FloatRange(min=0), help="A relative tolerance in place of the measured rounding."
    ),
    click.option(
        "--atol", type=click.FloatRange(min=0), help="An absolute tolerance in place of the measured rounding."
    ),
    click.option(
        "--seed", type=click.IntRange(0, 2**62), default=0, metavar="N", help="For the script and for random inputs."
    ),
    click.option(
        "--jobs", type=click.IntRange(min=1), metavar="N", help="Queries at once. Default: by cores and memory."
    ),
    click.option(
        "--timeout",
        type=_POSITIVE,
        metavar="SECONDS",
        help="For each compiled call. Default: scaled from the first run.",
    ),
    click.option("--match", metavar="REGEX", callback=_regex, help="Count only a failure whose message matches."),
    click.option(
        "--repeat", type=click.IntRange(min=1), metavar="N", help="Try each stage up to N times, for a rare failure."
    ),
    click.option(
        "--max-calls", type=click.IntRange(min=1), metavar="N", help="Stop the script after N compiled calls."
    ),
    click.option("--import", "imports", multiple=True, metavar="MODULE", help="Import this first, for its custom ops."),
    click.option("--trust", is_flag=True, help="Run or unpickle what cannot be read as data, and pasted scripts."),
    click.option("--list", "only_list", is_flag=True, help="List the printed graphs in TARGET, and stop."),
    click.option("--graph", type=click.IntRange(min=1), metavar="N", help="Take only this printed graph."),
    click.option("--sym", "symbols", multiple=True, metavar="NAME=N", callback=_symbols, help="A symbol's value."),
    click.option(
        "--default-sym", "default_symbol", type=click.IntRange(min=0), metavar="N", help="For symbols without one."
    ),
    click.option(
        "--input",
        "inputs",
        multiple=True,
        metavar="NAME=f32[4,8]",
        callback=_inputs,
        help="An input's dtype and shape.",
    ),
    click.option("--json", "as_json", is_flag=True, help="Print the report on stdout, and nothing else there."),
)
_writing = _with(
    click.option(
        "-o",
        "--output",
        "folder",
        type=click.Path(path_type=Path),
        metavar="DIR",
        help="Default: a new reprokit_out folder.",
    ),
    click.option("--force", is_flag=True, help="Replace an earlier run's files in DIR."),
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(reprokit.__version__, prog_name="reprokit")
def main() -> None:
    """Turn a torch.compile failure into a few-line repro, and name the stage to blame.

    TARGET is a script that calls torch.compile, a model file, file.py:factory, or a repro: these are run, more
    than once. Or it is what PyTorch printed or generated (a graph, a log, a .pt2 file): that is only read. - is stdin.
    """


@main.command()
@_shared
@click.option(
    "--expect", type=click.Path(path_type=Path), metavar="REPORT.json", help="Exit 125 if it fails in another way."
)
def check(expect: Path | None, **given: Any) -> None:
    """Say which stage diverges from eager, and how.

    Exits 0 if none does, 1 if one does, and 125 if TARGET cannot be tested.
    """

    def run(pool: Any, target: Any, options: Any, progress: Any) -> Report:
        from reprokit import checking

        return checking.check(pool, target, options, progress, expect)

    _execute(run, lambda report: DIVERGES if report.verdict else NO_DIVERGENCE, **given)


@main.command()
@_shared
@_writing
@click.option("--level", type=click.Choice(["torch", "aten"]), default="torch", help="aten: go on in the ATen graph.")
@click.option("--time-limit", type=_POSITIVE, metavar="SECONDS", help="Then verify the best repro so far, and stop.")
@click.option("--resume", is_flag=True, help="Go on with an unfinished run.")
def minify(folder: Path | None, force: bool, level: str, time_limit: float | None, resume: bool, **given: Any) -> None:
    """Write the smallest repro.py that fails the same way.

    Exits 0 with a verified repro, 3 if nothing diverges, and 125 if no repro can be made and verified.
    """
    run = _minifier(folder=folder, force=force, level=level, time_limit=time_limit, resume=resume)
    _execute(run, lambda report: 0 if report.verdict else NOTHING_TO_MINIFY, **given)


@main.command()
@_shared
@_writing
def render(folder: Path | None, force: bool, **given: Any) -> None:
    """Write a repro.py of the whole graph, without reducing it."""
    _execute(_minifier(folder=folder, force=force, reduce=False), lambda report: 0, **given)


def _minifier(**request: Any) -> Callable[..., Report]:
    def run(pool: Any, target: Any, options: Any, progress: Any) -> Report:
        from reprokit.minify.minification import Request
        from reprokit.minify.run import minify

        return minify(pool, target, options, Request(**request), progress)

    return run


def _interrupt_on_signals(pool: Pool) -> None:
    def interrupt(*_: object) -> None:
        if not (pool.interrupted or pool.closed):  # a second one must not cut the cleaning up short
            pool.interrupted = True
            raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number == signal.SIGINT or signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, interrupt)


def _list(target: Any, as_json: bool) -> NoReturn:
    from reprokit import terminal
    from reprokit.read.overview import overview
    from reprokit.report import SCHEMA

    rows = overview(target)
    if as_json:
        click.echo(json.dumps({"schema": SCHEMA, "listed": rows}, indent=2))
    else:
        terminal.show_graphs(rows)
    sys.exit(0)


def _execute(
    run: Callable[..., Report],
    status_of: Callable[[Report], int],
    target: str,
    arguments: tuple[str, ...],
    as_json: bool,
    only_list: bool,
    **options: Any,
) -> NoReturn:
    from reprokit import terminal
    from reprokit.errors import CannotTest, Unreadable
    from reprokit.execution.pool import Pool
    from reprokit.load.target import read_target
    from reprokit.options import Options
    from reprokit.report import Report

    for stream in (sys.stdout, sys.stderr):
        getattr(stream, "reconfigure", dict)(errors="backslashreplace")
    try:
        loaded = read_target(target, arguments, options["trust"])
        if only_list:
            _list(loaded, as_json)
        with terminal.TerminalProgress() as progress, Pool() as pool:
            _interrupt_on_signals(pool)
            report = run(pool, loaded, Options(**options), progress)
    except KeyboardInterrupt:
        report = Report(interrupted=True)
    except Unreadable as error:
        remedy = "If it is a script that you have read and is safe, --trust runs it instead."
        report = Report(
            error=f"{error} {'It is not valid Python, so --trust cannot run it.' if options['trust'] else remedy}"
        )
    except CannotTest as error:
        report = Report(error=str(error))
    except OSError as error:
        report = Report(error=f"{error.strerror or error}{f': {error.filename}' * bool(error.filename)}")
    except Exception as error:
        if os.environ.get("REPROKIT_DEBUG"):
            traceback.print_exc()
        reason = str(error).strip().rpartition("\n")[2]
        report = Report(
            error=f"reprokit itself failed ({type(error).__name__}: {reason}). REPROKIT_DEBUG=1 shows where."
        )
    if report.interrupted:
        report.error = "interrupted" + (
            "; the best repro so far is written, and --resume goes on" if report.reduction else ""
        )
    if as_json:
        click.echo(json.dumps(report.as_json(), indent=2))
    else:
        terminal.show(report)
    if report.error:
        click.echo(f"reprokit: {terminal.one_line(report.error, 2000)}", err=True)
    sys.exit(INTERRUPTED if report.interrupted else CANNOT_TEST if report.error else status_of(report))
