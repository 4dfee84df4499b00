"""Record compiled code that is entered without Dynamo. What has nothing to be compared with is a site all the same."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from reprokit import compat
from reprokit.model.case import AOT_COMPILE
from reprokit.model.errors import Unsupported
from reprokit.protocol import events
from reprokit.recorder.calls import Subject
from reprokit.recorder.graphs import LostGraph, WatchedGraph

if TYPE_CHECKING:
    from reprokit.recorder.recorder import Recorder

_NO_REFERENCE = "it runs {} that comes without its graph or source. Test the program that compiles it"


class Entries:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._precompiled = WeakIdKeyDictionary()  # each with its Subject

    def install(self) -> None:
        recorder, entries = self.recorder, compat.entries
        for module, patch, around in (
            (entries.INDUCTOR_CODE, entries.inductor_code_calls, self._around_inductor_code),
            (entries.PACKAGES, entries.package_calls, self._around_package),
            (entries.LIBRARIES, entries.library_loads, self._around_library),
            (entries.PRECOMPILED, entries.precompiled_calls, self._around_precompiled),
        ):
            recorder.patch_once_imported(module, partial(patch, around))

    def _is_nested(self) -> bool:
        thread = self.recorder.thread
        is_in_a_call = thread.call or thread.depth or compat.autograd.inside_compiled_backward()
        return bool(is_in_a_call or torch.compiler.is_compiling())

    # Graphs that the program hands to Inductor

    def around_compilation(self, name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        recorder, given = self.recorder, {}
        with contextlib.suppress(TypeError):  # torch says what is wrong with the arguments
            given = inspect.signature(function).bind(*args, **kwargs).arguments
        if self._is_nested() or not isinstance(given.get("gm"), torch.fx.GraphModule):
            return function(*args, **kwargs)
        recorder.compiled_anything, compile_it = True, partial(function, *args, **kwargs)
        if recorder.plan.all_uncompiled:
            return self._watched(name, given["gm"].forward, None)
        site = partial(recorder.site, "inductor", {"entry": name, "options": dict(given.get("options") or {})})
        with recorder.new_call(name) as call:
            with recorder.guarded(call):
                call.look_around()
            graph = recorder.watch_graph(call, site, None, given["gm"], list(given["example_inputs"]))
            return self._watched(name, graph.compiled_by(compile_it), graph)

    def _watched(self, entry: str, compiled: Any, graph: WatchedGraph | LostGraph | None) -> Any:
        """An artifact keeps its methods, such as `save`."""

        def around(function: Callable[..., Any], args: Any) -> Any:
            if self._is_nested():
                return function(*args)
            with self.recorder.new_call(entry):
                return graph.run(function, args) if graph else function(*args)

        if inspect.isroutine(compiled):
            return functools.wraps(compiled)(lambda *args: around(compiled, args))
        kind = type(compiled)
        call = {"__call__": lambda artifact, *args: around(partial(kind.__call__, artifact), args)}
        compiled.__class__ = type(kind.__name__, (kind,), call)
        return compiled

    # Functions from aot_compile, which hold their own bytecode

    def _around_precompiled(self, run: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        recorder, action, subject = self.recorder, partial(run, *args, **kwargs), None
        if self._is_nested():
            return action()
        with recorder.new_call(AOT_COMPILE) as call:
            with recorder.guarded(call):
                call.compiled = args[0] not in self._precompiled
                if call.compiled:
                    call.look_around()
                    self._precompiled[args[0]] = self._subject(args[0])
                subject = self._precompiled[args[0]]
            if subject and recorder.plan.all_uncompiled:
                return subject.callee(*args[1:], **kwargs)
            return call.run(subject, action, args[1:], kwargs) if subject else action()

    def _subject(self, precompiled: Any) -> Subject:
        backend = compat.entries.backend_of(precompiled)
        if not (backend and compat.dynamo.find_backend(backend)):
            raise Unsupported(f"its backend, {backend}, has no registered name")
        site = partial(self.recorder.site, backend, {"entry": AOT_COMPILE, "nopython": True})
        return Subject(self.recorder, compat.entries.original_of(precompiled), site, (AOT_COMPILE, id(precompiled)))

    # All else that runs generated code

    def _around_inductor_code(self, run: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        is_backward = compat.compilation.is_backward(args[0]) or compat.autograd.inside_compiled_backward()
        if self.recorder.is_inside_a_call or is_backward:  # its forward pass was seen
            return run(*args, **kwargs)
        return self._refuse("CompiledFxGraph", "code of Inductor's", partial(run, *args, **kwargs))

    def _around_package(
        self, run: Callable[..., Any], args: Any, kwargs: dict[str, Any], entry: str = "aoti_load_package"
    ) -> Any:
        if self._is_nested():
            return run(*args, **kwargs)
        return self._refuse(entry, "an AOTInductor package", partial(run, *args, **kwargs))

    def _around_library(self, load: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        return compat.watching.with_around(load(*args, **kwargs), partial(self._around_package, entry="aot_load"))

    def _refuse(self, entry: str, what: str, action: Callable[[], Any]) -> Any:
        with self.recorder.new_call(entry) as call:
            with self.recorder.guarded(call):
                if call.wanted:  # as the first call from each line is
                    self.recorder.outbox.post(events.CallRefused(call.ref, _NO_REFERENCE.format(what)))
            return action()
