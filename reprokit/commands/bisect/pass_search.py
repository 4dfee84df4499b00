"""`reprokit bisect passes`: find the compiler step without which the failure goes away, and a workaround."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

from reprokit.commands.bisect import switches
from reprokit.commands.bisect.result import BisectReport, Tested
from reprokit.commands.bisect.search import Mark, in_a_row, search
from reprokit.commands.bisect.switches import Switch, switched
from reprokit.core.case import Case
from reprokit.core.classification import Classification
from reprokit.core.errors import CannotTest, Unsupported
from reprokit.core.jobs import CompilerStep, FindDifferingConfig, SkipSteps
from reprokit.core.outcome import (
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
from reprokit.core.progress import Progress
from reprokit.pool.client import Client, Query

Item = TypeVar("Item", CompilerStep, Switch)
_ONE_BY_ONE, _REPEATS, _TRIALS = 40, 2, 12


class PassSearch:
    """A search over the compiler's steps and settings.

    A workaround must work on `original`, even if `table` is of a smaller case.
    """

    def __init__(
        self, client: Client, table: Classification, original: Case, report: BisectReport, progress: Progress
    ) -> None:
        assert table.case and table.verdict
        self.client, self.case, self.failure, self.original = client, table.case, table.verdict, original
        self.eager, self.report, self.progress = table.outcome(EAGER), report, progress
        self.steps: list[CompilerStep] = []
        self._marks: dict[frozenset[Any], Mark] = {}

    def run(self) -> None:
        stage, self.report.failure = self.failure.stage, self.failure
        if not is_compiling(stage) or stage in (DYNAMO, EXPORT):
            raise CannotTest(f"it diverges at the stage {stage}, which has no passes. `reprokit minify` finds its ops.")
        self._choose_trials()
        if self._mark([], "") is not Mark.BAD:
            raise CannotTest("it does not fail again. For a failure that shows only sometimes, pass --repeat N.")
        uses_inductor = stage == INDUCTOR or any(step.subsystem == "lowerings" for step in self.steps)
        candidates = self._in_inductor() if uses_inductor or stage not in BUILTIN_STAGES else []
        if not (self.report.culprit or self.report.range):
            candidates = self._in_aot_autograd(uses_inductor)
        if not (self.report.culprit or self.report.range):
            self.report.range = [stage]
            self.report.notes.append(f"no step or setting of {stage} that can be turned off makes it go away")
        self.report.workaround = next(filter(None, map(self._as_workaround, candidates)), None)

    def _choose_trials(self) -> None:
        """Repeat each test if the failure is flaky. One lucky run would blame whatever was disabled in it."""
        if self.client.options.repeat is None and self.failure.kind != Kind.TIMEOUT:
            again = (
                self.client.run(self.case, self.failure.stage, self.eager, Query(fresh=True)) for _ in range(_REPEATS)
            )
            if not all(outcome.divergences for outcome in again):
                self.client = replace(self.client, options=replace(self.client.options, repeat=_TRIALS))
                self.report.notes.append(f"it fails only sometimes, so each point got up to {_TRIALS} trials")

    def _in_inductor(self) -> list[Switch | CompilerStep]:
        """Search Inductor's steps and settings, and return the candidates for a workaround."""
        passes = [step for step in self.steps if step.subsystem.endswith("_passes")]
        patterns = [step for step in passes if step.inside]
        lowerings, graphs = (self._of(subsystem) for subsystem in ("lowerings", "cudagraphs"))
        if not (passes or lowerings):
            return []
        settings, generating = self._known(switches.BEFORE_LOWERINGS), self._known(switches.CODE_GENERATION)
        groups: dict[str, Sequence[Any]] = {"patterns": patterns, "passes": [s for s in passes if not s.inside]}
        groups |= {"layout and precision settings": settings, "cudagraphs": graphs}
        self._mark_all(groups)
        # Where a pattern is left out, a similar one may match in its place.
        while later := [step for step in self.steps if step.inside and step not in patterns]:
            patterns += later
            self._mark(patterns, f"all patterns, nor {len(later)} more that then match")
        # Some passes cannot be left out, and then each is tried alone. That is slow, so it waits for the other clues.
        for wanted in (Mark.GOOD, Mark.SKIP):
            for name, items in groups.items():
                if items and self._mark(items, f"all {name}") is wanted and (found := self._blame(items, name)):
                    if isinstance(found, CompilerStep) and found.subsystem != "cudagraphs":
                        return [*switches.for_a_pass(found.subsystem, found.inside or found.item, bool(found.inside))]
                    return [found]
        self._mark_all({"lowerings": lowerings, "code generation settings": generating})
        self._blame(lowerings, "lowerings")
        return [*filter(None, [self._blame(generating, "code generation settings")])]

    def _in_aot_autograd(self, uses_inductor: bool) -> list[Switch | CompilerStep]:
        if setting := self._blame(self._known(switches.AOT_AUTOGRAD), "AOTAutograd settings"):
            return [setting]
        # Under Inductor, leaving one out only takes its ops away from the lowerings: the stage before had them all.
        if not uses_inductor:
            self._blame(self._of("decomposition"), "decompositions")
        return []

    def _of(self, subsystem: str) -> list[CompilerStep]:
        return [step for step in self.steps if step.subsystem == subsystem]

    def _known(self, candidates: list[Switch]) -> list[Switch]:
        useful = self.client.job(FindDifferingConfig({s.key: s.value for s in candidates}))
        return [
            switch
            for switch in candidates
            if switch.key in useful or any(switch.key in s.text for s in self.case.setup)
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
        if found and not (self.report.culprit or self.report.range):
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

    def _as_workaround(self, candidate: Switch | CompilerStep) -> str | None:
        """Return the text of the workaround if it works as the user would apply it: as a setting, on the whole case.

        No hook is installed for that test.
        """
        if isinstance(candidate, CompilerStep):
            mode = "max-autotune-no-cudagraphs" if self.original.settings.mode == "max-autotune" else None
            off = [Switch("torch._inductor.config.triton.cudagraphs", False)]
            text = f"torch.compile(..., mode={mode or 'default'!r})" if self.original.settings.mode else str(off[0])
            case = switched(self.original.with_settings(mode=mode), off)
        else:
            text, case = str(candidate), switched(self.original, [candidate])
        self.progress.step(f"trying {text} on the original case")
        try:
            eager = self.client.run(case, EAGER)
            runs = (
                self.client.run(case, self.failure.stage, eager, Query(fresh=n > 0))
                for n in range(self.client.options.repeat or 1)
            )
            return None if any(outcome.divergences for outcome in runs) else text
        except Unsupported:  # this torch has no such setting
            return None


def _as_culprit(item: CompilerStep | Switch) -> str:
    return str(item) if isinstance(item, CompilerStep) else f"config: {item.key.partition('.config.')[2]}"


def _span(items: Sequence[CompilerStep | Switch]) -> str:
    first = _as_culprit(items[0])
    return f"{first} and the {len(items) - 1} after it" if len(items) > 1 else first
