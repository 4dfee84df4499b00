"""Torch's process-wide flags, other than float32 precision: how each is read, and the statement that sets it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

_ATTRIBUTES = """
    backends.cudnn.enabled backends.cudnn.benchmark backends.cudnn.benchmark_limit backends.cudnn.deterministic
    backends.cudnn.depthwise_kernel backends.cuda.matmul.allow_fp16_accumulation
    backends.cuda.matmul.prefer_cublaslt_grouped_gemm backends.miopen.immediate backends.mkldnn.enabled
    backends.mkldnn.deterministic backends.mkldnn.allow_tf32 backends.opt_einsum.enabled backends.opt_einsum.strategy
    backends.quantized.engine utils.deterministic.fill_uninitialized_memory
"""
_SETTERS_AND_GETTERS = {
    "set_default_dtype": "get_default_dtype",
    "set_num_threads": "get_num_threads",
    "set_autocast_cache_enabled": "is_autocast_cache_enabled",
    **{
        f"backends.cuda.enable_{name}_sdp": f"backends.cuda.{name}_sdp_enabled"
        for name in ("flash", "mem_efficient", "math", "cudnn")
    },
    "backends.cuda.allow_fp16_bf16_reduction_math_sdp": "backends.cuda.fp16_bf16_reduction_math_sdp_allowed",
    "backends.mha.set_fastpath_enabled": "backends.mha.get_fastpath_enabled",
    "backends.nnpack.set_flags": "_C._get_nnpack_enabled",
    # These have no public setter, or only a context manager.
    "_C._set_sdp_use_overrideable": "_C._get_overrideable_sdp_enabled",
    **{
        f"_C._set_{name}": f"_C._get_{name}"
        for name in (
            "sdp_priority_order",
            "autograd_fallback_mode",
            "cpu_allow_fp16_reduced_precision_reduction",
            "native_aot_enabled",
            "sm_carveout_experimental",
        )
    },
}


def current_flags() -> dict[str, Any]:
    """Each value, under the statement that sets it with `{}` in the value's place."""
    flags = {}
    for template, read in READERS.items():
        with contextlib.suppress(Exception):  # not every release and build has every flag
            if (value := read()) is not None:
                flags[template] = value
    return flags


def _attribute(path: str) -> Any:
    first, *rest = path.split(".")
    value = vars(torch)[first]  # getattr would import lazy submodules
    for name in rest:
        value = getattr(value, name)
    return value


def _result(path: str) -> Any:
    return _attribute(path)()


def _flushes_denormals() -> bool:
    """Torch has no getter. It sets a mode of the CPU, which Python's own floats obey too."""
    return sys.float_info.min / 2 == 0


def _reduced_precision(dtype: str) -> Any:
    path = f"backends.cuda.matmul.allow_{dtype}_reduced_precision_reduction"
    return _attribute(path) if _attribute(f"{path}_split_k") else (_attribute(path), False)


def _library(kind: str) -> str | None:
    if torch.version.hip and not torch.cuda.is_initialized():  # there the getters ask the GPU what it is
        return None
    if kind == "rocm_fa" and not torch.version.hip:
        return None
    return _result(f"backends.cuda.preferred_{kind}_library").name.lower()


def _only_if(option: Callable[[], bool], wanted: bool, read: Callable[[], bool]) -> bool | None:
    return read() if option() == wanted else None


_deterministic = partial(
    _only_if, torch.is_deterministic_algorithms_warn_only_enabled, read=torch.are_deterministic_algorithms_enabled
)
_anomaly = partial(_only_if, torch.is_anomaly_check_nan_enabled, read=torch.is_anomaly_enabled)

# A reader gives None where its statement does not apply.
READERS: dict[str, Callable[[], Any]] = {
    **{f"torch.{path} = {{}}": partial(_attribute, path) for path in _ATTRIBUTES.split()},
    **{f"torch.{setter}({{}})": partial(_result, getter) for setter, getter in _SETTERS_AND_GETTERS.items()},
    **{
        f"torch.backends.cuda.matmul.allow_{dtype}_reduced_precision_reduction = {{}}": partial(
            _reduced_precision, dtype
        )
        for dtype in ("fp16", "bf16")
    },
    **{
        f"torch.backends.cuda.preferred_{kind}_library({{}})": partial(_library, kind)
        for kind in ("blas", "linalg", "rocm_fa")
    },
    "torch.set_flush_denormal({})": _flushes_denormals,
    "torch.use_deterministic_algorithms({})": partial(_deterministic, False),
    "torch.use_deterministic_algorithms({}, warn_only=True)": partial(_deterministic, True),
    "torch.set_anomaly_enabled({})": partial(_anomaly, True),
    "torch.autograd.set_detect_anomaly({}, check_nan=False)": partial(_anomaly, False),
}
