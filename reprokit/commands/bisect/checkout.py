"""A place where a repository's commits are checked out, and how it is put back afterwards."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from reprokit.commands.bisect.repository import Repository, check_out, git, head_of
from reprokit.commands.bisect.submodules import Submodules
from reprokit.model.errors import CannotTest


class Checkout:
    def __init__(self, repository: Repository, folder: Path) -> None:
        self.folder, self.in_place = folder, folder == repository.root
        self.submodules = Submodules(repository.root, folder)

    def switch(self, commit: str) -> None:
        self._switch_superproject("--detach", commit)
        self.submodules.update()

    def restore(self, head: list[str]) -> None:
        self._switch_superproject("--force", *head)  # over what a build has put where the branch has a file
        self.submodules.restore()

    def _switch_superproject(self, *revision: str) -> None:
        self.submodules.remove_made()
        self.submodules.reset()
        git(self.folder, "reset", "--hard", "--quiet")  # what a build has changed
        if not self.in_place:
            git(self.folder, "clean", "-ffdxq")
        check_out(self.folder, *revision)


@contextlib.contextmanager
def checkout_of(repository: Repository, scratch: Path, start: str, in_place: bool) -> Iterator[Checkout]:
    if not in_place:
        folder = scratch / repository.root.name
        try:
            repository.ask("worktree", "add", "--quiet", "--detach", str(folder), start)
            yield Checkout(repository, folder)
        finally:
            try:
                repository.ask("worktree", "remove", "--force", "--force", str(folder))
            except CannotTest:  # it refuses one with submodules, until its files are gone
                shutil.rmtree(folder, ignore_errors=True)
                with contextlib.suppress(CannotTest):
                    repository.ask("worktree", "remove", "--force", "--force", str(folder))
        return
    folder = Path(repository.ask("rev-parse", "--absolute-git-dir"))
    if changed := repository.changed_files():
        raise CannotTest(f"--in-place would lose your changes to {changed[0]}. Commit or stash them first.")
    if hidden := [entry[2:] for entry in repository.ask("ls-files", "-v", "-z").split("\0") if entry[:1].islower()]:
        raise CannotTest(f"--in-place could lose changes to {hidden[0]}, which is marked assume-unchanged. Unmark it.")
    if any((folder / name).exists() for name in ("MERGE_HEAD", "CHERRY_PICK_HEAD", "rebase-merge", "rebase-apply")):
        raise CannotTest("--in-place would lose the merge or rebase in progress. Finish it first.")
    checkout, original = Checkout(repository, repository.root), head_of(repository.root)
    try:
        yield checkout
    finally:
        checkout.restore(original)
