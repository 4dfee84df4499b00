"""Which of a program's calls were compared with eager, and why the others were not."""

from __future__ import annotations

from collections import Counter

from reprokit.model.classification import Coverage
from reprokit.protocol.events import CallRef

_NOT_SAMPLED = "not in the sample; --every-call compares all"


class Ledger:
    def __init__(self) -> None:
        self._compared: set[tuple[int, int]] = set()
        self._reasons: dict[tuple[int, int], str] = {}

    def compared(self, call: CallRef) -> None:
        self._compared.add((call.process, call.number))

    def left_out(self, call: CallRef, reason: str) -> None:
        self._reasons.setdefault((call.process, call.number), reason)

    def coverage(self, calls: int) -> Coverage:
        reasons = Counter(reason for call, reason in self._reasons.items() if call not in self._compared)
        reasons[_NOT_SAMPLED] = calls - len(self._compared) - reasons.total()
        return Coverage(calls, len(self._compared), tuple((+reasons).most_common()))
