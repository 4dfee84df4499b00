"""Write a case out as a repro, and prove that the file fails as claimed."""

from __future__ import annotations

import itertools
import math
import re
import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from reprokit.minify.explain import Explanation
from reprokit.minify.output import Output
from reprokit.minify.private_values import origins_in
from reprokit.model.case import Case
from reprokit.model.graph import Graph
from reprokit.model.outcome import EAGER, NUMERIC_KINDS, Divergence, is_compiling
from reprokit.model.rounding import Rounding
from reprokit.model.tensors import Literal, Recorded
from reprokit.pool.client import Client
from reprokit.pool.plain_python import PlainRun, run_alone, run_in_worker
from reprokit.pool.pool import in_background
from reprokit.protocol.redaction import without_tokens
from reprokit.render import repro as render
from reprokit.render.layout import packed_data
from reprokit.render.text import without_folders
from reprokit.report.report import Reduction

_MISS_CHANCE = 0.01
_MAX_ATTEMPTS = 40
_DOUBTFUL_RUNS = 4
_COLD_START = 40  # seconds that a first Inductor compilation may take with an empty cache
_FIRST_CALL = 5  # seconds for the imports that any first compiled call makes
_START_UP = 300
_COMPILER_OFF = {"TORCHDYNAMO_DISABLE": "1"}
_TRACE_THEIR_BODIES = ("cond", "scan", "while_loop", "map_impl", "flex_attention")

Rate = tuple[int, int]  # failures, runs


def attempts_for(rate: Rate | None, miss_chance: float = _MISS_CHANCE) -> int:
    """How many tries it takes to see the failure almost surely."""
    if rate is None:
        return 1
    chance = max(rate[0], 0.5) / (rate[1] + 1)  # on the careful side
    return min(math.ceil(math.log(miss_chance) / math.log(1 - chance)), _MAX_ATTEMPTS)


