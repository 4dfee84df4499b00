"""What the user named: graphs to read, or a script to run. This is decided before any worker starts."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import shlex
import sys
from dataclasses import dataclass, replace
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from reprokit.model.errors import CannotTest, Unreadable
from reprokit.model.header import ReproHeader, header_of
from reprokit.model.quiet import compile_quietly
from reprokit.protocol import redaction
from reprokit.read import documents, recordings
from reprokit.read.documents import Document, Found
from reprokit.read.limits import MAX_FILE_BYTES

STDIN, MODULE, COMMAND = "-", "-m ", "--"
OWN_PYTHON = "\0python"  # in a command, the Python of the workers


@dataclass(frozen=True)
class Target:
    path: Path  # absolute
    name: str  # as the user wrote it
    factory: str | None
    arguments: tuple[str, ...]
    cwd: Path
    fingerprint: str
    repro: ReproHeader | None = None  # if reprokit wrote it
    module: str | None = None  # its dotted name, if it is run as by `python -m`
    live: Any = None  # a call in this very process, from the Python API
    graphs: tuple[Found, ...] = ()  # if there are any, they are read and nothing is run
    script: str | None = None  # trusted code to run in place of the file
    is_generated: bool = False  # by PyTorch
    command: tuple[str, ...] = ()  # what starts it, if it is not a file to run
    recording: tuple[Path, ...] = ()  # the parts of a run that is over
    inbox: Path | None = None  # with the calls of a test that has just run in this process
    has_passed: bool = False  # that test, so it has expected whatever its calls have raised
    examined: set[str] | None = None  # digests of the graphs that were healthy in earlier tests; this one's are added

    @property
    def is_over(self) -> bool:
        return bool(self.recording or self.inbox)

    @property
    def files(self) -> set[Path]:
        """The files that are read to load it."""
        return {self.path, *(found.path for found in self.graphs if found.path)}

    def as_script(self, folder: Path) -> Target:
        """With its script in a file, since Dynamo and the repro need to read its source."""
        if self.script is None:
            return self
        target = replace(self, graphs=(), script=None)
        if self.path.is_file() and self.path.read_bytes().replace(b"\r\n", b"\n") == self.script.encode():
            return target
        (folder / "pasted.py").write_text(self.script, encoding="utf-8")
        return replace(target, path=folder / "pasted.py")


def read_target(spec: str, arguments: tuple[str, ...] = (), trust: bool = False) -> Target:
    redaction.learn(redaction.values_of({}, arguments[spec == COMMAND :]))
    if spec == COMMAND:
        return _command(
            shlex.join(arguments), arguments, [Path(word) for word in arguments[1:] if os.path.isfile(word)]
        )
    if "::" in spec and (tests := spec.partition("::")[0]).endswith(".py") and not Path(spec).exists():
        _document(tests)
        return _command(spec, (OWN_PYTHON, "-m", "pytest", spec, *arguments), [Path(tests)])
    if spec.startswith(MODULE):
        module, path = _find_module(spec.removeprefix(MODULE))
        fingerprint = hashlib.sha1(path.read_bytes() + repr((module, arguments)).encode()).hexdigest()
        return Target(path, module, None, arguments, Path.cwd(), fingerprint, module=module)
    if os.path.isdir(spec) and (parts := recordings.parts_of(Path(spec))):
        return _recording(spec, parts, trust)
    name, _, factory = spec.rpartition(":")
    if Path(spec).exists() or not (name and factory.isidentifier()):
        name, factory = spec, ""
    path, document = Path(name), _document(name)
    name = document.name
    digest = hashlib.sha1(document.source.encode(errors="replace") + repr((factory, arguments)).encode())
    for file in sorted({found.path or path for found in document.graphs} if not document.source else ()):
        digest.update(repr((file.name, file.stat().st_size, file.stat().st_mtime_ns)).encode())
    target = Target(path.absolute(), name, factory or None, arguments, Path.cwd(), digest.hexdigest())
    if document.is_generated and not (factory and document.mark is None):
        return _generated(target, document, trust)
    is_pasted = spec == STDIN or not path.is_file() or (not document.is_python and "```" in document.source)
    if is_pasted and document.script is None:
        raise CannotTest(f"{name} holds neither a graph nor a script that uses torch. Check that it is whole.")
    if is_pasted and not trust:
        raise CannotTest(f"{name} holds a script, which has to be run. Read it, and pass --trust if it is safe.")
    if not is_pasted:
        _check_syntax(name, path.read_bytes())
    source = document.script or ""
    return replace(target, script=source if is_pasted else None, repro=header_of(source, name))


def _command(name: str, words: tuple[str, ...], files: list[Path]) -> Target:
    if not words:
        raise CannotTest("no command follows --. Give one, as in: -- python train.py")
    scripts = [file for file in files if file.suffix in (".py", ".sh")]
    digest = hashlib.sha1(os.fsencode(repr(words)) + b"".join(file.read_bytes() for file in scripts))
    path = scripts[0].absolute() if scripts else Path.cwd() / "<command>"
    return Target(path, name, None, (), Path.cwd(), digest.hexdigest(), command=words)


def _recording(name: str, parts: list[Path], trust: bool) -> Target:
    fingerprint = hashlib.sha1(repr(list(map(recordings.manifest_of, parts))).encode()).hexdigest()
    if not trust:
        raise CannotTest(
            f"{name} is a recording, and testing it runs code of that program's. Pass --trust if it is safe."
        )
    return Target(Path(name).absolute(), name, None, (), Path.cwd(), fingerprint, recording=tuple(parts))


def _find_module(name: str) -> tuple[str, Path]:
    """Without importing its packages, which belongs in a worker."""
    parts, spec = name.split("."), None
    if all(part.isidentifier() for part in parts):
        spec = PathFinder.find_spec(parts[0], [str(Path.cwd())]) or importlib.util.find_spec(parts[0])
    for part in parts[1:]:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    if spec and spec.submodule_search_locations is not None:
        return _find_module(f"{name}.__main__")
    if not (spec and spec.origin and spec.origin.endswith(".py")):
        raise CannotTest(f"there is no module {name} with Python source, here or installed. Check the name.")
    return name, Path(spec.origin)


def _document(name: str) -> Document:
    if name == STDIN:
        data = sys.stdin.buffer.read(MAX_FILE_BYTES + 1) if sys.stdin else b""
        if len(data) > MAX_FILE_BYTES:
            raise documents.too_large("stdin")
        if data.startswith(documents.ZIP_MARK):
            return documents.read_piped_archive(data, "stdin")
        return documents.read_text(data, "stdin")
    path = Path(name)
    try:
        return documents.read_folder(path, name) if path.is_dir() else documents.read_file(path, name)
    except FileNotFoundError:
        raise CannotTest(f"{name} does not exist. Check the path; it is taken from {Path.cwd()}.") from None
    except OSError as error:
        raise CannotTest(f"{error.filename or name} cannot be read: {error.strerror}.") from None


def _generated(target: Target, document: Document, trust: bool) -> Target:
    target = replace(target, is_generated=True, script=document.script if trust else None)
    # The user's own script around a pasted graph does more than reading the graph would.
    is_own_script = target.script is not None and ("torch.compile(" in document.code or target.factory)
    if document.graphs and not (target.factory or is_own_script):
        return replace(target, graphs=tuple(document.graphs))
    if target.script is not None:
        return target
    if target.path.is_dir():
        raise CannotTest(f"the folder {target.name} holds no printed graph or generated repro. Name the file to test.")
    if target.factory:
        raise Unreadable(f"{target.name} was generated by PyTorch, so it is read and {target.factory}() is not called.")
    raise Unreadable(
        f"{target.name}, line {document.mark}: this is PyTorch's own output, but it holds no whole graph. It may be "
        "cut off or have lost its line breaks; a log needs TORCH_LOGS=graph_code or aot_graphs."
    )


def _check_syntax(name: str, source: bytes) -> None:
    if source[:2] in (b"\xff\xfe", b"\xfe\xff"):
        raise CannotTest(f"{name} is saved as UTF-16, which Python cannot run. Save it as UTF-8.")
    if b"\0" in source:
        raise CannotTest(f"{name} is neither Python nor a printed graph. Name a script, a model file or a graph.")
    try:
        compile_quietly(source, name)
    except SyntaxError as error:
        raise CannotTest(
            f"{name}, line {error.lineno}: {type(error).__name__}: {error.msg}. It holds no printed graph either. "
            "Fix it and run again."
        ) from None
    except (MemoryError, RecursionError):
        raise CannotTest(f"{name} nests too deeply for Python, and holds no printed graph. Simplify it.") from None
