"""Dispatch modes, transforms and other switches."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

_TRANSFORMS = {"Vmap": "vmap", "Grad": "grad", "Jvp": "jvp", "Functionalize": "func"}


def inside_transform() -> bool:
    return torch._C._functorch.peek_interpreter_stack() is not None or torch.autograd.forward_ad._current_level >= 0


def transforms() -> list[tuple[str, int]]:
    """Return the kind and the level of each torch.func transform that is running, outermost first."""
    return [(each.key().name, each.level()) for each in torch._C._functorch.get_interpreter_stack() or ()]


def _has_dual_level() -> bool:
    """A graph opens one without telling Python, and only an attempt to open another shows it."""
    try:
        torch._C._exit_dual_level(level=torch._C._enter_dual_level())
    except RuntimeError:
        return True
    return False


def mode_state() -> tuple[Any, ...]:
    """The switches that a graph can turn, and that a valid one turns back."""
    open_autocasts = torch.autocast_increment_nesting() and torch.autocast_decrement_nesting()
    return (
        inside_transform(),
        _has_dual_level(),
        torch.is_grad_enabled(),
        # Inference mode, autocast and functionalization are dispatch keys.
        torch._C._dispatch_tls_local_include_set().raw_repr(),
        torch._C._dispatch_tls_local_exclude_set().raw_repr(),
        torch._C._len_torch_function_stack(),
        open_autocasts,
        torch.is_autocast_cache_enabled(),
        *map(torch.get_autocast_dtype, ("cpu", "cuda")),
        torch.cuda.current_device() if torch.cuda.is_initialized() else 0,
        torch._C._is_fwd_grad_enabled(),
        torch._C._autograd._saved_tensors_hooks_is_enabled(),
        torch._C._functorch.get_inplace_requires_grad_allowed(),
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.cuda.flash_sdp_enabled(),
        torch.backends.cuda.mem_efficient_sdp_enabled(),
        torch.backends.cuda.cudnn_sdp_enabled(),
        torch.backends.cuda.math_sdp_enabled(),
    )


@contextlib.contextmanager
def unwinding() -> Iterator[None]:
    """A graph spells no_grad and torch.func's transforms as bare calls, so an error in it would leave them on."""
    functorch, autograd, forward_ad = torch._C._functorch, torch._C._autograd, torch.autograd.forward_ad
    depth, inplace = len(transforms()), functorch.get_inplace_requires_grad_allowed()
    grad, forward_grad, level = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled(), forward_ad._current_level
    has_hooks, has_level = autograd._saved_tensors_hooks_is_enabled(), _has_dual_level()
    try:
        yield
    except BaseException:
        for kind, _ in reversed(transforms()[depth:]):  # torch's own function for this is broken in 2.11
            getattr(functorch, f"_{_TRANSFORMS[kind]}_decrement_nesting")()
        functorch.set_inplace_requires_grad_allowed(inplace)
        torch._C._set_grad_enabled(grad)
        torch._C._set_fwd_grad_enabled(forward_grad)
        if not has_level and _has_dual_level():
            torch._C._exit_dual_level(level=0)
        forward_ad._current_level = level
        if has_hooks:
            autograd._saved_tensors_hooks_enable()
        raise


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Run reprokit's own tensor code unseen by any mode, and by the profiler."""
    if hides := torch.autograd._profiler_enabled() and not _thread.is_hidden:
        _hide_from_the_profiler(True)
    try:
        with torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch(), without_dispatch_modes():
            yield
    finally:
        if hides:
            _hide_from_the_profiler(False)


class _Thread(threading.local):
    is_hidden = False  # torch has no way to ask


_thread = _Thread()


def _hide_from_the_profiler(is_hidden: bool) -> None:
    _thread.is_hidden = is_hidden
    torch.autograd._enable_record_function(not is_hidden)


def without_dispatch_modes() -> Any:
    return torch.utils._python_dispatch._disable_current_modes()


def tf32_allowed(cudnn: bool) -> bool:
    owner = torch.backends.cudnn.conv if cudnn else torch.backends.cuda.matmul
    return bool(owner.fp32_precision == "tf32")
