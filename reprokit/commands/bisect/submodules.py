"""Put the submodules of a checkout at the commits that it names.

`git submodule update --init` would write to the user's config, and clone again what they already have.
"""

from __future__ import annotations

import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from reprokit.commands.bisect.repository import check_out, git, git_or_nothing, head_of
from reprokit.model.errors import CannotTest

_GITLINK = "160000"


class Submodules:
    def __init__(self, users_root: Path, checkout: Path) -> None:
        self.users_root, self.checkout = users_root, checkout
        self.unused = set(_never_checked_out(users_root))
        self._made: list[Path] = []
        self._heads: dict[Path, list[str]] = {}  # where each of the user's own submodules stood

    def update(self) -> None:
        store = self.users_root / git(self.users_root, "rev-parse", "--git-dir")
        self._update(self.checkout, store, git_or_nothing(self.users_root, "remote", "get-url", "origin"))

    def remove_made(self) -> None:
        """Remove the submodules that were not there before, since the next commit may have files in their place."""
        while self._made:
            shutil.rmtree(folder := self._made.pop(), ignore_errors=True)
            folder.mkdir(parents=True)  # as git leaves a submodule that is not checked out

    def restore(self) -> None:
        for folder, head in self._heads.items():
            check_out(folder, "--force", *head)

    def _update(self, parent: Path, parents_store: Path, parents_url: str) -> None:
        names = _names_by_path(parent)
        for path, commit in _gitlinks(parent).items():
            folder = parent / path
            users = self.users_root / folder.relative_to(self.checkout)
            if users in self.unused or path not in names:
                continue
            # The user's copy keeps its objects there even after the submodule was removed.
            store = users / ".git" if (users / ".git").is_dir() else parents_store / "modules" / names[path]
            key = f"submodule.{names[path]}.url"
            url = git_or_nothing(parent, "config", key) or git_or_nothing(parent, "config", "-f", ".gitmodules", key)
            url = _resolved(url, parents_url or str(self.users_root))
            try:
                self._check_out(folder, commit, store, url)
            except CannotTest as error:
                raise CannotTest(f"its submodule {path} cannot be checked out: {error}") from None
            self._update(folder, store, url)

    def _check_out(self, folder: Path, commit: str, store: Path, url: str) -> None:
        if not (folder / ".git").exists():
            if folder.exists() and any(folder.iterdir()):
                raise CannotTest("untracked files are in its place")
            self._made.append(folder)
            git(self.checkout, "init", "--quiet", str(folder))
            if (store / "objects").is_dir():
                (folder / ".git/objects/info/alternates").write_text(f"{store / 'objects'}\n")
        elif folder not in self._heads:
            self._heads[folder] = head_of(folder)
        fetch = ("fetch", "--quiet", "--no-tags", "--no-recurse-submodules", "--", url)
        if not git_or_nothing(folder, "rev-parse", "--quiet", "--verify", f"{commit}^{{commit}}"):
            try:
                git(folder, *fetch, commit)
            except CannotTest:  # not every server gives out a commit by its hash
                git(folder, *fetch, "+refs/heads/*:refs/remotes/origin/*")
        check_out(folder, "--detach", commit)

    def reset(self) -> None:
        """Undo what a build has changed in the user's own submodules."""
        for folder in self._heads:
            git(folder, "reset", "--hard", "--quiet")


def _gitlinks(folder: Path) -> dict[str, str]:
    entries = (entry.partition("\t") for entry in git(folder, "ls-files", "--stage", "-z").split("\0"))
    return {path: details.split()[1] for details, _, path in entries if details.startswith(_GITLINK)}


def _names_by_path(folder: Path) -> dict[str, str]:
    listed = git_or_nothing(folder, "config", "-f", ".gitmodules", "-z", "--get-regexp", r"^submodule\..*\.path$")
    entries = (entry.partition("\n") for entry in listed.split("\0") if entry)
    return {path: key.removeprefix("submodule.").removesuffix(".path") for key, _, path in entries}


def _never_checked_out(folder: Path) -> Iterator[Path]:
    """Yield the submodules that the user works without. They may be private, or large."""
    for inner in (folder / path for path in _gitlinks(folder)):
        yield from _never_checked_out(inner) if (inner / ".git").exists() else [inner]


def _resolved(url: str, base: str) -> str:
    """Resolve a URL that is relative to the superproject's."""
    if not url.startswith(("./", "../")):
        return url
    base = base.rstrip("/") + "/"
    while step := re.match(r"\.\.?/", url):
        url, base = url[step.end() :], re.sub(r"[^/:]*/$", "", base) if step[0] == "../" else base
    return base + url
