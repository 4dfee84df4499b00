"""The first line of a repro, which says what it is: `# reprokit repro, format 2: {...}`."""

from __future__ import annotations

import json
import re
from dataclasses import MISSING, dataclass, fields

from reprokit.model.errors import CannotTest
from reprokit.model.outcome import INDUCTOR, PREDICATE, Kind

REPRO_FORMAT = 2
REPRO_MARK = "# reprokit repro, format "
PREDICATE_NAME = "is_failure"  # the variable in which a repro holds the user's predicate

_LINE = re.compile(r"(?m)^\W{0,3}" + re.escape(REPRO_MARK[2:]) + r"(\d+)(?::(.*))?")


@dataclass(frozen=True)
class ReproHeader:
    """The failure that a repro was made for, and the options with which it shows."""

    stage: str
    kind: Kind
    exception: str = ""
    attempts: int = 1
    dynamic_fakes: bool = False
    fallback_kernels: bool = True
    outside_fake_mode: bool = False
    predicate: str = PREDICATE_NAME  # an expression in the repro's own scope

    def line(self) -> str:
        stated = {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}
        return f"{REPRO_MARK}{REPRO_FORMAT}: {json.dumps(stated)}"


def header_of(source: str, name: str) -> ReproHeader | None:
    """Read the header of a script, or return None if it is no repro."""
    found = _LINE.search(source)
    if not found:
        return None
    if int(found[1]) > REPRO_FORMAT:
        raise CannotTest(f"{name} was written by a newer reprokit (repro format {int(found[1])}). Upgrade reprokit.")
    if int(found[1]) == 1:
        return _migrated(source)
    try:
        stated = json.loads(found[2] or "")
        header = ReproHeader(**{**stated, "kind": Kind(stated["kind"])})
        if any(
            type(getattr(header, f.name)) is not type(f.default) for f in fields(header) if f.default is not MISSING
        ):
            raise TypeError
    except (ValueError, TypeError, KeyError):
        raise CannotTest(f"the header of {name} is damaged. Restore its first line, or remove it.") from None
    return header


def _migrated(source: str) -> ReproHeader:
    """Make the header of a format 1 repro from the text that its template wrote."""
    label = re.search(r"REPRODUCED: (\S+)/(\w+)\"|^# ([\w.<>-]+)/(\w+) with torch ", source, re.M)
    stage, kind = (label[1] or label[3], label[2] or label[4]) if label else (INDUCTOR, Kind.VALUES)
    raised = re.search(
        r"(?m)^# .* with torch .*\n# (?:.*?\b(\w+(?:Error|Exception|Unsupported)\w*|\w+(?=:|$)))", source
    )
    attempts = re.search(r"the last of (\d+) attempts", source)
    predicate = re.search(r"if (.+)\(as_graph\(Repro\(\)\)", source) if stage == PREDICATE else None
    return ReproHeader(
        stage,
        next((known for known in Kind if known == kind), Kind.VALUES),
        exception=raised[1] if raised else "",
        attempts=int(attempts[1]) if attempts else 1,
        dynamic_fakes="static_shapes=isinstance(" in source,
        fallback_kernels="allow_fallback_kernels=False" not in source,
        outside_fake_mode="mode is not entered" in source,
        predicate=predicate[1] if predicate else PREDICATE_NAME,
    )
