"""`--dump-graphs`: write each stage's graphs, generated kernels and logs."""

from __future__ import annotations

import contextlib
import re
import shutil
import tempfile
from pathlib import Path

from reprokit.model.case import Case
from reprokit.model.errors import CannotTest, Unsupported
from reprokit.model.outcome import EAGER, is_compiling
from reprokit.pool.client import Client, Query
from reprokit.protocol.jobs import LogGraphs
from reprokit.protocol.redaction import redact
from reprokit.render import repro as render

_MARK = ".reprokit-dump"


def check_folder(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and ((folder / _MARK).exists() or not any(folder.iterdir()))):
        raise CannotTest(f"--dump-graphs {folder} holds other files. Name a new or an empty folder.")


def dump_graphs(client: Client, cases: list[Case], folder: Path) -> None:
    folder = folder.absolute()
    with contextlib.suppress(FileNotFoundError):  # only what an earlier dump made
        for name in (folder / _MARK).read_text().splitlines():
            if re.fullmatch(r"\w+", name):
                shutil.rmtree(folder / name, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    made = []
    for number, case in enumerate(cases, 1):
        eager = client.run(case, EAGER)
        for stage in (EAGER, *filter(is_compiling, client.options.selected(case.settings.backend))):
            prefix = f"graph_{number}_" if len(cases) > 1 else ""
            made.append(prefix + re.sub(r"\W", "_", stage))
            (folder / _MARK).write_text("\n".join(made))
            (place := folder / made[-1]).mkdir(exist_ok=True)
            if stage == EAGER:
                (place / "program.py").write_text(redact(render.runnable(case).body), encoding="utf-8")
                continue
            with contextlib.suppress(Unsupported), tempfile.TemporaryDirectory(dir=client.pool.scratch) as logs:
                outcome = client.run(case, stage, eager, Query(fresh=True, change=LogGraphs(Path(logs))))
                for file in Path(logs).iterdir():
                    (place / file.name).write_text(redact(file.read_text(encoding="utf-8")), encoding="utf-8")
                details = [f"{found.label}: {found.detail or found.message}\n" for found in outcome.divergences]
                (place / "result.txt").write_text(redact("".join(details)) or f"{outcome.status}\n", encoding="utf-8")
