"""Record torch.export and AOTInductor: the export counts as a call, and so does each call of what it makes."""

from __future__ import annotations

import contextlib
import copy
import inspect
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from reprokit import compat
from reprokit.model.outcome import AOTI, EXPORT
from reprokit.recorder.calls import Subject
from reprokit.recorder.values.rebuild import Export

if TYPE_CHECKING:
    from reprokit.recorder.recorder import Recorder


class Exports:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._programs = WeakIdKeyDictionary()  # each with its Export, and its code as it was exported
        self._packages: dict[str, Export] = {}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        watching = compat.watching
        with (
            watching.exports(self._around_export, self._around_package),
            watching.exported_modules(self._around_module),
            watching.packaged_model_calls(self._around_load),
        ):
            yield

    def around(self, name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Watch a call of `export` or `aoti_compile_and_package` that began before this was installed."""
        return (self._around_export if name == "export" else self._around_package)(function, args, kwargs)

    def _is_the_users(self) -> bool:
        return not (self.recorder.thread.call or compat.watching.made_by_torch())

    def _around_export(self, export: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        made = None
        with self.recorder.guarded(), contextlib.suppress(TypeError):  # torch says what is wrong with the arguments
            given = dict(inspect.signature(export).bind(*args, **kwargs).arguments)
            if isinstance(given["mod"], torch.nn.Module) and self._is_the_users():
                made = Export(given.pop("mod"), given.pop("args"), given.pop("kwargs", None) or {}, given)
        if made is None:
            return export(*args, **kwargs)
        program = self._compiling(made, partial(export, *args, **kwargs))
        self._programs[program] = (made, program.graph_module.code)
        return program

    def _around_package(self, package: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        program, made = args[0] if args else kwargs.get("exported_program"), None
        with self.recorder.guarded():
            if program and program.example_inputs and self._is_the_users():
                example_args, example_kwargs = program.example_inputs
                made = self._export_of(program) or Export(program.module(), example_args, example_kwargs, {})
                made = replace(made, inductor_configs=dict(kwargs.get("inductor_configs") or {}))
        if made is None:
            return package(*args, **kwargs)
        path = self._compiling(made, partial(package, *args, **kwargs))
        if isinstance(path, str | os.PathLike):
            self._packages[os.path.abspath(path)] = made
        return path

    def _export_of(self, program: Any) -> Export | None:
        """Return how the program was made, unless a pass has changed it since."""
        made, code = self._programs.get(program, (None, None))
        return made if made and code == program.graph_module.code else None

    def _around_module(self, unlift: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        module = unlift(*args, **kwargs)
        with self.recorder.guarded():
            if (made := self._export_of(args[0])) and self._is_the_users():
                # Each graph module has a class of its own, and gets a new __call__ when its graph is changed.
                self._watch_calls(type(module), made, "ExportedProgram.module")
        return module

    def _around_load(self, load: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        model, path = load(*args, **kwargs), args[0] if args else kwargs.get("path")
        with self.recorder.guarded():
            if isinstance(path, str | os.PathLike) and (made := self._packages.get(os.path.abspath(path))):
                model.__class__ = type(type(model).__name__, (type(model),), {})
                self._watch_calls(type(model), made, "aoti_load_package")
        return model

    def _watch_calls(self, owner: Any, made: Export, entry: str) -> None:
        call_it, subject, recorder = owner.__call__, self._subject(made, "calls"), self.recorder

        def watched(instance: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or recorder.thread.call:
                return call_it(instance, *args, **kwargs)
            with recorder.new_call(entry) as call:
                return call.run(subject, partial(call_it, instance, *args, **kwargs), args, kwargs)

        owner.__call__ = watched

    def _compiling(self, made: Export, action: Callable[[], Any]) -> Any:
        self.recorder.compiled_anything = True
        with self.recorder.new_call(
            "torch.export" if made.inductor_configs is None else "aoti_compile_and_package"
        ) as call:
            call.wanted = call.compiled = True
            return call.run(self._subject(made, "exports"), action, made.args, made.kwargs, observed=False)

    def _subject(self, made: Export, variant: str) -> Subject:
        stage = EXPORT if made.inductor_configs is None else AOTI
        how = {"exports": stage, "strict": made.options.get("strict"), "options": copy.copy(made.inductor_configs)}
        subject = Subject(self.recorder, made.model, lambda: self.recorder.site("inductor", how), (stage, variant))
        subject.export = made
        return subject
