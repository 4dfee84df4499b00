"""Choose the operators, sweep them side by side, and compare with the baseline."""

from __future__ import annotations

import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from reprokit.commands.minify import minify_diagnosis
from reprokit.commands.sweep.baseline import Entry, read_baseline, what_of, write_baseline
from reprokit.commands.sweep.journal import Journal, open_journal
from reprokit.commands.sweep.operator_run import OperatorRun, ask_worker
from reprokit.commands.sweep.result import Group, SweepReport
from reprokit.diagnose.ladder import classify, untested
from reprokit.diagnose.overrides import check_device
from reprokit.minify.minification import Request
from reprokit.minify.output import open_output
from reprokit.minify.private_values import withhold
from reprokit.model.classification import Diagnosis
from reprokit.model.errors import CannotTest
from reprokit.model.options import Options
from reprokit.model.outcome import FAKE, Divergence, Kind, same_failure
from reprokit.pool.client import MAX_JOBS, Client
from reprokit.pool.pool import Pool
from reprokit.pool.process import Died
from reprokit.protocol.environment import available_cores
from reprokit.protocol.jobs import CaptureSetup
from reprokit.protocol.store import Store, key_of
from reprokit.protocol.sweep_jobs import ListUnits, SweepSetup, Swept, Unit
from reprokit.report.progress import Progress

# The options whose hash names a journal's folder. Any change to this list orphans the journals of earlier releases.
_JOURNAL_OPTIONS = (
    *("fake", "stages", "backend", "device", "dynamic", "backward", "rtol", "atol", "seed", "jobs", "timeout"),
    *("memory_limit", "match", "repeat", "max_calls", "fallback_kernels", "nan", "predicate", "imports", "trust"),
    *("graph", "symbols", "default_symbol", "inputs"),
)


@dataclass(frozen=True)
class SweepRequest:
    patterns: tuple[str, ...] = ()
    ops: str | None = None
    dtypes: tuple[str, ...] = ()
    shard: tuple[int, int] = (1, 1)
    max_samples: int | None = None
    output: Path = Path("reprokit_sweep")
    minify: bool = False
    baseline: Path | None = None
    update_baseline: bool = False
    resume: bool = False


def sweep(pool: Pool, options: Options, request: SweepRequest, progress: Progress) -> SweepReport:
    start = time.monotonic()
    known = read_baseline(request.baseline, request.update_baseline) if request.baseline else set()
    progress.step("loading the operators")
    client = Client.set_up(pool, pool.scratch, options)
    check_device(client, options.device)
    what = [request.patterns, request.ops, request.dtypes, request.shard, request.max_samples, client.machine.torch]
    identity = {name: getattr(options, name) for name in _JOURNAL_OPTIONS} | {"jobs": None, "what": what}
    with open_journal(request.output, identity, request.resume) as journal:
        client.store = Store(Path(tempfile.mkdtemp(dir=pool.scratch)))
        client.store.include(journal.store)
        setup = SweepSetup(
            CaptureSetup(options, client.store, Path.cwd()), request.ops, request.dtypes, request.max_samples
        )
        try:
            units, backend = ask_worker(client, setup, ListUnits(setup))
        except Died as death:
            raise CannotTest(f"loading the operators ended the process with {death.cause}.") from None
        untested(client, None, backend)  # refuses a stage that does not exist
        report = SweepReport(options.shown(backend), options.selected(backend), machine=client.machine)
        report.updates_baseline = request.update_baseline
        try:
            _sweep_all(client, setup, _chosen(units, request), backend, journal, report, progress)
            _compare(report, known, options, request)
            for group in report.new if request.minify else ():
                _minify(client, group, request.output, report, progress)
            if request.baseline and request.update_baseline:
                _update(report, known, options, request.baseline)
            journal.finished = True
        except KeyboardInterrupt:
            report.interrupted, report.error = True, "interrupted; the same command with --resume goes on"
            _compare(report, known, options, request)
    report.seconds = time.monotonic() - start
    if not (report.error or report.groups or any(swept.tested for swept in report.swept)) and report.swept:
        report.error = f"no sample could be tested: {next(iter(report.untested.values()))}."
    elif request.ops and report.untested and not (report.error or report.new):
        name, reason = next(iter(report.untested.items()))
        report.error = f"no sample of {name} could be tested: {reason}. Correct its samples."
    return report


def _chosen(units: list[Unit], request: SweepRequest) -> list[Unit]:
    def matches(unit: Unit, pattern: str) -> bool:
        """Return whether the pattern selects the unit.

        `batch_norm` also selects nn.functional.batch_norm, and `div` all its variants.
        """
        parts, pattern = (
            unit.operator.split("."),
            pattern.removeprefix("torch.").removeprefix("aten.").replace("::", "."),
        )
        spans = (".".join(parts[a:b]) for a in range(len(parts)) for b in (len(parts), len(parts) - 1) if a < b)
        return any(fnmatchcase(span, pattern) for span in spans)

    for pattern in request.patterns:
        if not any(matches(unit, pattern) for unit in units):
            raise CannotTest(f"no operator of this dtype and device matches {pattern!r}. Try a glob, such as '*norm*'.")
    chosen = [unit for unit in units if not request.patterns or any(matches(unit, p) for p in request.patterns)]
    if not chosen:
        raise CannotTest("there is no operator of this dtype and device. Check --ops and --dtype.")
    return sorted(chosen)[request.shard[0] - 1 :: request.shard[1]]


