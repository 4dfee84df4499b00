"""Load a case's rendered source into this worker, and run it the way the repro does."""

from __future__ import annotations

import ast
import inspect
import itertools
import linecache
import os
import pickle
import re
import sys
import tempfile
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch

from reprokit import compat
from reprokit.model.errors import Mishandled, OutOfMemory, Unsupported
from reprokit.model.observation import Observation
from reprokit.model.outcome import Divergence
from reprokit.protocol.confinement import is_refusal
from reprokit.protocol.jobs import FindFunction, Function, StageRun
from reprokit.recorder.values import exceptions
from reprokit.recorder.values.observe import (
    observe,
    observe_gradients,
    observe_iterators,
    restore_rng,
    rng_state,
    tensors_in,
)
from reprokit.recorder.values.python_state import Facts, StateWatch, facts_of, has_changed, in_brief
from reprokit.recorder.values.rebuild import LeftOut, forget_local_modules
from reprokit.recorder.values.snapshot import StoredData
from reprokit.worker import functions, peers
from reprokit.worker.activations import recomputing
from reprokit.worker.saved_calls import LoadedCall, exported_again, load_call
from reprokit.worker.taint import modes_at_rest

_PATCHES_AN_ATTRIBUTE = re.compile(r"^ *torch\.(?![\w.]*(config|backends)\.)[\w.]+ = ", re.MULTILINE)
_serials = itertools.count()


def _file_with(source: str) -> str:
    """Tracebacks, Dynamo and Triton all want to read the source back."""
    filename = f"repro_{next(_serials)}.py"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    return filename


@cache
def _module_with(setup: str) -> tuple[types.ModuleType, str | None]:
    """Also return why a statement was left out. It runs once: a worker only ever gets cases with the same set-up."""
    module, filename, errors = types.ModuleType("repro"), _file_with(setup), []
    sys.modules["repro"] = module
    try:
        statements = ast.parse(setup).body
    except SyntaxError as error:
        raise Unsupported(f"the code that it needs cannot be written out ({error})") from None
    for statement in statements:
        try:
            exec(compile(ast.Module([statement], []), filename, "exec", dont_inherit=True), vars(module))
        except Exception as error:
            errors.append(f"the code that it needs does not run alone ({type(error).__name__}: {error})")
    if _PATCHES_AN_ATTRIBUTE.search(setup):
        compat.dynamo.forget_trace_rules()
    return module, next(iter(errors), None)


def _numpy_rng_state() -> bytes | None:
    numpy = sys.modules.get("numpy.random")
    return pickle.dumps(numpy.get_state()) if numpy else None


@dataclass
class RunFailed(Exception):
    error: BaseException
    phase: str


class _Observed(Exception):
    pass


