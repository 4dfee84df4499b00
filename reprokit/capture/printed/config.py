"""Filter the config lines of an untrusted file: keep those that this torch has and that cannot name code or files."""

from __future__ import annotations

import re
from typing import Any

from reprokit import compat
from reprokit.capture.tooling import TOOLING
from reprokit.model.graph import Code, leaves
from reprokit.render.expressions import Expressions

# Any other string may name a program, a library or a file, or end up in generated code.
_MAY_BE_WORDS = re.compile(
    r"inject_\w+$|(backends?|search_space|layout_constraint|fusion_options|solver|estimator|policy|precision)$"
)
_OUTSIDE_THE_COMPILER = re.compile(
    r"torch\.backends\.(cudnn\.(enabled|benchmark|deterministic|allow_tf32)|mkldnn\.enabled"
    r"|cuda\.matmul\.allow_(tf32|fp16_accumulation|(fp|bf)16_reduced_precision_reduction))"
)
_SETTERS = {
    "torch.set_float32_matmul_precision": ("highest", "high", "medium"),
    "torch.use_deterministic_algorithms": (True, False),
    "torch.set_default_dtype": tuple(Code(f"torch.{name}") for name in ("float16", "bfloat16", "float32", "float64")),
}


def usable(config: dict[str, Any], notes: list[str]) -> dict[str, Any]:
    kept, gone, refused = {}, [], []
    for key, value in config.items():
        if value in _SETTERS.get(key, ()) or (_OUTSIDE_THE_COMPILER.fullmatch(key) and isinstance(value, bool)):
            kept[key] = value
        elif "config." not in key:
            refused.append(key)
        elif not compat.config.has_config(key):
            gone.append(key)
        elif not TOOLING.search(key) and value != compat.config.config_value(key):
            if _is_harmless(key, value):
                kept[key] = value
            else:
                refused.append(key)
    for keys, text in ((gone, "this torch no longer has"), (refused, "could name code or files, or are not known")):
        if keys:
            more = f" and {len(keys) - 6} more" if len(keys) > 6 else ""
            notes.append(f"settings that {text} were left out: {', '.join(key[:80] for key in keys[:6])}{more}")
    return kept


def as_statement(key: str, value: Any) -> str:
    text = Expressions().value(value)
    return f"{key}({text})" if key in _SETTERS else f"{key} = {text}"


def _is_harmless(key: str, value: Any) -> bool:
    default = compat.config.config_value(key)
    if isinstance(default, list | dict | set | tuple) != isinstance(value, list | dict | tuple) or callable(default):
        return False
    return all(
        part is None
        or isinstance(part, int | float)
        or (isinstance(part, str) and _MAY_BE_WORDS.search(key) and re.fullmatch(r"[\w,]*", part, re.ASCII))
        for part in _parts(value)
    )


def _parts(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [part for entry in value.items() for item in entry for part in _parts(item)]
    return [part for item in value for part in _parts(item)] if isinstance(value, list | tuple) else leaves(value)
