"""The fake stage: run each op on real tensors and on fake copies of them, and compare what comes out."""

from __future__ import annotations

import contextlib
import inspect
import time
import types
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from reprokit import compat
from reprokit.case import Case
from reprokit.compare import differing_fact
from reprokit.execution.jobs import IsolateJob, StageJob
from reprokit.load.tape import Tape
from reprokit.observation import Observation
from reprokit.outcome import FAKE, Divergence, Outcome
from reprokit.runtime import exceptions
from reprokit.runtime.observe import describe_output, significant_strides, walk
from reprokit.runtime.program import Program, RunFailed
from reprokit.runtime.snapshot import unsupported_kind
from reprokit.stages import retire_if_spoilt

_SIDES = ("for real tensors", "for fake ones")
_RESULTLESS = ("item", "__setitem__")  # worth running on fakes though they return no tensor
_RUN_THEIR_FUNCTIONS = ("torch.ops.higher_order.cond", "torch.ops.higher_order.while_loop")
# Results that only the op's own backward reads: workspaces, and random seeds and offsets.
_WORKSPACES = {
    "aten._cudnn_rnn": (3, 4),
    "aten.mkldnn_rnn_layer": (3,),
    "aten.cudnn_batch_norm": (3,),
    "aten._scaled_dot_product_efficient_attention": (2, 3),
    "aten._efficient_attention_forward": (2, 3),
    "aten._scaled_dot_product_flash_attention": (2, 3, 4, 5),
    "aten._scaled_dot_product_cudnn_attention": (2, 3, 4, 5),
    "aten._flash_attention_forward": (2, 3),
}

OnMismatch = Callable[[Divergence, Any, Any, Any], None]


def run_fake(job: StageJob) -> Outcome:
    program, start, modes = Program(job.runnable, job.store), time.monotonic(), compat.mode_state()
    checker = _check_every_op(program)
    found = tuple(_as_the_repro_sees_it(program, divergence) for divergence in checker.found.values())
    if job.runnable.outside_fake_mode and not job.eager.divergence:
        found += _outside_the_mode(program, found)
    retire_if_spoilt(job, modes)
    if found:
        return Outcome.diverged(*found, seconds=time.monotonic() - start)
    if checker.unsupported:
        return Outcome(FAKE, "unsupported", message=checker.unsupported)
    return Outcome(FAKE, "ok")


def fails_on_fakes(job: StageJob) -> bool:
    """Whether the program raises whatever its values are."""
    return _error_on_fakes(Program(job.runnable, job.store), enter_mode=True) is not None


def _error_on_fakes(program: Program, enter_mode: bool) -> Exception | None:
    def on_fakes(*args: Any) -> Any:
        mode = compat.fake_mode()
        fakes = compat.tree_map_only(torch.Tensor, mode.from_tensor, args)
        with mode if enter_mode else contextlib.nullcontext():
            program.model()(*fakes)
        return ()

    try:
        program.run(on_fakes, 0)
    except (*compat.DATA_DEPENDENT, compat.NO_FAKE_KERNEL):
        return None
    except Exception as error:
        return error
    return None


def _outside_the_mode(program: Program, known: tuple[Divergence, ...]) -> tuple[Divergence, ...]:
    error = _error_on_fakes(program, enter_mode=False)
    found = error and program.describe(RunFailed(error, "forward"), FAKE, 0)
    if not found or any(found.message in other.message for other in known):
        return ()
    message = f"only on fake tensors whose mode is not entered: {found.message}"
    return (replace(found, message=message, outside_fake_mode=True),)


def isolate(job: IsolateJob) -> Case | None:
    """The one op with this signature, and its recorded arguments, as a case."""
    cases: list[Case] = []

    def record(divergence: Divergence, func: Any, args: Any, kwargs: Any) -> None:
        if divergence.signature == job.signature:
            tape = Tape(job.store)
            tape.add(func, args, kwargs)
            cases.append(tape.case())

    _check_every_op(Program(job.runnable, job.store), record)
    return cases[0] if cases else None


