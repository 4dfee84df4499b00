"""One use of torch.compile in a script: its settings, and the code that its cases must carry."""

from __future__ import annotations

import ast
import importlib
import sys
from functools import cached_property
from pathlib import Path
from typing import Any

from reprokit import compat
from reprokit.case import Call, Case, Settings, Source
from reprokit.errors import CannotTest, Unsupported
from reprokit.execution import channel
from reprokit.graph import Code, Graph
from reprokit.load.ambient import Ambient, with_current_modes
from reprokit.load.definitions import Definitions
from reprokit.load.events import Note, ScriptJob
from reprokit.load.project import Project, Scope, parse
from reprokit.load.registrations import carry_registrations, import_packages, import_registering_modules
from reprokit.outcome import EAGER, ladder, stage_of_backend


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


class Site:
    def __init__(
        self, job: ScriptJob, project: Project, ambient: Ambient, backend: Any, options: dict[str, Any]
    ) -> None:
        self.job, self.project, self.ambient = job, project, ambient
        self.scopes = project.live_scopes()
        self.backend, self.mode, self.options = compat.unwrap_backend(backend)
        self.overridden = job.options.backend is not None and job.options.backend != self.backend
        if job.options.backend and self.overridden:
            spec = job.options.backend
            self.backend = chosen_function(spec, job.target.cwd, "--backend") if ":" in spec else spec
            self.mode, self.options = None, {}
        self.exports = options.get("exports") if not self.overridden else None  # the stage, for torch.export
        self.strict = bool(options.get("strict"))
        self.predicate = job.target.live and job.target.live.predicate
        if job.options.predicate and not self.predicate:
            self.predicate = chosen_function(job.options.predicate, job.target.cwd, "--predicate")
        self.fullgraph = bool(options.get("nopython"))
        self.dynamic = options.get("dynamic") if job.options.dynamic is None else job.options.dynamic

    @cached_property
    def stage(self) -> str:
        if self.exports:
            return str(self.exports)
        if isinstance(self.backend, str):
            if compat.find_backend(self.backend) is None:
                raise CannotTest(
                    f"no backend is registered as {self.backend!r}. Check the name, or use module:function."
                )
            return stage_of_backend(self.backend)
        name = getattr(self.backend, "__name__", type(self.backend).__name__)
        if compat.find_backend(name) is self.backend:
            self.backend = name
            return stage_of_backend(name)
        return f"{name}_backend" if name in (EAGER, *ladder("inductor")) else name

    def definitions(self) -> Definitions:
        definitions = Definitions(self.project, self.project.live_scopes() or self.scopes)
        carry_registrations(definitions)
        definitions.scopes = [*self.scopes, *definitions.scopes]
        return definitions

    def case(self, program: Graph | Source, calls: list[Call], definitions: Definitions, dynamic: bool | None) -> Case:
        """Under the modes and config that hold right now."""
        settings = Settings(
            backend=self.stage,
            backend_code=None if isinstance(self.backend, str) else self._backend_code(definitions),
            predicate_code=self.predicate and definitions.spell(self.predicate),
            strict_export=self.strict,
            outside_fake_mode=self.job.target.outside_fake_mode,
            mode=self.mode,
            options={key: _option(definitions, value) for key, value in self.options.items()},
            fullgraph=self.fullgraph,
            dynamic=dynamic,
            seed=self.job.options.seed,
            env=self.job.env,
        )
        config = self.ambient.changes(definitions.spell, lambda text: channel.emit(Note(text)))
        for name in map(_module_name, self.job.options.imports):
            if not self.project.is_local(name):
                definitions.add(f"import {name}", "import")
        graph = program if isinstance(program, Graph) else None
        if import_registering_modules(definitions, graph, self.backend) or graph is None:
            import_packages(definitions)
        case = Case(program, (), with_current_modes(settings), (*definitions.statements, *config))
        return case.with_calls(calls)

    def _backend_code(self, definitions: Definitions) -> str:
        try:
            return definitions.spell(self.backend)
        except Unsupported:
            # An object that was made on the spot, as in backend=aot_autograd(fw_compiler=f).
            for scope in self.scopes[:1]:
                if expression := _backend_argument(scope):
                    return definitions.source(expression, scope)
            raise


def _option(definitions: Definitions, value: Any) -> Any:
    return value if type(value) in (bool, int, float, str) else Code(definitions.spell(value))


def _backend_argument(scope: Scope) -> ast.expr | None:
    for node in ast.walk(parse(scope.file)):
        if isinstance(node, ast.Call) and node.lineno <= scope.line <= (node.end_lineno or 0):
            given = [keyword.value for keyword in node.keywords if keyword.arg == "backend"]
            if given or (ast.unparse(node.func).endswith("optimize") and node.args):
                return (given or node.args)[0]
    return None
