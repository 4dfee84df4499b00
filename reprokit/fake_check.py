"""The fake stage: run each op on real tensors and on fake copies of them, and report what differs.

All of this runs in workers. The parts build on each other in the order in which they stand.
"""

from __future__ import annotations

import contextlib
import re
import time
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from reprokit import compat
from reprokit.model.outcome import FAKE, Divergence, FakeRun, Kind, Outcome, Probe, Signature
from reprokit.protocol.jobs import FailsOnFakes, PropagateFakes, RunFake, StageRun
from reprokit.recorder.values import exceptions
from reprokit.recorder.values.observe import significant_strides, tensors_in, walk
from reprokit.recorder.values.snapshot import copy_unless_differentiable, dtype_name, unsupported_kind
from reprokit.worker.program import Program, RunFailed

# Mismatches between a real and a fake result

# Results that only the op's own backward reads: workspaces, and random seeds and offsets.
_WORKSPACES = {
    "aten._cudnn_rnn": (3, 4),
    "aten.mkldnn_rnn_layer": (3,),
    "aten.cudnn_batch_norm": (3,),
    "aten._batch_norm_with_update": (3,),
    "aten._batch_norm_no_update": (3,),
    "aten._scaled_dot_product_efficient_attention": (2, 3),
    "aten._efficient_attention_forward": (2, 3),
    "aten._scaled_dot_product_flash_attention": (2, 3, 4, 5, 6, 7),
    "aten._scaled_dot_product_cudnn_attention": (2, 3, 4, 5, 6, 7),
    "aten._flash_attention_forward": (2, 3),
    "aten._embedding_bag": (1, 2, 3),
    "aten._embedding_bag_forward_only": (1, 2, 3),
}


@dataclass(frozen=True)
class Side:
    args: Any
    outputs: Any


@dataclass(frozen=True)
class Mismatch:
    field: str
    path: str  # of the result, such as outputs[1]
    real: str
    fake: str
    expression: str  # over `args` and `outputs`; it differs between the two

    @property
    def kind(self) -> Kind:
        return Kind.ALIASING if self.field == "aliasing" else Kind.METADATA

    @property
    def message(self) -> str:
        what = "the result" if self.path == "outputs" else f"result {self.path.removeprefix('outputs')}"
        if self.field == "aliasing":
            return f"aliasing: {what} shares memory with {self.real} for real tensors, with {self.fake} for fake ones"
        return f"{self.field} of {what} is {self.real} for real tensors, {self.fake} for fake ones"


def layout_of(tensor: torch.Tensor) -> str:
    text = f"{dtype_name(tensor.dtype)}{list(tensor.shape)} stride {list(tensor.stride())}"
    extras = [f"offset {tensor.storage_offset()}"] if tensor.storage_offset() else []
    if tensor.is_conj():
        extras.append("conj")
    if tensor.is_neg():
        extras.append("neg")
    return " ".join([text, *extras, str(tensor.device)])


def mismatches(real: Side, fake: Side, op: str = "", in_backward: bool = False) -> Iterator[Mismatch]:
    reals, fakes = (dict(walk("outputs", side.outputs)) for side in (real, fake))
    harmless = [f"outputs[{index}]" for index in _WORKSPACES.get(op, ())]
    comparable: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
    for path, want in reals.items():
        got = fakes.get(path)
        if path in harmless or path not in fakes:
            continue
        if isinstance(want, tuple | list) and isinstance(got, tuple | list) and len(want) != len(got):
            yield Mismatch("structure", path, f"{len(want)} values", f"{len(got)} values", f"len({path})")
        elif torch.is_tensor(want) and torch.is_tensor(got):
            if not unsupported_kind(want):
                comparable[path] = (want, got)
        # A backward op may leave out a gradient that nobody asked for, on either side.
        elif torch.is_tensor(want) != torch.is_tensor(got) and not (in_backward or "backward" in op):
            kinds = ("a tensor" if torch.is_tensor(value) else type(value).__name__ for value in (want, got))
            yield Mismatch("structure", path, next(kinds), next(kinds), f"torch.is_tensor({path})")
    for path, (want, got) in comparable.items():
        yield from _of_one_tensor(path, want, got)
    if op != "aten.dropout":  # where it drops nothing, its decomposition copies on purpose
        yield from _aliasing(real, fake, comparable)


