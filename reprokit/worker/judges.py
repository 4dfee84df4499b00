"""Stages that compile nothing and only judge an eager run: --nan and --predicate."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from reprokit import compat
from reprokit.model.errors import Unsupported
from reprokit.model.outcome import NAN, PREDICATE, Divergence, Kind, Outcome, Probe
from reprokit.protocol.jobs import AskPredicate, FindNonFinite, Running
from reprokit.recorder.values.observe import tensors_in
from reprokit.recorder.values.snapshot import unsupported_kind
from reprokit.recorder.values.subclasses import PlainTensorMode
from reprokit.worker import channel
from reprokit.worker.program import Program, RunFailed


@AskPredicate.handler
def ask_predicate(request: AskPredicate) -> Outcome:
    job = request.run
    program = Program(job)
    names = program.namespace
    for call in range(job.runnable.calls):
        channel.emit(Running(call, "forward"))
        try:
            args = names["make_args"](call) if job.runnable.varies else names["make_args"]()
            holds = bool(eval(job.compile_call, names)(names["as_graph"](program.model()), args))
        except Exception as error:
            raise Unsupported(f"the predicate raised {type(error).__name__}: {error}") from None
        if holds:
            return Outcome.diverged(Divergence(PREDICATE, Kind.VALUES, "the predicate holds", call))
    return Outcome(PREDICATE, "ok")


@FindNonFinite.handler
def find_non_finite(request: FindNonFinite) -> Outcome:
    """Find the first op that makes a NaN or an infinity from finite values, and whose output reaches a result."""
    job = request.run
    program, message = Program(job), None
    for call in range(job.runnable.calls):
        tracker = _Tracker(program)
        try:
            with torch.autograd.set_multithreading_enabled(False):
                seen = program.observe(tracker.forward, call, backward_mode=tracker)
        except RunFailed:
            return Outcome(NAN, "skipped", message="eager fails")
        results = {**tensors_in("outputs", tracker.outputs), **seen.inputs, **seen.gradients}
        results = {path: tensor for path, tensor in results.items() if _state(tensor)}
        origins = {path: origin for path, tensor in results.items() if (origin := tracker.origin_of(tensor))}
        if origins:
            path, origin = min(origins.items(), key=lambda entry: entry[1].order)
            where = " in the backward pass" if origin.phase == "backward" else ""
            text = f"{origin.op} makes {origin.made}{where}"
            found = Divergence(NAN, Kind.VALUES, f"{text}, which reaches {path}", call, origin.phase, gist=text)
            return Outcome.diverged(replace(found, op=origin.op, line=origin.line, probe=Probe(path)))
        if results:
            message = "its results are not finite, but only through inputs or constants that already are not"
    return Outcome(NAN, "ok", message=message)


@dataclass(frozen=True)
class _Origin:
    order: int
    op: str
    made: str
    phase: str
    line: int | None


def _state(value: Any) -> int:
    """Return 0 for a finite value, 1 if it holds an infinity, and 2 if it holds a NaN."""
    if isinstance(value, float):
        return 2 if math.isnan(value) else int(math.isinf(value))
    if not isinstance(value, torch.Tensor) or unsupported_kind(value) or value.element_size() == 1:
        return 0
    if not (value.is_floating_point() or value.is_complex()) or value.isfinite().all():
        return 0
    return 2 if value.isnan().any() else 1


class _Tracker(PlainTensorMode):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self.program, self.count = program, 0
        self._origins: dict[int, tuple[_Origin, Any]] = {}  # with the storage, so that its address is not used again
        self._lines: dict[int, int | None] = {}

    def forward(self, *args: Any) -> Any:
        with self:
            self.outputs = self.program.model()(*args)
        return self.outputs

    def origin_of(self, value: Any) -> _Origin | None:
        entry = self._origins.get(compat.tensors.storage_id(value)) if isinstance(value, torch.Tensor) else None
        return entry[0] if entry else None

    def dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        backward = compat.autograd.inside_backward()
        line = (
            self._lines.get(compat.autograd.running_autograd_node()) if backward else self.program.running_statement()
        )
        if not backward:  # autograd has made this op's node just before
            self._lines.setdefault(compat.autograd.next_autograd_node() - 1, line)
        operands = [(leaf, state) for leaf in compat.tree_leaves((args, kwargs)) if (state := _state(leaf))]
        inherited = [origin for leaf, _ in operands if (origin := self.origin_of(leaf))]
        result = func(*args, **kwargs)
        name = str(getattr(func, "overloadpacket", func))
        before = {id(leaf): state for leaf, state in operands}
        given = (
            compat.tree_leaves((args, kwargs))
            if not compat.operators.is_higher_order(func) and compat.operators.mutates_arguments(func)
            else []
        )
        written = [leaf for leaf in given if _state(leaf) > before.get(id(leaf), 0)]  # it need not return them
        for tensor in [*compat.tree_leaves(result), *written] if "empty" not in name else ():
            if isinstance(tensor, torch.Tensor) and (state := _state(tensor)):
                self.count += 1
                origin = min(inherited, key=lambda origin: origin.order, default=None)
                if origin is None and state > max((state for _, state in operands), default=0):
                    made = "NaN" if state == 2 else "an infinity"
                    origin = _Origin(self.count, name, made, "backward" if backward else "forward", line)
                if origin:
                    self._origins[compat.tensors.storage_id(tensor)] = (origin, tensor.untyped_storage())
        return result
