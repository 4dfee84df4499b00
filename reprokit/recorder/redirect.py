"""Make imports from the user's work tree come from another checkout, however they were installed or found."""

from __future__ import annotations

import importlib.util
import json
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from reprokit.protocol.environment import REDIRECT


def install() -> None:
    if file := os.environ.get(REDIRECT):
        sys.meta_path.insert(0, _Redirect(*json.loads(Path(file).read_text())))


class _Redirect:
    """An import hook that redirects tracked files to the checkout.

    Untracked files, such as a helper beside the repro or a virtual environment, stay where they are.
    """

    def __init__(self, root: str, checkout: str, tracked: list[str]) -> None:
        self.root, self.checkout, self.tracked = root + os.sep, checkout + os.sep, set(tracked)

    def _moved(self, path: str) -> str | None:
        real = os.path.realpath(path) + os.sep
        return os.path.normpath(self.checkout + real[len(self.root) :]) if real.startswith(self.root) else None

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] == "reprokit":
            return None
        finders = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is None or not spec.has_location:  # the user's tree may no longer have what the commit has
            folders = [moved for folder in (sys.path if path is None else path) if (moved := self._moved(folder))]
            other = PathFinder.find_spec(name, folders) if folders and (spec is None or not spec.origin) else None
            return other if other and (other.has_location or spec is None) else spec
        moved = self._moved(str(spec.origin))
        if moved is None or moved.removeprefix(self.checkout) not in self.tracked:
            return spec
        if os.path.isfile(moved):
            return importlib.util.spec_from_file_location(name, moved)
        folder = os.path.dirname(os.path.dirname(moved) if spec.submodule_search_locations else moved)
        if other := PathFinder.find_spec(name, [folder]):  # it was a package then, or a plain module
            return other
        raise ModuleNotFoundError(f"No module named {name!r} at this commit", name=name)
