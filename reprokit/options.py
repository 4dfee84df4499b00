"""What the user asked for. None means: as the target does."""

from __future__ import annotations

from dataclasses import dataclass

from reprokit.outcome import EAGER, FAKE, ladder


@dataclass(frozen=True)
class Options:
    fake: bool = False
    stages: tuple[str, ...] = ()
    backend: str | None = None
    device: str | None = None
    dynamic: bool | None = None
    backward: bool | None = None
    rtol: float | None = None
    atol: float | None = None
    seed: int = 0
    jobs: int | None = None
    timeout: float | None = None
    match: str | None = None
    repeat: int | None = None
    max_calls: int | None = None
    imports: tuple[str, ...] = ()
    trust: bool = False
    # For printed graphs.
    graph: int | None = None
    symbols: tuple[tuple[str, int | float], ...] = ()
    default_symbol: int | None = None
    inputs: tuple[str, ...] = ()

    def selected(self, backend: str) -> tuple[str, ...]:
        """The stages to run, in the ladder's order."""
        if not (self.fake or self.stages):
            return ladder(backend)
        wanted = {EAGER, *self.stages, *([FAKE] if self.fake else [])}
        return tuple(stage for stage in self.shown(backend) if stage in wanted)

    def shown(self, backend: str) -> tuple[str, ...]:
        """The ladder, with any stage that was asked for beyond it."""
        stages = ladder(backend)
        return (*stages, *(stage for stage in ladder("inductor") if stage in self.stages and stage not in stages))
