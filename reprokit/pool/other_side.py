"""--against: another Python or another device, whose results are a second reference for every stage."""

from __future__ import annotations

import re
import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from reprokit.model.case import Case
from reprokit.model.errors import CannotTest, Unsupported
from reprokit.model.outcome import Outcome
from reprokit.protocol.jobs import CompareWithReference, MakeReference
from reprokit.protocol.store import Store

if TYPE_CHECKING:
    from reprokit.pool.client import Client


@dataclass(frozen=True)
class OtherSide:
    client: Client
    device: str | None
    name: str  # as in "with torch 2.14.1"

    @staticmethod
    def named(client: Client, spec: str) -> OtherSide:
        if re.fullmatch(r"cpu|cuda(:\d+)?", spec):
            if spec != "cpu" and int(spec.partition(":")[2] or 0) >= len(client.machine.gpus):
                raise CannotTest(f"--against {spec}: torch finds no such GPU here.")
            return OtherSide(replace(client), spec.removesuffix(":0"), f"on {spec}")
        python = shutil.which(Path(spec, "bin", "python") if Path(spec).is_dir() else spec)
        if python is None:
            raise CannotTest(f"--against {spec} is no Python, virtual environment or device. Check the path.")
        other = replace(client, pool=client.pool.beside(Path(python).absolute()))
        try:
            version = other.machine.torch
        except CannotTest as error:
            raise CannotTest(f"--against {spec}: {error}") from None
        return OtherSide(
            other, None, "with the other Python" if version == client.machine.torch else f"with torch {version}"
        )

    def compare(self, here: Client, case: Case, stage: str, eager: Outcome) -> Outcome:
        """Run the stage there, for a case on which it agrees with eager here."""
        if self.device and case.devices <= {self.device}:
            raise Unsupported(f"it runs {self.name} already")
        own = f"on {max(case.devices, key=len)}" if self.device else f"with torch {here.machine.torch}"
        moved = case.on_device(self.device) if self.device else case
        with tempfile.TemporaryDirectory(dir=self.client.pool.scratch) as folder:
            store = Store(Path(folder))
            try:
                references = self.client.case_job(
                    moved, MakeReference(self.client.stage_run(moved, stage, eager), store)
                )
                if references is None:
                    raise Unsupported("it crashes or hangs")
                job = CompareWithReference(
                    here.stage_run(case, stage, eager), tuple(references), store, (own, self.name)
                )
                if (outcome := here.case_job(case, job)) is None:
                    raise Unsupported("the comparison crashes or hangs")
            except Unsupported as error:
                raise Unsupported(f"{stage} cannot be compared {self.name}: {error}") from None
        return outcome
