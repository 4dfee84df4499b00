"""Record torch.export and AOTInductor: the export counts as a call, and so does each call of what it makes."""

from __future__ import annotations

import contextlib
import copy
import inspect
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from reprokit import compat
from reprokit.model.case import OWN_BUFFERS
from reprokit.model.outcome import AOTI, EXPORT
from reprokit.protocol import events
from reprokit.recorder.calls import ActiveCall, Subject
from reprokit.recorder.results import nbytes
from reprokit.recorder.values.rebuild import AfterEarlierCalls, Export

if TYPE_CHECKING:
    from reprokit.recorder.recorder import Recorder


_MOST_EARLIER, _LARGEST_INPUTS = 256, 2**20
_TOO_LONG = f"its package changes buffers, which are followed for {_MOST_EARLIER} calls with up to 1 MiB of inputs"


class _Made(NamedTuple):
    export: Export
    remembered: compat.modules.Remembered

    @staticmethod
    def now(export: Export) -> _Made:
        return _Made(export, compat.modules.Remembered(export.model))


class _Exported(Subject):
    """An export does not follow later changes to its model, so it is compared with the model as it was."""

    def __init__(self, recorder: Recorder, made: _Made, callee: Any, variant: str) -> None:
        export = made.export
        stage = EXPORT if export.inductor_configs is None else AOTI
        how = {"exports": stage, "strict": export.options.get("strict"), "options": copy.copy(export.inductor_configs)}
        if isinstance(callee, AfterEarlierCalls):
            how["entry"], variant = OWN_BUFFERS, f"{variant} {id(callee)}"
        super().__init__(recorder, callee, lambda: recorder.site("inductor", how), (stage, variant))
        self.export, self._remembered = export, made.remembered

    def before_snapshot(self) -> None:
        model = self._remembered.model()
        self.export = replace(self.export, model=model)
        self.callee = replace(self.callee, model=model) if isinstance(self.callee, AfterEarlierCalls) else model


class Exports:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._programs = WeakIdKeyDictionary()  # each with how it was made, and its code as it was exported
        self._packages: dict[str, tuple[_Made, Any]] = {}  # each with what stands for it in eager

    def _is_the_users(self) -> bool:
        return not (self.recorder.thread.call or compat.watching.made_by_torch())

    def around_export(self, export: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        made = None
        with self.recorder.guarded(), contextlib.suppress(TypeError):  # torch says what is wrong with the arguments
            given = dict(inspect.signature(export).bind(*args, **kwargs).arguments)
            if isinstance(given["mod"], torch.nn.Module) and self._is_the_users():
                made = _Made.now(Export(given.pop("mod"), given.pop("args"), given.pop("kwargs", None) or {}, given))
        if made is None:
            return export(*args, **kwargs)
        program = self._compiling(made, made.export.model, partial(export, *args, **kwargs))
        with self.recorder.guarded():  # exporting has left copies of the model's containers
            self._programs[program] = (_Made.now(made.export), program.graph_module.code)
        return program

    def around_package(self, package: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        program, made, callee = args[0] if args else kwargs.get("exported_program"), None, None
        with self.recorder.guarded():
            if program and program.example_inputs and self._is_the_users():
                inputs, keywords = program.example_inputs
                made = self._export_of(program) or _Made.now(Export(program.module(), inputs, keywords, {}))
                configs, model = dict(kwargs.get("inductor_configs") or {}), made.remembered.model()
                made = made._replace(export=replace(made.export, inductor_configs=configs))
                held = compat.modules.named_tensors(model, True) if compat.inductor.changes_buffers(program) else ()
                buffers = {name: buffer.detach().clone() for name, buffer in held}
                callee = AfterEarlierCalls(model, buffers, []) if buffers else model
        if made is None or callee is None:
            return package(*args, **kwargs)
        path = self._compiling(made, callee, partial(package, *args, **kwargs))
        if isinstance(path, str | os.PathLike):
            self._packages[os.path.abspath(path)] = made, callee
        return path

    def _export_of(self, program: Any) -> _Made | None:
        """Return how the program was made, unless a pass has changed it since."""
        made, code = self._programs.get(program, (None, None))
        return made if made and code == program.graph_module.code else None

    def around_module(self, unlift: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        module = unlift(*args, **kwargs)
        with self.recorder.guarded():
            if (made := self._export_of(args[0])) and self._is_the_users():
                # Each graph module has a class of its own, and gets a new __call__ when its graph is changed.
                self._watch_calls(type(module), made, made.export.model, "ExportedProgram.module")
        return module

    def around_load(self, load: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        model, path = load(*args, **kwargs), args[0] if args else kwargs.get("path")
        with self.recorder.guarded():
            if isinstance(path, str | os.PathLike) and (known := self._packages.get(os.path.abspath(path))):
                made, callee = known
                callee = replace(callee, calls=[]) if isinstance(callee, AfterEarlierCalls) else callee
                model.__class__ = type(type(model).__name__, (type(model),), {})
                self._watch_calls(type(model), made, callee, "aoti_load_package")
        return model

    def _watch_calls(self, owner: Any, made: _Made, callee: Any, entry: str) -> None:
        call_it, subject, recorder = owner.__call__, _Exported(self.recorder, made, callee, "calls"), self.recorder

        def watched(instance: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or recorder.thread.call:
                return call_it(instance, *args, **kwargs)
            with recorder.new_call(entry) as call:
                action = partial(call_it, instance, *args, **kwargs)
                if isinstance(callee, AfterEarlierCalls):
                    return self._with_history(call, subject, action, args, kwargs)
                return call.run(subject, action, args, kwargs)

        owner.__call__ = watched

    def _with_history(self, call: ActiveCall, subject: Subject, action: Any, args: Any, kwargs: Any) -> Any:
        """Only the inputs of all earlier calls tell what the package's buffers should hold."""
        earlier, inputs = subject.callee.calls, None
        with self.recorder.guarded(call):
            if len(earlier) < _MOST_EARLIER and nbytes([args, kwargs]) <= _LARGEST_INPUTS:
                inputs = compat.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), (args, kwargs))
        if subject.function.too_large:
            return action()
        try:
            return call.run(subject, action, args, kwargs)
        finally:
            earlier += [inputs] if inputs else []
            with self.recorder.guarded(call):
                if not inputs:
                    subject.function.too_large = _TOO_LONG
                    self.recorder.outbox.post(events.CallRefused(call.ref, _TOO_LONG))

    def _compiling(self, made: _Made, callee: Any, action: Callable[[], Any]) -> Any:
        self.recorder.compiled_anything = True
        export = made.export
        entry = "torch.export" if export.inductor_configs is None else "aoti_compile_and_package"
        with self.recorder.new_call(entry) as call:
            call.wanted = call.compiled = True
            subject = _Exported(self.recorder, made, callee, "exports")
            return call.run(subject, action, export.args, export.kwargs, observed=False)
