"""The result of a bisection, as JSON and as Markdown to paste."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import click

import reprokit
from reprokit.commands.bisect.search import Mark
from reprokit.model.outcome import Divergence
from reprokit.render import repro as render
from reprokit.report.report import SCHEMA, finding_as_json

CULPRIT_FOUND, ENDS_DO_NOT_DIFFER, ONLY_A_RANGE = 0, 1, 3


@dataclass(frozen=True)
class Tested:
    point: str
    mark: Mark  # bad means that the pinned failure shows
    detail: str = ""


@dataclass
class BisectReport:
    wanted: str = ""  # such as "first bad commit"
    failure: Divergence | None = None
    culprit: str | None = None
    range: list[str] = field(default_factory=list)  # where there is no culprit: it is one of these
    titles: dict[str, str] = field(default_factory=dict)  # of points, such as a commit's subject
    same_ends: str | None = None  # why there is nothing to search for
    workaround: str | None = None
    tested: list[Tested] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    seconds: float = 0.0
    error: str | None = None
    interrupted: bool = False

    @property
    def status(self) -> int:
        return CULPRIT_FOUND if self.culprit else ENDS_DO_NOT_DIFFER if self.same_ends else ONLY_A_RANGE

    def as_markdown(self) -> str:
        return render.fill("bisect.md", report=self)

    def as_json(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "verdict": self.failure and finding_as_json(self.failure),
            "culprit": self.culprit,
            "range": self.range,
            "workaround": self.workaround,
            "tested": [{"point": t.point, "result": t.mark.value, "detail": t.detail} for t in self.tested],
            "queries": len(self.tested),
            "notes": [*filter(None, [self.same_ends]), *self.notes],
            "markdown": self.as_markdown(),
            "error": self.error,
            "reprokit": reprokit.__version__,
            "seconds": round(self.seconds, 1),
        }

    def show(self) -> None:
        if self.tested or not self.error:
            click.echo(self.as_markdown().rstrip())
