"""Describe a running program's graphs and calls as cases, for its recorder."""

from __future__ import annotations

import os
import pickle
import types
from collections.abc import Callable
from pathlib import Path
from time import monotonic
from typing import Any

from reprokit import compat
from reprokit.capture.global_state import GlobalState
from reprokit.capture.patches import Patches
from reprokit.capture.site import CompileSite, import_modules
from reprokit.capture.source.project import Project, Scope, cells
from reprokit.model.errors import CannotTest
from reprokit.protocol import events
from reprokit.protocol.inbox import PLAN, Plan
from reprokit.recorder.recorder import Recorder

_FIRST_LOOKS, _SECONDS_BETWEEN_LOOKS = 12, 1


class ProgramDescriber:
    def __init__(self, plan: Plan, installed_path: list[str], predicate: Any = None) -> None:
        self._plan, self._project, self._predicate = plan, Project(installed_path), predicate
        self._global_state = GlobalState(baseline=False)
        self._patches = Patches(self._project)

    def modules(self) -> list[types.ModuleType]:
        return self._project.modules()

    def cells(self) -> list[str]:
        return cells()

    def running_line(self) -> tuple[str, int | None]:
        return self._project.running_line(self._plan.script.name if self._plan.script else None)

    def running_scopes(self) -> list[Scope]:
        return [scope.without_data() for scope in self._project.live_scopes()]

    def look_at_settings(self) -> object:
        self._global_state.look()
        self._patches.look()
        return self._patches.state

    def look_at_patches(self) -> object:
        """A look takes as long as a few small steps, so a long run gets one only now and then."""
        if self._patches.looks < _FIRST_LOOKS or monotonic() - self._patches.last_look > _SECONDS_BETWEEN_LOOKS:
            self._patches.look()
        return self._patches.state

    def site(self, backend: Any, options: dict[str, Any], scopes: Any, post: Callable[[Any], None]) -> CompileSite:
        setup = self._plan.setup
        import_modules(setup.options.imports, setup.cwd)
        site = CompileSite(
            setup, self._project, self._global_state, self._patches, backend, options, self._predicate, scopes
        )
        site.on_note = lambda text: post(events.Note(text))
        site.on_left_out = lambda text: post(events.SettingLeftOut(text))
        return site


def recorder_for_inbox(inbox: str, installed_path: list[str]) -> Recorder:
    plan = pickle.loads(Path(inbox, PLAN).read_bytes())
    if plan.torch_folder and not os.path.samefile(plan.torch_folder, compat.TORCH_FOLDER):
        raise CannotTest(f"its torch is {compat.TORCH_FOLDER}, not reprokit's. Run reprokit with that Python")
    # What a launcher has added to PYTHONPATH is as local as the script's own folder.
    added = {os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep)}
    installed_path = [entry for entry in installed_path if entry in plan.python_path or entry not in added]
    return Recorder(plan, Path(inbox), ProgramDescriber(plan, installed_path))
