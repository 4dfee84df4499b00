"""`reprokit bisect passes`: find the compiler step without which the failure goes away."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

from reprokit.commands.bisect.result import BisectReport, Tested
from reprokit.commands.bisect.search import Mark, in_a_row, search
from reprokit.commands.workaround.settings import Setting, as_setting
from reprokit.model import switches
from reprokit.model.case import Case
from reprokit.model.classification import Classification
from reprokit.model.errors import CannotTest, Unsupported
from reprokit.model.outcome import (
    BUILTIN_STAGES,
    DYNAMO,
    EAGER,
    EXPORT,
    INDUCTOR,
    Across,
    Kind,
    is_compiling,
    same_failure,
)
from reprokit.model.switches import Switch, switched
from reprokit.pool.client import Client, Query
from reprokit.protocol.jobs import CompilerStep, DescribeConfig, SkipSteps
from reprokit.report.progress import Progress

Item = TypeVar("Item", CompilerStep, Switch)
_ONE_BY_ONE, _REPEATS, _TRIALS = 40, 2, 12


class PassSearch:
    """A search over the compiler's steps and settings."""

    def __init__(self, client: Client, table: Classification, report: BisectReport, progress: Progress) -> None:
        assert table.case and table.verdict
        self.client, self.case, self.failure = client, table.case, table.verdict
        self.eager, self.report, self.progress = table.outcome(EAGER), report, progress
        self.steps: list[CompilerStep] = []
        self._marks: dict[frozenset[Any], Mark] = {}

    def run(self) -> list[Setting]:
        """Put the culprit in the report, and return the settings that may avoid it."""
        stage, self.report.failure = self.failure.stage, self.failure
        self._require_passes()
        self._choose_trials()
        self._require_failure()
        # Some passes cannot be left out, and then each is tried alone. That is slow, so it waits for the other clues.
        candidates = self._among_passes(Mark.GOOD) or self._among_passes(Mark.SKIP)
        if not self._has_a_suspect and self._of("lowerings"):
            self._mark_all({"lowerings": self._of("lowerings"), "code generation settings": self._code_generation()})
            self._blame(self._of("lowerings"), "lowerings")
            candidates = self.wide_settings()
        if not self._has_a_suspect:
            candidates = self._in_aot_autograd()
        # Under Inductor, leaving one out only takes its ops away from the lowerings: the stage before had them all.
        if not (self._has_a_suspect or stage == INDUCTOR or self._of("lowerings")):
            self._blame(self._of("decomposition"), "decompositions")
        if not self._has_a_suspect:
            self.report.range = [stage]
            self.report.notes.append(f"no step or setting of {stage} that can be turned off makes it go away")
        return candidates

    def narrow_settings(self) -> Iterator[Setting]:
        """Yield settings that turn off one step and avoid the failure. Most of these queries build no new kernel."""
        self._require_passes()
        self._require_failure()
        if self.steps or self.failure.stage in BUILTIN_STAGES:
            yield from self._among_passes(Mark.GOOD)
            yield from self._in_aot_autograd()
            yield from self._among_passes(Mark.SKIP)

    def wide_settings(self) -> list[Setting]:
        """Return the setting that changes how all kernels are generated and avoids the failure, if there is one."""
        found = self._blame(self._code_generation(), "code generation settings") if self._of("lowerings") else None
        return [as_setting(found, self.case)] if found else []

    @property
    def _has_a_suspect(self) -> bool:
        return bool(self.report.culprit or self.report.range)

    def _require_passes(self) -> None:
        if not is_compiling(stage := self.failure.stage) or stage in (DYNAMO, EXPORT):
            raise CannotTest(f"it diverges at the stage {stage}, which has no passes. `reprokit minify` finds its ops.")

    def _require_failure(self) -> None:
        if self._mark([], "") is not Mark.BAD:
            raise CannotTest("it does not fail again. For a failure that shows only sometimes, pass --repeat N.")

    def _choose_trials(self) -> None:
        """Repeat each test if the failure is flaky. One lucky run would blame whatever was disabled in it."""
        if self.client.options.repeat is None and self.failure.kind != Kind.TIMEOUT:
            again = (
                self.client.run(self.case, self.failure.stage, self.eager, Query(fresh=True)) for _ in range(_REPEATS)
            )
            if not all(outcome.divergences for outcome in again):
                self.client = replace(self.client, options=replace(self.client.options, repeat=_TRIALS))
                self.report.notes.append(f"it fails only sometimes, so each point got up to {_TRIALS} trials")

    def _among_passes(self, wanted: Mark) -> list[Setting]:
        """Look for the culprit in the groups of steps that get the wanted mark when all of them are left out."""
        passes = [step for step in self.steps if step.subsystem.endswith("_passes")]
        patterns = [step for step in passes if step.inside]
        if not (passes or self._of("lowerings")):
            return []
        settings, graphs = self._known(switches.BEFORE_LOWERINGS), self._of("cudagraphs")
        groups: dict[str, Sequence[Any]] = {"patterns": patterns, "passes": [s for s in passes if not s.inside]}
        groups |= {"layout and precision settings": settings, "cudagraphs": graphs}
        self._mark_all(groups)
        # Where a pattern is left out, a similar one may match in its place.
        while later := [step for step in self.steps if step.inside and step not in patterns]:
            patterns += later
            self._mark(patterns, f"all patterns, nor {len(later)} more that then match")
        for name, items in groups.items():
            if items and self._mark(items, f"all {name}") is wanted and (found := self._blame(items, name)):
                if isinstance(found, CompilerStep) and found.subsystem != "cudagraphs":
                    ways = switches.for_a_pass(found.subsystem, found.inside or found.item, bool(found.inside))
                    return [as_setting(switch, self.case) for switch in ways]
                return [as_setting(found, self.case)]
        return []

    def _in_aot_autograd(self) -> list[Setting]:
        found = self._blame(self._known(switches.AOT_AUTOGRAD), "AOTAutograd settings")
        return [as_setting(found, self.case)] if found else []

    def _code_generation(self) -> list[Switch]:
        return self._known(switches.CODE_GENERATION)

    def _of(self, subsystem: str) -> list[CompilerStep]:
        return [step for step in self.steps if step.subsystem == subsystem]

    def _known(self, candidates: list[Switch]) -> list[Switch]:
        defaults = self.client.job(DescribeConfig(tuple(switch.key for switch in candidates)))
        return [
            switch
            for switch in candidates
            if defaults.get(switch.key, switch.value) != switch.value
            or any(switch.key in s.text for s in self.case.setup)
        ]

    def _blame(self, items: Sequence[Item], name: str) -> Item | None:
        """Bisect the items, and return the culprit if there is exactly one.

        Point k of the search has the first k items unchanged and the rest turned off.
        """
        mark = self._mark(items, f"all {name}") if items else Mark.BAD
        found: Sequence[Item] = ()
        if mark is Mark.GOOD:
            points = search(in_a_row(range(1, len(items) + 1)), lambda k: self._mark(items[k:], _span(items[k:])))
            found = [items[k - 1] for k in points.points]
        if mark is Mark.SKIP or len(found) > 1:  # some are needed for any compilation
            suspects = (found or items)[:_ONE_BY_ONE]
            found = next(([item] for item in suspects if self._mark([item], _as_culprit(item)) is Mark.GOOD), found)
        if found and not self._has_a_suspect:
            names = [_as_culprit(item) for item in found]
            self.report.culprit, self.report.range = (names[0], []) if len(names) == 1 else (None, names)
        return found[0] if len(found) == 1 else None

    def _mark_all(self, groups: dict[str, Sequence[Any]]) -> None:
        with ThreadPoolExecutor(self.client.jobs_for(self.case)) as threads:
            list(threads.map(lambda name: self._mark(groups[name], f"all {name}"), filter(groups.get, groups)))

    def _mark(self, items: Sequence[CompilerStep | Switch], name: str) -> Mark:
        if frozenset(items) not in self._marks:
            how = f"without {name}" if items else "with every step"
            self.progress.step(f"compiling {how}")
            case = switched(self.case, [item for item in items if isinstance(item, Switch)])
            steps = frozenset(item for item in items if isinstance(item, CompilerStep))
            of_interest = all(isinstance(item, CompilerStep) and item.inside for item in items)  # nothing, or patterns
            tested = self._test(case, how, steps, self._note_step if of_interest else lambda event: None)
            self._marks[frozenset(items)] = tested.mark
        return self._marks[frozenset(items)]

    def _note_step(self, event: Any) -> None:
        if isinstance(event, CompilerStep) and event not in self.steps:
            self.steps.append(event)

    def _test(self, case: Case, name: str, steps: frozenset[CompilerStep], on_event: Callable[[Any], None]) -> Tested:
        found, problem = None, ""
        depends_on_the_process = self.failure.kind == Kind.CRASH or "CUDA error" in self.failure.message
        for trial in range(self.client.options.repeat or 1):
            query = Query(
                fresh=trial > 0 or depends_on_the_process,
                change=SkipSteps(steps),
                on_event=on_event,
            )
            try:
                found = self.client.run(case, self.failure.stage, self.eager, query).divergence
            except Unsupported as error:
                problem = str(error)
            if found or problem:
                break
        is_same = (
            found and same_failure(found, self.failure, Across.COMPILERS) and found.matches(self.client.options.match)
        )
        detail = problem or (str(found) if found and not is_same else "")
        self.report.tested.append(Tested(name, Mark.BAD if is_same else Mark.SKIP if detail else Mark.GOOD, detail))
        return self.report.tested[-1]


def _as_culprit(item: CompilerStep | Switch) -> str:
    return str(item) if isinstance(item, CompilerStep) else f"config: {item.key.partition('.config.')[2]}"


def _span(items: Sequence[CompilerStep | Switch]) -> str:
    first = _as_culprit(items[0])
    return f"{first} and the {len(items) - 1} after it" if len(items) > 1 else first
