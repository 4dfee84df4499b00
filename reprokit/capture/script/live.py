"""Observe a call of a live model in the caller's own process, in place of a program."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from reprokit import compat
from reprokit.capture.patches import assume_tables
from reprokit.capture.script.callers_state import left_as_it_was
from reprokit.capture.script.describer import ProgramDescriber
from reprokit.capture.script.model_files import with_gradients
from reprokit.model.errors import CannotTest
from reprokit.model.outcome import EAGER
from reprokit.model.torch_tables import Signatures
from reprokit.protocol import events
from reprokit.protocol.inbox import Plan
from reprokit.recorder.pickling import PickledCall
from reprokit.recorder.recorder import Recorder
from reprokit.recorder.values import exceptions
from reprokit.recorder.values.observe import tensors_in


@dataclass
class LiveCall:
    model: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    compile_options: dict[str, Any] = field(default_factory=dict)
    predicate: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        """Take the settings of a model that is compiled already, where the caller gives none."""
        if compat.dynamo.uncompiled(self.model) is not self.model or compat.modules.compiled_in_place(self.model):
            inherited = compat.dynamo.settings_of_compiled(self.model)
            if inherited is None:
                raise CannotTest("the model is compiled with settings that cannot be read. Pass it uncompiled.")
            self.compile_options = {**inherited, **self.compile_options}

    def run(self, plan: Plan, inbox: Path, installed_path: list[str], clean_tables: Signatures) -> int:
        """Make the call on copies, report it to the inbox, and return the exit status that a script would have."""
        compat.config.import_compiler()
        assume_tables(clean_tables)
        recorder = Recorder(plan, inbox, ProgramDescriber(plan, installed_path, self.predicate))
        model, args, kwargs = self._copies()
        with left_as_it_was(plan.setup.options.seed, self._shared_tensors(recorder)), recorder.install():
            try:
                compiled = torch.compile(model, **self.compile_options)
                (with_gradients(model, compiled) if plan.setup.options.backward else compiled)(*args, **kwargs)
            except Exception as error:
                recorder.outbox.post(events.ScriptFailed(exceptions.describe(error, EAGER), "the call"))
                return 1
        return 0

    def _shared_tensors(self, recorder: Recorder) -> list[torch.Tensor]:
        """Return the tensors that the call reaches through closures and globals, which are not copied."""
        model = compat.dynamo.uncompiled(self.model)
        copied = set(map(id, tensors_in("", [model, self.args, self.kwargs]).values()))
        with contextlib.suppress(Exception):  # the report says that the call has no snapshot
            reached = PickledCall(recorder.describer, model, self.args, self.kwargs, None).tensors
            return [tensor for tensor in reached if id(tensor) not in copied]
        return []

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
