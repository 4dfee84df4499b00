"""Record the graphs that Dynamo hands to a backend, and a sample of their calls."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from reprokit import compat
from reprokit.model.case import Case, Statement
from reprokit.model.errors import NeedsRanks, Unsupported
from reprokit.protocol import events
from reprokit.protocol.inbox import Phase
from reprokit.protocol.sampling import FIRST_CALLS, Backoff, Sampler, cost_of_graph, cost_of_snapshot
from reprokit.protocol.store import Store
from reprokit.recorder.backward import BackwardWatch, ReachWatch
from reprokit.recorder.calls import ActiveCall
from reprokit.recorder.collectives import CollectiveLog
from reprokit.recorder.describing import DescribedGraph, Site
from reprokit.recorder.nan_watch import are_finite, sums_of
from reprokit.recorder.outbox import Outbox
from reprokit.recorder.results import ResultWatch, ReuseWatch, is_capturing, nbytes
from reprokit.recorder.values import exceptions
from reprokit.recorder.values.observe import rng_state

if TYPE_CHECKING:
    from reprokit.recorder.recorder import Recorder

_CALLS_WATCHED_FOR_REUSE = 8
_MOST_WITHDRAWABLE = 1024


def _definitions_in(case: Case) -> tuple[Statement, ...]:
    return tuple(statement for statement in case.setup if statement.role == "definition")


def _as_sequence(outputs: Any) -> Any:
    """Only Dynamo's graphs are sure to return one."""
    return outputs if isinstance(outputs, tuple | list) else (outputs,)


def _new_id(outbox: Outbox) -> int:
    return outbox.process << 24 | outbox.next_serial()


