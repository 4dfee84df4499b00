"""`--dump-graphs`: each stage's graphs, generated kernels and logs."""

from __future__ import annotations

import contextlib
import logging
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from reprokit import render
from reprokit.case import Case
from reprokit.errors import CannotTest, Unsupported
from reprokit.execution import channel
from reprokit.execution.lab import Ask, Lab
from reprokit.outcome import EAGER, is_compiling

_MARK = ".reprokit-dump"
_FILES = {
    "graph_code": "dynamo_graph",
    "aot_joint_graph": "joint_graph",
    "aot_graphs": "aot_graph",
    "post_grad_graphs": "post_grad_graph",
    "output_code": "kernels",
}


def check_folder(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and ((folder / _MARK).exists() or not any(folder.iterdir()))):
        raise CannotTest(f"--dump-graphs {folder} holds other files. Name a new or an empty folder.")


def dump_graphs(lab: Lab, cases: list[Case], folder: Path) -> None:
    folder = folder.absolute()
    with contextlib.suppress(FileNotFoundError):  # only what an earlier dump made
        for name in (folder / _MARK).read_text().splitlines():
            if re.fullmatch(r"\w+", name):
                shutil.rmtree(folder / name, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    made = []
    for number, case in enumerate(cases, 1):
        eager = lab.run(case, EAGER)
        for stage in (EAGER, *filter(is_compiling, lab.options.selected(case.settings.backend))):
            made.append(f"graph_{number}_" * (len(cases) > 1) + re.sub(r"\W", "_", stage))
            (folder / _MARK).write_text("\n".join(made))
            (place := folder / made[-1]).mkdir(exist_ok=True)
            if stage == EAGER:
                (place / "program.py").write_text(render.runnable(case).body, encoding="utf-8")
                continue
            with contextlib.suppress(Unsupported):
                outcome = lab.run(case, stage, eager, Ask(fresh=True, around=(f"{__name__}:logging_to", place)))
                details = [f"{found.label}: {found.detail or found.message}\n" for found in outcome.divergences]
                (place / "result.txt").write_text("".join(details) or f"{outcome.status}\n", encoding="utf-8")


class _Files(logging.Handler):
    """Each record is written at once, so a crash loses none."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder, self.count = folder, 0
        self.last: logging.LogRecord | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if record is self.last:  # it reaches several loggers
            return
        self.last, text = record, record.getMessage()
        name = _FILES.get(record.name.rpartition(".__")[2])
        if name and ("def forward(" in text or "def call(" in text or text.startswith("Output ")) and "\n" in text:
            self.count += 1
            half = re.search(r"===== (Forward|Backward)", text)
            name = f"{half[1].lower()}_graph" if half else name
            code = text[text.find("class ") :] if "def forward(" in text else text.partition("\n")[2]
            (self.folder / f"{self.count:02}_{name}.py").write_text(code, encoding="utf-8")
        else:
            with (self.folder / "log.txt").open("a", encoding="utf-8") as log:
                log.write(f"{record.name}: {text}\n")


@contextlib.contextmanager
def logging_to(folder: Path) -> Iterator[None]:
    import torch

    from reprokit import compat

    channel.retire()
    handler, export = _Files(folder), torch.export.export
    for logger in compat.enable_logs(*_FILES, "graph_breaks", "recompiles"):
        logger.handlers = [handler]

    def export_and_save(*args: object, **kwargs: object) -> object:
        program = export(*args, **kwargs)
        (folder / "00_exported_program.txt").write_text(str(program), encoding="utf-8")
        return program

    torch.export.export = export_and_save
    yield
