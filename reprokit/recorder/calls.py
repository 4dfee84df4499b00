"""Record whole calls of a compiled function: all that they can reach before, and what they return."""

from __future__ import annotations

import pickle
import types
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from time import monotonic, monotonic_ns
from typing import TYPE_CHECKING, Any

import torch

from reprokit import compat
from reprokit.compat.static import is_a
from reprokit.model.case import Case, Settings
from reprokit.model.errors import Unsupported
from reprokit.model.outcome import Divergence
from reprokit.protocol import events
from reprokit.protocol.sampling import Backoff, Sampler, cost_of_snapshot
from reprokit.protocol.store import Store
from reprokit.recorder.describing import Site
from reprokit.recorder.pickling import PickledCall
from reprokit.recorder.results import ResultWatch, is_capturing
from reprokit.recorder.values import exceptions
from reprokit.recorder.values.observe import rng_state, tensors_in, with_current_modes
from reprokit.recorder.values.python_state import StateWatch
from reprokit.recorder.values.snapshot import unrecordable_kind
from reprokit.recorder.values.transforms import from_outside

if TYPE_CHECKING:
    from reprokit.recorder.recorder import Recorder

_EVERY_COMPILATION = 24  # beyond so many of one function, only some get a snapshot


@dataclass
class Function:
    """What is kept of a compiled function. Modules of one class count as one, as they do for Dynamo."""

    name: str
    sampler: Sampler
    compilations: int = 0
    rare_events: Backoff = field(default_factory=Backoff)
    too_large: str | None = None

    def start_over(self) -> None:
        self.sampler, self.compilations, self.rare_events, self.too_large = Sampler(), 0, Backoff(), None


class Subject:
    """Something whose calls are recorded. `site` tells how it is compiled."""

    def __init__(self, recorder: Recorder, callee: Any, site: Callable[[], Site], variant: Any = None) -> None:
        self.recorder, self.callee, self.site = recorder, callee, site
        name = getattr(callee, "__qualname__", type(callee).__qualname__)
        variants = recorder.functions.setdefault(getattr(callee, "__code__", type(callee)), {})
        self.function = variants.setdefault(
            (name, variant), Function(f"{name} {monotonic_ns()}", Sampler(recorder.plan.first_calls_only))
        )
        self.export: Any = None  # goes into each snapshot, for an export
        self._template: Case | str | None = None
        self._patches: object = None  # that the template has

    def before_snapshot(self) -> None:
        """Bring `callee` and `export` up to date, if they can go out of it."""

    def template(self, anew: bool) -> Case | str:
        """Return the settings and the carried code of a call. They are read again for a compilation or a patch."""
        if self._template is None or anew or self._patches != self.recorder.describer.look_at_patches():
            site = self.site()
            self._patches = self.recorder.describer.look_at_settings()
            try:
                self._template = site.call_template()
            except Unsupported as error:
                self._template = str(error)
        template = self._template
        return (
            replace(template, settings=with_current_modes(template.settings))
            if isinstance(template, Case)
            else template
        )


def _site(recorder: Recorder, context: Any, scopes: Any, backend: Any = None) -> Site:
    return recorder.site(backend or compat.watching.backend_of(context), compat.watching.options_of(context), scopes)


