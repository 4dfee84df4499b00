"""Run both exact comparisons on what a call has just compiled."""

from __future__ import annotations

import logging
import os
import traceback
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from reprokit import compat
from reprokit.model.blame import NO_MEMORY, Blame, Inspection
from reprokit.model.graph import Location
from reprokit.model.margins import Margin
from reprokit.model.reasons import Omission, Reason
from reprokit.protocol.environment import PACKAGE_FOLDER
from reprokit.protocol.jobs import Inspecting, Running
from reprokit.recorder.values import exceptions
from reprokit.recorder.values.observe import restore_rng, rng_state
from reprokit.worker import channel
from reprokit.worker.numerics.estimate import floor_of
from reprokit.worker.numerics.exact.frozen import FrozenGraph, Op
from reprokit.worker.numerics.exact.graphs import GraphComparison
from reprokit.worker.numerics.exact.interpreter import as_it_is
from reprokit.worker.numerics.exact.kernels import KernelComparison
from reprokit.worker.numerics.exact.parts import parts_of
from reprokit.worker.numerics.exact.recording import GraphRun, KernelRun, Recording
from reprokit.worker.numerics.exact.suspects import Suspect
from reprokit.worker.program import Program

LinesOf = Callable[[list[Op]], tuple[int, ...]]

_MOST_OPS = 8

_log = logging.getLogger(__name__)


def inspect(recording: Recording, program: Program, call: int) -> Inspection:
    """Compare in a worker, which goes on afterwards as if nothing had happened."""
    if not (recording.kernel_runs or recording.error or any(run.lowered for run in recording.graph_runs)):
        recording.take()
        return Inspection()
    modes, generators = compat.modes.mode_state(), rng_state()
    channel.emit(Inspecting.BEGINS)
    channel.emit(Running(call, "forward"))
    whole = compare_exactly(recording, partial(_lines, program))
    if compat.modes.mode_state() != modes:
        os._exit(1)  # a graph that failed halfway has left a mode on, so the stage is run again without this
    restore_rng(generators)
    if program.runnable.cuda:
        torch.cuda.empty_cache()
    channel.emit(Running(call, None))
    channel.emit(Inspecting.ENDS)
    suspects = tuple(replace(suspect, call=call) for suspect in whole.suspects)
    return replace(whole, suspects=suspects, parts=tuple((call, lines) for _, lines in whole.parts))


def compare_exactly(recording: Recording, lines_of: LinesOf = lambda ops: ()) -> Inspection:
    graph_runs, kernel_runs = recording.take()
    if recording.error:
        is_memory = isinstance(recording.error, torch.OutOfMemoryError | MemoryError)
        return (
            _without(recording.error)
            if is_memory
            else Inspection(faults=(Omission.of(recording.error, Reason.INTERNAL_ERROR),))
        )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        parts = [_check_kernels(kernel_runs.pop(0), lines_of) for _ in range(len(kernel_runs))]
        parts += [Inspection(graphs_left_out=(("it takes tensor subclasses", 1),))] * recording.has_subclasses
        return Inspection.total(
            [*parts, *(_check_graph(recording, run, lines_of) for run in graph_runs if run.lowered)]
        )


def _check_kernels(run: KernelRun, lines_of: LinesOf) -> Inspection:
    comparison, suspects, gap = KernelComparison(run), [], Inspection()
    try:
        suspects = comparison.suspects()
    except Exception as error:
        gap = _without(error)
        for reason, _ in gap.graphs_left_out:
            comparison.left_out[reason] += sum(map(len, run.choice.compared)) - comparison.compared
    left_out = tuple((+comparison.left_out).items())
    return Inspection(0, comparison.compared, _blames(suspects, lines_of), (), left_out, gap.faults)


def _check_graph(recording: Recording, run: GraphRun, lines_of: LinesOf) -> Inspection:
    try:
        if recording.with_kernels and (
            cut := parts_of(run, lambda op: next(iter(lines_of([op])), None), recording.free_gpu_bytes)
        ):
            left_out = () if cut[1] else ((NO_MEMORY, 1),)
            return Inspection(graphs_left_out=left_out, parts=tuple((0, lines) for lines in cut[0]))
        suspects = GraphComparison(recording, run).suspects()
    except Exception as error:
        return _without(error)
    floor = max(map(floor_of, {t.dtype for t in _examples(run.graph) if t.is_floating_point()}), default=1.0)
    is_repeatable = not any(op.is_random for lowered in run.lowered for op in lowered.graph.ops)
    suspects = [replace(one, is_clear=is_repeatable and one.error > Margin.OF_A_STEP * floor) for one in suspects]
    return Inspection(1, 0, _blames(suspects, lines_of))


def _without(error: Exception) -> Inspection:
    """Memory, and a graph that torch will not run in float64, are foreseen. An error of our own code is a fault."""
    _log.info("an exact comparison failed", exc_info=error)
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return Inspection(graphs_left_out=((NO_MEMORY, 1),))
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if frames[-1].f_code.co_filename.startswith(PACKAGE_FOLDER) and frames[-1].f_code is not as_it_is.__code__:
        return Inspection(faults=(Omission.of(error, Reason.INTERNAL_ERROR),))
    return Inspection(graphs_left_out=((f"it does not run in float64 ({exceptions.as_reason(error)})", 1),))


def _examples(graph: FrozenGraph) -> list[torch.Tensor]:
    values = (compat.graphs.example_value(op.node) for op in graph.ops if not op.is_view)
    return [value for value in values if isinstance(value, torch.Tensor)]


def _blames(suspects: list[Suspect], lines_of: LinesOf) -> tuple[Blame, ...]:
    """Return one for each kind of suspect. A faulty lowering is in every layer, and the worst of them will do."""
    by_kind: dict[tuple[object, ...], Blame] = {}
    for suspect in sorted(suspects, key=lambda suspect: suspect.error):
        computing = [op for op in suspect.ops if not op.is_view] or suspect.ops
        names = tuple(dict.fromkeys(op.label for op in computing))[-_MOST_OPS:]
        lines = lines_of(suspect.ops) or lines_of(suspect.neighbours)
        blame = Blame(suspect.level, suspect.name, names, lines, suspect.error, suspect.is_clear, suspect.phase)
        by_kind[suspect.level, suspect.phase, names] = replace(blame, place=suspect.place)
    return tuple(by_kind.values())


def _lines(program: Program, ops: list[Op]) -> tuple[int, ...]:
    """Return the statements of `forward` that the ops come from."""
    frames = (Location.all_in(op.node.meta.get("stack_trace") or "") for op in ops)
    outermost = (next((frame for frame in stack if frame.file == program.filename), None) for stack in frames)
    lines = {program.statement_at(frame.line) for frame in outermost if frame}
    return tuple(sorted(line for line in lines if line is not None and line >= 0))
