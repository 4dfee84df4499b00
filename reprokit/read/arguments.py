"""Parse the inputs that a generated repro lists: `load_args(reader)`, and the older `args` tuples."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from reprokit.model.graph import Build, Code, Device
from reprokit.read import syntax
from reprokit.read.listing import BadLine, Line, Saved, Spec, Symbolic
from reprokit.read.sizes import size_of, sizes_of

_STATEMENT = re.compile(r"(?:\w+ = )?reader\.\w+\(|(?:args|inps) = \[\s*(?:\(|rand_strided\(\()|args\.append\(")
UNKNOWN: Any = object()  # an input that the repro itself could not write down


@dataclass(frozen=True)
class _Storage:
    label: str
    device: str
    saved: Saved | None


class Arguments:
    """The inputs that a repro's lines describe. `folders` are where to look for `storages/`."""

    def __init__(self, lines: list[Line], folders: list[Path]) -> None:
        self.values: list[Any] = []
        self.line = 0
        self.lost_storages = 0
        self._folders = folders
        self._storages: dict[str, _Storage] = {}
        for number, text in lines:
            if _STATEMENT.match(text.lstrip()):
                self.line = number
                with syntax.on_line(number):
                    for statement in syntax.parse(text.lstrip()):
                        self.values += self._read(statement)

    def _read(self, statement: ast.stmt) -> Iterator[Any]:
        match statement:
            case ast.Assign([ast.Name("args" | "inps")], ast.List(entries)):
                yield from (
                    _described(entry.elts) if isinstance(entry, ast.Tuple) else _appended(entry) for entry in entries
                )
            case ast.Expr(ast.Call(ast.Attribute(ast.Name("args"), "append"), [entry])):
                yield _appended(entry)
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(ast.Name("reader"), "storage")) as call):
                self._storages[name] = self._storage(name, call)
            case ast.Expr(ast.Call(ast.Attribute(ast.Name("reader"), method)) as call):
                yield self._entry(method, call)
            case _:
                raise BadLine(f"{syntax.shown(statement)} does not describe an input")

    def _storage(self, name: str, call: ast.Call) -> _Storage:
        given = _by_name(call, "storage_hash", "nbytes")
        digest, device = (syntax.literal(given[key]) if key in given else None for key in ("storage_hash", "device"))
        saved = None
        if isinstance(digest, str) and re.fullmatch(r"[0-9a-f]{1,128}", digest):
            files = (folder / "storages" / digest for folder in self._folders)
            saved = next((Saved(file) for file in files if is_file(file)), None)
        self.lost_storages += digest is not None and saved is None
        return _Storage(f"{name}_{len(self._storages)}", syntax.device_of(device or "cpu").name, saved)

    def _entry(self, method: str, call: ast.Call) -> Any:
        if method == "symint" and call.args:
            given = _by_name(call, "val")
            value, name = size_of(given["val"]), syntax.literal(given["expr"]) if "expr" in given else None
            if isinstance(value, int):
                return Symbolic(name if isinstance(name, str) and not name.isdigit() else None, value)
            return Symbolic(name if isinstance(name, str) else f"u{len(self.values)}" if value == "None" else value)
        if method == "generator":
            device = syntax.device_of(*syntax.arguments(call, syntax.literal)[0][:2] or ["cuda"])
            return Build("torch.Generator", (device,))
        if method in ("const", "unsupported", "opaque"):
            return None if method == "const" else UNKNOWN
        given = _by_name(call, "storage", "shape", "stride")
        storage = self._storages.get(syntax.dotted(given["storage"])) if {"storage", "shape"} <= given.keys() else None
        if method != "tensor" or storage is None:
            raise BadLine(f"{syntax.shown(call)} does not describe an input on a known storage")
        flags = {key: syntax.literal(given[key]) for key in ("dtype", "requires_grad", "conj") if key in given}
        dtype = syntax.dtype_of(flags.get("dtype") or Code("torch.float32"))
        has_stride = "stride" in given and not isinstance(given["stride"], ast.Constant)
        shape = sizes_of(given["shape"])
        return Spec(
            dtype,
            shape,
            sizes_of(given["stride"]) if has_stride else _row_major(shape),
            storage.device,
            size_of(given["storage_offset"]) if "storage_offset" in given else 0,
            f"{storage.label}_{dtype}",
            requires_grad=bool(flags.get("requires_grad")),
            conjugate=bool(flags.get("conj")),
            data=storage.saved,
        )


def is_file(path: Path) -> bool:
    """Return whether the path is a file, without raising for an untrusted path that is too long or forbidden here."""
    try:
        return path.is_file()
    except (OSError, ValueError):
        return False


def _row_major(shape: tuple[Any, ...]) -> tuple[Any, ...]:
    steps: list[Any] = [1]
    for size in reversed(shape[1:]):
        is_number = isinstance(size, int) and isinstance(steps[0], int)
        steps.insert(0, steps[0] * max(size, 1) if is_number else f"{steps[0]} * max({size}, 1)")
    return tuple(steps[: len(shape)])


def _by_name(call: ast.Call, *positional: str) -> dict[str, ast.expr]:
    return {**dict(zip(positional, call.args, strict=False)), **{str(k.arg): k.value for k in call.keywords}}


def _appended(node: ast.expr) -> Any:
    match node:
        case ast.Call(ast.Attribute(ast.Call() as inner, "requires_grad_"), flag):
            return replace(_described(inner.args), requires_grad=not flag or bool(syntax.literal(flag[0])))
        case ast.Call(ast.Name("rand_strided"), parts, keywords):
            return _described([*parts, *(keyword.value for keyword in keywords)])
    size = size_of(node)
    return Symbolic(None, size) if isinstance(size, int) else Symbolic(size)


def _described(parts: list[ast.expr]) -> Spec:
    """Parse (shape, [stride,] dtype, [device, [requires_grad]]), whose layout varies between torch versions."""
    lists = [part for part in parts if isinstance(part, ast.Tuple | ast.List) or "Size" in _callee(part)]
    others = [syntax.literal(part) for part in parts if part not in lists]
    dtypes = [value for value in others if isinstance(value, Code)]
    if len(lists) not in (1, 2) or len(dtypes) != 1:
        raise BadLine("an entry of args is not (shape, stride, dtype, device)")
    device = next((syntax.device_of(value).name for value in others if isinstance(value, str | Device)), "cpu")
    shape = sizes_of(lists[0])
    stride = sizes_of(lists[1]) if len(lists) == 2 else None
    return Spec(syntax.dtype_of(dtypes[0]), shape, stride, device, requires_grad=any(v is True for v in others))


def _callee(node: ast.expr) -> str:
    return syntax.dotted(node.func) if isinstance(node, ast.Call) else ""
