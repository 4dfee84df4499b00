"""The file of known failures, which makes a sweep a gate for CI."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from reprokit.model.errors import CannotTest
from reprokit.model.outcome import Divergence
from reprokit.protocol.store import write_atomically

BASELINE_FORMAT = 1


@dataclass(frozen=True, order=True)
class Entry:
    """A known failure. It has no message or frames, which change from one torch version to the next."""

    operator: str
    dtype: str
    setting: str  # the device type, and the options that change what is tested
    stage: str
    kind: str
    what: str


def what_of(divergence: Divergence) -> str:
    return divergence.signature.exception or divergence.gist


def read_baseline(path: Path, may_be_new: bool) -> set[Entry]:
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > BASELINE_FORMAT:
            raise CannotTest(f"{path} was written by a newer reprokit (format {stored['format']}). Upgrade reprokit.")
        return {Entry(**{name: str(value) for name, value in entry.items()}) for entry in stored["known"]}
    except FileNotFoundError:
        if may_be_new and path.parent.is_dir():
            return set()
        raise CannotTest(
            f"--baseline {path} does not exist. --update-baseline writes it, in a folder that does."
        ) from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise CannotTest(f"--baseline {path} is not a baseline of reprokit's. Mend it, or name another file.") from None


def write_baseline(path: Path, known: set[Entry]) -> None:
    """Write the baseline with one entry a line, so that its changes are easy to review."""
    lines = ",\n".join(f"  {json.dumps(asdict(entry))}" for entry in sorted(known))
    write_atomically(path, f'{{"format": {BASELINE_FORMAT}, "known": [\n{lines}\n]}}\n'.encode())
