"""Questions to a git repository."""

from __future__ import annotations

import contextlib
import os
import subprocess
from pathlib import Path

from reprokit.model.errors import CannotTest

_UNSHALLOW = "Run `git fetch --unshallow`; in GitHub Actions, give actions/checkout `fetch-depth: 0`."
# Set while a hook or `git bisect run` runs, these would point every command at the user's own tree and index.
_LOCATING = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")


def git_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _LOCATING}


def git(folder: Path, *arguments: str) -> str:
    settings = ("-c", "core.hooksPath=/dev/null", "-c", "submodule.recurse=false", "--no-optional-locks")
    command = ["git", "-C", str(folder), *settings, *arguments]
    try:
        # In a session of its own, so that Ctrl-C cannot leave a checkout half done.
        process = subprocess.Popen(
            command,
            # Only submodules are fetched, whose URLs come from a commit. Git trusts those less.
            env=git_environment() | {"GIT_PROTOCOL_FROM_USER": "0", "GIT_TERMINAL_PROMPT": "0"},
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


def git_or_nothing(folder: Path, *arguments: str) -> str:
    """For the commands that fail where what they look up is absent."""
    with contextlib.suppress(CannotTest):
        return git(folder, *arguments)
    return ""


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
        return self.ask("ls-files", "--recurse-submodules", "-z").split("\0")[:-1]

    def changed_files(self) -> list[str]:
        """Return the files with changes. A submodule with any counts as one."""
        tracked_only = ("--untracked-files=no", "--ignore-submodules=untracked")
        entries = self.ask("status", "--porcelain", "-z", "--no-renames", *tracked_only).split("\0")
        return [entry[3:] for entry in entries if entry]


def head_of(folder: Path) -> list[str]:
    """Return the arguments with which `check_out` comes back to where the repository is now."""
    branch = git(folder, "branch", "--show-current")
    return [branch] if branch else ["--detach", git(folder, "rev-parse", "HEAD")]


def check_out(folder: Path, *revision: str) -> None:
    changed = git_or_nothing(folder, "diff", "--name-only", "-z", "--no-renames", "HEAD", revision[-1], "--", "*.py")
    git(folder, "checkout", "--quiet", "--no-overwrite-ignore", *revision, "--")
    # Python tells stale bytecode by the second and the size only.
    for source in (folder / name for name in changed.split("\0") if name):
        for bytecode in source.parent.glob("__pycache__/*.pyc"):
            if bytecode.name.startswith(f"{source.stem}."):
                bytecode.unlink()
