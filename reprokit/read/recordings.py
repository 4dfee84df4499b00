"""The folder that `reprokit record` writes. Each command that writes to it has a part of its own.

part-XXXX/recording.json   the format, the versions, and how each process stood at the last look
part-XXXX/events.jsonl     one event a line, as protocol.codec writes it
part-XXXX/data/KEY         the bytes of a tensor or a snapshot
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from reprokit.model.errors import CannotTest

FORMAT = 2
PART, MANIFEST, EVENTS, DATA = "part-", "recording.json", "events.jsonl", "data"


def parts_of(folder: Path) -> list[Path]:
    """Return the parts of a recording, or none if the folder is something else."""
    parts = [folder] if folder.absolute().name.startswith(PART) else sorted(folder.glob(f"{PART}*"))
    return [part for part in parts if (part / MANIFEST).is_file()]


def manifest_of(part: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((part / MANIFEST).read_bytes())
        if manifest["format"] > FORMAT:
            raise CannotTest(f"{part} was written by a newer reprokit (format {manifest['format']}). Upgrade reprokit.")
    except (ValueError, KeyError, TypeError):
        raise CannotTest(f"{part / MANIFEST} is damaged. Copy it again.") from None
    return manifest
