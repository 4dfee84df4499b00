"""`reprokit bisect versions`: find the torch release that introduced or fixed a failure."""

from __future__ import annotations

import contextlib
import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from reprokit.commands.bisect.environments import Environments, is_prerelease, torch_version_of, version_key
from reprokit.commands.bisect.history import History, reporting
from reprokit.commands.bisect.result import BisectReport
from reprokit.commands.bisect.search import in_a_row
from reprokit.commands.bisect.standalone import Standalone
from reprokit.commands.minify import minify
from reprokit.minify.minification import Request
from reprokit.model.errors import CannotTest
from reprokit.model.options import Options
from reprokit.pool.client import FIRST_TIMEOUT
from reprokit.pool.pool import Pool
from reprokit.read.target import Target
from reprokit.report.progress import Progress

Pythons = dict[str, Callable[[], Path]]  # by torch version, oldest first


@dataclass(frozen=True)
class VersionsRequest:
    good: str | None = None
    bad: str | None = None
    pythons: tuple[Path, ...] = ()
    index_url: str | None = None
    cache_dir: Path | None = None
    test_all: bool = False
    find_fix: bool = False


def bisect_versions(target: Target, options: Options, request: VersionsRequest, progress: Progress) -> BisectReport:
    if len(options.fail_on) > 1:
        raise CannotTest("one repro shows one cost. Give --fail-on once.")
    report = BisectReport("first fixed version" if request.find_fix else "first bad version")
    with reporting(report), tempfile.TemporaryDirectory(prefix="reprokit-") as folder:
        if (
            request.good
            and request.bad
            and version_key(request.good) > version_key(request.bad)
            and not request.find_fix
        ):
            raise CannotTest(
                "the bad version is older than the good one. Swap them, or pass --find-fix to find the fix."
            )
        pythons = _existing(request, report) if request.pythons else _from_the_index(request, progress)
        versions = list(pythons)
        bad, good = (versions[0], versions[-1]) if request.find_fix else (versions[-1], versions[0])
        repro = _repro_of(target, options, pythons[bad], pythons[good], Path(folder), progress)
        standalone = Standalone(repro, options.repeat or 1, (options.timeout or 0) + FIRST_TIMEOUT)
        history = History(lambda version, _: standalone.failures(pythons[version]()), options.match, report, progress)
        for version in (bad, *versions) if request.test_all else ():
            history.mark(version)
        if history.ends_differ(bad, good):
            # A failure may come and go, and with all versions tested the first change is known.
            alike = [v for v in versions if v in history.results and history.mark(v) is history.mark(versions[-1])]
            history.find(in_a_row(versions[1 : versions.index(alike[0]) + 1]), request.find_fix)
        report.tested.sort(key=lambda tested: versions.index(tested.point))
    return report


def _between(versions: list[str], request: VersionsRequest, where: str) -> list[str]:
    keys = [version_key(version) for version in versions]
    ends = [version_key(end) for end in (request.good, request.bad) if end]
    for end in (end for end in (request.good, request.bad) if end and version_key(end) not in keys):
        raise CannotTest(f"{where} no torch {end}. There are: {', '.join(versions[-12:])}.")
    if len(ends) == 1:
        is_old_end = bool(request.good) != request.find_fix
        ends.append(keys[-1] if is_old_end else keys[0])
    low, high = min(ends or keys), max(ends or keys)
    return [version for version, key in zip(versions, keys, strict=True) if low <= key <= high]


def _existing(request: VersionsRequest, report: BisectReport) -> Pythons:
    found: dict[str, Path] = {}
    for given in request.pythons:
        python = (given / "bin" / "python" if given.is_dir() else given).absolute()
        try:
            version = torch_version_of(python)
        except CannotTest as error:
            report.notes.append(f"left out: {error}")
            continue
        found[version if version not in found else f"{version} ({given})"] = python
    if not found:
        raise CannotTest("none of the Pythons can import torch. Check --python.")
    chosen = _between(sorted(found, key=version_key), request, "the given Pythons have")
    return {version: partial(found.__getitem__, version) for version in chosen}


def _from_the_index(request: VersionsRequest, progress: Progress) -> Pythons:
    progress.step("asking the index for torch's releases")
    environments = Environments(request.cache_dir, request.index_url)
    prereleases = any(map(is_prerelease, filter(None, (request.good, request.bad))))
    versions = _between(environments.releases(prereleases), request, "for this Python, the index has")
    needed = len(versions) if request.test_all else 2 + math.ceil(math.log2(max(len(versions) - 1, 1)))
    progress.announce(environments.download_size(versions, needed))
    return {version: partial(environments.python_with, version) for version in versions}


def _repro_of(
    target: Target,
    options: Options,
    bad: Callable[[], Path],
    good: Callable[[], Path],
    folder: Path,
    progress: Progress,
) -> Path:
    """Return a standalone repro, made with our torch if that shows the failure, else with the bad one.

    If neither shows it, it is one of results that differ between the ends, or else one that compares all values.
    """
    as_written = replace(options, match=None, repeat=None, timeout=None, jobs=None, trust=False) == Options()
    if target.repro and target.script is None and as_written:
        return target.path
    progress.step(f"making a standalone repro of {target.name}")
    options = replace(options, fail_on=(), reduce_for=next(iter(options.fail_on), None))
    options, request = replace(options, repeat=None), Request(folder / "repro", force=True)
    with Pool() as pool:
        report = minify(pool, target, options, request, progress)
        if not report.verdict:
            with contextlib.suppress(CannotTest), Pool(python=bad()) as other:
                report = minify(other, target, options, request, progress)
                if not (report.verdict or report.interrupted or options.judge or options.only_fake or options.device):
                    report = minify(other, target, replace(options, against=str(good())), request, progress)
        if options.reduce_for and not (report.verdict or report.error or report.interrupted):
            raise CannotTest(
                f"{target.name} has no cost of the kind {options.reduce_for}, here or with the bad version."
            )
        if not (options.reduce_for or (report.verdict and report.reduction and report.reduction.verified)):
            report = (
                report
                if report.interrupted
                else minify(pool, target, options, replace(request, reduce=False), progress)
            )
    if report.interrupted:
        raise KeyboardInterrupt
    if report.error or not report.repro:
        raise CannotTest(f"no standalone repro can be made of {target.name}: {report.error}")
    return report.repro