class LostGraph:
    """A graph that could not be recorded. No test that runs it may count as healthy, a later one included."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._told: Outbox | None = None

    def compiled_by(self, hand_over: Callable[[], Any]) -> Any:
        return compat.watching.ready_to_call(self.run(hand_over, ()))

    def run(self, compiled: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        recorder, call = self.recorder, self.recorder.thread.call
        if call and self._told is not recorder.outbox:
            self._told = recorder.outbox
            with recorder.guarded():
                recorder.outbox.post(events.CallRefused(call.ref, "one of its graphs could not be recorded"))
        return compiled(*args)


class WatchedGraph:
    def __init__(
        self,
        recorder: Recorder,
        call: ActiveCall,
        site_with: Callable[..., Site],
        output_graph: Any,  # None for a graph that goes to Inductor without Dynamo
        module: fx.GraphModule,
        inputs: Any,
    ) -> None:
        self.recorder, self._outbox, self.id = recorder, recorder.outbox, _new_id(recorder.outbox)
        self._site_with, self._definitions = site_with, tuple[Statement, ...]()
        site = site_with(compat.watching.backend_of_graph(output_graph)) if output_graph else site_with()
        self.stage, self.runs_backend = site.stage, recorder.runs_backend(site, inputs) or not output_graph
        self.converted: DescribedGraph | None = None
        self._sampler, self._rare_events = Sampler(recorder.plan.first_calls_only), Backoff()
        self._reuse: ReuseWatch | None = None
        self._reach = ReachWatch(recorder, self.id)
        self._was_finite, self._has_turned, self._mutates = True, False, False
        self._first_inputs: list[Any] | None = None
        self._withdrawable: deque[int] = deque(maxlen=_MOST_WITHDRAWABLE)  # the sampled calls after the first ones
        template: Case | str
        try:
            # Now, since a backend may change the graph, and Dynamo then clears its metadata.
            self.converted, template = site.graph_template(module, inputs)
            if self.converted.graph.has_foreign_ops:
                self._definitions = _definitions_in(site.call_template())
            if self.converted.is_distributed:
                recorder.collectives.install()
            template = template.with_settings(grad_mode=call.modes.grad_mode, autocast=call.modes.autocast)
            self._reuse = ReuseWatch(with_cuda_graphs := compat.watching.uses_cuda_graphs(site.mode, site.options))
            if with_cuda_graphs:
                recorder.costs.watch_cuda_graphs()
        except Exception as error:
            self.converted, template = None, exceptions.as_reason(error)
            if isinstance(error, NeedsRanks):
                recorder.outbox.post(events.CallRefused(call.ref, template))
            elif not isinstance(error, Unsupported):
                recorder.report_trouble(error, call)
        bucket_bytes = compat.distributed.ddp_bucket_bytes(output_graph) if output_graph else None
        if not self.runs_backend:
            compat.graphs.as_eager_does(module)
            compat.watching.use_backend(output_graph, lambda module, inputs: module.forward)
        elif site.overridden and output_graph:
            compat.watching.use_backend(output_graph, site.backend)
        self._found = events.GraphFound(self.id, call.ref, template, self.runs_backend, bucket_bytes, not output_graph)
        recorder.outbox.post(self._found)
        # Before the backend sees them, so that a crash or a hang leaves a case.
        with recorder.guarded(call):
            if self.converted and not is_capturing():
                self._post_inputs(call, 0, call.graphs + 1, inputs, exact=True)
                self._first_inputs = self.converted.identities(inputs) if output_graph else None

    def compiled_by(self, hand_over: Callable[[], Any]) -> Any:
        recorder, call = self.recorder, self.recorder.thread.call
        recorder.outbox.set_status(Phase.FORWARD, self.id)
        try:
            with recorder.costs.in_backend(self.id), recorder.code.compiling(self.id):
                return compat.watching.ready_to_call(recorder.calling(None, hand_over, (), {}))
        except Exception as error:
            with recorder.guarded(call):
                self._report_failure(0, error, compat.watching.becomes_a_graph_break(error))
            raise
        finally:
            recorder.outbox.set_status(Phase.FORWARD)

    def run(self, compiled: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        recorder, call = self.recorder, self.recorder.thread.call
        if call is None or is_capturing():
            return compiled(*args)
        if self._outbox is not recorder.outbox:
            with recorder.guarded(call):
                self._start_over(call)
        call.graphs += 1
        call.graph_ids.add(self.id)
        index, watch, backward = self._sampler.seen, None, None
        if (self._sampler.wants_next() or call.wanted or self._has_turned) and self.converted:
            self._has_turned = False
            with recorder.guarded(call):
                watch, backward = self._before_recorded_call(call, index, args)
        if index == 0 and watch is None:
            with recorder.guarded(call):
                recorder.outbox.post(events.GraphReturned(self.id, index, None))
        recorder.outbox.set_status(Phase.FORWARD, self.id)
        log = CollectiveLog(self.id, index, "forward") if watch else None
        try:
            with recorder.collectives.logging(log):
                outputs = compiled(*args)
        except Exception as error:
            with recorder.guarded(call):
                self._after_failure(call, index, args, error, recorded=watch is not None)
            raise
        if self.converted:
            with recorder.guarded(call, may_wait=watch is not None):
                self._after_call(call, index, args, _as_sequence(outputs), watch, backward, log)
        recorder.outbox.set_status(Phase.FORWARD)
        return outputs

    def _start_over(self, call: ActiveCall) -> None:
        """Report a graph anew that an earlier test has compiled, or the process of which this one is a fork."""
        self._outbox, self._first_inputs, self._was_finite = self.recorder.outbox, None, True
        self._sampler, self._rare_events = Sampler(self.recorder.plan.first_calls_only), Backoff()
        self.id = _new_id(self._outbox)
        self._reach = ReachWatch(self.recorder, self.id)
        self._withdrawable.clear()
        self._outbox.post(replace(self._found, graph=self.id, call=call.ref))

    def _before_recorded_call(
        self, call: ActiveCall, index: int, args: Any
    ) -> tuple[ResultWatch | None, BackwardWatch | None]:
        assert self.converted
        inputs = self.converted.arguments(args)
        if index > 0 and not self.recorder.has_room():
            if self._outbox.is_unwanted():
                return None, None
            # The sample must reach the end of the run, so the oldest call that is still waiting makes room.
            while self._withdrawable and not self._outbox.withdraw((self.id, self._withdrawable.popleft())):
                pass
        if index >= FIRST_CALLS and not call.wanted:
            self._withdrawable.append(index)
        cost = cost_of_graph(self.converted.graph.ops, nbytes(inputs))
        self._sampler.recorded(cost + (cost_of_snapshot(0) if self._definitions else 0))
        watch = ResultWatch(inputs, rng_state())
        # Another thread may have written them while the graph was compiled.
        if index > 0 or self._first_inputs != self.converted.identities(args) or threading.active_count() > 1:
            self._post_inputs(call, index, call.graphs, args, exact=True)
        if self._reuse:
            self._reuse.before_call()
        return watch, BackwardWatch(self.recorder, self.id, index, inputs)

    def _post_inputs(self, call: ActiveCall, index: int, order: int, args: Any, exact: bool) -> None:
        converted, setup = self.converted, self._changed_setup() if index > 0 else None
        assert converted

        def event(store: Store) -> events.GraphCalled:
            return events.GraphCalled(self.id, index, call.ref, order, converted.call(args, store), exact, setup)

        self.recorder.outbox.post_with_data(event, nbytes(converted.arguments(args)), (self.id, index))

    def _changed_setup(self) -> tuple[Statement, ...] | None:
        """No guard covers the globals and variables that a custom op reads, so they are read again for each call."""
        if not (self._definitions and isinstance(template := self._found.template, Case)):
            return None
        now = self._site_with().call_template()
        if _definitions_in(now) == self._definitions:
            return None
        rest = (statement for statement in template.setup if statement not in self._definitions)
        return tuple(dict.fromkeys([*(statement for statement in now.setup if statement.role != "config"), *rest]))

    def _after_failure(self, call: ActiveCall, index: int, args: Any, error: Exception, recorded: bool) -> None:
        self.recorder.outbox.set_status(Phase.FORWARD)
        if not recorded:
            if compat.watching.is_control_flow(error) or not (self.converted and self._rare_events.allows()):
                return
            self._post_inputs(call, index, call.graphs, args, exact=not self._mutates)
        self._report_failure(index, error, False)

    def _report_failure(self, index: int, error: Exception, is_handled: bool) -> None:
        is_handled |= compat.watching.is_control_flow(error)
        failure = None if is_handled else self.recorder.describe(error, self.stage)
        event = events.GraphReturned(self.id, index, failure) if failure else events.GraphAbandoned(self.id, index)
        self.recorder.outbox.post(event)

    def _after_call(
        self,
        call: ActiveCall,
        index: int,
        args: Any,
        outputs: Any,
        watch: ResultWatch | None,
        backward: BackwardWatch | None,
        log: CollectiveLog | None,
    ) -> None:
        assert self.converted
        late = self.recorder.late_answers
        if watch is None:
            self._reach.attach(outputs)
        try:
            sums = sums_of(outputs)
            if any(total.is_cuda for total in sums):
                late.deliver(wait=watch is not None)
                if watch is None:
                    return late.ask(sums, partial(self._on_late_answer, call.ref))
                late.prepare()
            was_finite, self._was_finite = self._was_finite, are_finite(sums)
        except torch.AcceleratorError as error:  # a device-side assert, which the program has yet to meet
            return self._after_failure(call, index, args, error, recorded=watch is not None)
        turned = was_finite and not self._was_finite
        if watch is None and turned and self._rare_events.allows():
            self._post_inputs(call, index, call.graphs, args, exact=not self._mutates)
            watch = ResultWatch(self.converted.arguments(args), ())
        if watch is None:
            return
        if self._reuse and self.runs_backend and index < _CALLS_WATCHED_FOR_REUSE and self._reuse.reuses(args, outputs):
            self._reuse = None
            self.recorder.outbox.post(events.OutputReused(self.id, call.ref))
        self._post_results(index, tuple(outputs), watch, turned, log)
        if backward:
            # Hooks may change what is saved, and the compiler need not save what eager does.
            is_exact = not (self._mutates_differentiable(watch) or compat.autograd.saved_tensor_hooks())
            backward.attach(watch.args, outputs, with_gradients=self.runs_backend and is_exact)

    def _on_late_answer(self, call: events.CallRef, is_finite: bool) -> None:
        """The call's inputs are gone by now, so the next call is recorded, and the supervisor is told of this one."""
        was_finite, self._was_finite = self._was_finite, is_finite
        if was_finite and not is_finite and self._rare_events.allows():
            self._has_turned = True
            self.recorder.outbox.post(events.TurnedNonFinite(call))

    def _post_results(
        self, index: int, outputs: tuple[Any, ...], watch: ResultWatch, turned: bool, log: CollectiveLog | None
    ) -> None:
        assert self.converted
        inputs = zip(self.converted.graph.inputs, watch.args, strict=True)
        mutated = frozenset(name for name, arg in inputs if isinstance(arg, torch.Tensor) and watch.has_changed(arg))
        live = frozenset(i for i, out in enumerate(outputs) if isinstance(out, torch.Tensor) and out.grad_fn)
        self._mutates |= bool(mutated)
        returned = events.GraphReturned(self.id, index, None, watch.rng, mutated, live, turned)
        try:
            if self.runs_backend:
                return self.recorder.outbox.post_with_data(
                    lambda store: replace(
                        returned, result=watch.observe(outputs, store), exchanges=log.close(store) if log else ()
                    ),
                    watch.nbytes(outputs),
                    (self.id, index),
                )
        except Exception:
            self.recorder.outbox.post(returned)
            raise
        self.recorder.outbox.post(returned)

    @staticmethod
    def _mutates_differentiable(watch: ResultWatch) -> bool:
        """Tell whether a changed input takes gradients into the graph by another way than its outputs."""
        return any(isinstance(arg, torch.Tensor) and arg.requires_grad and watch.has_changed(arg) for arg in watch.args)