def _check_every_op(program: Program, on_mismatch: OnMismatch | None = None) -> _Checker:
    checker, model = _Checker(program, on_mismatch), program.model()

    def checked(*args: Any) -> Any:
        with _ForwardOps(checker):
            return model(*args)

    for call in range(program.runnable.calls):
        checker.call = call
        with contextlib.suppress(RunFailed), torch.autograd.set_multithreading_enabled(False):
            program.observe(checked, call, backward_mode=_BackwardOps(checker))
    return checker


class _Checker:
    def __init__(self, program: Program, on_mismatch: OnMismatch | None) -> None:
        self.program, self.on_mismatch = program, on_mismatch
        self.call = 0
        self.found: dict[Any, Divergence] = {}
        self.unsupported: str | None = None
        self._checked: set[str] = set()

    def run(self, func: Any, args: Any, kwargs: dict[str, Any], phase: str) -> Any:
        operands = compat.tree_leaves((args, kwargs))
        tensors = [operand for operand in operands if isinstance(operand, torch.Tensor)]
        if compat.inside_transform() or any(map(unsupported_kind, tensors)) or self._seen_before(func, operands):
            return func(*args, **kwargs)
        mode = compat.fake_mode()
        # Before the real op, which may resize or restride its arguments.
        fake_args, fake_kwargs = compat.tree_map_only(torch.Tensor, mode.from_tensor, (args, kwargs))
        real = func(*args, **kwargs)
        if not (_tensors(real) or compat.operator_path(func) or _name(func) in _RESULTLESS):
            return real
        dispatched = _DispatchLog()
        try:
            with _no_saved_tensor_hooks(), mode, dispatched:
                fake = func(*fake_args, **fake_kwargs)
        except (*compat.DATA_DEPENDENT, compat.NO_FAKE_KERNEL) as error:
            why = "has no fake kernel" if isinstance(error, compat.NO_FAKE_KERNEL) else "depends on data"
            self.unsupported = self.unsupported or f"{dispatched.name_for(func)} {why}"
            return real
        except Exception as error:
            divergence: Divergence | None = exceptions.describe(error, FAKE)
        else:
            divergence = _compare(dispatched.name_for(func), real, fake)
        if divergence:
            self._report(divergence, dispatched.name_for(func), phase, (func, args, kwargs))
        return real

    def _seen_before(self, func: Any, operands: list[Any]) -> bool:
        """Layers repeat, and fake tensors cannot tell one layer's values from another's."""

        def described(x: Any) -> Any:
            is_tensor = isinstance(x, torch.Tensor)
            return (x.shape, x.stride(), x.storage_offset(), x.dtype, x.device, x.requires_grad) if is_tensor else x

        key = repr((func, compat.mode_state(), [described(x) for x in operands if not isinstance(x, slice)]))
        seen = key in self._checked and not any(isinstance(x, slice) for x in operands)
        self._checked.add(key)
        return seen

    def _report(self, divergence: Divergence, op: str, phase: str, call: tuple[Any, Any, Any]) -> None:
        message = divergence.message if divergence.kind == "metadata" else f"only on fake tensors: {divergence.message}"
        divergence = replace(
            divergence,
            message=f"{op}: {message}",
            gist=f"{op} {divergence.gist}",
            op=op,
            call=self.call,
            phase=phase,
            line=self._current_statement() if phase == "forward" else None,
        )
        if divergence.signature not in self.found:
            self.found[divergence.signature] = divergence
            if self.on_mismatch:
                self.on_mismatch(divergence, *call)

    def _current_statement(self) -> int | None:
        frame = inspect.currentframe()
        while frame and frame.f_code is not self.program.forward_code:
            frame = frame.f_back
        return self.program.statement_at(frame.f_lineno) if frame else None


