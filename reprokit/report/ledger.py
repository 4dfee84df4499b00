"""Which check has run at which site, and why the others have not. Every entry starts as not run."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from reprokit.model.classification import Classification, Coverage
from reprokit.model.errors import Cancelled
from reprokit.model.outcome import COST, EAGER, FAKE, PYTHON_STATE, Divergence, Kind
from reprokit.model.reasons import EVERY_CHECK, Check, Omission, Reason
from reprokit.report.status import FAILED, NOT_RUN, PASSED, Entry, Site

WHOLE_RUN = ""  # the site of what concerns no one call

_CHECK_OF_KIND = {Kind.MUTATION: Check.MUTATION, Kind.GRADIENTS: Check.GRADIENTS}

_log = logging.getLogger(__name__)


@dataclass
class _Cell:
    passed: set[Hashable] = field(default_factory=set)  # calls
    omissions: list[Omission] = field(default_factory=list)
    findings: list[Divergence] = field(default_factory=list)

    def entry(self, check: Check, counts: Callable[[Divergence], bool], otherwise: Reason) -> Entry:
        calls, omissions = len(self.passed), self.omissions
        if failure := next(filter(counts, self.findings), None):
            return Entry(check, FAILED, calls, None, str(failure))
        grave = [each for each in omissions if not (each.reason.is_planned or each.reason.is_of_single_calls)]
        if not grave and (self.passed or (self.findings and check is Check.FAKE)):
            return Entry(check, PASSED, calls, None, next((f"warning: {found}" for found in self.findings), None))
        planned = [each for each in omissions if each.reason.is_planned]
        omission = next(iter([*grave, *planned, *omissions]), Omission(otherwise))
        return Entry(check, NOT_RUN, calls, omission.reason, omission.text)


@dataclass
class _Site:
    file: str
    line: int | None
    entry: str
    cells: dict[Check, _Cell]
    calls: int = 0
    seen: set[Hashable] = field(default_factory=set)  # the calls that have an entry


class Ledger:
    """A site goes by its place, such as `train.py:31`. A call is anything that tells it from the others."""

    def __init__(self) -> None:
        self._sites: dict[str, _Site] = {}
        self._omissions: dict[Omission, None] = {}  # in the order in which they came
        self._why_not_compared: dict[Hashable, str] = {}
        self._lock = threading.RLock()

    def open(self, place: str, file: str, line: int | None, entry: str, calls: int) -> None:
        """Make a site known, with all its checks not yet run."""
        site = self._site(place)
        site.file, site.line, site.entry, site.calls = file, line, entry, calls

    def _site(self, place: str) -> _Site:
        with self._lock:
            if place not in self._sites:
                file, _, line = place.rpartition(":")
                cells = {check: _Cell() for check in EVERY_CHECK if place != WHOLE_RUN}
                entry = "program" if place == WHOLE_RUN else "torch.compile"
                file, number = (file, int(line)) if line.isdecimal() else (place, None)
                self._sites[place] = _Site(file, number, entry, cells)
            return self._sites[place]

    def _cells(self, place: str, checks: Iterable[Check], call: Hashable) -> list[_Cell]:
        site = self._site(place)
        site.seen.update(() if call is None else [call])
        return [site.cells.setdefault(check, _Cell()) for check in checks]

    def passed(self, place: str, checks: Iterable[Check], call: Hashable) -> None:
        for cell in self._cells(place, checks, call):
            cell.passed.add(call)

    def omit(self, place: str, checks: Iterable[Check], why: Omission | Reason, call: Hashable = None) -> None:
        omission = why if isinstance(why, Omission) else Omission(why)
        self._omissions[omission] = None
        for cell in self._cells(place, checks, call):
            cell.omissions += [] if omission in cell.omissions else [omission]
        if call is not None and omission.reason not in (Reason.NOT_APPLICABLE, Reason.NO_BACKWARD):
            self._why_not_compared.setdefault(call, omission.text)

    def omit_run(self, reason: Reason, message: str) -> None:
        self.omit(WHOLE_RUN, [Check.RUN], Omission(reason, message))

    @contextlib.contextmanager
    def attempt(
        self, place: str, checks: Iterable[Check], if_unsupported: Reason = Reason.UNSUPPORTED
    ) -> Iterator[None]:
        """Enter whatever is raised in here as the reason why these checks did not run, and go on."""
        try:
            yield
        except Cancelled:
            raise
        except Exception as error:
            _log.info("a check could not be made", exc_info=error)
            self.omit(place, checks, Omission.of(error, if_unsupported))

    def found(self, place: str, divergence: Divergence) -> None:
        (cell,) = self._cells(place, [_check_that_shows(divergence)], None)
        cell.findings.append(divergence)

    def enter_stages(self, place: str, table: Classification, call: Hashable) -> None:
        """Enter what workers have run of a graph. Its findings are entered apart."""
        ran = [outcome for outcome in table.outcomes if outcome.status != "skipped" and outcome.stage != EAGER]
        fake = [outcome for outcome in ran if outcome.stage == FAKE]
        for check, outcomes in ((Check.FAKE, fake), (Check.STAGES, [each for each in ran if each not in fake])):
            if outcomes:
                self.passed(place, [check], call)
            else:
                self.omit(place, [check], Reason.NOT_SELECTED)
        exact = table.inspection
        for check, compared, left_out in (
            (Check.PASSES, exact.graphs, exact.graphs_left_out),
            (Check.KERNELS, exact.buffers, exact.buffers_left_out),
        ):
            if compared:
                self.passed(place, [check], call)
            self.omit(place, [check], Reason.NOT_EXACT if left_out else Reason.NOT_APPLICABLE)
        for fault in exact.faults:
            self.omit(place, [Check.PASSES, Check.KERNELS], fault)

    # Reading it

    def sites(self, counts: Callable[[Divergence], bool] = lambda found: not found.is_warning) -> tuple[Site, ...]:
        """Return the table. `counts` tells whether a finding is a failure, and not only a warning."""
        cells = [cell for site in self._sites.values() for cell in site.cells.values()]
        has_failure = any(counts(found) for cell in cells for found in cell.findings)
        otherwise = Reason.AFTER_FINDING if has_failure else Reason.NOT_REACHED
        return tuple(
            Site(
                site.file,
                site.line,
                site.entry,
                max(site.calls, len(site.seen)),
                tuple(cell.entry(check, counts, otherwise) for check, cell in site.cells.items()),
            )
            for site in self._sites.values()
            if site.cells
        )

    def has_passed(self, place: str, check: Check, call: Hashable = None) -> bool:
        """Tell whether it has on this call, or without one on any."""
        passed = self._site(place).cells[check].passed
        return bool(passed) if call is None else call in passed

    @property
    def obstacle(self) -> str | None:
        """Return the first omission that no later check can make up for."""
        return next((o.text for o in self._omissions if not (o.reason.is_planned or o.reason.is_of_single_calls)), None)

    @property
    def remarks(self) -> list[str]:
        """Return all that was said about checks that did not run."""
        return list(dict.fromkeys(each.message for each in self._omissions if each.message))

    def coverage(self, calls: int) -> Coverage:
        cells = (site.cells.get(check) for site in self._sites.values() for check in (Check.OUTPUTS, Check.STAGES))
        compared = {call for cell in cells if cell for call in cell.passed}
        reasons = Counter(reason for call, reason in self._why_not_compared.items() if call not in compared)
        reasons[Reason.NOT_SAMPLED.in_words] += calls - len(compared) - reasons.total()
        return Coverage(calls, len(compared), tuple((+reasons).most_common()))


def why_not_healthy(ledger: Ledger, sites: Iterable[Site]) -> str:
    """Explain a table that has no failure and is not healthy either."""
    in_the_way = ((site, entry) for site in sites for entry in site.checks if entry.stands_in_the_way)
    described = (f"the check `{e.check}` did not run at {site.file}:{site.line}: {e.message}" for site, e in in_the_way)
    return ledger.obstacle or next(described, "nothing was compared.")


def _check_that_shows(divergence: Divergence) -> Check:
    if divergence.stage in (FAKE, COST):
        return Check.FAKE if divergence.stage == FAKE else Check.COSTS
    if divergence.is_between_sides:
        return Check.AGAINST
    if divergence.is_latent:
        return Check.STAGES
    if divergence.gist == PYTHON_STATE:
        return Check.PYTHON_STATE
    return Check.GRADIENTS if divergence.phase == "backward" else _CHECK_OF_KIND.get(divergence.kind, Check.OUTPUTS)
