"""The file that the user named, checked before any worker starts."""

from __future__ import annotations

import hashlib
import re
import warnings
from dataclasses import dataclass
from pathlib import Path

from reprokit.errors import CannotTest
from reprokit.render import REPRO_FORMAT, REPRO_MARK


@dataclass(frozen=True)
class Target:
    path: Path  # absolute
    name: str  # as the user wrote it
    factory: str | None
    arguments: tuple[str, ...]
    cwd: Path
    fingerprint: str
    is_repro: bool  # written by reprokit
    attempts: int | None  # how often a repro of a flaky failure tries


def read_target(spec: str, arguments: tuple[str, ...] = ()) -> Target:
    name, _, factory = spec.rpartition(":")
    if Path(spec).exists() or not (name and factory.isidentifier()):
        name, factory = spec, ""
    path = Path(name)
    if path.is_dir():
        raise CannotTest(f"{name} is a folder. Name the Python file to test.")
    try:
        source = path.read_bytes()
    except FileNotFoundError:
        raise CannotTest(f"{name} does not exist. Check the path; it is taken from {Path.cwd()}.") from None
    except OSError as error:
        raise CannotTest(f"{name} cannot be read: {error.strerror}.") from None
    _check_syntax(name, source)
    mark = re.search(rb"(?m)^\W{0,3}" + re.escape(REPRO_MARK[2:].encode()) + rb"(\d+)", source)
    if mark and int(mark[1]) > REPRO_FORMAT:
        raise CannotTest(f"{name} was written by a newer reprokit (repro format {int(mark[1])}). Upgrade reprokit.")
    attempts = re.search(rb"the last of (\d+) attempts", source) if mark else None
    fingerprint = hashlib.sha1(source + repr((factory, arguments)).encode()).hexdigest()
    return Target(
        path.absolute(),
        name,
        factory or None,
        arguments,
        Path.cwd(),
        fingerprint,
        bool(mark),
        attempts and int(attempts[1]),
    )


def _check_syntax(name: str, source: bytes) -> None:
    if source[:2] in (b"\xff\xfe", b"\xfe\xff"):
        raise CannotTest(f"{name} is saved as UTF-16, which Python cannot run. Save it as UTF-8.")
    if b"\0" in source:
        raise CannotTest(f"{name} is not a Python source file. Name a script or a model file.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            compile(source, name, "exec", dont_inherit=True)
    except SyntaxError as error:
        raise CannotTest(
            f"{name}, line {error.lineno}: {type(error).__name__}: {error.msg}. Fix it and run again."
        ) from None
