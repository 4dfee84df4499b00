"""A long script is paused between calls, so that what it has done can be tested and cleared away."""

from __future__ import annotations

import os
import time

import torch

from reprokit.core.environment import LARGE_MODEL, available_memory, case_env, own_memory
from reprokit.core.events import EnvChanged, GpusChosen, Paused
from reprokit.read.script_job import ScriptJob
from reprokit.worker import channel

_WINDOW_SECONDS, _WINDOW_CALLS, _WINDOW_BYTES = 20, 200, 2**31
_ROOM = 4  # times a run's memory: for two more runs of the script, and for testing its graphs


class Pauses:
    def __init__(self, job: ScriptJob) -> None:
        self.job = job
        self.largest_call = 0  # bytes of host memory in its model and arguments
        self._until = job.until
        self._first, self._started = job.skip, 0.0
        self._visible_gpus = os.environ.get("CUDA_VISIBLE_DEVICES")

    def before_call(self, number: int) -> None:
        if self.job.target.live:
            return
        if number == 0:
            self._report_environment()
        if number > self._first and self._is_due(number):
            channel.answer(Paused(self._is_heavy()))
            self._until, self._first = channel.receive(), number
        if number == self._first:
            self._started = time.monotonic()

    def _report_environment(self) -> None:
        if (env := case_env()) != self.job.env:
            channel.answer(EnvChanged(env))  # torch has read the old values, so the script must start again
            channel.receive()
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) != self._visible_gpus and visible:
            channel.emit(GpusChosen(visible))

    def _is_due(self, number: int) -> bool:
        if number == self.job.options.max_calls:
            return True
        if self._until is not None:
            return number >= self._until
        return (
            time.monotonic() - self._started > _WINDOW_SECONDS
            or number - self._first >= _WINDOW_CALLS
            or sum(path.stat().st_size for path in self.job.store.folder.glob("[!.]*")) > _WINDOW_BYTES
        )

    def _is_heavy(self) -> bool:
        try:
            if torch.cuda.is_initialized() and torch.cuda.mem_get_info()[0] < _ROOM * torch.cuda.memory_reserved():
                return True
        except RuntimeError:  # as after a device-side assert, which the script swallowed
            return False
        return self.largest_call > LARGE_MODEL or available_memory() < _ROOM * own_memory(os.getpid())