class Program:
    needs_all_setup = True

    def __init__(self, job: StageRun) -> None:
        runnable, store = job.runnable, job.store
        self.runnable, self.exchanges, self.uncompiled = runnable, job.exchanges, job.uncompiled
        self.recomputes = job.recomputes
        self.conversation = peers.Conversation((), store)  # of the last run
        if runnable.has_world:
            peers.install()
        if runnable.is_source and not runnable.snapshots:  # as its repro will, it runs far from the user's files
            os.chdir(tempfile.mkdtemp(dir=os.environ["TMPDIR"]))
        if runnable.has_subgraphs:  # in eager too, cond and scan go through Dynamo, which remembers earlier cases
            torch.compiler.reset()
        module, self.setup_problem = _module_with(runnable.setup)
        modes_at_rest()
        if self.setup_problem and self.needs_all_setup:
            raise Unsupported(self.setup_problem)
        self.namespace = vars(module)
        self.namespace["DATA"] = StoredData(store, is_resized="resize_" in runnable.body)
        try:
            self.filename = _file_with(runnable.body)
            exec(compile(runnable.body, self.filename, "exec", dont_inherit=True), self.namespace)
        except SyntaxError as error:
            raise Unsupported(f"its code cannot be written out ({error})") from None
        self.forward_code = self.namespace["Repro"].forward.__code__
        self.store = store
        self.nested_compiler: Callable[[Any], Any] = lambda inner: inner  # for what a snapshot holds compiled
        self.loaded: LoadedCall | None = None  # the last snapshot that was opened
        if runnable.snapshots:
            forget_local_modules()  # of an earlier job
            self.namespace.update(make_args=self._load_snapshot, exported_again=self._exported_again)
        if runnable.cuda and torch.cuda.is_available():
            torch.cuda.init()  # so that its generators have a state before the first call

    def _load_snapshot(self, call: int = 0) -> list[Any]:
        snapshot = self.runnable.snapshots[call]
        try:
            loaded = self.loaded = load_call(snapshot, self.store, self.nested_compiler)
        except Exception as error:
            why = f"the objects that it uses cannot be made again ({exceptions.as_reason(error)})"
            raise Unsupported(LeftOut.WHY if LeftOut.__name__ in str(error) else why) from None
        if self.uncompiled:
            functions.leave_uncompiled(self.uncompiled)
        restore_rng(snapshot.rng)
        pairs = zip(loaded.tensors, loaded.leaves, strict=True) if self.runnable.backward else ()
        return [
            loaded.callee,
            loaded.args,
            loaded.kwargs,
            loaded.tensors + [leaf for t, leaf in pairs if t is not leaf],
        ]

    def _exported_again(self, stage: str) -> Callable[..., Any]:
        def call(model: Any, args: Any, kwargs: Any, reached: Any) -> Any:
            assert self.loaded
            return exported_again(self.loaded, stage)(*args, **kwargs)

        return call

    @contextmanager
    def compiling_what_is_nested(self) -> Iterator[None]:
        before, self.nested_compiler = self.nested_compiler, partial(torch.compile, backend="eager")
        try:
            yield
        finally:
            self.nested_compiler = before

    def model(self) -> Any:
        return self.namespace["Repro"]()

    def run(self, fn: Callable[..., Any], call: int) -> None:
        has_duals = any(tensor.is_dual for snapshot in self.runnable.snapshots for tensor in snapshot.tensors)
        self.conversation = peers.Conversation(self.exchanges[call] if self.exchanges else (), self.store)
        with (
            peers.talking(self.conversation),
            torch.autograd.forward_ad.dual_level() if has_duals else nullcontext(),
        ):
            self.namespace["run"](fn, *([call] if self.runnable.varies else []))

    def observe(
        self,
        fn: Callable[..., Any],
        call: int,
        on_phase: Callable[[str], None] = lambda phase: None,
        convert: Callable[[Any], Any] = lambda args: args,
        backward_mode: AbstractContextManager[Any] | None = None,
        forward_only: bool = False,
        recomputes: bool | None = None,
    ) -> Observation:
        """Run one call through the repro's own `run`. Raises RunFailed if the call does."""
        seen: list[tuple[Observation, Any, Any, StateWatch | None, Facts]] = []
        phase = None

        def spy(*made: Any) -> Any:
            nonlocal phase
            args = convert(made)
            watch = StateWatch(list(args)) if self.runnable.is_source else None
            rng_before, numpy_before, phase = rng_state(), _numpy_rng_state(), "forward"
            on_phase(phase)
            with compat.modes.unwinding():
                outputs = fn(*args)
            if self.runnable.cuda:
                torch.cuda.synchronize()
            phase = None
            midway = facts_of(args=list(args), outputs=outputs) if watch and self.runnable.backward else {}
            observation = observe(list(args), outputs, rng_before)
            observation.uses_numpy_rng = _numpy_rng_state() != numpy_before
            seen.append((observation, list(args), outputs, watch, midway))
            if forward_only:
                raise _Observed
            phase = "backward"
            on_phase(phase)
            stack.enter_context(backward_mode or nullcontext())
            return outputs

        try:
            with ExitStack() as stack, suppress(_Observed):
                if self.recomputes if recomputes is None else recomputes:
                    stack.enter_context(recomputing(partial(self._forward_again, fn, convert, call)))
                self.run(spy, call)
        except (Exception, SystemExit) as error:
            exceptions.refuse_setup_problem(error)
            if isinstance(error, Unsupported):
                raise
            if LeftOut.__name__ in str(error):
                raise Unsupported(LeftOut.WHY) from None
            if self.recomputes and "saved tensor hooks" in str(error):  # which torch.func.grad refuses
                raise OutOfMemory("it does not fit in memory in eager. Make the target smaller.") from None
            if is_refusal(str(error)):
                raise Unsupported(f"it cannot be run outside the program ({exceptions.as_reason(error)})") from None
            if phase is None:
                raise Mishandled(f"its inputs or results cannot be handled ({type(error).__name__}: {error})") from None
            raise RunFailed(error, phase) from None
        ((observation, args, outputs, watch, midway),) = seen
        facts = watch.observe(observation, outputs, torch.Tensor.detach) if watch else {}
        observation.facts = in_brief(facts)
        observation.backward_is_seen = bool(midway) and has_changed(midway, facts)
        retained = {path: out for path, out in tensors_in("outputs", outputs).items() if out.retains_grad}
        observe_gradients(observation, tensors_in("args", args) | retained | facts)
        if watch:
            observe_iterators(observation, outputs)
        for at, (sent, in_backward) in self.conversation.sent.items():
            (observation.gradients if in_backward else observation.outputs)[peers.path_of(self.exchanges[call], at)] = (
                sent
            )
        return observation

    def _forward_again(self, fn: Callable[..., Any], convert: Callable[[Any], Any], call: int) -> None:
        def forward(*made: Any) -> None:
            fn(*convert(made))
            raise _Observed

        conversation, generators = self.conversation, rng_state()
        try:
            with suppress(_Observed):
                self.run(forward, call)
        finally:
            self.conversation = conversation
            restore_rng(generators)

    def statement_at(self, line: int | None) -> int | None:
        return None if line is None else line - self.forward_code.co_firstlineno - 1

    def running_statement(self) -> int | None:
        frame = inspect.currentframe()
        while frame and frame.f_code is not self.forward_code:
            frame = frame.f_back
        return self.statement_at(frame.f_lineno) if frame else None

    def describe(self, failure: RunFailed, stage: str, call: int) -> Divergence:
        divergence = exceptions.describe(failure.error, stage, call, failure.phase)
        return replace(divergence, line=self.statement_at(exceptions.line_in(failure.error, self.filename)))


@FindFunction.handler
def find_function(job: FindFunction) -> Function | None:
    program = Program(job.run)
    callee, *_ = program.namespace["make_args"]()
    return functions.function_holding(job.location, callee)
