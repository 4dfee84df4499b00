"""A git repository, and a place where its commits are checked out."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from reprokit.core.errors import CannotTest

_UNSHALLOW = "Run `git fetch --unshallow`; in GitHub Actions, give actions/checkout `fetch-depth: 0`."
# Set while a hook or `git bisect run` runs, these would point every command at the user's own tree and index.
_LOCATING = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")


def git_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _LOCATING}


def git(folder: Path, *arguments: str) -> str:
    command = ["git", "-C", str(folder), "-c", "core.hooksPath=/dev/null", "--no-optional-locks", *arguments]
    try:
        # In a session of its own, so that Ctrl-C cannot leave a checkout half done.
        process = subprocess.Popen(
            command,
            env=git_environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
    except FileNotFoundError:
        raise CannotTest("git is not installed. Install it.") from None
    try:
        out, errors = process.communicate()
    except KeyboardInterrupt:
        process.communicate()
        raise
    if process.returncode:
        raise CannotTest(f"git {arguments[0]} failed: {' '.join(errors.decode(errors='replace').split())[:300]}")
    return os.fsdecode(out).removesuffix("\n")


class Repository:
    def __init__(self, folder: Path) -> None:
        try:
            self.root = Path(git(folder, "rev-parse", "--show-toplevel")).resolve()
        except CannotTest as error:
            raise CannotTest(f"{folder} is not in a git work tree ({error}). Name one with --repo.") from None
        self.is_shallow = self.ask("rev-parse", "--is-shallow-repository") == "true"

    def ask(self, *arguments: str) -> str:
        return git(self.root, *arguments)

    def commit(self, revision: str) -> str:
        try:
            return self.ask("rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
        except CannotTest:
            remedy = f"This is a shallow clone. {_UNSHALLOW}" if self.is_shallow else "Check the name, or fetch it."
            raise CannotTest(f"{revision} is not a commit of {self.root}. {remedy}") from None

    def merge_bases(self, first: str, second: str) -> list[str]:
        try:
            return self.ask("merge-base", "--all", first, second).split()
        except CannotTest:
            remedy = f"This is a shallow clone. {_UNSHALLOW}" if self.is_shallow else "Choose ends on one history."
            raise CannotTest(f"the two ends have no common ancestor. {remedy}") from None

    def between(self, old: str, new: str) -> tuple[dict[str, list[str]], dict[str, str]]:
        """Return the parents of the commits after `old` up to `new`, oldest first, and their subjects."""
        log = self.ask("rev-list", "--topo-order", "--reverse", "--format=%H %P%x00%s (%an, %as)", new, f"^{old}")
        entries = [line.partition("\0") for line in log.split("\n") if "\0" in line]
        parents = {hashes.split()[0]: hashes.split()[1:] for hashes, _, _ in entries}
        if self.is_shallow and not all(parents.values()):
            raise CannotTest(f"some commits between the ends are missing from this shallow clone. {_UNSHALLOW}")
        return parents, {hashes.split()[0]: title for hashes, _, title in entries}

    def tracked_files(self) -> list[str]:
        return self.ask("ls-files", "-z").split("\0")[:-1]

    def changed_files(self) -> list[str]:
        entries = self.ask("status", "--porcelain", "-z", "--no-renames", "--untracked-files=no").split("\0")
        return [entry[3:] for entry in entries if entry]


class Checkout:
    def __init__(self, folder: Path, in_place: bool) -> None:
        self.folder, self.in_place = folder, in_place

    def switch(self, *revision: str) -> None:
        git(self.folder, "reset", "--hard", "--quiet")  # what a build has changed
        if not self.in_place:
            git(self.folder, "clean", "-ffdxq")
        changed = git(self.folder, "diff", "--name-only", "-z", "--no-renames", "HEAD", revision[-1], "--", "*.py")
        git(self.folder, "checkout", "--quiet", "--no-overwrite-ignore", *revision, "--")
        # Python tells stale bytecode by the second and the size only.
        for source in (self.folder / name for name in changed.split("\0") if name):
            for bytecode in source.parent.glob("__pycache__/*.pyc"):
                if bytecode.name.startswith(f"{source.stem}."):
                    bytecode.unlink()


@contextlib.contextmanager
def checkout_of(repository: Repository, scratch: Path, start: str, in_place: bool) -> Iterator[Checkout]:
    if not in_place:
        folder = scratch / repository.root.name
        try:
            repository.ask("worktree", "add", "--quiet", "--detach", str(folder), start)
            yield Checkout(folder, in_place)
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
    branch = repository.ask("branch", "--show-current")
    original = [branch] if branch else ["--detach", repository.commit("HEAD")]
    checkout = Checkout(repository.root, in_place)
    try:
        yield checkout
    finally:
        checkout.switch("--force", *original)  # over what a build has put where the branch has a file
