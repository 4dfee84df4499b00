"""The versions and devices that workers run with."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Machine:
    torch: str
    python: str
    system: str
    cpu: str
    cuda: str | None
    gpus: tuple[str, ...]
    free_gpu_bytes: int

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("free_")}
