"""What a repro can import, and by which statement."""

from __future__ import annotations

import ast
import re
import sys
import types
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

import torch

from reprokit.capture.callables import torch_path

_LOADED_WITH_TORCH = re.compile(r"torch(\.(nn\.(modules\.)?\w+|_C.*|ops.*|[a-z]\w*|\w+\.config))?")


def needs_import(module: str) -> bool:
    """Tell whether the module is missing after `import torch`."""
    return not _LOADED_WITH_TORCH.fullmatch(module)


def import_statement(module: str, alias: str) -> str:
    return f"import {module}" + ("" if alias == module else f" as {alias}")


def importable(value: Any) -> tuple[str, str] | None:
    """Return the module that has a function or a class under its own name, and the dotted path to it."""
    home = getattr(value, "__module__", None) or ""
    if getattr(torch.nn, name := str(getattr(value, "__name__", "")), None) is value:
        return "torch", f"torch.nn.{name}"
    if path := torch_path(value):
        path = f"torch.Tensor{path}" if path.startswith(".") else path
        return home if path.startswith(f"{home}.") else "torch", path
    for path in (name, str(getattr(value, "__qualname__", ""))):
        if reduce(lambda owner, step: getattr(owner, step, None), path.split("."), sys.modules.get(home)) is value:
            return home, f"{home}.{path}"
    return None


def module_members(tree: ast.AST, values: Mapping[str, Any]) -> Iterator[tuple[list[str], types.ModuleType, bool]]:
    """Yield the dotted names that code takes from modules, each with its module and whether it is a submodule.

    A submodule is only there if something imports it.
    """
    texts = {ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    for path in sorted(text.split(".") for text in texts if re.fullmatch(r"[\w.]+", text)):
        owner = reduce(_member, path[1:-1], values.get(path[0]))
        if isinstance(owner, types.ModuleType):
            inner = _member(owner, path[-1])
            yield path, owner, isinstance(inner, types.ModuleType) and inner.__name__ == f"{owner.__name__}.{path[-1]}"


def _member(owner: Any, name: str) -> Any:
    return vars(owner).get(name) if isinstance(owner, types.ModuleType) else None
