"""Ask workers early what the checks will want to know. The checks themselves still decide one after the other."""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from reprokit.model.case import Case
from reprokit.model.outcome import Outcome
from reprokit.pool.client import Client

T = TypeVar("T")
Task = Callable[[], object]  # whose only effect is that its questions are answered


class Ahead:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._answers: dict[Hashable, Future[Any]] | None = None

    @contextlib.contextmanager
    def asking(self) -> Iterator[Callable[[Iterable[Task], int], None]]:
        """Yield a function that starts tasks, so many at once. What is unanswered at the end is not needed."""

        def start(tasks: Iterable[Task], width: int) -> None:
            stack.callback((threads := ThreadPoolExecutor(width)).shutdown, cancel_futures=True)
            for task in tasks:
                threads.submit(task)  # what it raises is raised again for whoever asks its question

        usual, self._client, self._answers = self._client, copy.copy(self._client), {}
        self._client.stop, stack = threading.Event(), contextlib.ExitStack()
        try:
            yield start
        finally:
            self._client.stop.set()
            stack.close()
            self._client, self._answers = usual, None

    def run(self, case: Case, stage: str, eager: Outcome | None = None) -> Outcome:
        def is_plain(outcome: Outcome) -> bool:
            return all(divergence.is_about_strides for divergence in outcome.divergences)

        return self.answer((case.digest, stage), lambda client: client.run(case, stage, eager), is_plain)

    def answer(self, key: Hashable, question: Callable[[Client], T], is_plain: Callable[[T], bool]) -> T:
        """While asking ahead, each question is put once, by whoever comes first."""
        own: Future[T] = Future()
        answer = own if self._answers is None else self._answers.setdefault(key, own)
        if answer is own:
            try:
                own.set_result(self._client.routinely(question, is_plain))
            except BaseException as error:
                own.set_exception(error)
        return answer.result()
