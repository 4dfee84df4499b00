"""Record the real backward pass through one call of a graph: the cotangents that enter it, and what it passes on."""

from __future__ import annotations

import weakref
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from reprokit import compat
from reprokit.model.tensors import Tensor
from reprokit.protocol import events
from reprokit.protocol.store import Store
from reprokit.recorder.collectives import CollectiveLog
from reprokit.recorder.results import MemoryWatch
from reprokit.recorder.values.snapshot import freeze, thaw, unsupported_kind
from reprokit.recorder.values.subclasses import is_traceable, structure_of, values_of

if TYPE_CHECKING:
    from reprokit.recorder.recorder import Recorder

Edge = tuple[Any, int]  # an autograd node, and one of its inputs


class BackwardWatch:
    """Hooks the autograd nodes that the call makes. Gradients are read on the edges that leave them.

    A hook on an input itself would also see what the rest of the program adds to its gradient.
    """

    def __init__(self, recorder: Recorder, graph: int, index: int, inputs: list[Any]) -> None:
        self._recorder, self._graph, self._index = recorder, graph, index
        self._first_node = compat.autograd.next_autograd_node()
        tensors = {
            f"args[{i}].grad": t for i, t in enumerate(inputs) if isinstance(t, torch.Tensor) and t.requires_grad
        }
        self._leaves = {id(t): path for path, t in reversed(tensors.items()) if t.is_leaf}
        self._edges = {(t.grad_fn, t.output_nr): path for path, t in reversed(tensors.items()) if not t.is_leaf}
        # Gradients by path, and cotangents by output. Most have one term, which goes straight into the parcel.
        self._sums: dict[str | int, Tensor | torch.Tensor] = {}
        self._parcel = recorder.outbox.new_parcel()
        self._views: list[tuple[torch.Tensor, int]] = []
        self._outputs: dict[int, weakref.ref[torch.Tensor]] = {}
        self._structures: dict[int, Any] = {}  # of the outputs
        self._log = CollectiveLog(graph, index, "backward")
        self._inbox, self._memory = recorder.outbox.folder, MemoryWatch(())
        self._prehooks: list[Any] = []
        self._with_gradients = self._started = self._ended = self._is_disturbed = False

    def attach(self, inputs: Any, outputs: Any, with_gradients: bool) -> None:
        made = range(self._first_node, compat.autograd.next_autograd_node())
        entries: dict[Edge, int] = {}
        for position, out in enumerate(outputs):
            if isinstance(out, torch.Tensor) and out.grad_fn and compat.autograd.number_of(out.grad_fn) in made:
                entries.setdefault((out.grad_fn, out.output_nr), position)
                self._outputs[position] = weakref.ref(out)
                self._structures[position] = structure_of(out)
                if compat.tensors.is_view(out):  # changing it in place would send gradients around its node
                    self._views.append((out.detach(), compat.tensors.version_of(out)))
        routes = self._routes(entries, made) if with_gradients else None
        self._with_gradients, self._edges = routes is not None, {}
        self._memory = MemoryWatch([*inputs, *outputs] if routes else ())
        for node in dict.fromkeys(node for node, _ in entries):
            slots = {slot: position for (owner, slot), position in entries.items() if owner is node}
            self._prehooks.append(node.register_prehook(partial(_unless_traced, partial(self._entered, slots))))
        for node, route in (routes or {}).items():
            node.register_hook(partial(_unless_traced, partial(self._passed_on, route)))

    def _routes(self, entries: dict[Edge, int], made: range) -> dict[Any, dict[int, str | int]] | None:
        """For each of the call's nodes, find the results that go to an input or to an output's node.

        Returns None if one goes anywhere else, as it does to the base of a view.
        """
        routes: dict[Any, dict[int, str | int]] = {}
        pending = list(dict.fromkeys(node for node, _ in entries))
        seen = set(pending)
        while pending:
            node = pending.pop()
            for position, edge in enumerate(node.next_functions):
                if (child := edge[0]) is None:
                    continue
                if compat.autograd.number_of(child) in made:
                    target: str | int | None = entries.get(edge)
                    if child not in seen:
                        seen.add(child)
                        pending.append(child)
                elif (
                    target := self._edges.get(edge) or self._leaves.get(id(getattr(child, "variable", None)))
                ) is None:
                    return None
                if target is not None:
                    routes.setdefault(node, {})[position] = target
        return routes

    def _entered(self, slots: dict[int, int], cotangents: Any) -> None:
        if self._recorder.comes_too_late(self._inbox) or self._ended:
            return
        with self._recorder.guarded():
            if not self._started:
                self._started = True
                self._recorder.costs.in_backward_of(self._graph if self._index == 0 else None)
                compat.autograd.after_backward_pass(self._end)
                self._recorder.outbox.post(events.BackwardStarted(self._graph, self._index))
                self._is_disturbed, self._memory = self._differs_from_a_replay(), MemoryWatch(())
            self._recorder.collectives.log = self._log
            for slot, position in slots.items():
                self._add(position, cotangents[slot], 1)

    def _differs_from_a_replay(self) -> bool:
        """A replay's backward pass follows at once, outside autocast, with the cotangents that our hooks have seen."""
        return (
            any(map(torch.is_autocast_enabled, ("cpu", "cuda")))
            or any(len(handle.hooks_dict_ref() or ()) > 1 for handle in self._prehooks)
            or self._memory.has_changed()
        )

    def _passed_on(self, route: dict[int, str | int], gradients: Any, _: Any) -> None:
        if self._started and not self._ended:
            with self._recorder.guarded():
                for position, target in route.items():
                    # What one output's node gets from within the graph is no part of its cotangent.
                    self._add(target, gradients[position], 1 if isinstance(target, str) else -1)

    def _add(self, key: str | int, gradient: torch.Tensor | None, sign: int) -> None:
        if gradient is None:
            return
        was_exact, self._with_gradients = self._with_gradients, False
        if isinstance(key, int) and structure_of(gradient) != self._structures[key]:
            was_exact = False  # the compiler converts it first
        if is_traceable(gradient) and (found := values_of(gradient)):
            key, gradient = key if isinstance(key, int) else key + found[0], found[1]
            was_exact &= key not in self._sums  # two placements do not add up
        gradient = compat.distributed.awaited(gradient)
        if not was_exact or unsupported_kind(gradient):  # only which outputs are reached is of use
            self._sums.setdefault(key, torch.zeros(0, device="cpu"))
            return
        if (total := self._sums.get(key)) is None and sign > 0:
            with self._recorder.outbox.writing(gradient.nbytes):
                self._sums[key] = freeze(gradient, self._parcel)
        else:
            total = thaw(total, self._parcel) if isinstance(total, Tensor) else total
            term = gradient.detach().to("cpu", copy=True).mul_(sign)
            self._sums[key] = term if total is None else term.add_(total)
        self._with_gradients = True

    def _end(self) -> None:
        sums, views = self._sums, self._views
        self._ended, self._sums, self._views, self._log.is_open = True, {}, [], False
        exact = self._with_gradients and all(compat.tensors.version_of(view) == version for view, version in views)

        held = {position: output() for position, output in self._outputs.items()}
        retained = frozenset(
            at for at, out in held.items() if out is not None and compat.autograd.gradient_is_watched(out)
        )

        def event(store: Store) -> events.BackwardEnded:
            wanted = {key: total for key, total in sums.items() if exact or isinstance(key, int)}
            frozen = {key: each if isinstance(each, Tensor) else freeze(each, store) for key, each in wanted.items()}
            cotangents = {key: each for key, each in frozen.items() if isinstance(key, int)}
            gradients = {key: each for key, each in frozen.items() if isinstance(key, str)}
            return events.BackwardEnded(
                self._graph,
                self._index,
                cotangents,
                gradients,
                retained,
                self._log.close(store),
                self._is_disturbed,
            )

        with self._recorder.guarded():
            self._recorder.costs.in_backward_of(None)
            size = sum(total.nbytes for total in sums.values() if isinstance(total, torch.Tensor))
            self._recorder.outbox.post_with_data(event, size, (self._graph, self._index), self._parcel)


class ReachWatch:
    """Tells which outputs the first backward pass outside the sample comes through. The sample may have had none."""

    def __init__(self, recorder: Recorder, graph: int) -> None:
        self._recorder, self._graph, self._reached = recorder, graph, set[int]()
        self._inbox = recorder.outbox.folder

    def attach(self, outputs: Any) -> None:
        for position, out in enumerate(() if self._reached else outputs):
            if isinstance(out, torch.Tensor) and out.grad_fn:
                out.grad_fn.register_prehook(partial(_unless_traced, partial(self._entered, position, out.output_nr)))

    def _entered(self, position: int, slot: int, cotangents: Any) -> None:
        if self._recorder.comes_too_late(self._inbox):
            return
        if cotangents[slot] is not None and position not in self._reached:
            self._reached.add(position)
            with self._recorder.guarded():
                self._recorder.outbox.post(events.OutputReached(self._graph, position))


def _unless_traced(hook: Any, *args: Any) -> None:
    """Compiled autograd traces hooks into its graph, where this one must be nothing. Elsewhere it is never compiled."""
    if not torch.compiler.is_compiling():
        hook(*args)


compat.dynamo.never_compile(_unless_traced, BackwardWatch._end)
