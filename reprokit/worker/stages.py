"""How eager and the compiling stages run a case. These functions run in workers."""

from __future__ import annotations

import contextlib
import gc
import os
import re
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from reprokit import compat
from reprokit.compat.generated import Buffers
from reprokit.model.blame import Inspection
from reprokit.model.collectives import Collective
from reprokit.model.errors import Unsupported
from reprokit.model.margins import Margin
from reprokit.model.observation import Observation, same_state
from reprokit.model.outcome import (
    DYNAMO,
    EAGER,
    EXPORT,
    FROZEN,
    NUMERIC_KINDS,
    ON_PURPOSE,
    OTHER_NUMBERS,
    PYTHON_STATE,
    STUCK,
    Divergence,
    Kind,
    Outcome,
    Probe,
    uses_dynamo,
)
from reprokit.protocol.environment import available_cores
from reprokit.protocol.jobs import Inspecting, RunCompiled, RunEager, Running, StageRun, WarmUp
from reprokit.recorder.values.python_state import forget_the_order_of_keys
from reprokit.worker import channel
from reprokit.worker.numerics.compare import Comparison
from reprokit.worker.numerics.exact.inspection import inspect
from reprokit.worker.numerics.exact.recording import Recording
from reprokit.worker.numerics.repeatability import follows_the_seed, frozen_random_numbers, keep_what_repeats
from reprokit.worker.numerics.reruns import measure_noise
from reprokit.worker.numerics.rounding import Tolerance, count_non_finite
from reprokit.worker.program import Program, RunFailed
from reprokit.worker.taint import is_tainted

_DISTURBED = "the compiled call changes the state of the random number generator; eager draws no numbers"
_NOT_ADVANCED = "the compiled call does not advance the random number generator, so every call draws the same numbers"
_DRAW_AS_EAGER = (DYNAMO, "aot_eager", EXPORT)


class _PastTheFailure(BaseException):
    """Not an Exception, so that the compiler does not wrap or swallow it."""


@RunEager.handler
def run_eager(request: RunEager) -> Outcome:
    job = request.run
    program, start = Program(job), time.monotonic()
    uses_rng, backward_is_seen, non_finite = False, False, 0
    collectives: list[Collective] = []
    if on_gpu := job.runnable.cuda and torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    for call in range(job.runnable.calls):
        try:
            seen = program.observe(program.model(), call, partial(_announce, call))
            uses_rng |= seen.uses_rng
            backward_is_seen |= seen.backward_is_seen
            non_finite += sum(map(count_non_finite, (*seen.outputs.values(), *seen.gradients.values())))
            collectives = collectives or program.conversation.issued
            del seen
        except RunFailed as failure:
            return Outcome.diverged(program.describe(failure, EAGER, call), seconds=time.monotonic() - start)
    if is_tainted():
        raise Unsupported("it switches a global mode and does not switch it back")
    outcome = Outcome(EAGER, "ok", seconds=time.monotonic() - start, uses_rng=uses_rng, non_finite=non_finite)
    outcome = replace(outcome, gpu_bytes=torch.cuda.max_memory_allocated() if on_gpu else 0)
    return replace(outcome, backward_is_seen=backward_is_seen, collectives=tuple(collectives))


@RunCompiled.handler
def run_compiled(request: RunCompiled) -> Outcome:
    job = request.run
    if job.warm_first:
        warm_up("cuda")
    with job.change.perform() if job.change else contextlib.nullcontext():
        return _run_compiled(job)


