"""Try workarounds from the narrowest to the widest: on the smallest case, where that is cheap, then on the original."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from reprokit.commands.bisect.pass_search import PassSearch
from reprokit.commands.bisect.result import BisectReport
from reprokit.commands.workaround import settings
from reprokit.commands.workaround.original import Original, passes
from reprokit.commands.workaround.settings import Setting
from reprokit.model.classification import Classification
from reprokit.model.errors import CannotTest
from reprokit.model.graph import Graph
from reprokit.model.outcome import EXPORTING, Kind
from reprokit.pool.client import Client
from reprokit.protocol.jobs import Function
from reprokit.report.progress import Progress
from reprokit.report.report import Workaround

_MOST_FUNCTIONS = 3


def find_workaround(client: Client, smallest: Classification, original: Original) -> Workaround | None:
    """Return the narrowest that works, for a failure of a compiling stage."""
    return next(filter(None, _Search(client, smallest, original).attempts()), None)


@dataclass
class _Search:
    client: Client
    table: Classification
    original: Original

    def attempts(self) -> Iterator[Workaround | None]:
        case, failure = self.table.case, self.table.verdict
        assert case and failure
        is_export = failure.stage in EXPORTING
        if failure.kind != Kind.TIMEOUT:  # each attempt that does not help would take the whole timeout
            yield from self._tested(settings.users_own(self.client, case))
            steps = PassSearch(self.client, self.table, BisectReport(), Progress())
            with suppress(CannotTest):  # the stage has no passes
                yield from self._tested(steps.narrow_settings())
            if not is_export:
                yield from self._functions()
                yield from self._tested(settings.static_shapes(case))
            yield from self._tested(steps.wide_settings())
        if not is_export:
            yield from map(self.original.with_setting, [*settings.earlier_backends(self.table), settings.no_compiler()])

    def _tested(self, candidates: Iterable[Setting]) -> Iterator[Workaround | None]:
        assert self.table.case and self.table.verdict
        for setting in candidates:
            if passes(self.client, setting.apply(self.table.case), self.table.verdict):
                yield self.original.with_setting(setting)

    def _functions(self) -> Iterator[Workaround | None]:
        assert self.table.case
        program = self.table.case.program
        nodes = [*self.table.blamed_nodes, *reversed(program.nodes)] if isinstance(program, Graph) else []
        locations = [node.location for node in nodes] if isinstance(program, Graph) else list(program.origins)
        tried: set[Function] = set()
        for location in list(dict.fromkeys(filter(None, locations)))[: 4 * _MOST_FUNCTIONS]:
            function = self.original.function_at(location)
            if function and function not in tried and len(tried) < _MOST_FUNCTIONS:
                tried.add(function)
                yield self.original.without_compiling(function)
