"""Run external commands under a monitor that ends them and all their children when we exit or are killed."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path

from reprokit.pool.plain_python import PlainRun
from reprokit.pool.process import Died, TimedOut, Worker
from reprokit.protocol.jobs import RunProcess

_KEPT_BYTES = 2**18


def run_command(
    command: Sequence[str] | str, cwd: Path, environment: dict[str, str], timeout: float | None = None
) -> PlainRun:
    """Run a command, through the shell if it is a string. Of long output, only the beginning and the end are kept."""
    with tempfile.TemporaryDirectory(prefix="reprokit-") as scratch, Path(scratch, "log").open("w+b") as log:
        worker = Worker.spawn({**environment, "TMPDIR": scratch}, log.fileno())
        try:
            status = worker.call(
                RunProcess(command if isinstance(command, str) else tuple(command), cwd), timeout=timeout
            )
        except (Died, TimedOut):
            status = None
        finally:
            worker.stop()
        size = log.seek(0, 2)
        log.seek(0)
        head = log.read(_KEPT_BYTES)
        log.seek(max(size - _KEPT_BYTES, len(head)))
        return PlainRun(status, (head + log.read()).decode(errors="replace"))


def private_caches(folder: Path) -> dict[str, str]:
    names = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR")
    return {name: str(folder / name.lower()) for name in names}