@dataclass
class ReproWriter:
    client: Client
    output: Output
    timeout: Callable[[Case], float]
    eager_raises: bool
    problem: str = ""  # why the last verification failed
    starts_ranks: bool = True  # else a case with a world gets a fake process group
    rounding: Rounding | None = None  # of the case that is being written, where the user has set the tolerance
    printed: str = ""  # by the last run that showed the failure
    # Runs that have started early, by their code, each with the length of its file.
    _ahead: dict[str, tuple[Future[PlainRun], int]] = field(default_factory=dict)
    _last_packed: tuple[list[str], dict[str, list[str]]] = field(default_factory=lambda: ([], {}))

    def text(self, case: Case, failure: Divergence, explanation: Explanation, rate: Rate | None) -> str:
        machine = self.client.machine
        device = machine.gpus[0] if case.uses_cuda else f"CPU ({machine.cpu})"
        header = [f"{failure.label} with torch {machine.torch} on {device}", failure.message]
        if self.rounding:
            header += [self.rounding.answer, f"against float64, {self.rounding.against_float64}"]
        header += [f"needs: {'; '.join(explanation.needs)}"] if explanation.needs else []
        header += [f"does not matter: {', '.join(explanation.irrelevant)}"] if explanation.irrelevant else []
        header += [f"shows in {rate[0]} of {rate[1]} runs"] if rate else []
        header += [_holding(origins)] if (origins := origins_in(case)) else []
        spare = _COLD_START if render.uses_inductor(case, failure.stage) else _FIRST_CALL
        watchdog = (self.client.options.timeout or self.timeout(case)) + spare
        return render.repro(
            case,
            failure,
            header,
            watchdog=watchdog,
            attempts=attempts_for(rate),
            eager_raises=self.eager_raises,
            starts_ranks=self.starts_ranks and case.settings.world is not None,
            packed=self._packed(render.data_names(case)),
        )

    def _packed(self, names: list[str]) -> dict[str, list[str]]:
        """Names are hashes of the data, and most steps of a reduction keep them."""
        last = self._last_packed
        if last[0] != names:
            last = self._last_packed = names, packed_data(self.client.store, names)
        return last[1]

    def write(self, case: Case, failure: Divergence, explanation: Explanation, rate: Rate | None) -> list[Path]:
        names = render.data_names(case)
        in_a_file = [] if self._packed(names) else names
        return self.output.write_repro(self.client, in_a_file, self.text(case, failure, explanation, rate))

    def run_ahead(self, case: Case, failure: Divergence) -> None:
        """Start verifying a case that is likely to stay the best. Its explanation will add only comments."""
        code = _without_header(self.text(case, failure, Explanation(), None))
        is_on_disk = _without_header(written := self.output.repro.read_text()) == code
        if is_on_disk and code not in self._ahead and all(run.done() for run, _ in self._ahead.values()):
            # Copies, since a smaller case may take these files' place.
            folder = tempfile.mkdtemp(dir=self.client.pool.scratch)
            files = [Path(shutil.copy(file, folder)) for file in self.output.repro_files]
            run = in_background(lambda: run_alone(self.client, files, self._limit(case, None)))
            self._ahead[code] = run, written.count("\n")

    def _limit(self, case: Case, rate: Rate | None) -> float:
        return (_START_UP + (self.client.options.timeout or self.timeout(case))) * attempts_for(rate)

    def verify(
        self, case: Case, failure: Divergence, explanation: Explanation, rate: Rate | None
    ) -> tuple[bool, Rate | None]:
        """Write the simplest file that reproduces, and tell whether there is one."""
        # What a fake process group's collectives return is no basis for comparing values.
        if case.settings.world and not (failure.kind in NUMERIC_KINDS and self.client.run(case, EAGER).collectives):
            self.starts_ranks = False
            if (answer := self._verify(case, failure, explanation, rate))[0]:
                return answer
        self.starts_ranks = True
        return self._verify(case, failure, explanation, rate)

    def _verify(
        self, case: Case, failure: Divergence, explanation: Explanation, rate: Rate | None
    ) -> tuple[bool, Rate | None]:
        """Plain runs can show the failure to be flaky where forked workers did not."""
        files = self.write(case, failure, explanation, rate)
        limit, length = self._limit(case, rate), (written := files[0].read_text()).count("\n")
        ahead, first_length = self._ahead.pop(_without_header(written), (None, length))
        has_ranks = self.starts_ranks and case.settings.world is not None
        with ThreadPoolExecutor(self.client.jobs_for(case)) as threads:
            first = ahead or threads.submit(run_alone, self.client, files, limit, has_ranks)
            if is_compiling(failure.stage) and not failure.is_between_sides:
                off = run_in_worker(self.client, files, limit, _COMPILER_OFF, has_ranks)
                if off.shows(failure) or (off.status != 0 and not _needs_dynamo_in_eager(case)):
                    return self._refuse("it also fails with the compiler turned off", off), rate
            runs = [replace(first.result(), output=_moved(first.result().output, files[0].name, length - first_length))]
            # What damaged memory does depends on the process, and all workers are forks of one.
            by_chance = failure.signature.exception == "memory error" and render.uses_inductor(case, failure.stage)
            if rate is None and (by_chance or not runs[0].shows(failure)):
                runs += threads.map(
                    lambda _: run_alone(self.client, files, limit, has_ranks), range(_DOUBTFUL_RUNS - 1)
                )
        shown = sum(run.shows(failure) for run in runs)
        self.printed = next((run.output for run in runs if run.shows(failure)), "")
        if 0 < shown < len(runs):
            return self._verify(case, failure, explanation, (shown, len(runs)))
        return bool(shown) or self._refuse("it does not show the failure under plain python", runs[0]), rate

    def _refuse(self, reason: str, run: PlainRun) -> bool:
        ending = f"status {run.status}: {run.last_line}" if run.last_line else f"status {run.status}"
        self.problem = f"{reason} ({ending})"
        return False


def _needs_dynamo_in_eager(case: Case) -> bool:
    """Ops such as scan and cond trace their bodies with Dynamo, and can raise for the mere lack of it."""
    return isinstance(case.program, Graph) and any(node.op in _TRACE_THEIR_BODIES for node in case.graph.all_nodes())


def _without_header(text: str) -> str:
    return "\n".join(itertools.dropwhile(lambda line: line.startswith("#"), text.splitlines()))


def _moved(output: str, file: str, lines: int) -> str:
    """Correct the tracebacks of a run that started before the header had its explanation."""
    return re.sub(rf'({re.escape(file)}", line )(\d+)', lambda found: f"{found[1]}{int(found[2]) + lines}", output)


def _holding(origins: tuple[str, ...]) -> str:
    return f"holds the value of {' and of '.join(origins)}, which it needs"


def privacy_notes(output: Output, reduction: Reduction) -> list[str]:
    notes = []
    if output.has_data:
        notes.append("inputs.pt holds values recorded from your run. Look before you share it.")
    elif reduction.has_recorded_values:
        notes.append("the repro holds values recorded from your run. Look before you share it.")
    if reduction.private_values:
        notes.append(f"the repro {_holding(reduction.private_values)}. Look before you share it.")
    if without_folders(without_tokens(reduction.text)) != reduction.text:
        notes.append("code of yours in the repro holds a path of this machine or a secret. Look before you share it.")
    return notes


def has_recorded_values(case: Case) -> bool:
    return any(isinstance(tensor.data, Recorded | Literal) or tensor.planted for _, tensor in case.all_tensors())