def _run_compiled(job: StageRun) -> Outcome:
    program, start = Program(job), time.monotonic()
    # Worker processes for Triton take longer to start than a kernel takes to build; C++ builds only need threads.
    compat.config.set_compile_threads(1 if job.runnable.cuda else min(available_cores(), 8))
    # Lining up the random numbers changes what is compiled, so it serves for comparing numbers only.
    needs_aligning = job.eager.uses_rng and job.stage not in _DRAW_AS_EAGER and not job.eager.divergence
    outcome = Outcome(job.stage, "ok")
    if not needs_aligning or job.only_kind not in NUMERIC_KINDS:
        outcome = _Run(job, program, numeric=not needs_aligning).outcome()
    job = replace(job, code=())  # what follows is another compilation than the program's
    if (
        needs_aligning
        and all(d.is_about_strides for d in outcome.divergences)
        and job.only_kind in (None, *NUMERIC_KINDS)
    ):
        warnings = outcome.divergences
        with compat.randomness.as_in_eager():
            outcome = _Run(job, program, numeric=True).outcome()
        if found := [*(replace(d, aligned_rng=d.gist != FROZEN) for d in outcome.divergences), *warnings]:
            outcome = replace(Outcome.diverged(*found), inspection=outcome.inspection, graph_break=outcome.graph_break)
        # An error may be of that setting, which the user did not choose.
        if outcome.divergence and outcome.divergence.kind == Kind.ERROR:
            outcome = _Run(job, program, numeric=True).outcome()
    if job.only_kind == Kind.CRASH:
        gc.collect()  # a damaged heap shows when its blocks are freed
    return replace(outcome, seconds=time.monotonic() - start)