class _ForwardOps(TorchFunctionMode):
    """Above the dispatcher, since composite ops take other paths under a dispatch mode than they really do."""

    def __init__(self, checker: _Checker) -> None:
        super().__init__()
        self.checker = checker

    def __torch_function__(self, func: Any, types_: Any, args: Any = (), kwargs: Any = None) -> Any:
        if compat.operator_path(func) in _RUN_THEIR_FUNCTIONS:
            args = [self._checked(arg) if isinstance(arg, types.FunctionType) else arg for arg in args]
        if compat.is_higher_order(func):
            return func(*args, **(kwargs or {}))
        return self.checker.run(func, args, kwargs or {}, "forward")

    def _checked(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def checked(*args: Any) -> Any:
            with self:
                return function(*args)

        return checked


class _BackwardOps(compat.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, checker: _Checker) -> None:
        super().__init__()
        self.checker = checker

    def __torch_dispatch__(self, func: Any, types_: Any, args: Any = (), kwargs: Any = None) -> Any:
        if compat.is_higher_order(func) or not compat.inside_backward():
            return func(*args, **(kwargs or {}))
        return self.checker.run(func, args, kwargs or {}, "backward")


class _DispatchLog(compat.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_dispatch__(self, func: Any, types_: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace != "prim" and func is not torch.ops.aten.detach.default:
            self.names.add(str(func.overloadpacket))
        return func(*args, **(kwargs or {}))

    def name_for(self, func: Any) -> str:
        """The operator's name as a maintainer knows it, such as aten.floor_divide for `//`."""
        if path := compat.operator_path(func):
            return ".".join(path.split(".")[2:4])
        name = _name(func)
        if not name.startswith("__") and hasattr(torch.ops.aten, name):
            return f"aten.{name}"
        return next(iter(self.names)) if len(self.names) == 1 else name


def _name(func: Any) -> str:
    return str(getattr(func, "__name__", func))


def _tensors(result: Any) -> list[torch.Tensor]:
    return [leaf for leaf in compat.tree_leaves(result) if isinstance(leaf, torch.Tensor)]


@contextlib.contextmanager
def _no_saved_tensor_hooks() -> Iterator[None]:
    """Checkpointing counts saved tensors, and must not count the fake ones."""
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach(), lambda tensor: tensor):
        yield


def _compare(op: str, real: Any, fake: Any) -> Divergence | None:
    def mismatch(field: str, what: str, want: Any, got: Any) -> Divergence:
        message = f"{field} of {what} is {want} {_SIDES[0]}, {got} {_SIDES[1]}"
        return Divergence(FAKE, "metadata", message, gist=field)

    reals, fakes = compat.tree_leaves(real), compat.tree_leaves(fake)
    if len(reals) != len(fakes):
        return mismatch("structure", "the result", f"{len(reals)} values", len(fakes))
    # A backward op may leave out a gradient that nobody asked for, on either side.
    pairs = [(a, b) for a, b in zip(reals, fakes, strict=True) if torch.is_tensor(a) and torch.is_tensor(b)]
    for index, (want, got) in enumerate(pairs):
        if index in _WORKSPACES.get(op, ()) or want.is_nested:
            continue
        what = f"result {index}" if len(pairs) > 1 else "the result"
        if want.shape != got.shape:
            return mismatch("shape", what, tuple(want.shape), tuple(got.shape))
        for field in ("dtype", "device"):
            if getattr(want, field) != getattr(got, field):
                return mismatch(field, what, getattr(want, field), getattr(got, field))
        if significant_strides(want) != significant_strides(got):
            return mismatch("stride", what, want.stride(), got.stride())
    return None


def _as_the_repro_sees_it(program: Program, divergence: Divergence) -> Divergence:
    """A repro runs the whole program on fake tensors. Give it a way to see this mismatch, if there is one."""
    unseen = replace(divergence, marker="")
    if divergence.phase != "forward":
        return unseen
    model, real, fake = program.model(), Observation(), Observation()

    def describe_into(seen: Observation, outputs: Any) -> Any:
        for path, value in walk("outputs", outputs):
            describe_output(seen, path, value)
        return ()

    def on_fakes(*args: Any) -> Any:
        with compat.fake_mode() as mode:
            return describe_into(fake, model(*compat.tree_map_only(torch.Tensor, mode.from_tensor, args)))

    try:
        program.run(lambda *args: describe_into(real, model(*args)), divergence.call)
        program.run(on_fakes, divergence.call)
    except Exception as error:
        same = divergence.kind == "error" and divergence.marker in f"{type(error).__name__}: {error}"
        return divergence if same else unseen
    seen = differing_fact(FAKE, "metadata", {**real.form, **real.layout}, {**fake.form, **fake.layout})
    same_field = seen is not None and divergence.gist == f"{divergence.op} {seen.gist}"
    return replace(unseen, probe=seen.probe) if seen and same_field else unseen
