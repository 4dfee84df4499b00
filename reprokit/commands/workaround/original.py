"""Test a workaround on what the user's program really ran."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from reprokit.commands.workaround.settings import Setting
from reprokit.model.case import Case, Statement
from reprokit.model.classification import Diagnosis
from reprokit.model.errors import Unsupported
from reprokit.model.graph import Graph, Location
from reprokit.model.outcome import EAGER, Divergence, Outcome, is_as_grave
from reprokit.pool.client import Client, Query
from reprokit.protocol.jobs import FindFunction, Function
from reprokit.report.report import Workaround


def passes(client: Client, case: Case, failure: Divergence, stage: str | None = None, query: Query = Query()) -> bool:
    """Tell whether the case is seen to do what eager does, in each of the trials that the options ask for."""
    with suppress(Unsupported):
        outcomes = _outcomes(client, case, stage or failure.stage, query)
        return not any(o.sensitive or o.status == "unsupported" or _is_wrong(o, failure) for o in outcomes)
    return False


def _outcomes(client: Client, case: Case, stage: str, query: Query) -> Iterator[Outcome]:
    eager = client.run(case, EAGER)
    if stage == EAGER:
        return
    for trial in range(client.options.repeat or 1):
        yield client.run(case, stage, eager, replace(query, fresh=trial > 0))


def _is_wrong(outcome: Outcome, failure: Divergence) -> bool:
    suspects = outcome.inspection.suspects if outcome.inspection else ()
    diverges = any(is_as_grave(divergence, failure) for divergence in outcome.divergences)
    return diverges or any(suspect.is_clear for suspect in suspects)


def _without_history(call: Case) -> Case:
    return replace(call, calls=call.calls[-1:])


@dataclass
class Original:
    client: Client
    diagnosis: Diagnosis

    def __post_init__(self) -> None:
        assert self.diagnosis.table.case and self.diagnosis.table.verdict
        self.case, self.failure = self.diagnosis.table.case, self.diagnosis.table.verdict

    def with_setting(self, setting: Setting) -> Workaround | None:
        if not passes(self.client, setting.apply(self.case), self.failure, setting.stage):
            return None
        # Rounding hides the fault in the whole graph's results, so only the exact comparisons would see it stay.
        whole = self.diagnosis.whole_graph
        if whole and not passes(self.client, setting.apply(whole), self.failure, setting.stage, Query(exact=True)):
            return None
        program = (whole or self.case).program
        tested = (
            f"the recorded graph of {program.ops} ops" if isinstance(program, Graph) else "the recorded call's code"
        )
        return Workaround(setting.line, f"{setting.use} Tested on {tested}.")

    def function_at(self, location: Location) -> Function | None:
        """Return the function that holds this line, unless that is all that is compiled."""
        with suppress(Unsupported):
            if call := self.diagnosis.whole_call:
                last = _without_history(call)
                return self.client.case_job(last, FindFunction(self.client.stage_run(last), location))
        return None

    def without_compiling(self, function: Function) -> Workaround | None:
        if (call := self._failing_call) is None:
            return None
        use = " Take out fullgraph=True, since this breaks the graph." if call.settings.fullgraph else ""
        call, query = call.with_settings(fullgraph=False), Query()
        if function.import_path:
            path = f"{function.module}.{function.import_path}"
            line = f"import {function.module}; {path} = torch.compiler.disable({path})"
            call = replace(call, setup=(*call.setup, Statement(line, "definition")))
            use = f"Put it before the first compiled call.{use}"
        else:
            line, query = "@torch.compiler.disable", Query(uncompiled=function.definition)
            use = f"Put it directly above `def {function.name}`, at {function.definition.place}.{use}"
        works = passes(self.client, call, self.failure, query=query)
        return Workaround(line, f"{use} Tested on the recorded call.") if works else None

    @cached_property
    def _failing_call(self) -> Case | None:
        """Return the whole call if its replay fails. Else it would pass with any change."""
        if (call := self.diagnosis.whole_call) is None:
            return None
        for case in (_without_history(call), call) if len(call.calls) > 1 else (call,):
            with suppress(Unsupported):
                outcomes = _outcomes(self.client, case.with_settings(fullgraph=False), self.failure.stage, Query())
                if any(_is_wrong(outcome, self.failure) for outcome in outcomes):
                    return case
        return None
