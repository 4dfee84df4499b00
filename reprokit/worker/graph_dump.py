"""Write the graphs, kernels and logs of a compilation to files."""

from __future__ import annotations

import contextlib
import logging
import re
from collections.abc import Iterator
from pathlib import Path

import torch

from reprokit import compat
from reprokit.protocol.jobs import LogGraphs
from reprokit.worker import channel

_FILES = {
    "graph_code": "dynamo_graph",
    "aot_joint_graph": "joint_graph",
    "aot_graphs": "aot_graph",
    "post_grad_graphs": "post_grad_graph",
    "output_code": "kernels",
}


class _Files(logging.Handler):
    """A log handler that writes each record to a file at once, so that a crash loses none."""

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


@LogGraphs.handler
@contextlib.contextmanager
def log_graphs(job: LogGraphs) -> Iterator[None]:
    folder = job.folder
    channel.retire()
    handler, export = _Files(folder), torch.export.export
    for logger in compat.config.enable_logs(*_FILES, "graph_breaks", "recompiles"):
        logger.handlers = [handler]

    def export_and_save(*args: object, **kwargs: object) -> object:
        program = export(*args, **kwargs)
        (folder / "00_exported_program.txt").write_text(str(program), encoding="utf-8")
        return program

    torch.export.export = export_and_save
    yield
