"""The precision of float32 operations, and the fewest statements that recreate it.

Torch keeps a tree of `fp32_precision` settings, in which "none" inherits, and beside it two older flags. The older
setters write both, and the older getters raise where the two disagree. So the older flags cannot always be read, and
this module tries the older setters on a model of torch until the model shows what torch shows.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

import torch

_Key = tuple[str, str]  # backend and operation

_ROOT, _CUBLAS, _ONEDNN = ("generic", "all"), ("cuda", "matmul"), ("mkldnn", "matmul")
_CUDNN = (("cuda", "conv"), ("cuda", "rnn"))
# Parents come before their children.
_SETTINGS = {
    _ROOT: "torch.backends.fp32_precision = {}",
    ("cuda", "all"): "torch.backends.cudnn.fp32_precision = {}",
    _CUBLAS: "torch.backends.cuda.matmul.fp32_precision = {}",
    **{("cuda", op): f"torch.backends.cudnn.{op}.fp32_precision = {{}}" for op in ("conv", "rnn")},
    ("mkldnn", "all"): "torch.backends.mkldnn.set_flags(_fp32_precision={})",  # its attribute sets the root instead
    **{("mkldnn", op): f"torch.backends.mkldnn.{op}.fp32_precision = {{}}" for op in ("matmul", "conv", "rnn")},
}
_MATMUL_PRECISION = "torch.set_float32_matmul_precision({})"
_CUBLAS_TF32 = "torch.backends.cuda.matmul.allow_tf32 = {}"
_CUDNN_TF32 = "torch.backends.cudnn.allow_tf32 = {}"
_OLDER_MATMUL_FLAGS: tuple[dict[str, Any], ...] = (
    {},
    *({_MATMUL_PRECISION: level} for level in ("highest", "high", "medium")),
    *({_CUBLAS_TF32: allowed} for allowed in (False, True)),
)
_OLDER_CUDNN_FLAGS: tuple[dict[str, Any], ...] = ({}, {_CUDNN_TF32: False})
# From 2.13, cuDNN's settings start as "default", which inherits and else means TF32.
_CUDNN_AT_START = "default" if tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 13) else "tf32"


@dataclass(frozen=True)
class Precision:
    """What torch's getters show."""

    settings: tuple[str, ...]  # in the order of _SETTINGS
    older: tuple[Any, ...]  # the matmul precision and `allow_tf32` of cuBLAS and of cuDNN, or None where it raises
    starts_with_tf32: bool  # in a new process with the same environment


def current_precision() -> Precision:
    older = (torch._C._get_float32_matmul_precision, torch._C._get_cublas_allow_tf32, torch._C._get_cudnn_allow_tf32)
    return Precision(
        tuple(torch._C._get_fp32_precision_getter(*key) for key in _SETTINGS),
        tuple(map(_unless_it_raises, older)),
        os.environ.get("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE") == "1",
    )


def restore_precision(wanted: Precision) -> None:
    """The older setters come first, since they write the newer settings too."""
    matmul, _, cudnn = wanted.older
    if matmul is not None:
        torch.set_float32_matmul_precision(matmul)
    if cudnn is not None and cudnn != _unless_it_raises(torch._C._get_cudnn_allow_tf32):
        torch._C._set_cudnn_allow_tf32(cudnn)
    for key, value in zip(_SETTINGS, wanted.settings, strict=True):
        if torch._C._get_fp32_precision_getter(*key) != value:
            torch._C._set_fp32_precision_setter(*key, value)


def _unless_it_raises(getter: Callable[[], Any]) -> Any:
    try:
        return getter()
    except RuntimeError:
        return None


@cache
def precision_flags(wanted: Precision) -> dict[str, Any]:
    """Values under the statements that set them, in the order in which a new process must run them."""
    attempts = [
        _attempt(wanted, {**matmul, **cudnn}) for matmul, cudnn in product(_OLDER_MATMUL_FLAGS, _OLDER_CUDNN_FLAGS)
    ]
    return min(attempts, key=lambda attempt: (attempt[0], len(attempt[1])))[1]


def _attempt(wanted: Precision, older: dict[str, Any]) -> tuple[int, dict[str, Any]]:
    """Completes the older flags with newer ones. Also says how many of the older getters are then wrong."""
    model, flags = _Model(), dict(older)
    if wanted.starts_with_tf32:
        model.set_older(_CUBLAS_TF32, True)
    for template, value in older.items():
        model.set_older(template, value)
    for (key, template), value in zip(_SETTINGS.items(), wanted.settings, strict=True):
        if model.setting(key) != value:
            model.stored[key] = flags[template] = value
    return sum(ours != theirs for ours, theirs in zip(model.older(), wanted.older, strict=True)), flags


class _Model:
    """The precision state of at::Context in a new process."""

    def __init__(self) -> None:
        self.stored = {key: _CUDNN_AT_START if key in _CUDNN else "none" for key in _SETTINGS}
        self._level, self._cudnn_tf32 = "highest", True

    def set_older(self, template: str, value: Any) -> None:
        if template == _CUDNN_TF32:
            self._cudnn_tf32 = value
            self.stored.update(dict.fromkeys(_CUDNN, "tf32" if value else "none"))
            return
        if template == _CUBLAS_TF32:
            self._level = "high" if value else "highest"
        else:
            self._level = value
            self.stored[_ONEDNN] = {"highest": "ieee", "high": "tf32", "medium": "bf16"}[value]
        self.stored[_CUBLAS] = "ieee" if self._level == "highest" else "tf32"

    def setting(self, key: _Key) -> str:
        backend = key[0]
        inherited = (self.stored[source] for source in (key, (backend, "all"), _ROOT))
        fallback = "tf32" if self.stored[key] == "default" else "none"
        value = next((value for value in inherited if value not in ("none", "default")), fallback)
        return "none" if (backend, value) == ("cuda", "bf16") else value

    def older(self) -> tuple[Any, ...]:
        cublas_tf32, lowered = self.setting(_CUBLAS) == "tf32", self._level != "highest"
        onednn_level = {"tf32": "high", "bf16": "medium"}.get(self.setting(_ONEDNN), self._level)
        cudnn_agrees = all((self.setting(key) == "tf32") == self._cudnn_tf32 for key in _CUDNN)
        return (
            self._level if onednn_level == self._level and (lowered or not cublas_tf32) else None,
            cublas_tf32 if cublas_tf32 == lowered else None,
            self._cudnn_tf32 if cudnn_agrees else None,
        )
