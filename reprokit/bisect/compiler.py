"""`reprokit bisect passes` on a target."""

from __future__ import annotations

import tempfile
from pathlib import Path

from reprokit.bisect.commands import private_caches
from reprokit.bisect.history import reporting
from reprokit.bisect.passes import PassSearch
from reprokit.bisect.result import BisectReport
from reprokit.checking import lab_for, report_of
from reprokit.diagnose import HUNTING_PATIENCE, diagnose
from reprokit.errors import CannotTest
from reprokit.execution.pool import Pool
from reprokit.load.target import Target
from reprokit.options import Options
from reprokit.progress import Progress


def bisect_passes(target: Target, options: Options, progress: Progress) -> BisectReport:
    with tempfile.TemporaryDirectory(prefix="reprokit-") as folder, Pool(private_caches(Path(folder))) as pool:
        return bisect_passes_in(pool, target, options, progress)


def bisect_passes_in(pool: Pool, target: Target, options: Options, progress: Progress) -> BisectReport:
    report = BisectReport("step at fault")
    with reporting(report), tempfile.TemporaryDirectory(dir=pool.scratch) as folder:
        lab = lab_for(pool, target, options, Path(folder))
        diagnosis = diagnose(lab, target, progress, every_stage=False, patience=HUNTING_PATIENCE)
        table, error = diagnosis.table, report_of(lab, diagnosis).error
        if error or (table.verdict and not table.case):
            raise CannotTest(error or "the failure shows only in the whole script, whose passes cannot be searched.")
        if table.case and table.verdict:
            PassSearch(lab, table, table.case, report, progress).run()
        else:
            report.same_ends = "it does not fail with every pass on."
    return report
