"""Put a scenario together from the snapshots of some calls."""

from __future__ import annotations

import ast
import inspect
import types
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from reprokit.capture.scenario import state
from reprokit.capture.scenario.heap import Heap
from reprokit.capture.scenario.reach import Reach
from reprokit.capture.source.code import body_of, locations
from reprokit.capture.source.project import find_function
from reprokit.model.case import COMPILER, Call, Source, Statement
from reprokit.model.graph import Location
from reprokit.model.origins import is_installed
from reprokit.protocol.store import Store
from reprokit.recorder.values.transforms import Transformed
from reprokit.render.expressions import is_name
from reprokit.worker.saved_calls import LoadedCall

_WATCHED = "watched"


class Scenario:
    def __init__(self, reach: Reach, store: Store, taken: Iterable[str]) -> None:
        self.heap = Heap(reach, store, {*taken, _WATCHED, "result"}, state.create, state.slots_of)
        self._compiled: dict[str, str] = {}

    def add_call(self, call: LoadedCall, contexts: Sequence[str], is_last: bool) -> None:
        """Write what has changed since the call before, and then this one."""
        heap = self.heap
        heap.begin(call)
        transformed = call.callee if isinstance(call.callee, Transformed) else Transformed(call.callee, ())
        call = replace(call, callee=transformed.callee)
        is_module = isinstance(call.callee, torch.nn.Module)
        callee = heap.value(call.callee, "model" if is_module else "function")
        names = _parameters(call.callee.forward if is_module else call.callee)
        arguments = [heap.value(arg, names[at] if at < len(names) else "x") for at, arg in enumerate(call.args)]
        for key, value in call.kwargs.items():
            spelled = heap.value(value, key)
            arguments.append(f"{key}={spelled}" if is_name(key) else f"**{{{key!r}: {spelled}}}")
        heap.finish()
        values = zip([call.callee, *call.args, *call.kwargs.values()], [callee, *arguments], strict=True)
        for value, name in ((value, text.rpartition("=")[2]) for value, text in values):
            if name.isidentifier() and heap.is_known(value) and not torch.is_tensor(value):
                heap.watched[name] = None
        if callee not in self._compiled:
            self._compiled[callee] = heap.fresh("fast")
            heap.emit(f"{self._compiled[callee]} = {COMPILER}({callee})")
        text = f"{'result = ' if is_last else ''}{transformed.around(self._compiled[callee])}({', '.join(arguments)})"
        heap.emit(f"with {', '.join(contexts)}:\n    {text}" if contexts else text)

    def finish(self) -> tuple[Source, Call, list[Statement]]:
        heap = self.heap
        lines = [f"global {', '.join(heap.globals)}"] if heap.globals else []
        # It is an argument, so that what it holds is compared as the state of any input is.
        lines += [*heap.lines, f"{_WATCHED}.update({', '.join(f'{name}={name}' for name in heap.watched)})"]
        body = ast.unparse(ast.parse("\n".join([*lines, "return result"])))
        read = {node.id for node in ast.walk(ast.parse(body)) if isinstance(node, ast.Name)}
        inputs = {name: tensor for name, tensor in heap.inputs.items() if name in read}
        source = Source((*inputs, _WATCHED), body, tuple(_origins(heap.codes.values())), is_scenario=True)
        return source, (*inputs.values(), {}), [Statement(text, "import") for text in heap.imports]


def _parameters(function: Any) -> list[str]:
    try:
        return list(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return []


def _origins(codes: Iterable[types.CodeType]) -> Iterable[Location]:
    for code in dict.fromkeys(sorted(codes, key=lambda code: is_installed(code.co_filename))):
        yield from locations(body_of(find_function(code)), code.co_filename)