class _Run:
    """One compilation, and every call of the case through it."""

    def __init__(self, job: StageRun, program: Program, numeric: bool) -> None:
        self.job, self.program, self.numeric = job, program, numeric
        self.builds = 0
        self.sensitive = self.has_loaded = self.traces_a_set = False
        self.note: str | None = None
        self.recording: Recording | None = None
        if job.exact and numeric:
            on_tapping = partial(channel.emit, Inspecting.TAPS)
            self.recording = Recording(not job.without_kernels, job.free_gpu_bytes, on_tapping)
        self.inspections: list[Inspection] = []

    def outcome(self) -> Outcome:
        with contextlib.ExitStack() as stack:
            if self.recording:
                stack.enter_context(self.recording.watching())
            if self.job.code:
                stack.enter_context(compat.generated.in_place_of_lowering(dict(self.job.code), self._on_loaded))
            if self.job.precedes_aot_autograd:
                stack.enter_context(compat.watching.backend_calls(_as_eager_does))
            if self.job.without_kernels:
                stack.enter_context(compat.generated.without_kernels(self._on_code))
            stack.enter_context(compat.dynamo.on_each_set(partial(setattr, self, "traces_a_set", True)))
            before = compat.dynamo.graph_breaks()
            outcome = self._outcome()
        graph_break = next((why.strip().partition("\n")[0] for why in compat.dynamo.graph_breaks() - before), None)
        outcome = replace(outcome, ran_programs_code=self.has_loaded, graph_break=graph_break)
        return replace(outcome, inspection=Inspection.total(self.inspections)) if self.recording else outcome

    def _on_loaded(self, compiled: Any, graph: Any, buffers: Buffers) -> None:
        self.has_loaded = True
        self._on_code(compiled, graph, buffers)

    def _on_code(self, compiled: Any, graph: Any, buffers: Buffers) -> None:
        if self.recording:
            self.recording.on_code(compiled, graph, buffers)

    def _outcome(self) -> Outcome:
        compat.config.reset_compiler(self.job.runnable.graph_caches)
        compiled = eval(self.job.compile_call, self.program.namespace)
        warnings: list[Divergence] = []
        try:
            with compat.inductor.before_each_kernel_build(self._count_build):
                for call in range(self.job.runnable.calls):
                    found = [replace(divergence, call=call) for divergence in self._call(compiled, call)]
                    warnings = warnings or [divergence for divergence in found if divergence.is_about_strides]
                    if errors := [divergence for divergence in found if not divergence.is_about_strides]:
                        return Outcome.diverged(*errors, *warnings)
                    if self.job.eager.divergence and self.job.eager.divergence.call == call:
                        break
        except _PastTheFailure:
            pass
        outcome = Outcome.diverged(*warnings) if warnings else Outcome(self.job.stage, "ok", message=self.note)
        return replace(outcome, sensitive=self.sensitive)

    def _count_build(self) -> None:
        if self.builds == self.job.stop_at_build:
            raise _PastTheFailure
        self.builds += 1

    def _call(self, compiled: Callable[..., Any], call: int) -> list[Divergence]:
        stage, in_eager = self.job.stage, self.job.eager.divergence
        eager_raises = in_eager is not None and in_eager.call == call
        try:
            # Compiled first: where eager trips a device-side assert, nothing can run after it.
            with self.program.compiling_what_is_nested():
                recomputes = self.job.recomputes and stage == DYNAMO  # later stages save all in one autograd node
                actual = self.program.observe(compiled, call, partial(_announce, call), recomputes=recomputes)
        except RunFailed as failure:
            if eager_raises:
                self.note = "raises, as eager does"
                return []
            divergence = self.program.describe(failure, stage, call)
            return [replace(divergence, builds=self.builds) if _raised_in_codegen(failure.error) else divergence]
        finally:
            channel.emit(Running(call, None))
        if in_eager and eager_raises:
            message = f"eager raises {in_eager.message}; compiled, it returns"
            missing = replace(in_eager, stage=stage, kind=Kind.MISSING_ERROR, message=message)
            return [_on_purpose(missing) if self.job.runnable.is_source and self._returns_if_told(call) else missing]
        if self.recording:
            self.inspections.append(inspect(self.recording, self.program, call))
        is_large = any(each.parts and each.buffers and not each.suspects for each in self.inspections)
        if (self.job.exact and self.job.without_kernels) or (is_large and self.job.has_real_results):
            return []
        try:
            expected = self.program.observe(self.program.model(), call)
        except RunFailed as failure:
            raise Unsupported(f"in eager it fails only sometimes ({type(failure.error).__name__})") from None
        if self.traces_a_set:  # what is filled from one has no order that a program could count on
            forget_the_order_of_keys(expected)
            forget_the_order_of_keys(actual)
        draws = expected.uses_rng or expected.uses_numpy_rng
        other_numbers = draws and not same_state(expected.rng_after, actual.rng_after)
        # Numbers that were drawn while compiling, and are the same in every call, are no other random numbers.
        # Inductor's own random ops take their seed as an input, which eager ignores.
        takes_seeds = "prims.inductor_rand" in self.job.runnable.body
        other_numbers = other_numbers and (actual.uses_rng or takes_seeds or not self._repeats(compiled, call, actual))
        if self.numeric and other_numbers:
            self.note = OTHER_NUMBERS
        if self.job.only_kind == Kind.VALUES:  # which has precedence, and a model has as many gradients as weights
            expected.gradients = {}
        tolerance = Tolerance(self.job.rtol, self.job.atol)
        measure = partial(measure_noise, self.program, call, reseed=other_numbers, alone=self.job.alone)
        on_excused = partial(self._note_excused, other_numbers)
        comparison = Comparison(stage, tolerance, measure, on_excused, Margin.OF_A_LARGE_GRAPH if is_large else 0)
        is_plain = self.job.runnable.is_source and comparison.agree_plainly(expected, actual)
        if self.job.runnable.is_source and not is_plain:
            keep_what_repeats(expected, self.program, call)
        found = [] if is_plain else comparison.divergences(expected, actual, self.numeric)
        found = [each for each in found if not (other_numbers and each.gist == "shape")]  # which they may decide
        if found and self.job.runnable.is_source and differs_on_purpose(self.job, self.program, call):
            # Libraries often keep other books while they are compiled.
            return [_on_purpose(divergence) for divergence in found if not is_bookkeeping(divergence)]
        if all(divergence.is_about_strides for divergence in found):
            if actual.uses_rng and not draws:
                return [_generator_finding(stage, expected, actual, _DISTURBED, "rng"), *found]
            if expected.uses_rng and call == self.job.runnable.calls - 1 and uses_dynamo(stage) and not takes_seeds:
                is_stuck = not actual.uses_rng and follows_the_seed(self.program, compiled, call)
                stuck = [_generator_finding(stage, expected, actual, _NOT_ADVANCED, STUCK)] if is_stuck else []
                return [*(stuck or frozen_random_numbers(self.program, compiled, call, stage)), *found]
        return found

    def _returns_if_told(self, call: int) -> bool:
        """Tell whether eager returns too once the code is told that it is being compiled."""
        with contextlib.suppress(RunFailed), compat.dynamo.seeming_to_compile():
            return bool(self.program.observe(self.program.model(), call))
        return False

    def _note_excused(self, other_numbers: bool, text: str, is_gross: bool) -> None:
        note = f"{text}. Rounding alone moves it as far, so a fault of that size would not show in it"
        is_first_gross = is_gross and not (other_numbers or self.sensitive)
        self.note, self.sensitive = note if is_first_gross else self.note or note, self.sensitive or is_first_gross

    def _repeats(self, compiled: Callable[..., Any], call: int, first: Observation) -> bool:
        with contextlib.suppress(RunFailed):
            again = self.program.observe(compiled, call).outputs
            return all(torch.equal(tensor, again[path]) for path, tensor in first.outputs.items())
        return False


