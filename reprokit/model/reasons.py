"""The checks of a site, and the closed list of reasons for which one may not have run."""

from __future__ import annotations

import traceback
from dataclasses import dataclass
from enum import Enum

from reprokit.model.errors import FULL_DISK, CannotTest, Mishandled, Unsupported, is_full_disk


class _Code(str, Enum):
    __str__ = str.__str__
    __repr__ = str.__repr__


class Check(_Code):
    # The real results of a call, against eager.
    OUTPUTS = "outputs"
    MUTATION = "mutation"
    GRADIENTS = "gradients"
    PYTHON_STATE = "python_state"
    # A worker's compilation of its graphs.
    STAGES = "stages"
    PASSES = "passes"
    KERNELS = "kernels"
    FAKE = "fake"
    # These stand in the table only where there is something to say.
    AGAINST = "against"
    COSTS = "costs"
    RUN = "run"


RESULTS = (Check.OUTPUTS, Check.MUTATION, Check.GRADIENTS)
IN_WORKERS = (Check.STAGES, Check.PASSES, Check.KERNELS, Check.FAKE)
EVERY_CHECK = (*RESULTS, Check.PYTHON_STATE, *IN_WORKERS)


class Reason(_Code):
    NOT_SELECTED = "not_selected"
    NOT_APPLICABLE = "not_applicable"
    NO_BACKWARD = "no_backward"
    RANDOM_NUMBERS = "random_numbers"
    MIXED_GRADIENTS = "mixed_gradients"
    EAGER_VARIES = "eager_varies"
    NO_SNAPSHOT = "no_snapshot"
    SNAPSHOT_DIFFERS = "snapshot_differs"
    NOT_RECOMPILABLE = "not_recompilable"
    SAME_GRAPH = "same_graph"
    NOT_EXACT = "not_exact"
    ENDED_EARLY = "ended_early"

    NOT_SAMPLED = "not_sampled"
    OTHER_THREAD = "other_thread"
    CALL_UNSUPPORTED = "call_unsupported"

    NOT_REACHED = "not_reached"
    AFTER_FINDING = "after_finding"
    UNSUPPORTED = "unsupported"
    NOT_RECORDED = "not_recorded"
    NOT_OBSERVED = "not_observed"
    REPLAY_CRASHED = "replay_crashed"
    INTERNAL_ERROR = "internal_error"
    MACHINE = "machine"
    ROUNDING = "rounding"
    UNEXPLAINED = "unexplained"

    @property
    def is_planned(self) -> bool:
        """Tell whether a target can be healthy although a check did not run for this reason."""
        return self in _PLANNED

    @property
    def is_of_single_calls(self) -> bool:
        """Tell whether a check can pass on the other calls."""
        return self in _OF_SINGLE_CALLS

    @property
    def in_words(self) -> str:
        return {**_PLANNED, **_OF_SINGLE_CALLS, **_NEVER_HEALTHY}[self]


_PLANNED = {
    Reason.NOT_SELECTED: "the options leave it out",
    Reason.NOT_APPLICABLE: "it does not apply",
    Reason.NO_BACKWARD: "there is no backward pass",
    Reason.RANDOM_NUMBERS: "the compiler draws other random numbers than eager",
    Reason.MIXED_GRADIENTS: "the real gradients cannot be told from the rest of the backward pass",
    Reason.EAGER_VARIES: "two eager runs differ from each other",
    Reason.NO_SNAPSHOT: "the call uses objects that cannot be copied out of the program",
    Reason.SNAPSHOT_DIFFERS: "the call reads something besides its arguments that could not be copied",
    Reason.NOT_RECOMPILABLE: "the graph cannot be compiled outside the program",
    Reason.SAME_GRAPH: "the same graph was tested elsewhere",
    Reason.NOT_EXACT: "it cannot be compared in float64",
    Reason.ENDED_EARLY: "the program ended early",
}
_OF_SINGLE_CALLS = {
    Reason.NOT_SAMPLED: "not in the sample; --every-call compares all",
    Reason.OTHER_THREAD: "another thread or process wrote the inputs during the call",
    Reason.CALL_UNSUPPORTED: "the call cannot be run again outside the program",
}
_NEVER_HEALTHY = {
    Reason.NOT_REACHED: "nothing compared it",
    Reason.AFTER_FINDING: "a fault was already found",
    Reason.UNSUPPORTED: "it holds something that cannot be tested",
    Reason.NOT_RECORDED: "a call could not be recorded",
    Reason.NOT_OBSERVED: "a process was not observed",
    Reason.REPLAY_CRASHED: "it crashed or hung when it was run again in eager",
    Reason.INTERNAL_ERROR: "reprokit itself failed",
    Reason.MACHINE: "the machine lacks something",
    Reason.ROUNDING: "rounding would hide a fault",
    Reason.UNEXPLAINED: "something went wrong that nothing explains",
}


@dataclass(frozen=True)
class Omission:
    reason: Reason
    message: str = ""  # if there is more to say than the reason does

    def __post_init__(self) -> None:
        object.__setattr__(self, "reason", Reason(self.reason))  # stored formats hold the string

    @property
    def text(self) -> str:
        return self.message or self.reason.in_words

    @staticmethod
    def of(error: BaseException, if_unsupported: Reason) -> Omission:
        """Say what an exception in reprokit's own work leaves untested. Only `Unsupported` is foreseen."""
        if isinstance(error, Unsupported):
            return Omission(Reason.INTERNAL_ERROR if isinstance(error, Mishandled) else if_unsupported, str(error))
        if isinstance(error, CannotTest) or is_full_disk(str(error)):
            return Omission(Reason.MACHINE, str(error) if isinstance(error, CannotTest) else FULL_DISK)
        last_line = "".join(traceback.format_exception_only(error)).strip().rpartition("\n")[2]
        return Omission(Reason.INTERNAL_ERROR, f"reprokit itself failed ({last_line}). -v shows where.")
