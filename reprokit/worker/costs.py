"""Measure a case's cost, by the very code that its repro holds."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch

from reprokit import compat
from reprokit.model.costs import Measurement
from reprokit.model.errors import Unsupported
from reprokit.protocol.jobs import MeasureCost, Running
from reprokit.recorder.values import exceptions
from reprokit.worker import channel
from reprokit.worker.program import Program


@MeasureCost.handler
def measure_cost(request: MeasureCost) -> Measurement:
    job = request.run
    program = Program(job)
    channel.retire()  # the remedy and the compiled code stay behind
    compat.config.reset_compiler()
    channel.emit(Running(0, "forward"))
    try:
        if request.setting:
            exec(request.setting, {"torch": torch})
        if request.on_arguments:
            _change_arguments(program, request.on_arguments)
        with program.compiling_what_is_nested():
            value, is_a_cost, text = _measure(
                program, request.source, lambda: eval(job.compile_call, program.namespace)
            )
    except (Exception, SystemExit) as error:
        exceptions.refuse_setup_problem(error)
        raise Unsupported(f"its cost cannot be measured ({exceptions.as_reason(error)})") from None
    return Measurement(value, is_a_cost, text)


def _measure(program: Program, source: str, compile_it: Callable[[], Any]) -> tuple[float, bool, str]:
    names = {**program.namespace, "run": lambda fn, call=0: program.run(fn, call)}
    exec(source, names)
    return names["measure"](compile_it)


def _change_arguments(program: Program, statement: str) -> None:
    """Run a statement before each call of a snapshot, with the callee's parameters as its variables."""
    make_args = program.namespace["make_args"]

    def changed(*call: int) -> list[Any]:
        callee, args, kwargs, reached = make_args(*call)
        function = callee.forward if isinstance(callee, torch.nn.Module) else callee
        bound = inspect.signature(function).bind(*args, **kwargs)
        variables = dict(bound.arguments)
        if inspect.ismethod(function):
            variables[next(iter(inspect.signature(function.__func__).parameters))] = function.__self__
        exec(statement, {"torch": torch}, variables)
        bound.arguments.update((name, variables[name]) for name in list(bound.arguments))
        return [callee, bound.args, bound.kwargs, reached]

    program.namespace["make_args"] = changed