def _of_one_tensor(path: str, want: torch.Tensor, got: torch.Tensor) -> Iterator[Mismatch]:
    def differing(field: str, real: Any, fake: Any, attribute: str) -> Iterator[Mismatch]:
        if real != fake:
            yield Mismatch(field, path, str(real), str(fake), f"{path}.{attribute}")

    shape = tuple(map(compat.fakes.known_size, got.shape))
    depends_on_data = None in shape
    if len(shape) != want.dim():
        yield Mismatch("shape", path, str(tuple(want.shape)), str(tuple(got.shape)), f"{path}.dim()")
    elif depends_on_data:
        for dim in (dim for dim, size in enumerate(shape) if size is not None):
            yield from differing("shape", want.shape[dim], shape[dim], f"size({dim})")
    else:
        yield from differing("shape", tuple(want.shape), shape, "shape")
    yield from differing("dtype", want.dtype, got.dtype, "dtype")
    yield from differing("device", want.device, got.device, "device")
    yield from differing("layout", want.layout, got.layout, "layout")
    yield from differing("conj bit", want.is_conj(), got.is_conj(), "is_conj()")
    yield from differing("neg bit", want.is_neg(), got.is_neg(), "is_neg()")
    if tuple(want.shape) != shape or got.layout != torch.strided or not want.numel():
        return
    stride = tuple(map(compat.fakes.known_size, got.stride()))
    for dim in [dim for dim, step in significant_strides(want).items() if stride[dim] not in (step, None)][:1]:
        yield Mismatch("stride", path, str(want.stride()), str(stride), f"{path}.stride({dim})")
    if (offset := compat.fakes.known_size(got.storage_offset())) is not None:
        yield from differing("storage offset", want.storage_offset(), offset, "storage_offset()")


def _aliasing(real: Side, fake: Side, results: dict[str, tuple[torch.Tensor, torch.Tensor]]) -> Iterator[Mismatch]:
    fake_args = tensors_in("args", fake.args)
    earlier = {path: (t, fake_args[path]) for path, t in tensors_in("args", real.args).items() if path in fake_args}
    owners: list[dict[int, str]] = [{}, {}]
    for path, pair in {**earlier, **results}.items():
        if pair[0].numel() and not unsupported_kind(pair[0]) and pair[1].layout == torch.strided:
            first = [
                known.setdefault(compat.tensors.storage_id(t), path) for known, t in zip(owners, pair, strict=True)
            ]
            if first[0] != first[1] and path in results:
                other = first[0] if first[0] != path else first[1]
                names = ("nothing" if owner == path else owner for owner in first)
                expression = f"{path}.untyped_storage() is {other}.untyped_storage()"
                yield Mismatch("aliasing", path, next(names), next(names), expression)


# Guards that a fake puts on symbolic sizes, and that the real op has no use for

_LARGEST_SIZE, _MOST_ELEMENTS = 4096, 2**24


def needless_guard(func: Any, real: Side, fake: Side, guards: list[Any]) -> tuple[str, str, str] | None:
    """Find a guard that excludes a size which the real op accepts.

    Return its kind (specialises or guards), a message, and the guard.
    """
    pairs = [
        (a, b) for a, b in zip(*map(compat.tree_leaves, (real.args, fake.args)), strict=True) if torch.is_tensor(a)
    ]
    sizes: dict[Any, int] = {}
    names: dict[Any, str] = {}
    for index, (tensor, copy) in enumerate(pairs):
        for dim, size in enumerate(copy.shape):
            if (symbol := compat.fakes.original_symbol(size)) is not None and symbol.is_Symbol:
                sizes[symbol] = tensor.shape[dim]
                names.setdefault(symbol, f"input {index}.size({dim})")
    results = [leaf for leaf in compat.tree_leaves(fake.outputs) if torch.is_tensor(leaf)]
    for guard in (guard for guard in guards if guard.free_symbols <= sizes.keys()):
        specialises = guard.is_Equality and len(guard.free_symbols) == 1 and guard.lhs.is_Symbol
        tried = ((other, _real_shapes(func, real, pairs, other)) for other in _sizes_against(guard, sizes))
        taken = [(other, shapes) for other, shapes in tried if shapes is not None and len(shapes) == len(results)]
        # A guard is needed where the result's shape follows another rule beyond it.
        same_rule = all(shapes == [[_at(size, other) for size in r.shape] for r in results] for other, shapes in taken)
        example = next((other for other, _ in taken if min(other.values()) > 1), None)  # 0 and 1 are always special
        if example and (specialises or same_rule):
            condition = _in_words(f"{guard.lhs} == {guard.rhs}" if specialises else str(guard), names)
            changed = ", ".join(f"{names[symbol]} = {n}" for symbol, n in example.items() if n != sizes[symbol])
            verb = "specialises" if specialises else "guards"
            return (
                verb,
                f"its fake {verb} on {condition}, though the real op also takes {changed}",
                re.sub(r"s\d+", "s", str(guard)),
            )
    return None


