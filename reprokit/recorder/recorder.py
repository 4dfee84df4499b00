"""Observe the compiled calls of this process. The program runs as it would, whatever goes wrong here."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch

from reprokit import compat
from reprokit.model.collectives import is_about_a_peer
from reprokit.model.errors import CannotTest, Unsupported
from reprokit.model.outcome import EAGER, Divergence
from reprokit.model.reasons import Omission, Reason
from reprokit.model.variables import is_the_programs
from reprokit.protocol import events, redaction
from reprokit.protocol.inbox import FAULTS, Phase, Plan
from reprokit.recorder import startup
from reprokit.recorder.calls import ActiveCall, Function, WatchedFunction
from reprokit.recorder.collectives import CollectiveWatch
from reprokit.recorder.costs import CostWatch
from reprokit.recorder.describing import Describer, Site
from reprokit.recorder.entries import Entries
from reprokit.recorder.exporting import Exports
from reprokit.recorder.generated import CodeWatch
from reprokit.recorder.graphs import LostGraph, WatchedGraph
from reprokit.recorder.nan_watch import LateAnswers
from reprokit.recorder.outbox import Outbox
from reprokit.recorder.values import exceptions


class _Thread(threading.local):
    call: ActiveCall | None = None  # the outermost compiled call
    watched: WatchedFunction | None = None  # the innermost compiled function, unless torch made it for itself
    tracing = False
    depth = 0  # of compiled functions, torch's own included


@contextlib.contextmanager
def _syncs_allowed() -> Iterator[None]:
    if mode := torch.cuda.is_initialized() and torch.cuda.get_sync_debug_mode():
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)


class Recorder:
    def __init__(self, plan: Plan, inbox: Path, describer: Describer) -> None:
        self.plan, self.describer = plan, describer
        self.options = plan.setup.options
        self.outbox = Outbox(inbox, plan.setup.store.folder)
        self.thread, self.exports = _Thread(), Exports(self)
        self.collectives, self.costs = CollectiveWatch(self), CostWatch(self)
        self.late_answers, self.entries, self.code = LateAnswers(), Entries(self), CodeWatch(self)
        # By code or module class. Weakly, since a local class holds all that its methods close over.
        self.functions = WeakKeyDictionary[Any, dict[Any, Function]]()
        self.compiled_anything = self.has_seen_an_error = False
        self._backward_seen: set[events.BackwardSeen] = set()
        self.has_unwatched_graphs = False  # that torch has captured for its own ends
        self.has_late_backward = False
        self._lock = threading.Lock()
        self._active_calls = self._backward_passes = 0

    def start_anew_in_fork(self) -> None:
        self.outbox.close()
        self.outbox = Outbox(self.outbox.folder, self.plan.setup.store.folder)
        self._lock, self._active_calls = threading.Lock(), 0
        self.late_answers = LateAnswers()

    def start_over(self, inbox: Path) -> None:
        """Report to another inbox from now on, as if a new program had begun with all that is compiled so far.

        Its supervisor has a store of its own, so there is no data that a parcel could link to.
        """
        self.finish()
        self.outbox.close()
        self.outbox, self._backward_seen, self.has_seen_an_error = Outbox(inbox), set(), False
        for variants in list(self.functions.values()):
            for function in variants.values():
                function.start_over()

    def comes_too_late(self, inbox: Path) -> bool:
        """Tell whether a backward pass is through a call from before `start_over`, and note it if so."""
        is_late = inbox != self.outbox.folder
        self.has_late_backward |= is_late
        return is_late

    def finish(self) -> None:
        """Take the answers that the GPU still owes, once the program's calls are over."""
        with self.guarded():
            self.late_answers.deliver(wait=True)

    def install(self) -> contextlib.ExitStack:
        watching = compat.watching
        self.patches = stack = contextlib.ExitStack()
        stack.enter_context(watching.compiled_functions(self._watch))
        stack.enter_context(watching.traced_frames(self._around_tracing))
        stack.enter_context(watching.backend_calls(self._around_backend))
        stack.enter_context(watching.backward_passes(self._around_backward))
        stack.enter_context(watching.exported_modules(self.exports.around_module))
        self.entries.install()
        self.code.install()
        stack.enter_context(self.costs.installed())
        if self.options.dynamic is not None:
            stack.enter_context(watching.dynamic_overridden(self.options.dynamic))
        stack.callback(lambda: self.outbox.close())
        stack.callback(atexit.unregister, atexit.register(self.finish))
        return stack

    def patch_once_imported(self, module: str, make: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        """Importing the module for it would cost a program that has no use for it."""

        def patch() -> None:
            with self.guarded():
                self.patches.enter_context(make())

        self.patches.callback(startup.forget, module, patch)
        startup.after_import(module, patch)

    def around_entry(self, name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Watch a call of one of the functions that `startup` has wrapped."""
        arounds = {
            "export": self.exports.around_export,
            "aoti_compile_and_package": self.exports.around_package,
            "load_package": self.exports.around_load,
        }
        return arounds.get(name, partial(self.entries.around_compilation, name))(function, args, kwargs)

    @property
    def is_inside_a_call(self) -> bool:
        """Tell whether code that runs now belongs to a compiled call, which may have threads of its own."""
        return bool(self._active_calls or self.thread.depth)

    # For the parts that record

    @contextlib.contextmanager
    def guarded(self, call: ActiveCall | None = None, may_wait: bool = True) -> Iterator[None]:
        """Run reprokit's own code unseen by the program's modes, and keep its troubles from the program.

        Only what `may_wait` for the GPU, to copy a sampled call, is spared torch's sync debug mode.
        """
        try:
            with compat.modes.unobserved(), _syncs_allowed() if may_wait else contextlib.nullcontext():
                yield
        except Exception as error:
            self.report_trouble(error, call)

    def report_trouble(self, error: Exception, call: ActiveCall | None) -> None:
        """Unless it is foreseen, it is counted too, since there may be no room for an event."""
        code = Omission.of(error, Reason.CALL_UNSUPPORTED).reason
        self.outbox.counts[FAULTS] += code is not Reason.CALL_UNSUPPORTED
        with contextlib.suppress(Exception):
            if isinstance(error, CannotTest) and not isinstance(error, Unsupported):
                return self.outbox.post(events.GaveUp(str(error)))
            lacks_room = isinstance(error, MemoryError | OSError) or "memory" in str(error)
            call, code = call or self.thread.call, Reason.NOT_RECORDED if lacks_room else code
            self.outbox.post(events.NotRecorded(call.ref if call else None, exceptions.as_reason(error), code))
        return None

    def site(self, backend: Any, options: dict[str, Any], scopes: Any = None) -> Site:
        return self.describer.site(backend, options, scopes, self.outbox.post)

    def tell_surroundings(self) -> Callable[[str], bool]:
        """Tell the supervisor what to keep private, and return the test for strings that a snapshot leaves out."""
        sources = tuple(str(vars(module).get("__file__")) for module in self.describer.modules())
        self.outbox.post_surroundings(sources)
        if not self.plan.is_stored:
            return lambda text: False
        redaction.learn(redaction.values_of(os.environ, sys.argv[1:]), sources)
        return redaction.Redactor().is_private

    def runs_backend(self, site: Site, inputs: Any) -> bool:
        """Tell whether the program gets its compiler. It does unless the options ask about something else."""
        is_wanted = bool(self.options.reduce_for) or site.stage in self.options.selected(site.stage)
        return (
            self.plan.runs_backends and is_wanted and (not self.options.device or _are_on(self.options.device, inputs))
        )

    def describe(self, error: BaseException, stage: str, phase: str = "forward") -> Divergence | None:
        """Return the error as a divergence, or None if it speaks of the machine or of another rank."""
        self.has_seen_an_error = True
        self.tell_surroundings()
        if compat.distributed.current_world() and is_about_a_peer(f"{type(error).__name__}: {error}"):
            return None
        try:
            if (id(error), str(error)) == self.collectives.error:
                raise CannotTest(
                    f"a collective fails ({exceptions.as_reason(error)}), and cannot be tried in eager here."
                )
            return exceptions.describe(error, stage, phase=phase)
        except CannotTest as problem:
            self.outbox.post(events.MachineProblem(str(problem)))
            return None

    def has_room(self) -> bool:
        """Tell whether more may be recorded now. Where every call is wanted, wait until it may."""
        while self.options.every_call and self.outbox.is_crowded() and not self.outbox.is_unwanted():
            time.sleep(0.05)
        return not (self.outbox.is_crowded() or self.outbox.is_unwanted())

    @contextlib.contextmanager
    def new_call(self, entry: str) -> Iterator[ActiveCall]:
        file, line, outbox = "the call", None, self.outbox
        try:
            with self._lock:
                if not outbox.is_open:
                    outbox.open()
            file, line = self.describer.running_line()
        except Exception as error:
            self.report_trouble(error, None)
        where = file if line is None else f"{os.path.basename(file)}:{line}"
        with self._lock:
            number, self._active_calls = outbox.calls, self._active_calls + 1
            is_wanted = self.plan.last_call is None or number <= self.plan.last_call
            outbox.calls += is_wanted
            is_new = is_wanted and outbox.count_call(where)
        call = self.thread.call = ActiveCall(self, number, where)
        if is_new or not is_wanted:
            call.wanted = True
            with self.guarded():
                if not is_wanted:
                    self._stop()
                self._before_first_call(call, file, line, entry)
        self.outbox.set_status(Phase.FORWARD)
        try:
            yield call
        finally:
            self.thread.call = None
            with self._lock:
                self._active_calls -= 1
            self._set_idle_status()

    def _before_first_call(self, call: ActiveCall, file: str, line: int | None, entry: str) -> None:
        self.outbox.post(events.SiteFound(call.ref, file, line, entry, self.outbox.sites[call.ref.where]))
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) != self.plan.environment.get(
            "CUDA_VISIBLE_DEVICES"
        ) and visible:
            self.outbox.post(events.GpusChosen(visible))

    def _stop(self) -> None:
        self.outbox.post(events.Stopped())
        threading.Event().wait()

    def changed_variables(self) -> tuple[tuple[str, str | None], ...]:
        """Return those that the program has set or unset, without torch's own, which a case carries."""
        now, before = dict(os.environ), self.plan.environment
        names = sorted(name for name in now.keys() | before.keys() if now.get(name) != before.get(name))
        return tuple((name, now.get(name)) for name in names if is_the_programs(name))

    def _set_idle_status(self) -> None:
        inside = Phase.FORWARD if self._active_calls > 0 else Phase.BACKWARD if self._backward_passes else Phase.OUTSIDE
        self.outbox.set_status(inside)

    # What torch calls

    def _watch(self, context: Any, function: Any) -> Callable[..., Any]:
        with self.guarded():
            if not (self.thread.tracing or compat.watching.made_by_torch()):
                self.compiled_anything = True
                return WatchedFunction(self, context, function).call
        return partial(self.calling, None)

    def calling(self, watched: WatchedFunction | None, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        outer, self.thread.watched = self.thread.watched, watched
        self.thread.depth += 1
        try:
            return function(*args, **kwargs)
        finally:
            self.thread.watched = outer
            self.thread.depth -= 1

    def _around_tracing(self, trace: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        thread = self.thread
        if thread.tracing or not (thread.call and thread.watched):
            return trace(*args, **kwargs)
        call = thread.call
        with self.guarded(call):
            call.before_tracing()
        breaks, thread.tracing = compat.dynamo.graph_breaks(), True
        try:
            with self.costs.tracing():
                return trace(*args, **kwargs)
        finally:
            thread.tracing = False
            call.graph_breaks += [why.strip().partition("\n")[0] for why in compat.dynamo.graph_breaks() - breaks]

    def _around_backend(self, hand_over: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self.costs.apart_from_dynamo():
            return self._hand_over(hand_over, args, kwargs)

    def _hand_over(self, hand_over: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        call, watched = self.thread.call, self.thread.watched
        if not (call and watched):
            self.has_unwatched_graphs |= not call
            return hand_over(*args, **kwargs)
        graph = self.watch_graph(call, watched.site_with, *args)
        compiled = graph.compiled_by(partial(hand_over, *args, **kwargs))

        def run_graph(*args: Any) -> Any:
            return graph.run(compiled, args)

        return run_graph

    def watch_graph(self, call: ActiveCall, site: Callable[..., Site], *found: Any) -> WatchedGraph | LostGraph:
        with self.guarded(call):
            return WatchedGraph(self, call, site, *found)
        return LostGraph(self)

    def _around_backward(self, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.thread.tracing or not self.compiled_anything or self.plan.all_uncompiled:
            return run(*args, **kwargs)
        self._count_backward_pass(1)
        try:
            return run(*args, **kwargs)
        except Exception as error:
            self._report_backward_failure(error)
            raise
        finally:
            self._count_backward_pass(-1)

    def _count_backward_pass(self, change: int) -> None:
        self._backward_passes += change
        if (seen := events.BackwardSeen(compat.graphs.compiles_autograd())) not in self._backward_seen:
            self._backward_seen.add(seen)
            with self.guarded():
                self.outbox.post(seen)
        self._set_idle_status()

    def _report_backward_failure(self, error: Exception) -> None:
        with self.guarded():
            if failure := self.describe(error, EAGER, "backward"):
                self.outbox.post(events.BackwardFailed(failure, "the backward pass"))


def _are_on(device: str, inputs: Any) -> bool:
    """A graph for a GPU may take some tensors from the host."""
    found = {str(value.device).removesuffix(":0") for value in inputs if isinstance(value, torch.Tensor)}
    return (found - {"cpu"} or found) == {device.removesuffix(":0")}
