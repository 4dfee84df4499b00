"""What every command does around its work: progress, signals, errors, output and exit status."""

from __future__ import annotations

import json
import os
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

import click

from reprokit import api, terminal
from reprokit.errors import FULL_DISK, CannotTest, Unreadable, is_full_disk
from reprokit.execution.pool import Pool
from reprokit.load.target import read_target
from reprokit.options import Options
from reprokit.progress import Progress
from reprokit.read.overview import overview
from reprokit.report import SCHEMA, Report
from reprokit.status import CANNOT_TEST, INTERRUPTED


def checked_options(given: dict[str, Any]) -> Options:
    try:
        return api.options_from(given)
    except ValueError as error:
        raise click.UsageError(str(error)) from None


def execute(
    work: Callable[[Progress], Any], status_of: Callable[[Any], int], as_json: bool, blank: Any = Report
) -> NoReturn:
    """`work` returns a report, and `blank` makes an empty one of its kind."""
    for stream in (sys.stdout, sys.stderr):
        getattr(stream, "reconfigure", dict)(errors="backslashreplace")
    try:
        with terminal.TerminalProgress() as progress:
            _interrupt_on_signals(api.current_pool())
            report = reported(lambda: work(progress), blank)
    except KeyboardInterrupt as interrupt:
        report = interrupt.args[0] if isinstance(interrupt, api.Interrupted) else blank(interrupted=True)
        written = getattr(report, "reduction", None)
        report.error = "interrupted" + "; the best repro so far is written, and --resume goes on" * bool(written)
    finally:
        api.close_workers()
    if as_json:
        click.echo(json.dumps(report.as_json(), indent=2))
    else:
        report.show()
    if report.error:
        click.echo(f"reprokit: {terminal.one_line(report.error, 2000)}", err=True)
    sys.exit(INTERRUPTED if report.interrupted else CANNOT_TEST if report.error else status_of(report))


def reported(work: Callable[[], Any], blank: Any = Report) -> Any:
    """Any failure of the run itself, as a report with an error."""
    try:
        return work()
    except Unreadable as error:
        return blank(error=f"{error} If it is valid Python that you have read and is safe, --trust runs it instead.")
    except CannotTest as error:
        return error.report or blank(error=str(error))
    except Exception as error:
        if is_full_disk(str(error)):
            return blank(error=FULL_DISK)
        if isinstance(error, OSError):
            return blank(error=f"{error.strerror or error}{f': {error.filename}' * bool(error.filename)}")
        if os.environ.get("REPROKIT_DEBUG"):
            traceback.print_exc()
        reason = str(error).strip().rpartition("\n")[2]
        return blank(error=f"reprokit itself failed ({type(error).__name__}: {reason}). REPROKIT_DEBUG=1 shows where.")


def on_target(
    function: Callable[..., Report],
    status_of: Callable[[Report], int],
    own: dict[str, Any],
    target: str,
    arguments: tuple[str, ...],
    only_list: bool,
    as_json: bool,
    **options: Any,
) -> NoReturn:
    checked_options(options)
    if only_list:
        list_graphs(target, options["trust"], as_json)
    execute(lambda progress: function(target, arguments, progress=progress, **own, **options), status_of, as_json)


def list_graphs(target: str, trust: bool, as_json: bool) -> NoReturn:
    execute(lambda _: _Overview(overview(read_target(target, (), trust))), lambda _: 0, as_json)


class _Overview:
    error, interrupted = None, False

    def __init__(self, rows: list[dict[str, Any]]) -> None:
        self.rows = rows

    def as_json(self) -> dict[str, Any]:
        return {"schema": SCHEMA, "listed": self.rows}

    def show(self) -> None:
        terminal.show_graphs(self.rows)


def _interrupt_on_signals(pool: Pool) -> None:
    def interrupt(*_: object) -> None:
        if not (pool.interrupted or pool.closed):  # a second one must not cut the cleaning up short
            pool.interrupted = True
            raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number == signal.SIGINT or signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, interrupt)
