"""Read source without Python's warnings about it, such as those about escapes that mean nothing."""

import ast
import warnings
from typing import Any


def compile_quietly(source: str | bytes, name: str, flags: int = 0) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return compile(source, name, "exec", flags, dont_inherit=True)


def parse_quietly(source: str | bytes) -> ast.Module:
    return compile_quietly(source, "<unknown>", ast.PyCF_ONLY_AST)
