"""Start a recorder in this process once it imports the compiler. Until then, nothing here imports torch."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from reprokit.recorder import startup

if TYPE_CHECKING:
    from reprokit.protocol.inbox import Plan
    from reprokit.recorder.recorder import Recorder


def start() -> None:
    """Observe a process of a program that the supervisor has started."""
    startup.start(_recorder_for_inbox)


def _recorder_for_inbox(inbox: str, installed_path: list[str]) -> Recorder:
    from reprokit.capture.script.describer import recorder_for_inbox

    return recorder_for_inbox(inbox, installed_path)


def recorder_for_plan(plan: Plan, inbox: Path, installed_path: list[str]) -> Recorder:
    from reprokit.capture.script.describer import ProgramDescriber
    from reprokit.recorder.recorder import Recorder

    return Recorder(plan, inbox, ProgramDescriber(plan, installed_path))
