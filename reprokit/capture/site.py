"""One use of torch.compile in a script: its settings, and the code that its cases must carry."""

from __future__ import annotations

import ast
import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from reprokit import compat
from reprokit.capture.compiled_autograd import BackwardGraph
from reprokit.capture.fx import ConvertedGraph
from reprokit.capture.global_state import GlobalState
from reprokit.capture.patches import Patches
from reprokit.capture.source.definitions import Definitions
from reprokit.capture.source.patching import original_of, patch_statements
from reprokit.capture.source.project import Project, Scope, nodes_in
from reprokit.capture.source.registrations import carry_registrations, import_packages, import_registering_modules
from reprokit.model.case import DIRECT_BACKENDS, STAND_IN, WHOLE_CALL, Call, Case, Settings, Source
from reprokit.model.errors import CannotTest, Unsupported
from reprokit.model.graph import Code, Graph
from reprokit.model.options import OWN_PREDICATE
from reprokit.model.outcome import EAGER, ladder, stage_of_backend
from reprokit.protocol.environment import case_env
from reprokit.protocol.jobs import CaptureSetup
from reprokit.recorder.values.observe import with_current_modes


def chosen_function(spec: str, cwd: Path, option: str) -> Any:
    """What an option names as module:function, or file.py:function."""
    module, _, function = spec.rpartition(":")
    sys.path.append(str((cwd / module).parent if module.endswith(".py") else cwd))
    try:
        return getattr(importlib.import_module(_module_name(module)), function)
    except Exception as error:
        raise CannotTest(f"{option} {spec} cannot be loaded ({error}). Give it as module:function.") from None


def import_modules(specs: tuple[str, ...], cwd: Path) -> None:
    """What --import names: modules, or files."""
    for spec in specs:
        sys.path.append(str((cwd / spec).parent if spec.endswith(".py") else cwd))
        try:
            importlib.import_module(_module_name(spec))
        except (Exception, SystemExit) as error:
            raise CannotTest(f"--import {spec} fails ({type(error).__name__}: {error}). Check the name.") from None


def _module_name(spec: str) -> str:
    return Path(spec).stem if spec.endswith(".py") else spec


