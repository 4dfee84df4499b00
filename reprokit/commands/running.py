"""What every command does around its work: progress, logging, signals, errors and printing the report."""

from __future__ import annotations

import json
import logging
import os
import sys
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import click

from reprokit.commands import api
from reprokit.model.errors import FULL_DISK, CannotTest, Unreadable, is_full_disk
from reprokit.pool import signals
from reprokit.pool.pool import Pool
from reprokit.protocol.redaction import redact, redact_all
from reprokit.read.overview import overview
from reprokit.read.target import read_target
from reprokit.report import terminal
from reprokit.report.progress import Progress
from reprokit.report.report import SCHEMA, Report

_log = logging.getLogger(__name__)


def run_and_print(
    work: Callable[[Progress], Any], as_json: bool, blank: Any = Report, lets_programs_decide: bool = False
) -> Any:
    """Run a command's work, and print and return its report. `blank` makes an empty report of the same class."""
    for stream in (sys.stdout, sys.stderr):
        getattr(stream, "reconfigure", dict)(errors="backslashreplace")
    try:
        with terminal.TerminalProgress() as progress:
            signals.handle(partial(_interrupt, api.current_pool()), lets_programs_decide)
            report = reported(lambda: work(progress), blank)
    except KeyboardInterrupt as interrupt:
        report = interrupt.args[0] if isinstance(interrupt, api.Interrupted) else blank(interrupted=True)
        written = getattr(report, "reduction", None)
        report.error = (
            "interrupted; the best repro so far is written, and --resume goes on" if written else "interrupted"
        )
    finally:
        api.close_workers()
    if as_json:
        click.echo(json.dumps(redact_all(report.as_json()), indent=2))
    else:
        report.show()
    if report.error:
        click.echo(f"reprokit: {terminal.one_line(report.error, 2000)}", err=True)
    return report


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
            return blank(error=f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}")
        if os.environ.get("REPROKIT_DEBUG") or _log.isEnabledFor(logging.INFO):
            click.echo(redact(traceback.format_exc()), err=True)
        reason = str(error).strip().rpartition("\n")[2]
        return blank(error=f"reprokit itself failed ({type(error).__name__}: {reason}). -v shows where.")


def list_graphs(target: str, trust: bool) -> _Overview:
    return _Overview(overview(read_target(target, (), trust)))


class _Overview:
    error, interrupted = None, False

    def __init__(self, rows: list[dict[str, Any]]) -> None:
        self.rows = rows

    def as_json(self) -> dict[str, Any]:
        return {"schema": SCHEMA, "listed": self.rows}

    def show(self) -> None:
        terminal.show_graphs(self.rows)


def _interrupt(pool: Pool) -> None:
    if not (pool.interrupted or pool.closed):  # a second one must not cut the cleaning up short
        pool.interrupted = True
        raise KeyboardInterrupt
