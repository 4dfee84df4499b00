"""Dynamo's text for a guard that failed, in plain words."""

from __future__ import annotations

import re
from dataclasses import dataclass

from reprokit.model.graph import Location

_OF_A_TENSOR = re.compile(r"tensor '(.+?)' (.+?) mismatch(?: at index (\d+))?[.:]? expected (.+?)(?:, actual (.+))?$")
_EQUALS = re.compile(r"(.+?) == (.+)")
_SAME_OBJECT = re.compile(r"___check_(obj|type)_id\((.+), \d+\)")


@dataclass(frozen=True)
class FailedGuard:
    text: str
    subject: str = ""  # the expression whose value has changed
    aspect: str = ""  # what has changed about it: its value, size, dtype, identity, ...
    dim: int | None = None
    before: str | None = None
    after: str | None = None
    at: Location | None = None

    @classmethod
    def parse(cls, reason: str) -> FailedGuard:
        first, _, stack = reason.partition("\n")
        text = re.sub(r"^\S+/\d+: ", "", first).split("  # ")[0].strip()
        at = next(reversed(Location.all_in(stack)), None)
        if found := _OF_A_TENSOR.match(text):
            return cls(text, found[1], found[2], found[3] and int(found[3]), found[4], found[5], at)  # type: ignore[arg-type]
        if found := _SAME_OBJECT.match(text):
            return cls(text, found[2], "identity" if found[1] == "obj" else "type", at=at)
        if (found := _EQUALS.fullmatch(text)) and not text.startswith("___") and re.match(r"[-\d'\"TF]", found[2]):
            return cls(text, found[1], "value", before=found[2], at=at)
        return cls(text, at=at)

    @property
    def name(self) -> str:
        """Return the subject as the user would write it."""
        return re.sub(
            r"\._(?:modules|buffers|parameters)\['(\w+)'\]", r".\1", re.sub(r"\bG\['(\w+)'\]", r"\1", self.subject)
        )

    @property
    def what(self) -> str:
        if not self.subject:
            return re.sub(r"\d+", "N", self.text)[:200]
        return f"the {self.aspect} of {self.name}" + ("" if self.dim is None else f" in dimension {self.dim}")

    @property
    def marker(self) -> str:
        """Return a part of the text that stays when the code is written out in a repro."""
        if self.aspect == "value":
            attribute = re.search(r"\.\w+$", self.subject)
            return f"{attribute[0] if attribute else ''} == "
        if self.subject:
            return {"identity": "_obj_id", "type": "_type_id"}.get(self.aspect, f"{self.aspect} mismatch")
        return "GLOBAL_STATE" if "GLOBAL_STATE" in self.text else ""

    @property
    def is_of_evaluation(self) -> bool:
        """Tell whether the program has only switched between training and evaluation."""
        return self.subject.endswith(".training") or self.text.split() == ["GLOBAL_STATE", "changed:", "grad_mode"]

    def __str__(self) -> str:
        if state := self.text.partition("GLOBAL_STATE changed:")[2].split():
            return f"torch's {' and '.join(state).replace('_', ' ')} changes"
        if not self.subject:
            return f"this no longer holds: {self.text}"
        return f"{self.what} changes" + (
            f", as from {self.before} to {self.after}" if self.before and self.after else ""
        )
