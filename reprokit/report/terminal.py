"""What the user sees. Foreign text is always wrapped in Text, so that rich reads no markup in it."""

from __future__ import annotations

import io
import math
import sys
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from reprokit.model.error_table import ErrorTable
from reprokit.model.outcome import COST, Divergence, Outcome
from reprokit.model.paths import near
from reprokit.model.reasons import Reason
from reprokit.model.rounding import Rounding
from reprokit.protocol.redaction import redact
from reprokit.render.text import one_line
from reprokit.report.progress import Progress
from reprokit.report.report import Reduction, Report
from reprokit.report.status import FAILED

_LONGEST_DIFF = 24
_STYLES = {"ok": "green", "diverged": "bold red", "unsupported": "yellow", "skipped": "dim"}
_LONGEST_SHOWN_REPRO = 120
_ROWS_AROUND = 16
_MOST_COSTS = 10


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _size(size: dict[str, int]) -> str:
    return f"{counted(size['ops'], 'op')}, {counted(size['inputs'], 'input')}, {counted(size['input_bytes'], 'byte')}"


class TerminalProgress(Progress):
    """One live line on a terminal, and a plain line for each change elsewhere. All of it goes to stderr."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False)
        self._start = time.monotonic()
        self._text, self._last_size = "starting", ""
        self._spinner = Spinner("dots")
        self._live = None
        if self._console.is_terminal:
            self._live = Live(console=self._console, get_renderable=self._line, transient=True, redirect_stdout=False)

    def __enter__(self) -> TerminalProgress:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def _line(self) -> Spinner:
        self._spinner.update(text=Text(self._stamped(), no_wrap=True, overflow="ellipsis"))
        return self._spinner

    def _stamped(self) -> str:
        return f"[{time.monotonic() - self._start:3.0f} s] {self._text}"

    def step(self, text: str) -> None:
        self._text = one_line(text, 2000)
        if not self._live:
            print(self._stamped(), file=sys.stderr, flush=True)

    def reducing(self, size: dict[str, int], queries: int, current_pass: str) -> None:
        self._text = f"{_size(size)} | {queries} queries | {current_pass}"
        if _size(size) != self._last_size:
            self._last_size = _size(size)
            self.step(self._text)

    def counting(self, done: int, total: int, text: str) -> None:
        filled = 20 * done // total
        self._text = one_line(f"[{'#' * filled}{'.' * (20 - filled)}] {done}/{total} | {text}")
        if filled != 20 * (done - 1) // total:
            self.step(self._text)

    def announce(self, text: str) -> None:
        self._console.print(Text(text), soft_wrap=True)

    def target_output(self, line: str) -> None:
        if self._live:
            self._console.print(Text.from_ansi(line.rstrip("\n")), soft_wrap=True)
        else:
            sys.stderr.write(line)


def as_text(report: Report) -> str:
    text = io.StringIO()
    show(report, Console(file=text, highlight=False, force_terminal=False, force_jupyter=False))
    return (text.getvalue() + redact(report.error or "")).rstrip()


def say_on(console: Console, label: str, text: str, style: str = "bold") -> None:
    console.print(Text.assemble((label, style), " ", one_line(text, 2000)), soft_wrap=True)


def show(report: Report, console: Console | None = None) -> None:
    console = console or Console(highlight=False)
    say = partial(say_on, console)
    if report.rounding and report.rounding.failed_assertion:
        say("Rounding:", f"the assertion at {report.rounding.failed_assertion} fails by rounding alone.", "bold yellow")
        console.print()
    if report.table:
        show_stages(console, report.stages)
        console.print()
    if verdict := report.verdict:
        say("Verdict:", _graded(verdict), "bold yellow" if verdict.is_warning else "bold red")
        if report.where and (report.calls > 1 or not report.reduction):
            say("Seen in:", f"{report.where}, {verdict.phase} pass")
        if report.graph_at_fault and report.table and report.table.case and report.table.case.settings.backward:
            say("At fault:", str(report.graph_at_fault))
    elif report.table and not report.compared:
        say("Verdict:", "none: fake tensors were propagated, and nothing real was compared", "bold yellow")
    elif report.table and not (report.findings or report.error):
        sought = "such cost" if report.stages[-1].stage == COST else "divergence"
        say(
            "Verdict:",
            f"no {sought} in {counted(report.graphs, 'graph')} over {counted(report.calls, 'call')}",
            "bold green",
        )
    if report.blame:
        say("Blame:", str(report.blame))
        lines = report.blame.diff.splitlines()
        for line in [*lines[:_LONGEST_DIFF], *["... the rest is in the --json report"] * (len(lines) > _LONGEST_DIFF)]:
            console.out(f"  {redact(line)[:200]}")
    if report.culprit:
        say("Culprit:", report.culprit)
    if cause := report.likely_cause:
        say("Likely cause:", cause.message)
    shown = [outcome.divergence for outcome in report.stages]
    for finding in report.findings:
        if finding.inputs and not (report.reduction and finding == verdict):
            say("Finding:", str(finding))
            show_details(console, finding)
        elif finding not in shown and finding != verdict:
            say("Also:", _graded(finding))
    for label, text in _rounding(report.rounding) if report.rounding else ():
        say(label, text)
    if report.errors:
        _show_errors(console, report.errors)
    for ops, location in report.origins[:12] if report.reduction or not (verdict and verdict.inputs) else ():
        details = " in ".join(filter(None, [ops, location.module_in_words]))
        say(
            "Source:",
            f"{location.place}: {location.code}" + (f"  ({details})" if details else ""),
        )
    if reduction := report.reduction:
        for label, text in _facts(reduction, report.seconds):
            say(label, text)
    if report.sites and not report.reduction:
        for label, text in _what_was_tested(report):
            say(label, text)
    _show_costs(console, report)
    for note in report.notes:
        if note != report.error and (note not in report.remarks or not report.fails):
            say("Note:", note, "yellow")
    if reduction:
        if reduction.text.count("\n") <= _LONGEST_SHOWN_REPRO and not report.error:
            console.print()
            if console.is_terminal:
                console.print(Syntax(reduction.text.rstrip(), "python", theme="ansi_dark", word_wrap=True))
            else:
                console.out(reduction.text.rstrip())
            console.print()
        state = "verified with plain python" if reduction.verified else "not verified"
        say(
            "Wrote",
            f"{near(str(reduction.repro))} ({state})"
            + (f", with {' and '.join(reduction.documents)}" if reduction.documents else ""),
        )
        if reduction.kernel:
            say("Wrote", f"{near(str(reduction.kernel))} (verified with plain python)")
    if workaround := report.tested_workaround:
        say("Workaround:", workaround.line, "bold green")
        console.print(Text(f"  {one_line(workaround.use, 2000)}"), soft_wrap=True)


def _rounding(rounding: Rounding) -> Iterator[tuple[str, str]]:
    yield "Difference:", rounding.answer
    if rounding.errors.difference:
        yield "Against float64:", f"{rounding.against_float64} (relative, in the norm)"
    if start := rounding.start:
        at = start.source
        place = f" at {at.place}: {at.code}" + (f" (in {at.module_in_words})" if at.module else "") if at else ""
        yield "Starts at:", f"{start.op}{place}" + (f"; {start.why}" if start.why else "")
    for line, left in rounding.settings:
        yield "Tried:", f"`{line}` leaves " + (f"a difference of {left:.2g}" if left else "no difference")
    if rounding.has_a_tolerance:
        (rtol, atol), fault = rounding.errors.tolerance, rounding.errors.smallest_fault
        yield (
            "Tolerance:",
            f"rtol={rtol:g}, atol={atol:g} lets it pass, and still fails a result that is off by {100 * fault:.2g}%",
        )


def _what_was_tested(report: Report) -> list[tuple[str, str]]:
    sites = [site for site in report.sites if site.calls]
    passed = Counter[str]()
    missing: dict[str, dict[str, None]] = {}
    for entry in (entry for site in report.sites for entry in site.checks):
        passed[entry.check] += entry.calls if entry.result != FAILED else 0
        if entry.reason and entry.reason is not Reason.NOT_APPLICABLE:
            missing.setdefault(entry.reason.in_words, {})[entry.check] = None
    of = f"{counted(sum(site.calls for site in sites), 'call')} at {counted(len(sites), 'site')}"
    lines = [("Tested:", f"of {of}: " + ", ".join(f"{check} {calls:,}" for check, calls in (+passed).items()))]
    gaps = [f"{', '.join(checks)} ({why})" for why, checks in missing.items()]
    if coverage := report.coverage:
        gaps += [f"{counted(calls, 'call')} ({why})" for why, calls in coverage.not_compared]
        gaps += [f"{counted(count, 'graph')} in float64 ({why})" for why, count in coverage.inspection.graphs_left_out]
    return [*(lines if +passed else ()), *([("Not tested:", "; ".join(gaps))] if gaps else ())]


def _show_costs(console: Console, report: Report) -> None:
    failing, times = report.failing_costs, report.compile_times
    shown = sorted(report.costs, key=lambda cost: cost not in failing)[:_MOST_COSTS]
    if shown:
        say_on(
            console,
            "Costs:",
            f"{len(report.costs)} found" + (f", of which {len(failing)} fail the check" if failing else ""),
        )
    for cost in shown:
        place = f"{cost.at.place}: {cost.at.code}" if cost.at else ""
        style = "bold red" if cost in failing else "dim" if cost.is_known or cost.is_normal else "yellow"
        head = (f"  {cost.kind:12} {cost.count:3}x", style), "  known" * cost.is_known, "  ", one_line(place, 200)
        console.print(Text.assemble(*head), soft_wrap=True)
        for text in filter(None, [cost.message, "" if cost.is_known else cost.hint]):
            console.print(Text(f"      {one_line(text, 400)}"), soft_wrap=True)
    if len(report.costs) > len(shown):
        console.out(f"  {len(report.costs) - len(shown)} more are in the --json report")
    if times and times[0].seconds >= 1 and not report.reduction:
        phases = ", ".join(f"{phase} {seconds:.1f}" for phase, seconds in times[0].phases.items())
        slowest = f"; the slowest, of {counted(times[0].ops, 'op')}, {times[0].seconds:.1f} s" if times[1:] else ""
        total = sum(time.seconds for time in times)
        say_on(console, "Compiling:", f"{total:.1f} s for {counted(len(times), 'graph')}{slowest} ({phases})")


def _graded(finding: Divergence) -> str:
    return f"{finding} (a warning)" if finding.is_warning else str(finding)


def show_graphs(rows: list[dict[str, Any]]) -> None:
    for row in rows:
        size = row["error"] or f"{counted(row['ops'], 'op')}, {counted(row['inputs'], 'input')}"
        size += f", symbols {' '.join(row['symbols'])}" if row["symbols"] else ""
        place = f"{row['file']}:{row['line']}" if row["line"] else row["file"]
        print(
            f"{row['number']:>{len(str(len(rows)))}}",
            *(one_line(part) for part in (place, row["title"], size) if part),
            sep="  ",
        )


def show_stages(console: Console, outcomes: tuple[Outcome, ...]) -> None:
    rows = [
        (o.stage, o.divergence.kind if o.divergence else o.status, one_line(o.message or ""), _STYLES[o.status])
        for o in outcomes
    ]
    if not console.is_terminal:
        width = max(len(row[0]) for row in rows)
        for stage, result, message, _ in rows:
            console.out(f"{stage:{width}}  {result:13}  {message}".rstrip())
        return
    table = Table("Stage", "Result", "Detail", box=None, pad_edge=False)
    table.columns[0].no_wrap = table.columns[1].no_wrap = True
    for stage, result, message, style in rows:
        table.add_row(Text(stage), Text(result, style), Text(message, overflow="fold"))
    console.print(table)


def show_details(console: Console, finding: Divergence) -> None:
    at = finding.source
    source = f"{at.place}: {at.code}" if at else None
    backward = "in the backward pass" if finding.phase == "backward" else None
    rows = [("inputs", "; ".join(finding.inputs)), ("real", finding.real), ("fake", finding.fake)]
    for label, text in [*rows, ("from", ", ".join(filter(None, [source, backward])))]:
        if text:
            console.print(Text.assemble((f"  {label:7}", "dim"), one_line(text, 600)), soft_wrap=True)


def _show_errors(console: Console, errors: ErrorTable) -> None:
    block = "#" if console.options.ascii_only else "\u2588"

    def cell(error: float) -> str:
        """A step of the bar is a factor of ten, from 1e-9."""
        steps = min(max(round(math.log10(error)) + 9, 0), 10) if error else 0
        return f"{error:7.1e} {block * steps:10}"

    first = errors.rows.index(errors.first) if errors.first else 0
    start, end = max(first - _ROWS_AROUND, 0), first + _ROWS_AROUND // 2 + 1
    width = max(len(row.op) for row in errors.rows[start:end])
    console.print(Text(f"\nError of the {errors.of} against float64:", "bold"))
    console.out(f"  {'op':{width}}  {'eager':18}  {errors.stage:18}  source")
    for index, row in enumerate(errors.rows[start:end], start):
        source = row.source.place if row.source else ""
        marker = "  <- first above rounding" if index == first else ""
        line = f"  {row.op:{width}}  {cell(row.eager_error)}  {cell(row.stage_error)}  {one_line(source)}{marker}"
        console.print(Text(line, "red" if row.exceeds_rounding else ""), soft_wrap=True)
    if hidden := len(errors.rows) - len(errors.rows[start:end]):
        console.out(f"  {hidden} more ops are in the --json report")
    console.print()


def _facts(reduction: Reduction, seconds: float) -> list[tuple[str, str]]:
    facts = [("Needs:", "; ".join(reduction.needs)), ("Does not matter:", ", ".join(reduction.irrelevant))]
    facts += [("Flaky:", f"it fails in {reduction.rate[0]} of {reduction.rate[1]} runs")] if reduction.rate else []
    facts += [("Another failure, of a smaller graph:", str(other)) for other in reduction.other_failures[:3]]
    if reduction.queries or reduction.before != reduction.after:
        change = f"{_size(reduction.before)} -> {_size(reduction.after)}"
        facts.append(("Size:", f"{change}, in {reduction.queries} queries and {seconds:.0f} s"))
    return [(label, text) for label, text in facts if text]
