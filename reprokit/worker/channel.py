"""A worker's end of its connection to the supervisor."""

from __future__ import annotations

import threading
from multiprocessing.connection import Connection
from typing import Any

_connection: Connection
_sending = threading.Lock()  # autograd calls hooks from threads of its own
_retiring = False


def attach(connection: Connection) -> None:
    global _connection, _retiring
    _connection, _retiring = connection, False


def receive() -> Any:
    return _connection.recv()


def emit(event: Any) -> None:
    _send("event", event)


def answer(value: Any) -> None:
    _send("result", value)


def fail(error: BaseException) -> None:
    retire()  # the job ended before it could check what it leaves behind
    _send("raise", error)


def retire() -> None:
    """Ask not to be given another job."""
    global _retiring
    _retiring = True


def _send(tag: str, payload: Any) -> None:
    with _sending:
        _connection.send((tag, payload, _retiring))