class WatchedFunction(Subject):
    def __init__(self, recorder: Recorder, context: Any, function: Any) -> None:
        # A graph keeps this for as long as Dynamo's cache lives, so it must not hold the model.
        self.site_with = partial(_site, recorder, context, recorder.describer.running_scopes())
        super().__init__(recorder, compat.watching.callee_of(function), self.site_with)

    def call(self, compiled: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        recorder, thread = self.recorder, self.recorder.thread
        if thread.tracing or compat.watching.is_switched_off():
            return recorder.calling(None, compiled, args, kwargs)
        if recorder.plan.all_uncompiled:
            compiled = self.callee
        if thread.call:
            return recorder.calling(self, compiled, args, kwargs)
        with recorder.new_call("torch.compile") as call:
            return call.run(self, lambda: recorder.calling(self, compiled, args, kwargs), args, kwargs)


class ActiveCall:
    """The outermost compiled call of a thread, while it runs."""

    def __init__(self, recorder: Recorder, number: int, where: str) -> None:
        self.recorder, self.number, self._where, self._started = recorder, number, where, monotonic()
        self.wanted = recorder.options.every_call or number in recorder.plan.focus
        self.graphs, self.graph_ids = 0, set[int]()
        self.graph_breaks: list[str] = []
        self.modes = Settings()  # at the start of the frame that Dynamo is tracing
        self.compiled = self._announced = False
        self._watch: ResultWatch | None = None

    @cached_property
    def ref(self) -> events.CallRef:
        world = compat.distributed.current_world()
        rank = world.rank if world and world.size > 1 else None
        return events.CallRef(self._started, self.recorder.outbox.process, self.number, self._where, rank)

    def run(self, subject: Subject, action: Callable[[], Any], args: Any, kwargs: Any, observed: bool = True) -> Any:
        self._subject, self._args, self._kwargs = subject, args, kwargs
        recorder = self.recorder
        if recorder.plan.all_uncompiled:  # then calls are only counted
            return action()
        if subject.function.sampler.wants_next() or self.wanted:
            with recorder.guarded(self):
                if not is_capturing() and recorder.has_room():
                    self._announce(exact=True)
        try:
            result = action()
        except Exception as error:
            with recorder.guarded(self):
                self._report_failure(error)
            raise
        if self._announced or self.compiled:
            with recorder.guarded(self):
                self._report_result(result, observed)
        return result

    def look_around(self) -> None:
        """Take the modes and settings under which something is about to be compiled."""
        self.modes = with_current_modes(self.modes)
        self.recorder.describer.look_at_settings()
        self.recorder.tell_surroundings()

    def before_tracing(self) -> None:
        """Note the state that Dynamo is about to change, and take a snapshot if this call has none."""
        function, first = self._subject.function, not self.compiled
        self.compiled = True
        self.look_around()
        function.compilations += first
        if (
            first
            and not self._announced
            and (function.compilations <= _EVERY_COMPILATION or function.rare_events.allows())
        ):
            self._announce(exact=False)
        if first and self._watch is None:  # so that a snapshot soon shows what this compilation should give
            function.sampler.take_next()

    def _announce(self, exact: bool) -> None:
        subject, function, outbox = self._subject, self._subject.function, self.recorder.outbox
        if compat.graphs.is_of_compiled_autograd():  # its Python is torch's own
            return None
        self._announced, template = True, subject.template(anew=not exact)
        try:
            if function.too_large or isinstance(template, str):
                raise Unsupported(function.too_large or str(template))
            subject.before_snapshot()
            callee, args = from_outside(compat.distributed.without_ddp(subject.callee), self._args)
            is_private = self.recorder.tell_surroundings()
            pickled = PickledCall(self.recorder.describer, callee, args, self._kwargs, subject.export, is_private)
        except Exception as error:
            if not isinstance(error, Unsupported | pickle.PicklingError | RecursionError):
                self.recorder.report_trouble(error, self)
            function.too_large = reason = exceptions.as_reason(error)
            function.sampler.recorded(float("inf"))
            return outbox.post(events.CallStarted(self.ref, function.name, template, reason))
        rng, world = rng_state(), compat.distributed.current_world()

        def event(store: Store) -> events.CallStarted:
            snapshot = replace(pickled.save(store, rng, exact), variables=self.recorder.changed_variables())
            return events.CallStarted(self.ref, function.name, template, snapshot, world)

        # Where the result is not observed, a snapshot serves only to trace the call again.
        function.sampler.recorded(cost_of_snapshot(pickled.nbytes) if callee is subject.callee else float("inf"))
        if exact and callee is subject.callee:
            reached = [subject.callee, self._args, self._kwargs, pickled.tensors]
            self._watch = ResultWatch(reached, rng, StateWatch(reached, pickled.copied_modules))
        outbox.post_with_data(event, pickled.nbytes)
        return None

    def _report_failure(self, error: Exception) -> None:
        failure = None
        if not compat.watching.is_control_flow(error):
            failure = self.recorder.describe(error, self._subject.site().stage)
        if failure and not self._announced and self._subject.function.rare_events.allows():
            self._announce(exact=False)
        if self._announced:
            self.recorder.outbox.post(self._ended(failure))

    def _report_result(self, result: Any, observed: bool) -> None:
        outbox, watch = self.recorder.outbox, self._watch
        callee = self._subject.callee
        owner = callee.__self__ if is_a(callee, types.MethodType) else callee
        # Only now, when lazy layers have their weights. Dynamo leaves some of these out of its graphs.
        tensors = tensors_in("", [self._args, self._kwargs, owner if is_a(owner, torch.nn.Module) else None])
        if kind := next(filter(None, map(unrecordable_kind, tensors.values())), None):
            outbox.post(events.CallRefused(self.ref, f"{kind} is not supported"))
        try:
            if watch and observed:
                return outbox.post_with_data(
                    lambda store: self._ended(watch.observe(result, store)), watch.nbytes(result)
                )
        except Exception:
            outbox.post(self._ended(None))
            raise
        outbox.post(self._ended(None))

    def _ended(self, result: Divergence | Any) -> events.CallEnded:
        return events.CallEnded(
            self.ref,
            result,
            self.compiled,
            self.graphs,
            next(iter(self.graph_breaks), None),
            compat.config.suppresses_errors(),
            compat.modules.torch_layer_compiled_in_place(self._subject.callee),
            frozenset(self.graph_ids),
        )