class CompileSite:
    def __init__(
        self,
        setup: CaptureSetup,
        project: Project,
        global_state: GlobalState,
        patches: Patches,
        backend: Any,
        options: dict[str, Any],
        predicate: Any = None,
        scopes: list[Scope] | None = None,
    ) -> None:
        self.setup, self.project, self.global_state, self.patches = setup, project, global_state, patches
        self.scopes = scopes or project.live_scopes()
        self.on_note: Callable[[str], None] = lambda text: None
        self.on_left_out = self.on_note  # a setting that cases lack
        self.backend, self.mode, self.options = compat.dynamo.unwrap_backend(backend)
        self.overridden = setup.options.backend is not None and setup.options.backend != self.backend
        if setup.options.backend and self.overridden:
            spec = setup.options.backend
            self.backend = chosen_function(spec, setup.cwd, "--backend") if ":" in spec else spec
            self.mode, self.options = None, {}
        self.exports = options.get("exports") if not self.overridden else None  # the stage, for torch.export
        self.entry = options.get("entry") if not self.overridden else None
        if (self.exports or self.entry) and options.get("options"):
            self.options = options["options"]
        self.strict = bool(options.get("strict"))
        self.predicate = predicate
        if setup.options.predicate not in (None, OWN_PREDICATE) and not predicate:
            self.predicate = chosen_function(str(setup.options.predicate), setup.cwd, "--predicate")
        self.fullgraph = bool(options.get("nopython"))
        self.dynamic = options.get("dynamic") if setup.options.dynamic is None else setup.options.dynamic

    @cached_property
    def stage(self) -> str:
        if self.exports:
            return str(self.exports)
        if isinstance(self.backend, str):
            if compat.dynamo.find_backend(self.backend) is None:
                raise CannotTest(
                    f"no backend is registered as {self.backend!r}. Check the name, or use module:function."
                )
            return stage_of_backend(self.backend)
        name = getattr(self.backend, "__name__", type(self.backend).__name__)
        if compat.dynamo.find_backend(name) is self.backend:
            self.backend = name
            return stage_of_backend(name)
        return f"{name}_backend" if name in (EAGER, *ladder("inductor")) else name

    def definitions(self, running: list[Scope] | None = None) -> Definitions:
        definitions = Definitions(self.project, running or self.scopes, sys.argv)
        definitions.original_of = partial(original_of, self.patches.in_effect)
        carry_registrations(definitions, self.on_note)
        definitions.scopes = [*self.scopes, *definitions.scopes]
        return definitions

    @contextlib.contextmanager
    def _definitions_in_the_program(self) -> Iterator[Definitions]:
        running = self.project.live_scopes()
        try:
            yield self.definitions(running)
        finally:
            for scope in (*running, *self.scopes):
                scope.without_data()

    def call_template(self) -> Case:
        with self._definitions_in_the_program() as definitions:
            return self.case(WHOLE_CALL, [], definitions, self.dynamic)

    def graph_template(self, module: Any, inputs: Sequence[Any]) -> tuple[ConvertedGraph, Case]:
        converted: ConvertedGraph
        with self._definitions_in_the_program() as definitions:
            if compat.graphs.is_of_compiled_autograd() and any(isinstance(value, list) for value in inputs):
                converted, dynamic = BackwardGraph(module, definitions, inputs), None
            else:
                converted, dynamic = ConvertedGraph(module, definitions, self.dynamic is True), self.dynamic
                converted.spell_subclasses(inputs)
            template = self.case(converted.graph, [], definitions, converted.all_dynamic or dynamic)
        return converted, converted.in_its_world(replace(template, labels=converted.labels))

    def case(self, program: Graph | Source, calls: list[Call], definitions: Definitions, dynamic: bool | None) -> Case:
        """Under the modes and config that hold right now."""
        is_named = isinstance(self.backend, str)
        settings = Settings(
            backend=self.stage,
            backend_code=DIRECT_BACKENDS.get(self.entry or "") if is_named else self._backend_code(definitions),
            entry=None if self.entry in DIRECT_BACKENDS else self.entry,
            predicate_code=self._predicate_code(definitions),
            strict_export=self.strict,
            outside_fake_mode=bool(self.setup.repro and self.setup.repro.outside_fake_mode),
            mode=self.mode,
            options={key: _option(definitions, value) for key, value in self.options.items()},
            fullgraph=self.fullgraph,
            dynamic=dynamic,
            seed=self.setup.options.seed,
            env=case_env(),
            saved_tensor_hooks=_saved_tensor_hooks(definitions),
        )
        config = self.global_state.changes(definitions.spell_setting, self.on_left_out)
        patches = patch_statements(definitions, self.patches.in_effect, self.on_left_out)
        for name in map(_module_name, self.setup.options.imports):
            if not self.project.is_local(name):
                definitions.add(f"import {name}", "import")
        graph = program if isinstance(program, Graph) else None
        if import_registering_modules(definitions, graph, self.backend) or graph is None:
            import_packages(definitions)
        case = Case(program, (), with_current_modes(settings), (*definitions.statements, *patches, *config))
        return case.with_calls(calls)

    def _predicate_code(self, definitions: Definitions) -> str | None:
        if self.predicate:
            return definitions.spell(self.predicate)
        if not (self.setup.repro and self.setup.options.predicate):
            return None
        scope = Scope.of_module(sys.modules["__main__"])
        expression = ast.parse(self.setup.repro.predicate, mode="eval").body
        if isinstance(assigned := scope.binding(self.setup.repro.predicate), ast.Assign):
            expression = assigned.value
        return f"({definitions.source(expression, scope)})"

    def _backend_code(self, definitions: Definitions) -> str:
        try:
            with definitions.all_or_none():
                return definitions.spell(self.backend)
        except Unsupported as error:
            # An object that was made on the spot, as in backend=aot_autograd(fw_compiler=f).
            for scope in self.scopes[:1]:
                expression = _backend_argument(scope)
                if code := expression and definitions.attempt(partial(definitions.source, expression, scope)):
                    return str(code)
            self.on_left_out(f"the backend cannot be copied ({error})")  # so only the real results can pass
            return STAND_IN


def _saved_tensor_hooks(definitions: Definitions) -> str | None:
    hooks = compat.autograd.saved_tensor_hooks()
    return hooks and definitions.attempt(lambda: ", ".join(map(definitions.spell, hooks)))


def _option(definitions: Definitions, value: Any) -> Any:
    return value if type(value) in (bool, int, float, str) else Code(definitions.spell_setting(value))


def _backend_argument(scope: Scope) -> ast.expr | None:
    for node in nodes_in(scope.file, ast.Call):
        if node.lineno <= scope.line <= (node.end_lineno or 0):
            given = [keyword.value for keyword in node.keywords if keyword.arg == "backend"]
            if given or (ast.unparse(node.func).endswith("optimize") and node.args):
                return (given or node.args)[0]
    return None