def _in_words(text: str, names: dict[Any, str]) -> str:
    by_text = {str(symbol): name for symbol, name in names.items()}
    return re.sub(r"\w+", lambda word: by_text.get(word[0], word[0]), text)


def _sizes_against(guard: Any, sizes: dict[Any, int]) -> Iterator[dict[Any, int]]:
    bounds = [abs(int(number)) for number in guard.atoms() if number.is_Integer]
    for symbol in sorted(guard.free_symbols, key=str):
        size = sizes[symbol]
        nearby = [size + 1, 2 * size, size - 1, 1, *(bound + step for bound in bounds for step in (1, 0, -1))]
        for other in dict.fromkeys(value for value in nearby if 1 <= value <= _LARGEST_SIZE):
            with contextlib.suppress(TypeError, ZeroDivisionError):
                if not guard.subs({**sizes, symbol: other}):
                    yield {**sizes, symbol: other}


def _at(size: Any, sizes: dict[Any, int]) -> Any:
    expression = compat.fakes.original_symbol(size)
    return size if expression is None else expression.subs(sizes)


def _real_shapes(func: Any, real: Side, pairs: list[Any], sizes: dict[Any, int]) -> list[list[int]] | None:
    shapes = {id(tensor): [int(_at(size, sizes)) for size in copy.shape] for tensor, copy in pairs}
    if any(torch.Size(shape).numel() > _MOST_ELEMENTS for shape in shapes.values()):
        return None

    def resized(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.new_full(shapes[id(tensor)], int(tensor.is_floating_point()))

    args, kwargs = compat.tree_map_only(torch.Tensor, resized, real.args)
    try:
        return [list(leaf.shape) for leaf in compat.tree_leaves(func(*args, **kwargs)) if torch.is_tensor(leaf)]
    except Exception:
        return None


# One op, real against fake

_RESULTLESS = ("item", "__setitem__")  # worth running on fakes though they return no tensor
_NO_IMPLEMENTATION = ("There was no fake impl registered", "there was no fake impl or Meta kernel registered")
_READS_DATA = ("its data is not allocated yet", "Cannot access data pointer")  # as tensor_split does with indices
_ABOUT_VALUES = ("LinAlgError", "_LinAlgError", "AcceleratorError", "IndexError")


@dataclass
class Rules:
    dynamic: bool = False
    fallback_kernels: bool = True


@dataclass
class Checked:
    op: str = ""
    result: Any = None
    error: Exception | None = None  # of the real op
    divergences: list[Divergence] = field(default_factory=list)
    unsupported: str | None = None
    remark: str | None = None


class _DispatchLog(compat.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()
        self.raised_in: str | None = None

    def __torch_dispatch__(self, func: Any, types_: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace != "prim" and func is not torch.ops.aten.detach.default:
            self.names.add(str(func.overloadpacket))
        try:
            return func(*args, **(kwargs or {}))
        except Exception:
            self.raised_in = str(func.overloadpacket)
            raise

    def name_for(self, func: Any) -> str:
        """Return the operator's name as a maintainer knows it, such as aten.floor_divide for `//`."""
        if path := compat.operators.operator_path(func):
            return ".".join(path.split(".")[2:4])
        name = name_of(func)
        if not name.startswith("__") and hasattr(torch.ops.aten, name):
            return f"aten.{name}"
        return next(iter(self.names)) if len(self.names) == 1 else name


def name_of(func: Any) -> str:
    return str(getattr(func, "__name__", func))


class OperatorCheck:
    """The check of one op call on real and fake tensors.

    The fakes are made anew from the real arguments, so an op is never blamed for an earlier one's result.
    """

    def __init__(self, func: Any, args: Any, kwargs: dict[str, Any], rules: Rules, in_backward: bool) -> None:
        self.func, self.args, self.kwargs, self.rules, self.in_backward = func, args, kwargs, rules, in_backward
        self.is_custom = compat.operators.is_custom_operator(func)
        self.tensors = list(tensors_in("", [*args, *kwargs.values()]).values())
        self.checked = Checked()
        self.how: tuple[FakeRun, ...] = (FakeRun.SYMBOLIC,) if rules.dynamic else ()

    def run(self) -> Checked:
        checked, layouts = self.checked, tuple(map(layout_of, self.tensors))
        # Before the real op, which may resize or restride its arguments.
        with compat.modes.without_dispatch_modes():  # a selective checkpoint's would take the fake op for the real one
            fake, fake_error = self._on_fakes()
        watched = self._copies_of_read_only_arguments()
        try:
            checked.result = self.func(*self.args, **self.kwargs)
        except Exception as error:
            exceptions.refuse_setup_problem(error)
            checked.error = error
            if fake and self._raises_whatever_the_values(error):
                found = exceptions.describe(error, FAKE)
                self._add(replace(found, kind=Kind.MISSING_ERROR, message=f"only on real tensors: {found.message}"))
        else:
            matters = self.is_custom or name_of(self.func) in _RESULTLESS or tensors_in("", checked.result)
            if not matters:
                return Checked(result=checked.result)
            self._find_mutations(watched)
            if fake_error:
                self._add(fake_error)
            elif fake:
                self._compare(fake)
        checked.divergences = [replace(divergence, inputs=layouts) for divergence in checked.divergences]
        return checked

    def _add(self, divergence: Divergence) -> None:
        op, how = self.checked.op, divergence.fake_run or self.how
        found = replace(divergence, message=f"{op}: {divergence.message}", gist=f"{op} {divergence.gist}")
        self.checked.divergences.append(replace(found, op=op, fake_run=how))

    def _on_fakes(self) -> tuple[Side | None, Divergence | None]:
        """Run the op on fake tensors, enabling each fallback only once it has turned out to be needed."""
        checked, fallback = self.checked, False
        while True:
            log, self.mode = _DispatchLog(), compat.fakes.fake_mode(fallback=fallback, shape_env=bool(self.how))
            self.deliberate = set[int]()
            try:
                args, kwargs = compat.fakes.to_fakes(self.mode, (self.args, self.kwargs), FakeRun.SYMBOLIC in self.how)
            except Exception:  # no fault of this op's
                checked.op = log.name_for(self.func)
                checked.unsupported = f"the arguments of {checked.op} cannot be made fake"
                return None, None
            try:
                noted = compat.fakes.checks_noted(self.mode, self.deliberate)
                with _no_saved_tensor_hooks(), noted, compat.fakes.entered(self.mode), log:
                    return Side((args, kwargs), self.func(*args, **kwargs)), None
            except compat.fakes.DATA_DEPENDENT:
                checked.unsupported = f"{log.name_for(self.func)} depends on data"
                if self.how or not self.is_custom:
                    return None, None
                self.how = (FakeRun.UNBACKED,)  # all but the sizes that depend on data can still be compared
            except Exception as error:
                lacking = log.raised_in or log.name_for(self.func)
                if not self.is_custom and any(text in str(error) for text in _READS_DATA):
                    checked.unsupported = f"{lacking} depends on data"
                    return None, None
                if isinstance(error, compat.fakes.NO_FAKE_KERNEL) and not self.is_custom:
                    if fallback:
                        checked.remark, checked.unsupported = None, f"{lacking} has no fake kernel"
                        return None, None
                    checked.remark, fallback = f"{lacking} works only through a fallback kernel", True
                    if self.rules.fallback_kernels:
                        continue
                return None, self._described(error, lacking)
            finally:
                checked.op = log.name_for(self.func)
                if compat.fakes.has_unbacked_sizes(self.mode):
                    checked.unsupported = f"{checked.op} depends on data"

    def _described(self, error: Exception, lacking: str) -> Divergence:
        found = exceptions.describe(error, FAKE)
        if remark := self.checked.remark if not self.rules.fallback_kernels else None:
            self.checked.remark = None
            return replace(found, message=remark, gist="fallback", fake_run=(*self.how, FakeRun.NO_FALLBACK))
        if isinstance(error, compat.fakes.NO_FAKE_KERNEL) or any(text in str(error) for text in _NO_IMPLEMENTATION):
            remedy = f'Register one with @torch.library.register_fake("{lacking.replace(".", "::")}")'
            return replace(found, message=f"it has no fake implementation. {remedy}.", gist="no fake implementation")
        return replace(found, message=f"only on fake tensors: {found.message}")

    def _compare(self, fake: Side) -> None:
        real = Side((self.args, self.kwargs), self.checked.result)
        sides = (Side([*side.args[0], *side.args[1].values()], side.outputs) for side in (real, fake))
        guards = compat.fakes.guards_of(self.mode, self.deliberate)
        for found in mismatches(next(sides), next(sides), self.checked.op, self.in_backward):
            self._add(Divergence(FAKE, found.kind, found.message, gist=found.field, real=found.real, fake=found.fake))
        # Torch's own ops guard on sizes to choose an algorithm or a layout, which costs a recompilation at worst.
        if self.is_custom and FakeRun.SYMBOLIC in self.how and not self.checked.divergences:
            with torch.random.fork_rng(devices=[]):
                needless = needless_guard(self.func, real, fake, guards)
            if needless:
                self._add(
                    Divergence(
                        FAKE,
                        Kind.METADATA,
                        needless[1],
                        gist=needless[0],
                        fake=needless[2],
                        fake_run=(*self.how, FakeRun.GUARDS),
                    )
                )

    def _copies_of_read_only_arguments(self) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        if not self.is_custom:
            return {}
        named = compat.operators.read_only_arguments(self.func, self.args, self.kwargs)
        return {
            path: (t, t.detach().clone())
            for name, value in named.items()
            for path, t in tensors_in(name, value).items()
        }

    def _find_mutations(self, watched: dict[str, tuple[torch.Tensor, torch.Tensor]]) -> None:
        for name, (tensor, before) in watched.items():
            if tensor.shape != before.shape or not ((tensor == before) | (before != before)).all():
                message = f"undeclared mutation: it changes {name}, which its schema (mutates_args) does not say"
                found = Divergence(FAKE, Kind.MUTATION, message, gist=Kind.MUTATION, real="changed", fake="unchanged")
                self._add(replace(found, fake_run=(FakeRun.SCHEMA,)))

    def _raises_whatever_the_values(self, error: Exception) -> bool:
        """Return whether the real op raises this error for any values.

        A fake tensor has no values, so it cannot be expected to raise about them.
        """
        if type(error).__name__ in _ABOUT_VALUES or "CUDA error" in str(error) or "assert" in self.checked.op:
            return False
        for fill in (torch.zeros_like, torch.ones_like, _uneven):
            try:
                args, kwargs = compat.tree_map_only(torch.Tensor, fill, (self.args, self.kwargs))
                self.func(*args, **kwargs)
                return False
            except Exception as other:
                if str(other) != str(error):
                    return False
        return True


def _uneven(tensor: torch.Tensor) -> torch.Tensor:
    steps = torch.arange(1, tensor.numel() + 1, device=tensor.device).view(tensor.shape)
    return torch.empty_like(tensor).copy_(steps / steps.sum() if tensor.is_floating_point() else steps % 2)


@contextlib.contextmanager
def _no_saved_tensor_hooks() -> Iterator[None]:
    """Override the saved-tensor hooks in force, so that checkpointing does not count fake tensors among its own."""
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach(), lambda tensor: tensor):
        yield


# Every op that a program calls, forward and backward

_RUN_THEIR_FUNCTIONS = ("torch.ops.higher_order.cond", "torch.ops.higher_order.while_loop")
_NO_OPERATORS = frozenset(
    """size stride dim numel is_contiguous tolist numpy backward grad register_hook retain_grad __set__ __len__ __bool__
    __repr__ __format__ __array__ __deepcopy__ data_ptr untyped_storage""".split()  # noqa: SIM905
)
_MOST_REMARKS = 4

OnMismatch = Callable[[Divergence, Any, Any, Any], None]


class Checker:
    """Checks the ops of a run and collects their mismatches. `statement` returns the program's current line."""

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
        more = f"; and {len(notes) - _MOST_REMARKS} more" if len(notes) > _MOST_REMARKS else ""
        return Outcome(
            FAKE, "unsupported" if self.unsupported else "ok", message="; ".join(notes[:_MOST_REMARKS]) + more or None
        )

    def run(self, func: Any, args: Any, kwargs: dict[str, Any], phase: str) -> Any:
        first = compat.autograd.next_autograd_node()
        try:
            return self._run(func, args, kwargs, phase)
        finally:
            if phase == "forward" and compat.autograd.next_autograd_node() > first:
                self._lines |= dict.fromkeys(range(first, compat.autograd.next_autograd_node()), self.statement())

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any], phase: str) -> Any:
        operands = compat.tree_leaves((args, kwargs))
        tensors = [operand for operand in operands if isinstance(operand, torch.Tensor)]
        if compat.modes.inside_transform():
            self.remarks["ops inside torch.func transforms were not compared"] = None
            return func(*args, **kwargs)
        if kind := next(filter(None, map(unsupported_kind, tensors)), None):
            self.remarks[f"ops on {kind} were not compared"] = None
            return func(*args, **kwargs)
        if compat.distributed.is_distributed(compat.operators.operator_path(func) or ""):
            return func(*args, **kwargs)  # its kernel here is a stand-in for the other ranks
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
        """Check the ops inside a Python function or a composite custom op, and return whether one is at fault."""
        is_composite = "." not in checked.op or compat.operators.is_composite_custom_operator(func)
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
        """Return whether the op was already checked on operands with this metadata, and remember them.

        Layers repeat, and to fake tensors they differ in nothing.
        """
        storages: dict[int, int] = {}

        def described(x: Any) -> Any:
            if not isinstance(x, torch.Tensor):
                return x
            sharing = storages.setdefault(compat.tensors.storage_id(x), len(storages))
            flags = (x.requires_grad, x.is_conj(), x.is_neg())
            return x.shape, x.stride(), x.storage_offset(), x.dtype, x.device, flags, sharing

        key = repr((func, compat.modes.mode_state(), [described(x) for x in operands if not isinstance(x, slice)]))
        seen = key in self._checked and not any(isinstance(x, slice) for x in operands)
        self._checked.add(key)
        return seen

    def _keep(self, divergence: Divergence, phase: str, call: tuple[Any, Any, Any]) -> None:
        line = self.statement() if phase == "forward" else self._lines.get(compat.autograd.running_autograd_node())
        divergence = replace(divergence, call=self.call, phase=phase, line=line)
        if divergence.signature not in self.found:
            self.found[divergence.signature] = divergence
            if self.on_mismatch:
                self.on_mismatch(divergence, *call)


