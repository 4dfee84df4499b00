"""Compare what a call really returned in the user's program with eager on the state before that call."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from reprokit import compat
from reprokit.model.errors import Unsupported
from reprokit.model.observation import Observation, same_state
from reprokit.protocol.jobs import Running
from reprokit.protocol.replay_jobs import OTHER_RANDOM_NUMBERS, Compared, CompareWithEager, RealResult
from reprokit.protocol.store import Store
from reprokit.recorder.values import exceptions
from reprokit.recorder.values.observe import restore_rng
from reprokit.recorder.values.snapshot import thaw
from reprokit.recorder.values.subclasses import with_values
from reprokit.worker import channel, peers
from reprokit.worker.numerics.compare import Comparison
from reprokit.worker.numerics.repeatability import keep_what_repeats
from reprokit.worker.numerics.reruns import measure_noise
from reprokit.worker.numerics.rounding import Tolerance, count_non_finite
from reprokit.worker.program import Program, RunFailed
from reprokit.worker.stages import differs_on_purpose, is_bookkeeping, retire_if_tainted


class _AsItWasCalled(Program):
    """Runs each call with the generators and the cotangents that it really had."""

    results: tuple[RealResult, ...]

    def make_args(self, make: Callable[..., Any], call: int = 0) -> Any:
        args = make(call) if self.runnable.varies else make()
        restore_rng(self.results[self._call].seen.rng_before)
        return args

    def run(self, fn: Callable[..., Any], call: int) -> None:
        self._call = call
        returned: list[Any] = []

        def keeping(*args: Any) -> Any:
            returned.append(fn(*args))
            return returned[0]

        super().run(keeping, call)
        pairs = [(returned[0][at], cotangent) for at, cotangent in self.results[call].cotangents.items()]
        if pairs := [
            (out, with_values(out, thaw(cotangent, self.store))) for out, cotangent in pairs if out.requires_grad
        ]:
            with peers.talking(self.conversation):
                torch.autograd.backward(*map(list, zip(*pairs, strict=True)))


@CompareWithEager.handler
def compare_with_eager(request: CompareWithEager) -> list[Compared]:
    job, modes = request.run, compat.modes.mode_state()
    program = _AsItWasCalled(job)
    program.results = request.results
    program.namespace["make_args"] = partial(program.make_args, program.namespace["make_args"])
    answers = []
    for call in range(len(request.results)):
        channel.emit(Running(call, "forward"))
        try:
            answers.append(_compare(request, program, call))
        except RunFailed as failure:
            answers.append(Compared(doubt=f"it fails when replayed in eager ({exceptions.as_reason(failure.error)})"))
        except Unsupported as error:
            answers.append(Compared(doubt=str(error)))
    retire_if_tainted(job, modes)
    return answers


def _compare(request: CompareWithEager, program: Program, call: int) -> Compared:
    job, expected = request.run, program.observe(program.model(), call)
    conversation, real = program.conversation, request.results[call].seen
    if conversation.unanswered:
        return Compared(doubt=f"eager's {conversation.unanswered[0].kind} has no counterpart in the compiled call")
    for at, (_, in_backward) in conversation.sent.items():
        path = peers.path_of(conversation.exchanges, at)
        (real.gradients if in_backward else real.outputs)[path] = conversation.exchanges[at].sent
    poisoned = any(map(count_non_finite, expected.inputs.values())) and any(
        map(count_non_finite, expected.outputs.values())
    )
    makes_nan = _has_nan(expected.outputs) and not _has_nan(expected.inputs)
    excused: list[str] = []
    measure = partial(measure_noise, program, call, alone=job.alone)
    comparison = Comparison(
        job.stage, Tolerance(job.rtol, job.atol), measure, lambda path, gross: excused.extend([path] if gross else [])
    )
    actual = _thawed(real, expected, job.store)
    if job.runnable.is_source and keep_what_repeats(expected, program, call):
        expected.aliases = {}
    random = expected.uses_rng
    same_draws = not random or (bool(actual.rng_before) and same_state(expected.rng_after, actual.rng_after))
    found = comparison.divergences(expected, actual, numeric=same_draws)
    if any(map(is_bookkeeping, found)) and differs_on_purpose(job, program, call):
        found = [divergence for divergence in found if not is_bookkeeping(divergence)]
    hooks = tuple(fact for fact in expected.facts.items() if re.fullmatch(r"len\(.*\._backward_\w*hooks\)", fact[0]))
    # Two generators can move equally far and still give other numbers.
    if random and (not same_draws or any(divergence.severity for divergence in found)):
        return Compared(tuple(d for d in found if not d.severity), OTHER_RANDOM_NUMBERS, backward_hooks=hooks)
    return Compared(
        tuple(found), None, next(iter(excused), None), poisoned, hooks, tuple(conversation.turns), makes_nan
    )


def _has_nan(tensors: dict[str, Any]) -> bool:
    return any(count_non_finite(tensor) and bool((tensor != tensor).any()) for tensor in tensors.values())


def _thawed(seen: Observation, expected: Observation, store: Store) -> Observation:
    """Load the recorded tensors, each onto the device of its counterpart."""

    def loaded(tensors: dict[str, Any], counterparts: dict[str, Any]) -> dict[str, Any]:
        wanted = {path: other for path, other in counterparts.items() if path in tensors and other is not None}
        wanted = {path: other for path, other in wanted.items() if not path.endswith(".tangent")}  # of other tangents
        return {path: thaw(tensors[path], store).to(other.device) for path, other in wanted.items()}

    return replace(
        seen,
        outputs=loaded(seen.outputs, expected.outputs),
        inputs=loaded(seen.inputs, expected.inputs),
        gradients=loaded(seen.gradients, expected.gradients),
    )
