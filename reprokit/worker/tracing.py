"""Watch an eager run of a case line by line, to learn or record its intermediate values."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from reprokit import compat
from reprokit.model.errors import Unsupported
from reprokit.model.graph import Code
from reprokit.model.observation import RngState, ValueInfo, same_state
from reprokit.protocol.jobs import DescribeValues, RecordValues, Running, StageRun, ValueDescribed
from reprokit.recorder.values.observe import rng_state
from reprokit.recorder.values.snapshot import Snapshots, device_name, dtype_name, unsupported_kind
from reprokit.recorder.values.subclasses import is_traceable
from reprokit.render.forward import END_OF_BLOCK
from reprokit.worker import channel
from reprokit.worker.constants import refuse, to_data
from reprokit.worker.program import Program

BeforeLine = Callable[[int, dict[str, Any], Program], None]


class _Enough(BaseException):
    pass


def _watch(job: StageRun, call: int, before_line: BeforeLine) -> None:
    program = Program(job)

    def forward_only(*args: Any) -> None:
        # Not by sys.settrace, which copies every variable at every line.
        code = program.forward_code
        variables = dict(zip(code.co_varnames[1 : code.co_argcount], args, strict=True))
        with contextlib.ExitStack() as all_blocks:
            if not job.runnable.may_differentiate:
                all_blocks.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: None))
            blocks: list[contextlib.ExitStack] = []
            for number, line in enumerate(map(str.lstrip, job.runnable.body.splitlines()[code.co_firstlineno :])):
                before_line(number, variables, program)
                if line.startswith("return "):
                    raise _Enough
                if line.startswith("with "):
                    blocks.append(all_blocks.enter_context(contextlib.ExitStack()))
                    blocks[-1].enter_context(eval(line[len("with ") : -1], program.namespace))
                elif line.removeprefix("pass  ") == END_OF_BLOCK:
                    blocks.pop().close()
                else:
                    exec(line, program.namespace, variables)

    channel.emit(Running(call, "forward"))
    # A case that fails in eager still has the values up to its failure.
    with contextlib.suppress(Exception, _Enough):
        program.run(forward_only, call)


@DescribeValues.handler
def describe_values(job: DescribeValues) -> None:
    operands: list[tuple[torch.Tensor, int]] = []  # of the line that ran last, with their versions before it
    generators: list[RngState] = []  # before that line

    def before_line(line: int, variables: dict[str, Any], program: Program) -> None:
        generators[:] = [*generators[-1:], rng_state()]
        for name in [job.nodes[line - 1][0]] if line else job.inputs:
            info = _info(variables.get(job.variables.get(name, "")), operands, program)
            channel.emit(ValueDescribed(name, replace(info, is_random=not same_state(generators[0], generators[-1]))))
        values = [variables.get(job.variables[name]) for name in job.nodes[line][1]] if line < len(job.nodes) else []
        operands[:] = [(value, compat.tensors.version_of(value)) for value in values if isinstance(value, torch.Tensor)]

    _watch(job.run, job.run.runnable.calls - 1, before_line)


def _named_in(program: Program, value: Any) -> Code:
    """Return how the case already spells a subclass, or its mesh."""
    is_mesh = compat.distributed.mesh_in(value) is not None
    for name, held in program.namespace.items():
        if held is value or (is_mesh and compat.distributed.mesh_in(held) == value):
            return Code(name)
    if isinstance(value, type) and value.__module__.partition(".")[0] in program.namespace:
        return Code(f"{value.__module__}.{value.__qualname__}")
    return refuse(value)


def _can_be_spelled(tensor: torch.Tensor, program: Program) -> bool:
    with contextlib.suppress(Unsupported):
        return bool(to_data(tensor, lambda inner: None, partial(_named_in, program)))
    return False


def _info(value: Any, operands: list[tuple[torch.Tensor, int]], program: Program) -> ValueInfo:
    mutates = any(compat.tensors.version_of(operand) != version for operand, version in operands)
    if not isinstance(value, torch.Tensor):
        plain = isinstance(value, (bool, int, float, complex, torch.Size, torch.dtype, torch.device))
        return ValueInfo(plain, mutates, holds_tensors=any(map(torch.is_tensor, compat.tree_leaves(value))))
    if unsupported_kind(value) or compat.modes.inside_transform():
        shape = (
            tuple(size if isinstance(size, int) else -1 for size in value.shape)
            if is_traceable(value) or not value.is_nested
            else None
        )
        return ValueInfo(
            is_traceable(value) and _can_be_spelled(value, program), mutates, shape, dtype_name(value.dtype)
        )
    storages = {compat.tensors.storage_id(operand) for operand, _ in operands if not unsupported_kind(operand)}
    is_view = compat.tensors.storage_id(value) in storages
    return ValueInfo(
        True,
        mutates,
        tuple(value.shape),
        dtype_name(value.dtype),
        True,
        is_view,
        device_name(value.device),
        value.requires_grad,
    )


@RecordValues.handler
def record_values(job: RecordValues) -> dict[str, Any]:
    snapshots = Snapshots(job.run.store, job.prefix)
    recorded: dict[str, Any] = {}

    def before_line(line: int, variables: dict[str, Any], program: Program) -> None:
        names = [name for name in job.wanted.get(line, ()) if name in variables and name not in recorded]
        snapshots.expect(variables[name] for name in names)
        for name in names:
            with contextlib.suppress(Unsupported):
                recorded[name] = to_data(variables[name], snapshots.take, partial(_named_in, program))
        if line == max(job.wanted, default=0):
            raise _Enough

    _watch(job.run, job.call, before_line)
    return recorded
