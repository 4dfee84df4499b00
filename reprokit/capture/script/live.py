"""A model and its arguments in the caller's own process, run in place of a script."""

from __future__ import annotations

import contextlib
import copy
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from reprokit.capture.global_state import GlobalState
from reprokit.capture.script.interceptor import Interceptor
from reprokit.capture.script.runner import attempt, with_gradients
from reprokit.capture.source.project import Project
from reprokit.core.case import Statement
from reprokit.core.errors import CannotTest
from reprokit.core.events import Ended
from reprokit.core.jobs import DescribeDefaults
from reprokit.read.script_job import ScriptJob
from reprokit.worker import channel, compat
from reprokit.worker.observe import tensors_in


class _BeyondDefaults(GlobalState):
    """The state in which this process differs from a new one."""

    def __init__(self, defaults: frozenset[Statement]) -> None:
        super().__init__(baseline=False)
        self._defaults = defaults

    def changes(self, spell: Callable[[Any], str], note: Callable[[str], None]) -> list[Statement]:
        return [statement for statement in super().changes(spell, note) if statement not in self._defaults]


@dataclass
class LiveCall:
    model: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    compile_options: dict[str, Any] = field(default_factory=dict)
    predicate: Callable[..., Any] | None = None
    _fresh: Any = None

    def __post_init__(self) -> None:
        """A model that is compiled already is tested with its own settings, where the caller gives none."""
        if compat.dynamo.uncompiled(self.model) is not self.model or compat.modules.compiled_in_place(self.model):
            inherited = compat.dynamo.settings_of_compiled(self.model)
            if inherited is None:
                raise CannotTest("the model is compiled with settings that cannot be read. Pass it uncompiled.")
            self.compile_options = {**inherited, **self.compile_options}

    def run(self, job: ScriptJob, ask: Callable[[DescribeDefaults], Any], listener: Callable[[Any], None]) -> Ended:
        compat.config.import_compiler()
        self._fresh = self._fresh or ask(DescribeDefaults())
        defaults, installed_path = self._fresh
        interceptor = Interceptor(job, Project(installed_path), _BeyondDefaults(defaults))
        model, args, kwargs = self._copies()
        with _left_as_it_was(job.options.seed), channel.heard_by(listener), interceptor.installed():

            def call() -> None:
                compiled = torch.compile(model, **self.compile_options)
                (with_gradients(model, compiled) if job.options.backward else compiled)(*args, **kwargs)

            return attempt(job.target, call)

    def _copies(self) -> tuple[Any, Any, Any]:
        """Every run starts from the same state, and the caller's objects keep theirs."""
        everything = (compat.dynamo.uncompiled(self.model), self.args, self.kwargs)
        # Autograd's intermediates refuse to be copied, and a copy would not have their history.
        tensors = tensors_in("", everything).values()
        memo = {id(t): copy.deepcopy(t.detach()).requires_grad_().clone() for t in tensors if not t.is_leaf}
        try:
            return copy.deepcopy(everything, memo)
        except Exception as error:
            raise CannotTest(f"the model and its arguments cannot be copied ({error}). Test it as a script.") from None


@contextlib.contextmanager
def _left_as_it_was(seed: int) -> Iterator[None]:
    """Dynamo would skip code that it has compiled too often, and remember the sizes that it sees here."""
    python_state = random.getstate()
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    torch.compiler.reset()
    try:
        with torch.random.fork_rng(devices=devices), compat.config.errors_surfaced():
            random.seed(seed)
            torch.default_generator.manual_seed(seed)
            if devices:
                torch.cuda.manual_seed_all(seed)
            yield
    finally:
        random.setstate(python_state)
        torch.compiler.reset()
