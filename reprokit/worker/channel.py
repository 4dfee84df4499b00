"""A worker's end of its connection to the supervisor."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NoReturn

_connection: Connection
_sending = threading.Lock()  # autograd calls hooks from threads of its own
_retiring = False
_listener: Callable[[Any], None] | None = None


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
    _send("raise", error)


def retire() -> None:
    """Query not to be given another job."""
    global _retiring
    _retiring = True


def give_up(error: BaseException) -> NoReturn:
    """End the job from inside the user's script, which might swallow an exception."""
    if _listener:
        raise error
    fail(error)
    os._exit(0)


@contextlib.contextmanager
def heard_by(listener: Callable[[Any], None]) -> Iterator[None]:
    """For a job that runs in the supervisor's own process."""
    global _listener
    _listener = listener
    try:
        yield
    finally:
        _listener = None


def _send(tag: str, payload: Any) -> None:
    with _sending:
        if _listener:
            _listener(payload)
        else:
            _connection.send((tag, payload, _retiring))
