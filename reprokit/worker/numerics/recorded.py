"""Compare what a call really returned in the user's program with eager on the state before that call."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from reprokit.model.errors import Unsupported
from reprokit.model.margins import Margin
from reprokit.model.observation import Observation, same_state
from reprokit.model.outcome import Divergence, Kind
from reprokit.model.reasons import Omission, Reason
from reprokit.protocol.jobs import Running
from reprokit.protocol.replay_jobs import Compared, CompareWithEager, RealResult
from reprokit.protocol.store import Store
from reprokit.recorder.results import ResultWatch
from reprokit.recorder.values import exceptions
from reprokit.recorder.values.observe import restore_rng, tensors_in
from reprokit.recorder.values.snapshot import thaw
from reprokit.recorder.values.subclasses import with_values
from reprokit.recorder.values.transfers import moved
from reprokit.worker import channel, peers
from reprokit.worker.numerics.compare import Comparison
from reprokit.worker.numerics.explained import Explained
from reprokit.worker.numerics.repeatability import keep_what_repeats
from reprokit.worker.numerics.reruns import measure_noise
from reprokit.worker.numerics.rounding import Tolerance, count_non_finite
from reprokit.worker.program import Program, RunFailed
from reprokit.worker.stages import differs_on_purpose, is_bookkeeping


class _AsItWasCalled(Program):
    """Runs each call with the generators and the cotangents that it really had."""

    results: tuple[RealResult, ...]
    explained: Explained
    needs_all_setup = False  # eager seldom does. Without it, results can agree, but a difference proves nothing.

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
def compare_with_eager(request: CompareWithEager) -> bool:
    job = request.run
    program = _AsItWasCalled(job)
    program.results, program.explained = request.results, Explained()
    program.namespace["make_args"] = partial(program.make_args, program.namespace["make_args"])
    for call in range(len(request.results)):
        channel.emit(Running(call, "forward"))
        try:
            answer = _compare(request, program, call)
        except RunFailed as failure:
            answer = _unsupported(f"it fails when it is run again in eager ({exceptions.as_reason(failure.error)})")
        except Unsupported as error:
            answer = Compared(omission=Omission.of(error, Reason.CALL_UNSUPPORTED))
        if program.setup_problem and (answer.divergences or answer.omission):
            answer = _unsupported(program.setup_problem)
        channel.emit(replace(answer, call=call))
    return True


def _unsupported(why: str) -> Compared:
    return Compared(omission=Omission(Reason.CALL_UNSUPPORTED, why))


def _in_eager(program: Program, call: int) -> tuple[Observation, set[str]]:
    """Return what eager does, and the inputs that it writes."""
    watches: list[ResultWatch] = []

    def watched(args: Any) -> Any:
        if not watches:  # a recomputation comes here too
            watches.append(ResultWatch(list(args), ()))
        return args

    return program.observe(program.model(), call, convert=watched), watches[0].written()


def _compare(request: CompareWithEager, program: _AsItWasCalled, call: int) -> Compared:
    job, (expected, written) = request.run, _in_eager(program, call)
    conversation, real = program.conversation, request.results[call].seen
    if conversation.unanswered:
        return _unsupported(f"eager's {conversation.unanswered[0].kind} has no counterpart in the compiled call")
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
        job.stage, Tolerance(job.rtol, job.atol), measure, lambda text, gross: excused.extend([text] if gross else [])
    )
    explained = None if comparison.tolerance.given else program.explained
    slack = Margin.OF_A_WHOLE_CALL if job.runnable.is_source and not expected.uses_rng else 0
    comparison = replace(comparison, slack=slack, explained=explained, has_real_cotangents=True)
    actual = thawed(real, expected, job.store)
    has_gradients = bool(actual.gradients)
    # A large input that the real call left as it was is not recorded again.
    if real.written is not None and (unwritten := written - real.written - real.inputs.keys()):
        before = tensors_in("args", list(program.namespace["make_args"](call)))
        actual.inputs.update({path: before[path].detach() for path in unwritten if f"{path}.shape" in real.input_form})
    is_plain = job.runnable.is_source and comparison.agree_plainly(expected, actual)
    if job.runnable.is_source and not is_plain and keep_what_repeats(expected, program, call):
        expected.aliases = {}
    random = expected.uses_rng or (expected.uses_numpy_rng and actual.uses_rng)
    same_draws = not random or (bool(actual.rng_before) and same_state(expected.rng_after, actual.rng_after))
    found = [] if is_plain else comparison.divergences(expected, actual, numeric=same_draws)
    if any(map(is_bookkeeping, found)) and differs_on_purpose(job, program, call):
        found = [divergence for divergence in found if not is_bookkeeping(divergence)]
    hooks = tuple(fact for fact in expected.facts.items() if re.fullmatch(r"len\(.*\._backward_\w*hooks\)", fact[0]))
    # Two generators can move equally far and still give other numbers.
    if random and (not same_draws or any(divergence.severity for divergence in found)):
        others = tuple(divergence for divergence in found if not (divergence.severity or divergence.gist == "shape"))
        return Compared(others, Omission(Reason.RANDOM_NUMBERS), backward_hooks=hooks)
    is_wrong = not all(divergence.is_about_strides for divergence in found)
    if is_wrong and not job.runnable.is_source and _eager_varies(program, call, expected, found):
        return Compared(omission=Omission(Reason.EAGER_VARIES))
    others_wrote = bool((real.written or frozenset()) - written) or any(d.kind is Kind.MUTATION for d in found)
    return Compared(
        tuple(found),
        is_contended=is_wrong and real.is_contended and others_wrote,
        has_gradients=has_gradients,
        excused=next(iter(excused), None),
        has_non_finite_inputs=poisoned,
        backward_hooks=hooks,
        turns=tuple(conversation.turns),
        makes_nan=makes_nan,
    )


def _eager_varies(program: Program, call: int, expected: Observation, found: list[Divergence]) -> bool:
    """Tell whether a second eager run differs from the first wherever the real call does."""
    is_numeric = all(divergence.severity or divergence.is_about_strides for divergence in found)
    if not (is_numeric and keep_what_repeats(expected, program, call)):
        return False
    left = [path for tensors in expected.tensors_by_kind().values() for path in tensors]
    return not any(each.message.startswith((f"{path}:", f"{path} after")) for each in found for path in left)


def _has_nan(tensors: dict[str, Any]) -> bool:
    return any(count_non_finite(tensor) and bool((tensor != tensor).any()) for tensor in tensors.values())


def thawed(seen: Observation, expected: Observation, store: Store) -> Observation:
    """Load the recorded tensors, each onto the device of its counterpart."""

    def loaded(tensors: dict[str, Any], counterparts: dict[str, Any]) -> dict[str, Any]:
        wanted = {path: other for path, other in counterparts.items() if path in tensors and other is not None}
        wanted = {path: other for path, other in wanted.items() if not path.endswith(".tangent")}  # of other tangents
        return {path: moved(thaw(tensors[path], store), other.device) for path, other in wanted.items()}

    return replace(
        seen,
        outputs=loaded(seen.outputs, expected.outputs),
        inputs=loaded(seen.inputs, expected.inputs),
        gradients=loaded(seen.gradients, expected.gradients),
    )
