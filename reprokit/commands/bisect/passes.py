"""Run `reprokit bisect passes` on a target."""

from __future__ import annotations

import tempfile
from dataclasses import replace
from pathlib import Path

from reprokit.commands.bisect.external import private_caches
from reprokit.commands.bisect.history import reporting
from reprokit.commands.bisect.pass_search import PassSearch
from reprokit.commands.bisect.result import BisectReport
from reprokit.commands.check import client_for, report_of
from reprokit.commands.workaround.original import Original
from reprokit.diagnose.driver import HUNTING_PATIENCE, diagnose
from reprokit.model.errors import CannotTest
from reprokit.model.options import Options
from reprokit.pool.pool import Pool
from reprokit.read.target import Target
from reprokit.report.progress import Progress


def bisect_passes(target: Target, options: Options, progress: Progress) -> BisectReport:
    with tempfile.TemporaryDirectory(prefix="reprokit-") as folder, Pool(private_caches(Path(folder))) as pool:
        return bisect_passes_in(pool, target, options, progress)


def bisect_passes_in(pool: Pool, target: Target, options: Options, progress: Progress) -> BisectReport:
    report = BisectReport("step at fault")
    with reporting(report), tempfile.TemporaryDirectory(dir=pool.scratch) as folder:
        client = client_for(pool, target, options, Path(folder))
        diagnosis = diagnose(client, target, progress, every_stage=False, patience=HUNTING_PATIENCE)
        client.options = replace(client.options, fail_on_warning=True)
        table, error = diagnosis.table, report_of(client, diagnosis).error
        if error or (table.verdict and not table.case):
            raise CannotTest(error or "the failure shows only in the whole script, whose passes cannot be searched.")
        if table.case and table.verdict:
            search = PassSearch(client, table, report, progress)
            settings = search.run()
            tested = map(Original(search.client, diagnosis).with_setting, settings)
            report.workaround = next((workaround.line for workaround in tested if workaround), None)
        else:
            report.same_ends = "it does not fail with every pass on."
    return report
