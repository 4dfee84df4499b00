"""Check each op that a program calls, forward and backward, and keep every distinct mismatch."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from reprokit import compat
from reprokit.fake.operator import Checked, OperatorCheck, Rules
from reprokit.outcome import FAKE, Divergence, Outcome, Signature
from reprokit.runtime.snapshot import copy_unless_differentiable, unsupported_kind

_RUN_THEIR_FUNCTIONS = ("torch.ops.higher_order.cond", "torch.ops.higher_order.while_loop")
_NO_OPERATORS = frozenset(
    """size stride dim numel is_contiguous tolist numpy backward grad register_hook retain_grad __set__ __len__ __bool__
    __repr__ __format__ __array__ __deepcopy__ data_ptr untyped_storage""".split()  # noqa: SIM905
)
_MOST_REMARKS = 4

OnMismatch = Callable[[Divergence, Any, Any, Any], None]


class Checker:
    """`statement` tells which line of the program is running."""

    def __init__(
        self, rules: Rules, statement: Callable[[], int | None] = lambda: None, on_mismatch: OnMismatch | None = None
    ) -> None:
        self.rules, self.statement, self.on_mismatch = rules, statement, on_mismatch
        self.call = 0
        self.ops = 0
        self.found: dict[Signature, Divergence] = {}
        self.unsupported: dict[str, None] = {}
        self.remarks: dict[str, None] = {}
        self._checked: set[str] = set()
        self._lines: dict[int, int | None] = {}  # of each autograd node's forward op

    def forward(self) -> TorchFunctionMode:
        return _ForwardOps(self)

    def backward(self) -> compat.TorchDispatchMode:
        return _DispatchedOps(self, "backward")

    def outcome(self) -> Outcome:
        notes = [*self.unsupported, *self.remarks]
        more = f"; and {len(notes) - _MOST_REMARKS} more" * (len(notes) > _MOST_REMARKS)
        return Outcome(
            FAKE, "unsupported" if self.unsupported else "ok", message="; ".join(notes[:_MOST_REMARKS]) + more or None
        )

    def run(self, func: Any, args: Any, kwargs: dict[str, Any], phase: str) -> Any:
        first = compat.next_autograd_node()
        try:
            return self._run(func, args, kwargs, phase)
        finally:
            if phase == "forward" and compat.next_autograd_node() > first:
                self._lines |= dict.fromkeys(range(first, compat.next_autograd_node()), self.statement())

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any], phase: str) -> Any:
        operands = compat.tree_leaves((args, kwargs))
        tensors = [operand for operand in operands if isinstance(operand, torch.Tensor)]
        if compat.inside_transform():
            self.remarks["ops inside torch.func transforms were not compared"] = None
            return func(*args, **kwargs)
        if kind := next(filter(None, map(unsupported_kind, tensors)), None):
            self.remarks[f"ops on {kind} were not compared"] = None
            return func(*args, **kwargs)
        self.ops += 1
        if self._seen_before(func, operands):
            return func(*args, **kwargs)
        checked = OperatorCheck(func, args, kwargs, self.rules, phase == "backward").run()
        self.unsupported |= dict.fromkeys(filter(None, [checked.unsupported]))
        self.remarks |= dict.fromkeys(filter(None, [checked.remark]))
        if checked.divergences and not self._blames_an_inner_op(checked, func, args, kwargs):
            for divergence in checked.divergences:
                self._keep(divergence, phase, (func, args, kwargs))
        if checked.error:
            raise checked.error
        return checked.result

    def _blames_an_inner_op(self, checked: Checked, func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        """A Python function or a custom op may be made of other ops, of which only one is wrong."""
        is_composite = "." not in checked.op or compat.is_composite_custom_operator(func)
        if not is_composite or checked.error or kwargs.get("inplace") or checked.op.endswith("_"):
            return False
        inner = Checker(self.rules, self.statement, self.on_mismatch)
        inner.call = self.call
        args, kwargs = compat.tree_map_only(torch.Tensor, copy_unless_differentiable, (args, kwargs))
        with contextlib.suppress(Exception), torch.random.fork_rng(devices=[]), _DispatchedOps(inner, "forward"):
            func(*args, **kwargs)
        self.found |= {signature: found for signature, found in inner.found.items() if signature not in self.found}
        return bool(inner.found)

    def _seen_before(self, func: Any, operands: list[Any]) -> bool:
        """Layers repeat, and fake tensors cannot tell one layer's values from another's."""
        storages: dict[int, int] = {}

        def described(x: Any) -> Any:
            if not isinstance(x, torch.Tensor):
                return x
            sharing = storages.setdefault(compat.storage_id(x), len(storages))
            flags = (x.requires_grad, x.is_conj(), x.is_neg())
            return x.shape, x.stride(), x.storage_offset(), x.dtype, x.device, flags, sharing

        key = repr((func, compat.mode_state(), [described(x) for x in operands if not isinstance(x, slice)]))
        seen = key in self._checked and not any(isinstance(x, slice) for x in operands)
        self._checked.add(key)
        return seen

    def _keep(self, divergence: Divergence, phase: str, call: tuple[Any, Any, Any]) -> None:
        line = self.statement() if phase == "forward" else self._lines.get(compat.running_autograd_node())
        divergence = replace(divergence, call=self.call, phase=phase, line=line)
        if divergence.signature not in self.found:
            self.found[divergence.signature] = divergence
            if self.on_mismatch:
                self.on_mismatch(divergence, *call)


class _ForwardOps(TorchFunctionMode):
    """Above the dispatcher, since composite ops take other paths under a dispatch mode than they really do."""

    def __init__(self, checker: Checker) -> None:
        super().__init__()
        self.checker = checker

    def __torch_function__(self, func: Any, types_: Any, args: Any = (), kwargs: Any = None) -> Any:
        if compat.operator_path(func) in _RUN_THEIR_FUNCTIONS:
            args = [self._checked(arg) if isinstance(arg, types.FunctionType) else arg for arg in args]
        if compat.is_higher_order(func) or _is_no_operator(func):
            return func(*args, **(kwargs or {}))
        return self.checker.run(func, args, kwargs or {}, "forward")

    def _checked(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def checked(*args: Any) -> Any:
            with self:
                return function(*args)

        return checked


def _is_no_operator(func: Any) -> bool:
    """Mode switches, questions such as size(), and autograd's entry points must run once only."""
    name = getattr(func, "__name__", "")
    if name == "__get__":
        return func.__self__.__name__ not in ("T", "mT", "H", "mH", "real", "imag")
    return name in _NO_OPERATORS or name.startswith(("_set", "_enter", "_exit", "_autograd", "_saved_tensors"))


class _DispatchedOps(compat.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, checker: Checker, phase: str) -> None:
        super().__init__()
        self.checker, self.phase = checker, phase

    def __torch_dispatch__(self, func: Any, types_: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_bookkeeping = self.phase == "backward" and not compat.inside_backward()
        if is_bookkeeping or compat.is_higher_order(func) or func is torch.ops.aten.lift_fresh.default:
            return func(*args, **(kwargs or {}))
        return self.checker.run(func, args, kwargs or {}, self.phase)
