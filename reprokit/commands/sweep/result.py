"""The result of a sweep: findings grouped by signature, on the terminal and as JSON."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console

import reprokit
from reprokit.commands.sweep.baseline import Entry
from reprokit.model.machine import Machine
from reprokit.model.outcome import EAGER, Outcome
from reprokit.model.reasons import Check, Reason
from reprokit.protocol.sweep_jobs import Found, Swept, Unit
from reprokit.render.text import one_line
from reprokit.report import status, terminal
from reprokit.report.report import SCHEMA, finding_as_json
from reprokit.report.status import FAILED, PASSED


@dataclass
class Group:
    example: Found
    units: list[Unit] = field(default_factory=list)
    is_new: bool = False
    repro: Path | None = None

    @property
    def operators(self) -> list[str]:
        return list(dict.fromkeys(unit.operator for unit in self.units))


@dataclass
class SweepReport:
    stages: tuple[str, ...] = ()
    selected: tuple[str, ...] = ()
    swept: list[Swept] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    now_passing: list[Entry] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    machine: Machine | None = None
    seconds: float = 0.0
    error: str | None = None
    interrupted: bool = False
    updates_baseline: bool = False

    @property
    def new(self) -> list[Group]:
        return [group for group in self.groups if group.is_new]

    @property
    def untested(self) -> dict[str, str]:
        """Return the operators of which no sample ran, each with the commonest reason."""
        idle = (swept for swept in self.swept if not (swept.tested or swept.found))
        return {s.unit.operator: max(s.skipped, key=s.skipped.__getitem__, default="it has no samples") for s in idle}

    @property
    def status(self) -> str:
        """Each operator is a site. PyTorch's database has operators without a sample, and a shard may be empty."""
        failing = set() if self.updates_baseline else {unit for group in self.new for unit in group.units}

        def entry(swept: Swept) -> status.Entry:
            if swept.unit in failing or swept.tested or swept.found:
                return status.Entry(Check.STAGES, FAILED if swept.unit in failing else PASSED, swept.tested, None)
            return status.Entry(Check.STAGES, reason=Reason.NOT_APPLICABLE)

        entries = list(map(entry, self.swept)) or [status.Entry(Check.STAGES, PASSED, 0, None)]
        return status.status_of([status.Site("", None, "sweep", 0, tuple(entries))], self.error, self.interrupted)

    @property
    def outcomes(self) -> tuple[Outcome, ...]:
        counts = Counter(group.example.divergence.stage for group in self.groups)
        ran = {stage for swept in self.swept for stage in swept.stages} & set(self.selected)
        return tuple(
            Outcome(stage, "diverged", message=terminal.counted(counts[stage], "finding"))
            if counts[stage]
            else Outcome(stage, "ok" if stage in ran else "skipped")
            for stage in self.stages
        )

    def as_json(self) -> dict[str, Any]:
        def finding(group: Group) -> dict[str, Any]:
            return finding_as_json(group.example.divergence) | {
                "operators": group.operators,
                "dtypes": sorted({unit.dtype for unit in group.units}),
                "layout": group.example.layout,
                "new": group.is_new,
                "repro": group.repro and str(group.repro),
            }

        kinds = {group.example.divergence.stage: group.example.divergence.kind for group in reversed(self.groups)}
        return {
            "schema": SCHEMA,
            "status": self.status,
            "verdict": finding(self.new[0]) if self.new else None,
            "stages": [
                {"stage": o.stage, "status": o.status, "kind": kinds.get(o.stage), "message": o.message}
                for o in self.outcomes
            ],
            "findings": list(map(finding, self.groups)),
            "operators": len({swept.unit.operator for swept in self.swept if swept.tested}),
            "samples": sum(swept.tested for swept in self.swept),
            "skipped_samples": dict(sum((Counter(swept.skipped) for swept in self.swept), Counter())),
            "untested": self.untested,
            "remarks": sorted({remark for swept in self.swept for remark in swept.remarks}),
            "now_passing": list(map(asdict, self.now_passing)),
            "notes": self.notes,
            "error": self.error,
            "reprokit": reprokit.__version__,
            "machine": self.machine and self.machine.as_json(),
            "seconds": round(self.seconds, 1),
        }

    def show(self) -> None:
        console, counts = Console(highlight=False), self.as_json()
        say = partial(terminal.say_on, console)
        for group in self.new:
            found = group.example.divergence
            say(f"{', '.join(group.operators[:4])}:", f"{found.label} ({group.example.layout}): {found.message}", "red")
            terminal.show_details(console, found)
            if group.repro:
                console.out(f"  repro  {group.repro}")
        for entry in self.now_passing:
            say("Now passes:", f"{entry.operator} {entry.dtype} {entry.stage}/{entry.kind} {entry.what}", "green")
        if self.swept:
            known = f", and {len(self.groups) - len(self.new)} known" if len(self.groups) > len(self.new) else ""
            tested = " of ".join(terminal.counted(counts[f"{noun}s"], noun) for noun in ("sample", "operator"))
            stages = ", ".join(stage for stage in self.selected if stage != EAGER)
            say(
                "Result:",
                f"{terminal.counted(len(self.new), 'finding')}{known}, in {tested} ({stages}; {self.seconds:.0f} s)",
            )
        for reason, count in Counter(counts["skipped_samples"]).most_common(4):
            say("Skipped:", f"{terminal.counted(count, 'sample')}: {reason}", "yellow")
        if self.untested:
            say("Not tested:", ", ".join(self.untested), "yellow")
        for note in [*(["; ".join(counts["remarks"])] if counts["remarks"] else []), *self.notes]:
            say("Note:", one_line(note, 600), "yellow")
