"""Stand in for torch.compile inside a running script, and report each compiled call."""

from __future__ import annotations

import contextlib
import copy
import functools
import hashlib
import inspect
import os
import threading
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from reprokit.capture.global_state import GlobalState
from reprokit.capture.script import exporting
from reprokit.capture.script.closeup import Closeup
from reprokit.capture.script.gradients import GradientWatch
from reprokit.capture.script.graph_recorder import recording_backend
from reprokit.capture.script.pausing import Pauses
from reprokit.capture.site import CompileSite
from reprokit.capture.source.project import Project
from reprokit.core.errors import CannotTest
from reprokit.core.events import CallEnded, CallRefused, CallStarted, Note
from reprokit.core.jobs import Running
from reprokit.core.observation import Observation
from reprokit.read.script_job import Mode, ScriptJob
from reprokit.worker import channel, compat, exceptions
from reprokit.worker.observe import observe, rng_state, tensors_in, walk
from reprokit.worker.snapshot import freeze, record, unsupported_kind

_PASS_IT_ON = (compat.TORCH_FOLDER + "__init__.py", os.path.join(compat.TORCH_FOLDER, "nn", "modules", "module.py"))


class Interceptor:
    def __init__(self, job: ScriptJob, project: Project | None = None, global_state: GlobalState | None = None) -> None:
        self.job, self.project, self.global_state = job, project or Project(), global_state or GlobalState()
        self.calls = 0
        self.sites = 0
        self._pauses = Pauses(job)
        self._pid = os.getpid()
        self._inside = threading.local()
        self._backends: list[tuple[Any, Callable[..., Any]]] = []
        self._leaves = WeakIdKeyDictionary()
        self.closeup = Closeup(job)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with (
            compat.dynamo.intercepted_compile(self._optimize),
            exporting.intercepted(self._export),
            self.closeup.left_on,
        ):
            yield

    def _export(self, stage: str, model: Any, run_exported: Callable[..., Any], how: dict[str, Any]) -> Any:
        """What to call with the example inputs, so that exporting counts as a compiled call. None if it does not."""
        if self._in_call() or _called_by_torch():
            return None
        site = self._site("inductor", {**how, "exports": stage})
        site.options = dict(how.get("options") or {})
        self.sites += 1
        if self.job.mode is Mode.LIVE:
            return self._wrapped(site, model, run_exported)
        # Dynamo records its graphs. What only the Python around them shows is found by the live run.
        recorded = compat.dynamo.compile_unseen(model, self._recording_backend(site), site.dynamic)
        return self._wrapped(site, model, recorded.__call__)

    def _optimize(self, optimize: Callable[..., Any], backend: Any, **options: Any) -> Any:
        if options.get("disable") or _called_by_torch():
            return optimize(backend, **options)
        try:
            site = self._site(backend, options)
            _ = site.stage
        except CannotTest as error:
            channel.give_up(error)
        self.sites += 1
        as_written = functools.partial(optimize, backend, **options)
        if self.job.mode is not Mode.LIVE:
            backend = self._recording_backend(site)
        elif site.overridden:
            backend = site.backend
        context = optimize(backend, **{**options, "dynamic": site.dynamic})
        return lambda original: self._stand_in(site, original, context, as_written)

    def _site(self, backend: Any, options: dict[str, Any]) -> CompileSite:
        live = self.job.target.live
        return CompileSite(self.job.setup, self.project, self.global_state, backend, options, live and live.predicate)

    def _recording_backend(self, site: CompileSite) -> Callable[..., Any]:
        """Equal settings share one, or Dynamo would compile anew where it really does not."""
        key = (site.backend, site.mode, site.options, site.dynamic, site.fullgraph, site.exports, site.strict)
        if not any(key == known for known, _ in self._backends):
            self._backends.append((key, recording_backend(site, self._in_reported_call)))
        return next(backend for known, backend in self._backends if key == known)

    def _stand_in(
        self, site: CompileSite, original: Any, context: Callable[[Any], Any], as_written: Callable[[], Any]
    ) -> Any:
        again = functools.partial(self._stand_in, site, context=context, as_written=as_written)
        if isinstance(original, type):
            original.__call__ = again(original.__call__)  # type: ignore[method-assign]
            return original
        compiled = context(original)
        if compiled is original:  # Dynamo is switched off
            return original
        if not isinstance(compiled, torch.nn.Module):
            return self._wrapped(site, original, compiled)
        compiled.forward = self._wrapped(site, original, compiled.forward)
        # A copy is built anew from the module and Dynamo's context, and would lose the stand-in.
        vars(compiled)["__deepcopy__"] = lambda memo: again(copy.deepcopy(original, memo))
        vars(compiled)["__reduce_ex__"] = lambda protocol: _pickled(as_written()(original), protocol)
        return compiled

    def _in_call(self) -> bool:
        return getattr(self._inside, "call", False) and os.getpid() == self._pid

    def _in_reported_call(self) -> bool:
        return self._in_call() and self.calls > self.job.skip

    def _wrapped(self, site: CompileSite, original: Any, entry: Callable[..., Any]) -> Callable[..., Any]:
        chosen = entry if self.job.mode in (Mode.RECORD, Mode.LIVE) else original

        @functools.wraps(entry)
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            # Nested calls, a data loader's children and checkpointing's recomputations are no calls of their own.
            if (
                torch.compiler.is_compiling()
                or self._in_call()
                or os.getpid() != self._pid
                or compat.autograd.inside_backward()
            ):
                return chosen(*args, **kwargs)
            self._inside.call = True
            try:
                return self._call(site, compat.modules.owner_of_call(original), chosen, args, kwargs)
            finally:
                self._inside.call = False

        compat.dynamo.keep_from_dynamo(stand_in)
        stand_in.stands_in = True  # type: ignore[attr-defined]
        return stand_in

    def _call(
        self, site: CompileSite, original: Any, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        self._pauses.before_call(self.calls)
        number, self.calls = self.calls, self.calls + 1
        if number < self.job.skip:
            channel.emit(Running(number, None))  # a sign of life
            return function(*args, **kwargs)
        owner = getattr(original, "__self__", original)
        watched = [*args, *kwargs.values(), *([owner] if isinstance(owner, torch.nn.Module) else [])]
        scopes = self.project.live_scopes()
        where = f"{os.path.basename(scopes[0].file)}:{scopes[0].line}" if scopes else self.job.target.name
        digest, rng_before = "", ""
        with exceptions.as_far_as_possible():  # as after a device-side assert, which the script swallowed
            digest, rng_before = self._note_inputs(number, watched), rng_state()
        channel.emit(CallStarted(site.stage, digest, where))
        compat.config.surface_errors()
        self.global_state.look()
        breaks = compat.dynamo.graph_breaks()
        channel.emit(Running(number, "forward"))
        try:
            outputs = self.closeup.run(number, site, original, function, args, kwargs)
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
        except Exception as error:
            exceptions.give_up_on_setup_problem(error)
            channel.emit(CallEnded(exceptions.describe(error, site.stage, number)))
            raise
        finally:
            channel.emit(Running(number, None))
        seen = None
        with exceptions.as_far_as_possible(), compat.modes.unobserved():
            seen = self._frozen(observe(watched, outputs, rng_before))
        with exceptions.as_far_as_possible():
            self._note_tensors(tensors_in("", watched).values())  # only now, when lazy layers have their weights
        reasons = [reason.strip().partition("\n")[0] for reason in compat.dynamo.graph_breaks() - breaks]
        channel.emit(CallEnded(seen, next(iter(reasons), None)))
        if any("sparse" in reason.lower() for reason in reasons):  # in a global, or made on the way
            channel.emit(CallRefused("a sparse tensor is not supported"))
        return outputs

    def _note_inputs(self, call: int, watched: list[Any]) -> str:
        """A digest by which runs of the script can tell that they make the same call."""
        parts = []
        with compat.modes.unobserved():
            for path, value in walk("args", watched):
                if isinstance(value, torch.Tensor) and not unsupported_kind(value):
                    parts.append((path, record(value, None).key))
                    if value.requires_grad and value.is_leaf:
                        self._watch_gradient(value, call, f"{path}.grad")
                elif type(value) in (bool, int, float):
                    parts.append((path, repr(value)))
        return hashlib.sha1(repr(parts).encode()).hexdigest()

    def _note_tensors(self, tensors: Collection[torch.Tensor]) -> None:
        with compat.modes.unobserved():
            # Dynamo leaves some of these out of its graphs, and what remains would pass for the whole call.
            if kind := next(filter(None, map(unsupported_kind, tensors)), None):
                channel.emit(CallRefused(f"{kind} is not supported"))
            held = sum(tensor.nbytes for tensor in tensors if tensor.is_cpu and not unsupported_kind(tensor))
        self._pauses.largest_call = max(self._pauses.largest_call, held)

    def _watch_gradient(self, leaf: torch.Tensor, call: int, path: str) -> None:
        if leaf not in self._leaves:
            self._leaves[leaf] = GradientWatch(leaf, self.job.store)
        self._leaves[leaf].credit_to(call, path)

    def _frozen(self, seen: Observation) -> Observation:
        def frozen(tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
            return {path: freeze(tensor, self.job.store) for path, tensor in tensors.items()}

        return replace(seen, outputs=frozen(seen.outputs), inputs=frozen(seen.inputs))


def _pickled(really_compiled: Any, protocol: int) -> Any:
    """What the script saves is the user's file, and must hold nothing of reprokit's."""
    channel.emit(Note("the script pickles a compiled module; calls of a copy that it loads again are not tested"))
    return really_compiled.__reduce_ex__(protocol)


def _called_by_torch() -> bool:
    """torch.cond and flex_attention use torch.compile even in eager, and must have the real one."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename in (__file__, compat.dynamo.__file__, exporting.__file__, *_PASS_IT_ON):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_filename.startswith(compat.TORCH_FOLDER)