def _as_eager_does(call_backend: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    compat.graphs.as_eager_does(args[1])
    return call_backend(*args, **kwargs)


def differs_on_purpose(job: StageRun, program: Program, call: int) -> bool:
    """Tell whether eager itself gives another result once the code is told that it is being compiled."""
    measure = partial(measure_noise, program, call, alone=job.alone)
    with contextlib.suppress(RunFailed):
        plain = program.observe(program.model(), call)
        keep_what_repeats(plain, program, call)
        with compat.dynamo.seeming_to_compile():
            told = program.observe(program.model(), call)
        return bool(Comparison(EAGER, Tolerance(job.rtol, job.atol), measure).divergences(plain, told))
    return False


def is_bookkeeping(divergence: Divergence) -> bool:
    is_private = divergence.probe is not None and bool(re.search(r'(\.|, "|^")_[^_]', divergence.probe.expression))
    return divergence.gist == PYTHON_STATE and (divergence.kind == Kind.MUTATION or is_private)


def _on_purpose(divergence: Divergence) -> Divergence:
    """Another signature, or any failure in code that asks would shrink to `return is_compiling()`."""
    message = f"{divergence.message}; the code takes another path when torch.compiler.is_compiling()"
    return replace(divergence, message=message, gist=ON_PURPOSE)


def _generator_finding(stage: str, expected: Observation, actual: Observation, message: str, gist: str) -> Divergence:
    owner = "torch" if expected.rng_after[0] != actual.rng_after[0] else "torch.cuda"
    return Divergence(
        stage, Kind.MUTATION, message, gist=gist, probe=Probe(f"hash(tuple({owner}.get_rng_state().tolist()))")
    )


def _announce(call: int, phase: str) -> None:
    channel.emit(Running(call, phase))


def _raised_in_codegen(error: BaseException) -> bool:
    """Whether Inductor failed before it came to build that graph's kernels."""
    names: set[str] = set()
    link: BaseException | None = error
    while link is not None:
        names.update(frame.name for frame in traceback.extract_tb(link.__traceback__))
        link = link.__context__
    return "compile_fx" in names and "announce_then_build" not in names


@WarmUp.handler
def warm_up_now(job: WarmUp) -> None:
    warm_up(job.device)


@cache
def warm_up(device: str) -> None:
    """Pay Inductor's one-time costs. If that fails, the first real query says why."""
    compat.config.reset_compiler()
    compat.config.set_compile_threads(1)
    with_gradient = device != "cpu" or _autograd_survives_forks(2)  # the CPU's warm worker is forked again
    with contextlib.suppress(Exception):
        # Dynamo imports and lists more at its first module, and at its first function of torch's.
        traced, layer = torch.compile(lambda x, layer: torch.sin(layer(x)).sum()), torch.nn.Identity()
        traced(torch.ones(8, device=device, requires_grad=with_gradient), layer)
    compat.config.reset_compiler()
    compat.inductor.forget_decompositions()
    gc.freeze()


def _autograd_survives_forks(depth: int) -> bool:
    """Some builds refuse a backward pass in a fork of a process that has traced one. Throwaway forks find out."""
    if depth == 0:
        return True
    if (child := os.fork()) == 0:
        try:
            with compat.fakes.fake_mode():  # as tracing does: it can make torch think that there is a GPU
                torch.ones(1, requires_grad=True).sum().backward()
            os._exit(int(not _autograd_survives_forks(depth - 1)))
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0
