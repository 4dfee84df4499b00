"""Source-level cases: each function of the user's that a call enters, with the arguments that it got."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import traceback
import types
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from reprokit import compat
from reprokit.capture.source.code import body_of, free_names, indented, locations, out_of_its_module, renamed
from reprokit.capture.source.definitions import Definitions
from reprokit.capture.source.objects import Objects
from reprokit.capture.source.project import Scope, find_function
from reprokit.compat.origins import is_torchs_or_ours
from reprokit.model.case import COMPILER, Call, Source
from reprokit.model.errors import Unsupported
from reprokit.model.graph import Namer
from reprokit.model.origins import is_installed, is_pythons
from reprokit.protocol.store import Store
from reprokit.recorder.values.observe import tensors_in
from reprokit.recorder.values.rebuild import AfterEarlierCalls
from reprokit.recorder.values.snapshot import Snapshots
from reprokit.worker.profiling import profiled_by

_TOOLS = ("<frozen importlib", *(compat.TORCH_FOLDER + part for part in ("_dynamo/convert", "_higher_order_ops/")))
_NOT_PLAIN = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_PER_FUNCTION, _IN_ALL = 2, 60


@contextlib.contextmanager
def each_frame(visit: Callable[[types.FrameType], None]) -> Iterator[None]:
    visits: Counter[types.CodeType] = Counter()
    passed_over: set[types.CodeType] = set()

    def profile(frame: types.FrameType, event: str, _: Any) -> None:
        code = frame.f_code
        if event != "call" or code in passed_over:
            return
        if _can_be_a_case(code) and visits[code] < _PER_FUNCTION and visits.total() < _IN_ALL:
            visits[code] += 1
            if _is_called_by_a_tool(frame):
                passed_over.add(code)
                del visits[code]
                return
            with contextlib.suppress(Unsupported, SyntaxError, RecursionError):
                visit(frame)

    with profiled_by(profile):
        yield


def _is_called_by_a_tool(frame: types.FrameType) -> bool:
    """Even in eager, scan and cond start the compiler, which has libraries of its own."""
    callers = (caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame))
    return is_installed(frame.f_code.co_filename) and any(file.startswith(_TOOLS) for file in callers)


@functools.cache
def _can_be_a_case(code: types.CodeType) -> bool:
    file = code.co_filename
    is_numpys = "-packages/numpy/" in file  # Dynamo traces an implementation of its own in NumPy's place
    is_foreign = is_pythons(file) or is_torchs_or_ours(file) or is_numpys or file.startswith("<")
    dunder = code.co_name.startswith("__") and code.co_name != "__call__"
    comprehension = code.co_name.startswith("<") and code.co_name != "<lambda>"
    return not (is_foreign or dunder or comprehension or code.co_flags & _NOT_PLAIN)


def frame_as_source(frame: types.FrameType, definitions: Definitions, store: Store) -> tuple[Source, Call]:
    """The function's own statements become the body of `forward`."""
    scope, values = Scope.of_frame(frame), dict(frame.f_locals)
    function = out_of_its_module(find_function(frame.f_code), frame.f_globals)
    body = [statement for statement in body_of(function) if not isinstance(statement, ast.Nonlocal)] or [ast.Pass()]
    values.pop("__class__", None)
    names = free_names(f"def function({', '.join(values)}):\n{indented(ast.unparse(ast.Module(body, [])))}")
    # Global tensors and modules become arguments, so that every run gets its own.
    values.update({name: scope.values[name] for name in names if _holds_state(scope.values.get(name))})
    aliases = definitions.require(ast.Module(body, []), [name for name in names if name not in values], scope)
    read = {node.id for statement in body for node in ast.walk(statement) if isinstance(node, ast.Name)}
    values = {name: value for name, value in values.items() if name in read}
    aliases["self"] = Namer(read).fresh("module")
    body = renamed(ast.Module(body, []), aliases).body
    origins = tuple(locations(body, scope.file))
    source = Source(tuple(aliases.get(name, name) for name in values), ast.unparse(ast.Module(body, [])), origins)
    return source, _record(list(values.values()), definitions, store)


def call_as_source(
    callee: Any, args: Any, kwargs: dict[str, Any], definitions: Definitions, store: Store
) -> tuple[Source, Call]:
    """The whole compiled call, as one statement."""
    names = [f"x{index}" for index in range(len(args))]
    named = {"kwargs": kwargs} if kwargs else {}
    body = f"return model({', '.join([*names, *(f'**{name}' for name in named)])})"
    return Source(("model", *names, *named), body), _record([callee, *args, *named.values()], definitions, store)


def package_as_source(
    history: AfterEarlierCalls, args: Any, kwargs: dict[str, Any], definitions: Definitions, store: Store
) -> tuple[Source, Call]:
    """All calls of a package so far. Eager gets a copy of the model, since a package has its own buffers."""
    definitions.add("import copy", "import")
    values, lines = {"model": history.as_packaged()}, ["model = copy.deepcopy(model)"]
    for owner, _, name in (path.rpartition(".") for path in history.buffers):  # `rebuild` makes plain attributes
        module = f"model.get_submodule({owner!r})" if owner else "model"
        lines.append(f"{module}.register_buffer({name!r}, vars({module}).pop({name!r}, {module}.{name}))")
    lines.append(f"package = {COMPILER}(model)")
    for number, (given, named) in enumerate([*history.calls, (args, kwargs)]):
        positional = {f"x{number}_{at}": value for at, value in enumerate(given)}
        keywords = {f"kwargs{number}": named} if named else {}
        values |= positional | keywords
        lines.append(f"package({', '.join([*positional, *(f'**{name}' for name in keywords)])})")
    lines[-1] = f"return {lines[-1]}"
    return Source(tuple(values), "\n".join(lines), is_scenario=True), _record(list(values.values()), definitions, store)


def _holds_state(value: Any) -> bool:
    return isinstance(value, torch.nn.Module) or (not callable(value) and bool(tensors_in("", value)))


def _record(values: list[Any], definitions: Definitions, store: Store) -> Call:
    snapshots = Snapshots(store)
    snapshots.expect(tensors_in("", values).values())
    return tuple(Objects(definitions, lambda tensor: replace(snapshots.take(tensor), leaf=True)).data(values))
