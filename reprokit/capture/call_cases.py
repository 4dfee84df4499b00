"""Turn the snapshot of a whole call into cases that a repro can hold: its ops as a graph, or its source."""

from __future__ import annotations

import contextlib
import sys
import traceback
import types
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from reprokit import compat
from reprokit.capture.scenario.calls import Scenario
from reprokit.capture.scenario.reach import Reach
from reprokit.capture.scenario.state import Compiled
from reprokit.capture.source.definitions import Definitions
from reprokit.capture.source.frames import call_as_source, each_frame, frame_as_source, package_as_source
from reprokit.capture.source.project import Project, Scope
from reprokit.capture.tape import Tape, Taping
from reprokit.model.case import Call, Case, Source, bound_name
from reprokit.model.errors import Unsupported
from reprokit.model.graph import Graph
from reprokit.protocol.jobs import Running
from reprokit.protocol.replay_jobs import SourceOfCall, TapeCall, WriteOutCall, WriteScenario
from reprokit.recorder.values.rebuild import AfterEarlierCalls
from reprokit.worker import channel
from reprokit.worker.program import Program
from reprokit.worker.saved_calls import LoadedCall

_CANNOT_BE_WRITTEN = (Unsupported, SyntaxError, RecursionError)


def _replay(job: WriteOutCall, visit: Callable[[int, Any, Any, Any], None]) -> None:
    """Open each snapshot, and visit its call under the modes that it had. An export's example comes first."""
    program = Program(job.run)

    def opened(index: int, model: Any, args: Any, kwargs: Any, reached: Any) -> None:
        export = program.loaded and program.loaded.export
        if export and export.options.get("dynamic_shapes"):
            with contextlib.suppress(Exception):  # the export itself says what is wrong with them
                compat.marks.mark_export_dims(model, export.args, export.kwargs, export.options["dynamic_shapes"])
        if export and isinstance(job, SourceOfCall) and export.args is not args:
            visit(-1, model, export.args, export.kwargs)
        visit(index, model, args, kwargs)

    for index in range(job.run.runnable.calls):
        channel.emit(Running(index, "forward"))
        with contextlib.suppress(Exception, SystemExit):  # the failure that is being explained, perhaps
            program.run(partial(opened, index), index)


@WriteScenario.handler
def write_scenario(job: WriteScenario) -> None:
    program, reach = Program(job.run), Reach()
    calls = range(job.run.runnable.calls)

    def visit(action: Callable[[int, LoadedCall], None], index: int) -> None:
        def opened(*_: Any) -> None:
            assert program.loaded
            action(index, program.loaded)

        channel.emit(Running(index, "forward"))
        program.run(opened, index)

    def follow(index: int, call: LoadedCall) -> None:
        with contextlib.suppress(Exception, SystemExit), reach.watching(call):
            call.callee(*call.args, **call.kwargs)

    for index in calls:
        visit(follow, index)
        with compat.dynamo.seeming_to_compile():
            visit(follow, index)
    program.nested_compiler = Compiled
    for is_lean in (True, False):
        taken = filter(None, (bound_name(statement.text) for statement in job.template.setup))
        scenario = Scenario(replace(reach, is_lean=is_lean), job.run.store, taken)
        try:
            for index in calls:
                visit(lambda at, call: scenario.add_call(call, job.contexts[at], at == calls[-1]), index)  # noqa: B023
            source, values, imports = scenario.finish()
        except Exception:
            channel.emit(traceback.format_exc())
        else:
            setup = tuple(dict.fromkeys([*job.template.setup, *imports]))
            channel.emit(replace(job.template, program=source, setup=setup).with_calls([values]))


def _definitions() -> Definitions:
    project = Project(list(sys.path))
    return Definitions(project, [Scope.of_module(module) for module in project.modules()[-1:]])


def _case(template: Case, program: Graph | Source, calls: list[Call], definitions: Definitions) -> Case:
    own = [statement for statement in template.setup if statement.role != "config"]
    setup = dict.fromkeys([*own, *definitions.statements, *template.setup])
    return replace(template, program=program, setup=tuple(setup)).with_calls(calls)


@TapeCall.handler
def tape_call(job: TapeCall) -> None:
    tape = Tape(job.run.store)

    def report(taped: Case) -> None:
        if not taping.problem:
            channel.emit(_case(job.template, taped.graph, list(taped.calls), _definitions()))

    def before_op(count: int) -> None:
        channel.emit(count)
        if count == job.stop_at:
            report(tape.case())
            sys.exit()

    def taped(index: int, model: Any, args: Any, kwargs: Any) -> None:
        if isinstance(model, AfterEarlierCalls):  # copying it is no part of the call
            model = model.after_them(model.as_packaged())
        try:
            with taping:
                result = model(*args, **kwargs)
        except Exception:
            return report(tape.case())
        return report(tape.case(result, finished=True))

    taping = Taping(tape, before_op)
    _replay(job, taped)


@SourceOfCall.handler
def source_of_call(job: SourceOfCall) -> None:
    def report(index: int, write: Callable[[Definitions], tuple[Source, Call]], is_whole: bool) -> None:
        with contextlib.suppress(*_CANNOT_BE_WRITTEN):
            source, call = write(definitions := _definitions())
            channel.emit((index, is_whole, _case(job.template, source, [call], definitions)))

    def visit(index: int, model: Any, args: Any, kwargs: Any) -> None:
        def entered(frame: types.FrameType) -> None:
            report(index, lambda definitions: frame_as_source(frame, definitions, job.run.store), False)

        write = package_as_source if isinstance(model, AfterEarlierCalls) else call_as_source
        report(index, lambda definitions: write(model, args, kwargs, definitions, job.run.store), True)
        if write is package_as_source:
            return
        with each_frame(entered), torch.random.fork_rng():
            model(*args, **kwargs)

    _replay(job, visit)
