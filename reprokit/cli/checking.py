"""`reprokit check`, on one target or several."""

from __future__ import annotations

import sys
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import click

from reprokit import api, ci
from reprokit.cli.running import checked_options, execute, list_graphs, reported
from reprokit.progress import Progress
from reprokit.report import Report
from reprokit.status import CANNOT_TEST, DIVERGES, NO_DIVERGENCE


def check_targets(
    specs: tuple[str, ...],
    arguments: tuple[str, ...],
    junit: Path | None,
    only_list: bool,
    as_json: bool,
    own: dict[str, Any],
    **options: Any,
) -> NoReturn:
    checked_options(options)
    if len(specs) > 1 and (only_list or own["dump_graphs"]):
        raise click.UsageError("--list and --dump-graphs take one target. Arguments for a script go after --.")
    if only_list:
        list_graphs(specs[0], options["trust"], as_json)

    def work(progress: Progress) -> Report | ci.Reports:
        if junit:
            ci.check_junit_path(junit)
        names = list(dict.fromkeys(name for spec in specs for name in ci.targets_in(spec)))
        reports = ci.Reports()
        for number, name in enumerate(names, 1):
            if len(names) > 1:
                progress.step(f"target {number} of {len(names)}: {name}")
            reports.by_target[name] = reported(partial(api.check, name, arguments, progress=progress, **own, **options))
        if junit:
            ci.write_junit(junit, reports)
        try:
            ci.append_summary(reports)
        except OSError as error:
            print(f"reprokit: $GITHUB_STEP_SUMMARY cannot be written: {error.strerror}", file=sys.stderr)
        return reports.by_target[names[0]] if names == [specs[0]] else reports

    execute(work, _status, as_json)


def _status(result: Report | ci.Reports) -> int:
    if isinstance(result, Report):
        return DIVERGES if result.verdict else NO_DIVERGENCE
    return DIVERGES if result.diverging else CANNOT_TEST if result.untested else NO_DIVERGENCE