def _sweep_all(
    client: Client,
    setup: SweepSetup,
    units: list[Unit],
    backend: str,
    journal: Journal,
    report: SweepReport,
    progress: Progress,
) -> None:
    done = journal.read()
    report.swept = [done[unit] for unit in units if unit in done]
    if report.swept:
        report.notes.append(f"{len(report.swept)} operator(s) are taken from the interrupted sweep")
    if not units:
        report.notes.append("this shard has no operators")

    def one(unit: Unit) -> Swept:
        swept = OperatorRun(client, setup, unit, backend).run()
        journal.add(swept, client.store)
        return swept

    with ThreadPoolExecutor(client.options.jobs or min(available_cores(), MAX_JOBS)) as threads:
        try:
            for future in as_completed([threads.submit(one, unit) for unit in units if unit not in done]):
                report.swept.append(future.result())
                findings = sum(len(swept.found) for swept in report.swept)
                progress.counting(
                    len(report.swept), len(units), f"{findings} findings; {report.swept[-1].unit.operator}"
                )
        except BaseException:
            client.stop.set()
            threads.shutdown(cancel_futures=True)
            raise


def _entry(unit: Unit, divergence: Divergence, options: Options) -> Entry:
    return Entry(unit.operator, unit.dtype, _setting(options), divergence.stage, divergence.kind, what_of(divergence))


def _setting(options: Options) -> str:
    flags = {"dynamic": options.dynamic, "backward": options.backward, "no-fallback": not options.fallback_kernels}
    return " ".join([(options.device or "cpu").partition(":")[0], *(name for name, on in flags.items() if on)])


def _compare(report: SweepReport, known: set[Entry], options: Options, request: SweepRequest) -> None:
    groups: dict[Any, Group] = {}
    seen = set()
    for swept in sorted(report.swept, key=lambda swept: swept.unit):
        for found in swept.found:
            divergence = found.divergence
            seen.add(entry := _entry(swept.unit, divergence, options))
            # Wrong numbers have no message to tell one bug from another by.
            key = divergence.signature, ("" if divergence.op or divergence.kind == Kind.ERROR else swept.unit.operator)
            named = replace(found, divergence=replace(divergence, op=divergence.op or swept.unit.operator))
            group = groups.setdefault(key, Group(named))
            group.units.append(swept.unit)
            group.is_new |= entry not in known
    report.groups = list(groups.values())
    tested = {swept.unit: swept for swept in report.swept if swept.tested and request.max_samples is None}

    def was_tested(entry: Entry) -> bool:
        swept = tested.get(Unit(entry.operator, entry.dtype))
        if swept is None or entry.setting != _setting(options) or entry.stage not in report.selected:
            return False
        # A stage after the one that a sample fails at does not run, so its silence means nothing.
        earlier = report.selected[: report.selected.index(entry.stage)]
        return not any(found.divergence.stage in earlier and found.divergence.stage != FAKE for found in swept.found)

    report.now_passing = sorted(filter(was_tested, known - seen))


def _update(report: SweepReport, known: set[Entry], options: Options, path: Path) -> None:
    """Rewrite the baseline. Entries of operators, dtypes, devices and stages that this sweep did not test stay."""
    found = {_entry(swept.unit, found.divergence, options) for swept in report.swept for found in swept.found}
    write_baseline(path, known - set(report.now_passing) | found)
    report.notes.append(f"{path}: {len(found - known)} added, {len(report.now_passing)} removed")


def _minify(client: Client, group: Group, output: Path, report: SweepReport, progress: Progress) -> None:
    found, case = group.example.divergence, group.example.case
    name = re.sub(r"\W+", "_", f"{group.operators[0]}-{found.stage}-{what_of(found).split(' ')[-1] or found.kind}")
    name += f"_{key_of(repr(found.signature).encode())[:4]}"  # an operator may have two findings of one sort
    progress.step(f"minifying {group.operators[0]}")
    try:
        if case is None:
            raise CannotTest("its sample could not be recorded")
        only = replace(client, options=replace(client.options, fake=False, stages=(found.stage,)))
        table = classify(only, case, every_stage=False)
        same = [other for other in table.findings if same_failure(other, found)]
        if not same:
            raise CannotTest("it does not show when its sample runs alone")
        with open_output(output / name, force=True) as folder:
            result = minify_diagnosis(
                only, folder, Diagnosis(withhold(only, replace(table, pinned=same[0]))), Request(), Progress()
            )
        if result.interrupted:
            raise KeyboardInterrupt
        if result.error:
            raise CannotTest(result.error)
        group.repro = output / name / "repro.py"
    except CannotTest as error:
        report.notes.append(f"no repro for {group.operators[0]}: {error}")
