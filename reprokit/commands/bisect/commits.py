"""`reprokit bisect git`: find the commit that introduced or fixed a failure."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from reprokit.commands import cost_baseline
from reprokit.commands.bisect.checkout import Checkout, checkout_of
from reprokit.commands.bisect.external import private_caches, run_command
from reprokit.commands.bisect.history import History, reporting
from reprokit.commands.bisect.repository import Repository, git_environment
from reprokit.commands.bisect.result import BisectReport
from reprokit.commands.bisect.search import Mark
from reprokit.commands.check import client_for, report_of
from reprokit.diagnose.driver import CHECKING_PATIENCE, diagnose
from reprokit.model.costs import Cost
from reprokit.model.errors import CannotTest
from reprokit.model.options import Options
from reprokit.model.outcome import COST, EAGER, FAKE, JUDGING, Divergence, ladder
from reprokit.model.paths import is_inside
from reprokit.pool.pool import Pool
from reprokit.protocol.environment import REDIRECT
from reprokit.read.target import Target, read_target
from reprokit.report.progress import Progress

_SAME_ENDS = "A repro that holds a copy of your code fails at every commit: pass the script that imports it"


@dataclass(frozen=True)
class GitRequest:
    good: str | None
    bad: str | None = None
    repo: Path = Path()
    build: str | None = None
    in_place: bool = False
    find_fix: bool = False
    baseline: Path | None = None


def bisect_commits(target: Target, options: Options, request: GitRequest, progress: Progress) -> BisectReport:
    report = BisectReport("first fixed commit" if request.find_fix else "first bad commit")
    with reporting(report), tempfile.TemporaryDirectory(prefix="reprokit-") as folder:
        repository, scratch = Repository(request.repo), Path(folder).resolve()
        good, bad = (repository.commit(revision or "HEAD") for revision in (request.good, request.bad))
        bases = repository.merge_bases(good, bad)
        if request.find_fix and bases == [good]:  # they were given as the old end and the new one
            good, bad = bad, good
        elif bases == [bad] and good != bad and not request.find_fix:
            raise CannotTest("the bad end is older than the good one. Swap them, or pass --find-fix to find the fix.")
        old, new = (bad, good) if request.find_fix else (good, bad)
        parents, report.titles = repository.between(old, new)
        with checkout_of(repository, scratch, bad, request.in_place) as checkout:
            tester = _Tester(repository, checkout, scratch, target, options, request)
            report.notes += tester.notes
            history = History(tester.observe, options.match, report, progress)
            if history.ends_differ(bad, good, _SAME_ENDS if target.repro else ""):
                # The search takes all that the old end descends from to be like it, and a branch may have changed that.
                for base in (base for base in bases if base != old):
                    if history.mark(base) not in (history.mark(old), Mark.SKIP):
                        raise CannotTest(
                            f"the ends' common ancestor {base} is like the new end, so the change is on the way from "
                            f"there to {old}. Bisect between those two, in the other direction."
                        )
                    if history.mark(base) is Mark.SKIP:
                        report.notes.append(f"the common ancestor {base} cannot be tested")
                history.find(parents, request.find_fix)
    return report


class _Tester:
    def __init__(
        self,
        repository: Repository,
        checkout: Checkout,
        scratch: Path,
        target: Target,
        options: Options,
        request: GitRequest,
    ) -> None:
        self.root, self.checkout, self.scratch = repository.root, checkout, scratch
        self.target, self.options, self.build = target, options, request.build
        self.baseline = request.baseline
        self.known_costs = cost_baseline.read(request.baseline) if request.baseline else []
        tracked, changed = repository.tracked_files(), repository.changed_files()
        name = os.path.relpath(target.path.resolve(), self.root)
        # A committed script is part of each commit. One that is new or edited is the same for all.
        is_edited = any(is_inside(name, path) for path in changed)
        self.script = name if name in tracked and not is_edited and not target.graphs else None
        if self.script:
            self.spare = Path(shutil.copy(target.path, tempfile.mkdtemp(dir=scratch)))
        self.notes = [f"uncommitted changes, as to {file}, were not tested" for file in changed if file != name][:1]
        if self.build and checkout.in_place:
            self.notes.append("the tree is restored, but what is built in it is of the last commit tested: build again")
        first = [checkout.folder, checkout.folder / "src", *filter(None, [os.environ.get("PYTHONPATH")])]
        self.environment = {"PYTHONPATH": os.pathsep.join(map(str, first)), "PYTHONDONTWRITEBYTECODE": "1"}
        if not checkout.in_place:
            self.environment |= _redirecting(scratch / "redirect.json", self.root, checkout.folder, tracked)

    def observe(self, commit: str, pinned: Divergence | None) -> list[Divergence]:
        self.checkout.switch(commit)
        with tempfile.TemporaryDirectory(dir=self.scratch) as caches:
            environment = {**self.environment, **private_caches(Path(caches))}
            if self.build:
                built = run_command(
                    self.build, self.checkout.folder, {**git_environment(), **environment, REDIRECT: ""}
                )
                if built.status != 0:
                    raise CannotTest(f"it does not build (status {built.status}): {built.last_line}")
            with Pool(environment) as pool:
                target = self._target()
                client = client_for(pool, target, _narrowed(self.options, pinned), pool.scratch / "data")
                client.lists_costs = bool(client.options.fail_on)
                diagnosis = diagnose(client, target, Progress(), every_stage=True, patience=CHECKING_PATIENCE)
                untested = report_of(client, replace(diagnosis, costs=[])).error
        tables = (diagnosis.table, *diagnosis.other_findings)
        found = [divergence for table in tables for divergence in table.findings]
        if not (pinned and pinned.stage == FAKE):
            found = list(filter(None, [diagnosis.table.verdict, *found]))[:1]
        costs = list(map(self._in_users_tree, diagnosis.costs))
        costs = cost_baseline.with_known_marked(costs, self.known_costs, self.baseline or Path())
        found += [cost.as_divergence() for cost in costs if cost.kind in client.options.fail_on and not cost.is_known]
        if not found and (problem := untested or diagnosis.incomplete):
            raise CannotTest(problem)
        return found

    def _in_users_tree(self, cost: Cost) -> Cost:
        """A baseline names files by their place in the user's own tree."""
        if not (cost.at and is_inside(cost.at.file, str(self.checkout.folder))):
            return cost
        file = self.root / os.path.relpath(cost.at.file, self.checkout.folder)
        return replace(cost, at=replace(cost.at, file=str(file)))

    def _target(self) -> Target:
        target = self.target
        if not self.script:
            return target
        cwd = self.checkout.folder / os.path.relpath(target.cwd.resolve(), self.root)
        cwd = cwd if target.cwd.resolve().is_relative_to(self.root) and cwd.is_dir() else target.cwd
        path = self.checkout.folder / self.script
        if not path.exists():  # it was committed later
            return replace(target, path=self.spare if self.checkout.in_place else target.path, name=str(path), cwd=cwd)
        if target.module:
            return replace(target, path=path, cwd=cwd)
        spec = f"{path}:{target.factory}" if target.factory else str(path)
        return replace(read_target(spec, target.arguments, self.options.trust), cwd=cwd)


def _narrowed(options: Options, pinned: Divergence | None) -> Options:
    """Return options that run only the stages up to the pinned one.

    An earlier failure hides it; a later one does not.
    """
    if pinned is None or pinned.stage in (*JUDGING, COST) or options.fail_on:
        return options
    if pinned.stage in (EAGER, FAKE):
        return replace(options, fake=False, stages=(pinned.stage,))
    stages = options.selected(pinned.stage)
    return replace(options, fake=False, stages=tuple(s for s in ladder(pinned.stage) if s in stages and s != FAKE))


def _redirecting(file: Path, root: Path, checkout: Path, tracked: list[str]) -> dict[str, str]:
    """Return the environment under which workers import tracked files from the checkout."""
    file.write_text(json.dumps([str(root), str(checkout), [name for name in tracked if name.endswith(".py")]]))
    return {REDIRECT: str(file)}
