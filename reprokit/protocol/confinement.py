"""Have the kernel keep code that runs a second time from changing anything of the user's.

Landlock refuses writes outside a few folders. A seccomp filter covers what Landlock leaves open: the modes, owners and
times of files, and the network on older kernels. Neither needs a privilege, and both pass to every child for good.
"""

from __future__ import annotations

import ctypes
import errno
import functools
import glob
import os
import platform
import re
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_REFUSAL = re.compile(
    r"Permission denied|Operation not permitted|Invalid cross-device link"
    r"|readonly database|unable to open database file|File .* cannot be opened"  # SQLite and torch give no errno
)

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_WRITE_FILE, _CHANGE_ENTRIES, _TRUNCATE, _CONNECT_UNIX = 1 << 1, 0x1FF0, 1 << 14, 1 << 16
_FILE_RIGHTS = {1: _WRITE_FILE | _CHANGE_ENTRIES, 2: 1 << 13, 3: _TRUNCATE, 9: _CONNECT_UNIX}  # by Landlock's version
_CONNECT_TCP, _PORTS_SINCE = 1 << 1, 4
_SIGNALS_AND_ABSTRACT_SOCKETS, _SCOPES_SINCE = 0b11, 6
# CUDA names its threads through /proc.
_DEVICES = "null zero full random urandom ptmx pts nvidia* dri kfd dxg infiniband"
_RENDEZVOUS_PORTS = (29400, 29500)  # torchrun's defaults


@dataclass(frozen=True)
class _SystemCalls:
    architecture: int
    socket: int
    truncate: int
    utimensat: int
    metadata: tuple[int, ...]  # chmod, chown, utime, setxattr and removexattr, in their forms that take a path


_SYSTEM_CALLS = {
    "x86_64": _SystemCalls(0xC000003E, 41, 76, 280, (90, 92, 94, 132, 188, 189, 197, 198, 235, 260, 261, 268)),
    "aarch64": _SystemCalls(0xC00000B7, 198, 45, 88, (5, 6, 14, 15, 53, 54)),
}
_NEWER_METADATA_CALLS = (452, 463, 466)  # the same on every architecture


@dataclass(frozen=True)
class Confinement:
    writable: tuple[str, ...]  # folders
    has_ranks: bool = False  # which must be able to connect to each other

    def apply(self) -> None:
        """Confine this thread and all that it starts."""
        _call("prctl", 38, 1, 0, 0, 0)  # PR_SET_NO_NEW_PRIVS
        self._restrict_with_landlock()
        program = b"".join(self._filter(_SYSTEM_CALLS[platform.machine()]))
        held = ctypes.create_string_buffer(program)
        _call("prctl", 22, 2, struct.pack("HP", len(program) // 8, ctypes.addressof(held)))  # PR_SET_SECCOMP

    def _restrict_with_landlock(self) -> None:
        version = landlock_version()
        rights = sum(right for since, right in _FILE_RIGHTS.items() if since <= version)
        ports = _CONNECT_TCP if version >= _PORTS_SINCE else 0
        handled = struct.pack("QQQ", rights, ports, _SIGNALS_AND_ABSTRACT_SOCKETS if version >= _SCOPES_SINCE else 0)
        rules = _call("syscall", _CREATE_RULESET, handled, len(handled), 0)
        devices = ["/proc", *(path for name in _DEVICES.split() for path in glob.glob(f"/dev/{name}"))]
        allowed = dict.fromkeys(devices, _WRITE_FILE | _TRUNCATE) | dict.fromkeys(self.writable, rights)
        for path, access in allowed.items():
            with suppress(FileNotFoundError, PermissionError):
                place = os.open(path, os.O_PATH)
                _call("syscall", _ADD_RULE, rules, 1, struct.pack("=Qi", access & rights, place), 0)
                os.close(place)
        for port in _ports_of_ranks() if self.has_ranks and ports else ():
            _call("syscall", _ADD_RULE, rules, 2, struct.pack("QQ", _CONNECT_TCP, port), 0)
        _call("syscall", _RESTRICT_SELF, rules, 0)
        os.close(rules)

    def _filter(self, calls: _SystemCalls) -> Iterator[bytes]:
        """Yield the instructions of a BPF program."""

        def load(offset: int) -> bytes:
            return struct.pack("HBBI", 0x20, 0, 0, offset)

        def when(value: int, *steps: bytes) -> list[bytes]:
            return [struct.pack("HBBI", 0x15, 0, len(steps), value), *steps]

        def answer(code: int) -> bytes:
            return struct.pack("HBBI", 0x06, 0, 0, 0x50000 | code)

        def when_null(argument: int, action: bytes) -> list[bytes]:
            return [load(16 + 8 * argument), *when(0, load(20 + 8 * argument), *when(0, action))]

        # A filter cannot read a path, and compilers set the mode of what they build. So these do nothing, and succeed.
        allow, pretend, refuse = struct.pack("HBBI", 0x06, 0, 0, 0x7FFF0000), answer(0), answer(errno.EACCES)
        checks = [step for call in (*calls.metadata, *_NEWER_METADATA_CALLS) for step in when(call, pretend)]
        # Without a path it is futimens. Without times it is `touch`, which then makes the file.
        checks += when(calls.utimensat, *when_null(1, allow), *when_null(2, answer(errno.ENOENT)), pretend)
        if landlock_version() < 3:
            checks += when(calls.truncate, refuse)
        if not self.has_ranks:
            checks += when(calls.socket, load(16), *when(socket.AF_INET, refuse), *when(socket.AF_INET6, refuse))
        yield from (load(4), *when(calls.architecture, load(0), *checks, allow), refuse)


@functools.cache
def landlock_version() -> int:
    """Return 0 where the kernel cannot confine a process."""
    if sys.platform != "linux" or platform.machine() not in _SYSTEM_CALLS:
        return 0
    try:
        return _call("syscall", _CREATE_RULESET, 0, 0, 1)
    except OSError:
        return 0


def is_available(has_ranks: bool = False) -> bool:
    return landlock_version() >= (_PORTS_SINCE if has_ranks else 1)


def is_refusal(message: str) -> bool:
    """Tell whether an error is how Python or a library reports what the kernel has refused."""
    return bool(_REFUSAL.search(message))


def _ports_of_ranks() -> list[int]:
    """Return the ports that the kernel hands out, on which services seldom listen, and those where ranks meet."""
    low, high = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    chosen = os.environ.get("MASTER_PORT", "")
    return [*range(low, high + 1), *_RENDEZVOUS_PORTS, *([int(chosen) % 2**16] if chosen.isdecimal() else [])]


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _call(function: str, *arguments: int | bytes) -> int:
    result = getattr(_libc(), function)(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"a process cannot be confined: {os.strerror(ctypes.get_errno())}")
    return int(result)