class _ForwardOps(TorchFunctionMode):
    """A mode that checks each forward op.

    It sits above the dispatcher, since composite ops take other paths under a dispatch mode than they really do.
    """

    def __init__(self, checker: Checker) -> None:
        super().__init__()
        self.checker = checker

    def __torch_function__(self, func: Any, types_: Any, args: Any = (), kwargs: Any = None) -> Any:
        if compat.operators.operator_path(func) in _RUN_THEIR_FUNCTIONS:
            args = [self._checked(arg) if isinstance(arg, types.FunctionType) else arg for arg in args]
        if compat.operators.is_higher_order(func) or _is_no_operator(func):
            return func(*args, **(kwargs or {}))
        return self.checker.run(func, args, kwargs or {}, "forward")

    def _checked(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def checked(*args: Any) -> Any:
            with self:
                return function(*args)

        return checked


def _is_no_operator(func: Any) -> bool:
    """Return whether this is a mode switch, a query such as size() or an autograd entry point, which must run once."""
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
        is_bookkeeping = self.phase == "backward" and not compat.autograd.inside_backward()
        if is_bookkeeping or compat.operators.is_higher_order(func) or func is torch.ops.aten.lift_fresh.default:
            return func(*args, **(kwargs or {}))
        return self.checker.run(func, args, kwargs or {}, self.phase)


# The stage's jobs

_UNDECLARED = "is not defined as mutable but was mutated"


@RunFake.handler
def run_fake(request: RunFake) -> Outcome:
    job = request.run
    program, start = Program(job), time.monotonic()
    checker = check_every_op(program, job)
    found = tuple(_as_the_repro_sees_it(program, divergence) for divergence in checker.found.values())
    if job.runnable.outside_fake_mode and not job.eager.divergence:
        found += _outside_the_mode(program, found)
    return Outcome.diverged(*found, seconds=time.monotonic() - start) if found else checker.outcome()


@FailsOnFakes.handler
def fails_on_fakes(request: FailsOnFakes) -> bool:
    job = request.run
    return _error_on_fakes(Program(job), ()) is not None


@PropagateFakes.handler
def propagate(request: PropagateFakes) -> Outcome:
    job = request.run
    program = Program(job)
    try:
        with compat.fakes.entered(compat.fakes.fake_mode(shape_env=True)), mock.patch.object(torch.cuda, "synchronize"):
            program.run(program.model(), 0)
    except compat.fakes.DATA_DEPENDENT:
        return Outcome(FAKE, "unsupported", message="an op depends on data, so propagation stopped there")
    except Exception as error:
        return Outcome.diverged(program.describe(RunFailed(error, "forward"), FAKE, 0))
    return Outcome(FAKE, "ok", message="propagated only: there is no CUDA device, so nothing real was compared")


def check_every_op(program: Program, job: StageRun, on_mismatch: OnMismatch | None = None) -> Checker:
    rules = Rules(job.runnable.dynamic, job.fallback_kernels)
    checker, model = Checker(rules, program.running_statement, on_mismatch), program.model()

    def checked(*args: Any) -> Any:
        with checker.forward():
            return model(*args)

    for call in range(program.runnable.calls):
        checker.call = call
        with contextlib.suppress(RunFailed), torch.autograd.set_multithreading_enabled(False):
            program.observe(checked, call, backward_mode=checker.backward())
    return checker


def _run_whole_program(program: Program, call: int, how: tuple[FakeRun, ...] | None) -> Side:
    """Run the whole program as a repro does: on fake tensors or, if `how` is None, on real ones."""
    seen: list[Side] = []

    def run(*args: Any) -> Any:
        mode: Any = contextlib.nullcontext()
        if how == (FakeRun.SCHEMA,):
            mode = compat.fakes.schema_check()
        elif how is not None:
            has_symbols = FakeRun.SYMBOLIC in how or FakeRun.UNBACKED in how
            faking = compat.fakes.fake_mode(fallback=FakeRun.NO_FALLBACK not in how, shape_env=has_symbols)
            args, mode = compat.fakes.to_fakes(faking, args, FakeRun.SYMBOLIC in how), compat.fakes.entered(faking)
        with contextlib.nullcontext() if how and FakeRun.OUTSIDE in how else mode:
            seen.append(Side(list(args), program.model()(*args)))
        return [None] * len(seen[0].outputs) if isinstance(seen[0].outputs, tuple) else ()

    program.run(run, call)
    return seen[0]


def _error_on_fakes(program: Program, how: tuple[FakeRun, ...]) -> Exception | None:
    try:
        _run_whole_program(program, 0, how)
    except (*compat.fakes.DATA_DEPENDENT, compat.fakes.NO_FAKE_KERNEL):
        return None
    except Exception as error:
        return error
    return None


def _outside_the_mode(program: Program, known: tuple[Divergence, ...]) -> tuple[Divergence, ...]:
    error = _error_on_fakes(program, (FakeRun.OUTSIDE,))
    found = error and program.describe(RunFailed(error, "forward"), FAKE, 0)
    if not found or any(found.message in other.message for other in known):
        return ()
    message = f"only on fake tensors whose mode is not entered: {found.message}"
    return (replace(found, message=message, fake_run=(FakeRun.OUTSIDE,)),)


def _as_the_repro_sees_it(program: Program, divergence: Divergence) -> Divergence:
    """Return the divergence with a way for a repro to see it, if there is one.

    A repro runs the whole program on fake tensors, and not op by op.
    """
    unseen, how = replace(divergence, marker=""), divergence.fake_run
    if divergence.phase != "forward":
        return unseen
    if FakeRun.GUARDS in how:  # other ops have guards of their own
        return replace(unseen, probe=Probe("outputs")) if program.runnable.ops == 1 else unseen
    if FakeRun.SCHEMA in how:
        divergence = replace(divergence, marker=_UNDECLARED)
    try:
        fake = _run_whole_program(program, divergence.call, how)
    except Exception as error:
        text = f"{type(error).__name__}: {error}"
        if divergence.kind == Kind.ERROR and divergence.exception == type(exceptions.root_cause(error)).__name__:
            return divergence if divergence.marker in text else unseen
        return divergence if divergence.kind == Kind.MUTATION and _UNDECLARED in text else unseen
    if divergence.kind not in (Kind.METADATA, Kind.ALIASING):
        return divergence if divergence.kind == Kind.MISSING_ERROR else unseen
    with contextlib.suppress(Exception):
        for seen in mismatches(_run_whole_program(program, divergence.call, None), fake):
            if divergence.gist == f"{divergence.op} {seen.field}":
                return replace(unseen, probe=Probe(seen.expression))
    return unseen
