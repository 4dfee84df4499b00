"""One op, real against fake."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from reprokit import compat
from reprokit.fake.guards import needless_guard
from reprokit.fake.mismatches import Side, layout_of, mismatches
from reprokit.outcome import FAKE, Divergence, FakeRun
from reprokit.runtime import exceptions
from reprokit.runtime.observe import tensors_in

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
        """The operator's name as a maintainer knows it, such as aten.floor_divide for `//`."""
        if path := compat.operator_path(func):
            return ".".join(path.split(".")[2:4])
        name = name_of(func)
        if not name.startswith("__") and hasattr(torch.ops.aten, name):
            return f"aten.{name}"
        return next(iter(self.names)) if len(self.names) == 1 else name


def name_of(func: Any) -> str:
    return str(getattr(func, "__name__", func))


class OperatorCheck:
    """The fakes are made anew from the real arguments, so an op is never blamed for an earlier one's result."""

    def __init__(self, func: Any, args: Any, kwargs: dict[str, Any], rules: Rules, in_backward: bool) -> None:
        self.func, self.args, self.kwargs, self.rules, self.in_backward = func, args, kwargs, rules, in_backward
        self.is_custom = compat.is_custom_operator(func)
        self.tensors = list(tensors_in("", [*args, *kwargs.values()]).values())
        self.checked = Checked()
        self.how: tuple[FakeRun, ...] = (FakeRun.SYMBOLIC,) * rules.dynamic

    def run(self) -> Checked:
        checked, layouts = self.checked, tuple(map(layout_of, self.tensors))
        # Before the real op, which may resize or restride its arguments.
        with compat.without_dispatch_modes():  # a selective checkpoint's would take the fake op for the real one
            fake, fake_error = self._on_fakes()
        watched = self._copies_of_read_only_arguments()
        try:
            checked.result = self.func(*self.args, **self.kwargs)
        except Exception as error:
            exceptions.refuse_setup_problem(error)
            checked.error = error
            if fake and self._raises_whatever_the_values(error):
                found = exceptions.describe(error, FAKE)
                self._add(replace(found, kind="missing_error", message=f"only on real tensors: {found.message}"))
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
        """Each thing that fake tensors fall back on is allowed only once it has turned out to be needed."""
        checked, fallback = self.checked, False
        while True:
            log, self.mode = _DispatchLog(), compat.fake_mode(fallback=fallback, shape_env=bool(self.how))
            self.deliberate = set[int]()
            try:
                args, kwargs = compat.to_fakes(self.mode, (self.args, self.kwargs), FakeRun.SYMBOLIC in self.how)
            except Exception:  # no fault of this op's
                checked.op = log.name_for(self.func)
                checked.unsupported = f"the arguments of {checked.op} cannot be made fake"
                return None, None
            try:
                with _no_saved_tensor_hooks(), compat.checks_noted(self.mode, self.deliberate), self.mode, log:
                    return Side((args, kwargs), self.func(*args, **kwargs)), None
            except compat.DATA_DEPENDENT:
                checked.unsupported = f"{log.name_for(self.func)} depends on data"
                if self.how or not self.is_custom:
                    return None, None
                self.how = (FakeRun.UNBACKED,)  # all but the sizes that depend on data can still be compared
            except Exception as error:
                lacking = log.raised_in or log.name_for(self.func)
                if not self.is_custom and any(text in str(error) for text in _READS_DATA):
                    checked.unsupported = f"{lacking} depends on data"
                    return None, None
                if isinstance(error, compat.NO_FAKE_KERNEL) and not self.is_custom:
                    if fallback:
                        checked.remark, checked.unsupported = None, f"{lacking} has no fake kernel"
                        return None, None
                    checked.remark, fallback = f"{lacking} works only through a fallback kernel", True
                    if self.rules.fallback_kernels:
                        continue
                return None, self._described(error, lacking)
            finally:
                checked.op = log.name_for(self.func)
                if compat.has_unbacked_sizes(self.mode):
                    checked.unsupported = f"{checked.op} depends on data"

    def _described(self, error: Exception, lacking: str) -> Divergence:
        found = exceptions.describe(error, FAKE)
        if remark := self.checked.remark if not self.rules.fallback_kernels else None:
            self.checked.remark = None
            return replace(found, message=remark, gist="fallback", fake_run=(*self.how, FakeRun.NO_FALLBACK))
        if isinstance(error, compat.NO_FAKE_KERNEL) or any(text in str(error) for text in _NO_IMPLEMENTATION):
            remedy = f'Register one with @torch.library.register_fake("{lacking.replace(".", "::")}")'
            return replace(found, message=f"it has no fake implementation. {remedy}.", gist="no fake implementation")
        return replace(found, message=f"only on fake tensors: {found.message}")

    def _compare(self, fake: Side) -> None:
        real = Side((self.args, self.kwargs), self.checked.result)
        sides = (Side([*side.args[0], *side.args[1].values()], side.outputs) for side in (real, fake))
        guards = compat.guards_of(self.mode, self.deliberate)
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
                        "metadata",
                        needless[1],
                        gist=needless[0],
                        fake=needless[2],
                        fake_run=(*self.how, FakeRun.GUARDS),
                    )
                )

    def _copies_of_read_only_arguments(self) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        if not self.is_custom:
            return {}
        named = compat.read_only_arguments(self.func, self.args, self.kwargs)
        return {
            path: (t, t.detach().clone())
            for name, value in named.items()
            for path, t in tensors_in(name, value).items()
        }

    def _find_mutations(self, watched: dict[str, tuple[torch.Tensor, torch.Tensor]]) -> None:
        for name, (tensor, before) in watched.items():
            if tensor.shape != before.shape or not ((tensor == before) | (before != before)).all():
                message = f"undeclared mutation: it changes {name}, which its schema (mutates_args) does not say"
                found = Divergence(FAKE, "mutation", message, gist="mutation", real="changed", fake="unchanged")
                self._add(replace(found, fake_run=(FakeRun.SCHEMA,)))

    def _raises_whatever_the_values(self, error: Exception) -> bool:
        """A fake tensor has no values, so it cannot be expected to raise about them."""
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
    """Checkpointing counts saved tensors, and must not count the fake ones."""
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach(), lambda tensor: tensor):
        yield
