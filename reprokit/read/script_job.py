"""The job that runs a script."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from reprokit.core.environment import Env
from reprokit.core.events import Ended
from reprokit.core.jobs import CaptureSetup, Job
from reprokit.core.options import Options
from reprokit.core.store import Store
from reprokit.read.target import Target


class Mode(Enum):
    """What stands in for torch.compile in a run of the script."""

    RECORD = "Dynamo, with a backend that records each graph and runs it eagerly"
    EAGER = "nothing"
    LIVE = "the real thing"
    SHAKEN = "nothing, but the chosen call rounds otherwise"
    TAPE = "nothing, and the ops of the chosen call are recorded"
    FRAMES = "nothing, and the functions that the chosen call enters are recorded"


@dataclass(frozen=True)
class ScriptJob(Job[Ended]):
    target: Target
    options: Options
    store: Store
    env: Env
    mode: Mode
    until: int | None = None  # pause before the call with this number; None: whenever there is enough to test
    skip: int = 0  # calls that an earlier start of this run has reported
    variant: int = 0  # SHAKEN: which way to round. TAPE: the op before which to stop, if not 0

    @property
    def setup(self) -> CaptureSetup:
        return CaptureSetup(self.options, self.store, self.target.cwd, self.target.repro)
