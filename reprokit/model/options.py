"""What the user asked for. None means: as the target does."""

from __future__ import annotations

import re
from dataclasses import dataclass

from reprokit.model.costs import COST_KINDS
from reprokit.model.outcome import COST, EAGER, EXPORTING, FAKE, INDUCTOR, NAN, PREDICATE, STRIDES, Divergence, ladder

WARNING, EVERY_STAGE = "warning", "all"
OWN_PREDICATE = "<its own>"  # the predicate is no module:function, but comes with the repro or the live model


@dataclass(frozen=True)
class Options:
    fake: bool = False
    stages: tuple[str, ...] = ()
    backend: str | None = None
    device: str | None = None
    against: str | None = None  # a Python, an environment or a device, whose results are a second reference
    dynamic: bool | None = None
    backward: bool | None = None
    rtol: float | None = None
    atol: float | None = None
    seed: int = 0
    jobs: int | None = None
    timeout: float | None = None
    memory_limit: int | None = None  # bytes
    match: str | None = None
    repeat: int | None = None
    max_calls: int | None = None
    fallback_kernels: bool = True
    nan: bool = False
    predicate: str | None = None
    imports: tuple[str, ...] = ()
    trust: bool = False
    every_call: bool = False
    rerun: bool = False
    ignore: tuple[str, ...] = ()  # sorts of warnings
    costs: bool = False  # measure all kinds
    fail_on: tuple[str, ...] = ()  # kinds of costs
    fail_on_warning: bool = False
    own_warning: str | None = None  # the stage and kind that the target, a repro, was made for
    reduce_for: str | None = None  # a kind of cost
    # For printed graphs.
    graph: int | None = None
    symbols: tuple[tuple[str, int | float], ...] = ()
    default_symbol: int | None = None
    inputs: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if WARNING in self.fail_on:  # the other words of --fail-on are costs
            object.__setattr__(self, "fail_on", tuple(kind for kind in self.fail_on if kind != WARNING))
            object.__setattr__(self, "fail_on_warning", True)
        if self.device is not None and not re.fullmatch(r"cpu|cuda(:\d+)?", self.device):
            raise ValueError("the device must be cpu, cuda or cuda:N")
        if unknown := set(self.ignore) - {STRIDES}:
            raise ValueError(f"{min(unknown)!r} is no sort of warning; {STRIDES!r} is")
        if unknown := {*self.fail_on, *filter(None, [self.reduce_for])} - set(COST_KINDS):
            raise ValueError(f"{min(unknown)!r} is no kind of cost; these are: {', '.join(COST_KINDS)}")
        if (self.costs or self.fail_on or self.reduce_for) and (
            self.nan or self.predicate or self.fake or self.stages or self.device
        ):
            raise ValueError(
                "costs are those of the program as it is: leave out --nan, --predicate, --fake, --stage and --device"
            )
        if self.against and (self.judge or self.only_fake or self.device):
            raise ValueError("--against compares results: leave out --nan, --predicate, --for, --fake and --device")
        if sum(map(bool, (self.nan, self.predicate, self.fake or self.stages))) > 1:
            raise ValueError("--nan and --predicate replace the stages: give one of them, without --fake and --stage")

    def is_failure(self, found: Divergence) -> bool:
        """Tell whether a finding sets the status. A warning does only where it is what the user asks about."""
        if found.is_about_strides and STRIDES in self.ignore:
            return False
        is_asked_for = self.fail_on_warning or self.fake or FAKE in self.stages or found.label == self.own_warning
        return is_asked_for or not found.is_warning

    @property
    def has_tolerance(self) -> bool:
        return self.rtol is not None or self.atol is not None

    def measures(self, kind: str) -> bool:
        """Tell whether costs of this kind are to be measured, and remedies for them tried."""
        return self.costs or kind in self.fail_on

    def asks_for(self, stage: str) -> bool:
        return stage in self.stages or EVERY_STAGE in self.stages

    @property
    def only_fake(self) -> bool:
        return {*self.stages, *([FAKE] if self.fake else [])} == {FAKE}

    @property
    def judge(self) -> str | None:
        return NAN if self.nan else PREDICATE if self.predicate else COST if self.reduce_for else None

    def selected(self, backend: str) -> tuple[str, ...]:
        """The stages to run, in the ladder's order."""
        if self.judge or EVERY_STAGE in self.stages or not (self.fake or self.stages):
            return self.shown(backend)
        wanted = {EAGER, *self.stages, *([FAKE] if self.fake else [])}
        return tuple(stage for stage in self.shown(backend) if stage in wanted)

    def shown(self, backend: str) -> tuple[str, ...]:
        """The ladder, with any stage that was asked for beyond it."""
        if self.judge:
            return (EAGER, self.judge)
        stages = ladder(backend)
        others = (*ladder(INDUCTOR), *EXPORTING)
        return (*stages, *(stage for stage in others if stage in self.stages and stage not in stages))
