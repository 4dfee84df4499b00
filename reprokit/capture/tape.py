"""Record a graph from a plain eager run, for calls of which Dynamo gives none."""

from __future__ import annotations

import inspect
import linecache
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from reprokit import compat
from reprokit.capture.callables import normalised, target_of
from reprokit.capture.source.project import is_readable
from reprokit.compat.origins import is_torchs_or_ours
from reprokit.model.case import Case
from reprokit.model.errors import Unsupported
from reprokit.model.graph import Graph, Location, Namer, Node, Ref
from reprokit.protocol.store import Store
from reprokit.recorder.values.snapshot import Snapshots
from reprokit.worker.constants import to_data

_GRAD_SWITCH = "torch._C._set_grad_enabled"


class Tape:
    def __init__(self, store: Store) -> None:
        self._snapshots = Snapshots(store)
        self._namer = Namer()
        self._known = WeakIdKeyDictionary()  # each live tensor's Ref
        self._inputs: dict[str, tuple[Any, torch.Tensor, int]] = {}
        self._nodes: list[Node] = []

    def add(self, func: Any, args: Any, kwargs: Any) -> Node:
        """Record a call that is about to be made, and return its node."""
        if getattr(func, "__name__", "") == "__get__":
            target, args = "getattr", (*args, func.__self__.__name__)
        else:
            target = target_of(func)
        self._snapshots.expect(leaf for leaf in compat.tree_leaves((args, kwargs)) if not self._knows(leaf))
        node = Node("", target, to_data(tuple(args), self._ref), to_data(dict(kwargs), self._ref), _caller())
        node = normalised(replace(node, name=self._namer.fresh(node.op.strip("_") or "value")))
        self._nodes.append(node)
        return node

    def finish(self, node: Node, result: Any) -> None:
        if isinstance(result, torch.Tensor):
            self._known[result] = Ref(node.name)
        elif isinstance(result, (tuple, list)) and any(map(torch.is_tensor, result)):
            for index, item in enumerate(result):
                self._nodes.append(
                    Node(self._namer.fresh("getitem"), "operator.getitem", (Ref(node.name), index), {}, node.location)
                )
                self.finish(self._nodes[-1], item)
        elif (
            node.op not in ("setitem", "item")
            and not node.target.startswith("torch.ops.")
            and node.target != _GRAD_SWITCH
        ):
            self._nodes.remove(node)  # a question such as size(), whose answer is now a constant

    def _knows(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value in self._known

    def _ref(self, tensor: torch.Tensor) -> Ref:
        if not self._knows(tensor):
            name = self._namer.fresh("weight" if isinstance(tensor, torch.nn.Parameter) else "x")
            self._inputs[name] = (self._snapshots.take(tensor), tensor, compat.tensors.version_of(tensor))
            self._known[tensor] = Ref(name)
        return self._known[tensor]

    def case(self, result: Any = None, finished: bool = False) -> Case:
        """Return the case of a finished call, or of the ops up to and including one that has not returned."""
        returned = [self._known[leaf] for leaf in compat.tree_leaves(result) if self._knows(leaf)]
        outputs = returned if finished else [Ref(node.name) for node in self._nodes[-1:] if node.op != "setitem"]
        with compat.modes.unobserved():
            values = [
                replace(value, leaf=value.leaf or compat.tensors.version_of(live) == version)
                for value, live, version in self._inputs.values()
            ]
        return Case(Graph(tuple(self._inputs), tuple(self._nodes), tuple(outputs)), ()).with_calls([tuple(values)])


class Taping(TorchFunctionMode):
    """A mode that records each op on a tape.

    `before_op` gets the op's number before it runs, since it may never return.
    """

    def __init__(self, tape: Tape, before_op: Callable[[int], None]) -> None:
        super().__init__()
        self.tape, self.before_op = tape, before_op
        self.count = 0
        self.problem: Unsupported | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, node = kwargs or {}, None
        try:
            node = self.tape.add(func, args, kwargs)
        except Unsupported as error:
            problem = error
        self.count += 1
        self.before_op(self.count)
        result = func(*args, **kwargs)
        if node:
            self.tape.finish(node, result)
        elif any(map(torch.is_tensor, compat.tree_leaves(result))):
            self.problem = self.problem or problem
        return result


def _caller() -> Location | None:
    frame = inspect.currentframe()
    while frame and is_torchs_or_ours(frame.f_code.co_filename):
        frame = frame.f_back
    if frame is None or not is_readable(file := frame.f_code.co_filename):
        return None
    return Location(file, frame.f_lineno, linecache.getline(file, frame.f_lineno).strip())
