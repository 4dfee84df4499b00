"""Ask workers early what the checks will want to know. The checks themselves still decide one after the other."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

from reprokit.pool.client import Client

T = TypeVar("T")


class Ahead:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._threads: ThreadPoolExecutor | None = None
        self._answers: dict[Hashable, Future[Any]] = {}
        self._stop = threading.Event()

    @contextlib.contextmanager
    def asking(self, width: int) -> Iterator[None]:
        """Let so many tasks run at once in here. What is still unanswered at the end was not needed, and is stopped."""
        self._threads, self._stop = ThreadPoolExecutor(width), threading.Event()
        try:
            yield
        finally:
            self._stop.set()
            self._threads.shutdown(cancel_futures=True)
            self._threads = None
            self._answers.clear()

    def start(self, task: Callable[[], object]) -> None:
        """Run a task whose only effect is on `answer`. What it raises is raised again for whoever asks."""
        assert self._threads
        self._threads.submit(task)

    def answer(self, key: Hashable, question: Callable[[Client], T]) -> T:
        """While asking ahead, each question is put once, by whoever comes first."""
        if self._threads is None:
            return question(self._client)
        own: Future[T] = Future()
        if (answer := self._answers.setdefault(key, own)) is own:
            try:
                own.set_result(question(replace(self._client, stop=self._stop)))
            except BaseException as error:
                own.set_exception(error)
        return answer.result()
