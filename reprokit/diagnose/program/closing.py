"""Complete the ledger once a program's calls are tested: what the recorder lost, and what was left out by plan."""

from __future__ import annotations

from collections import Counter

from reprokit.diagnose.ladder import untested, without_results
from reprokit.diagnose.program.functions import Functions
from reprokit.diagnose.program.graphs import Graph
from reprokit.diagnose.program.recording import RecordedGraph, Recording, WholeCall
from reprokit.diagnose.tester import Tester
from reprokit.model.case import AOT_COMPILE, Case, Settings
from reprokit.model.classification import Classification
from reprokit.model.outcome import EAGER, INDUCTOR, Outcome
from reprokit.model.reasons import EVERY_CHECK, IN_WORKERS, RESULTS, Check, Omission, Reason
from reprokit.protocol.inbox import FAULTS, read_counts
from reprokit.report.ledger import WHOLE_RUN, Ledger

_NO_BACKWARD = "the target runs no backward pass, so gradients were not tested; --backward adds one"


def enter_recording(ledger: Ledger, recording: Recording) -> None:
    """Enter the sites with their numbers of calls, and all that the recorder could not take."""
    counts, calls = read_counts(recording.inbox), Counter[str]()
    for site in recording.sites:
        counted = counts.get(site.call.process)
        calls[site.call.where] += counted[site.counter] if counted and site.counter else 1
        ledger.open(site.call.where, site.file, site.line, site.entry, calls[site.call.where])
    for where, raised in Counter(call.where for call in recording.raised).items():
        ledger.omit(where, EVERY_CHECK if raised == calls[where] else (), Reason.NOT_APPLICABLE)
    for lost in recording.not_recorded:
        where, code = lost.call.where if lost.call else WHOLE_RUN, Reason(lost.code)
        text = f"{f'a call at {where}' if where else 'a call'} could not be recorded: {lost.reason}"
        checks = (Check.OUTPUTS, Check.MUTATION) if lost.call else [Check.RUN]
        if lost.call or not code.is_of_single_calls:
            ledger.omit(where, checks, Omission(code, text), lost.call and lost.call.key)
    if any(each[FAULTS] for each in counts.values()) and not ledger.obstacle:
        ledger.omit_run(Reason.NOT_RECORDED, "a call could not be recorded, and neither could the reason be written.")
    for call, reason in recording.refused.items():
        ledger.omit(
            call.where, RESULTS, Omission(Reason.UNSUPPORTED, f"the call at {call.where} cannot be tested: {reason}")
        )


def close_graph(
    tester: Tester, functions: Functions, graph: RecordedGraph, checks: Graph | None, backend_first: bool
) -> None:
    """A graph needs real results that were compared, at every site that runs it. Its whole call may provide them."""
    ledger, options, first = tester.findings.ledger, tester.client.options, graph.found_in
    unsupported = graph.template if isinstance(graph.template, str) else checks.unsupported if checks else None
    tables = checks.tables if checks else []
    if unsupported and first not in functions.recording.refused and not tester.findings.blames_compiler():
        with ledger.attempt(first.where, IN_WORKERS, Reason.NOT_RECOMPILABLE):
            tables += filter(None, [functions.in_place_of_graph(first, backend_first)])
    is_covered = any(call in functions.covered for call in graph.sites.values())
    has_results = is_covered or bool(
        checks and checks.has_results and (tables or not unsupported or checks.was_compared)
    )
    has_results |= graph.is_direct and bool(tables) and not graph.was_called
    for where, call in graph.sites.items():
        if graph.is_direct:
            ledger.omit(
                where, [Check.PYTHON_STATE, *(RESULTS if call in graph.compiled_in else ())], Reason.NOT_APPLICABLE
            )
        for table in tables[:1]:
            if unsupported and any(outcome.stage == INDUCTOR for outcome in table.outcomes):
                text = f"Inductor's passes and kernels were not checked for the call at {where}: {unsupported}"
                ledger.omit(where, [Check.PASSES, Check.KERNELS], Omission(Reason.NOT_RECOMPILABLE, text))
            ledger.enter_stages(where, table, call.key)
        if not (graph.was_called or graph.calls):  # Dynamo started the frame again
            ledger.omit(where, (*RESULTS, *IN_WORKERS), Reason.NOT_APPLICABLE)
        elif not graph.runs_backend:
            _close_uncompiled(tester, where, tables, unsupported)
        elif not (has_results or (checks and (checks.is_at_fault or checks.was_passed_over))):
            lost = (each.reason for each in functions.recording.not_recorded if each.call and each.call.where == where)
            why = unsupported or (checks and checks.why_no_results) or next(lost, "none of its calls could be recorded")
            ledger.omit(where, RESULTS, Omission(Reason.UNSUPPORTED, f"the call at {where} cannot be tested: {why}"))
        elif unsupported and not tables:
            text = f"only the real results of the call at {where} were compared: {unsupported}"
            ledger.omit(where, IN_WORKERS, Omission(Reason.NOT_RECOMPILABLE, text))
            _add_as_healthy(tester, functions.recording, graph)
        elif checks and checks.is_like_another:
            ledger.omit(where, IN_WORKERS, Reason.SAME_GRAPH)
            if not tester.findings.tested:  # the other is an earlier test's
                _add_as_healthy(tester, functions.recording, graph)
        if options.against and (graph.was_called or graph.calls):
            if checks and not unsupported and (checks.tables or checks.is_like_another):
                ledger.passed(where, [Check.AGAINST], call.key)
            elif not tester.findings.has_errors:
                why = unsupported or "it was not recorded"
                text = f"the call at {where} was not compared with {options.against}: {why}"
                ledger.omit(where, [Check.AGAINST], Omission(Reason.UNSUPPORTED, text))
        has_backward = bool(graph.reached) or (checks is None and functions.recording.saw_backward)
        if checks and checks.sites_with_backward:
            has_backward = where in checks.sites_with_backward
        if has_backward or options.backward is not None:
            is_mixed = has_backward and options.backward is not False and graph.runs_backend
            ledger.omit(where, [Check.GRADIENTS], Reason.MIXED_GRADIENTS if is_mixed else Reason.NOT_SELECTED)
        else:
            text = "" if functions.recording.saw_backward or tester.findings.blames_compiler() else _NO_BACKWARD
            ledger.omit(where, [Check.GRADIENTS], Omission(Reason.NO_BACKWARD, text))


def _close_uncompiled(tester: Tester, where: str, tables: list[Classification], unsupported: str | None) -> None:
    """The options have kept the program from its backend, so only workers can have tested the graph."""
    ledger = tester.findings.ledger
    if unsupported and not tables:
        ledger.omit(
            where, IN_WORKERS, Omission(Reason.UNSUPPORTED, f"the call at {where} cannot be tested: {unsupported}")
        )
    elif not tables:
        ledger.omit(where, IN_WORKERS, Reason.SAME_GRAPH)
    ledger.omit(where, RESULTS, without_results(tester.client.options, tables[0]) if tables else Reason.NOT_SELECTED)


def _add_as_healthy(tester: Tester, recording: Recording, graph: RecordedGraph) -> None:
    """Give a row in the table of stages to a graph whose real results agree with eager."""
    call = recording.whole_calls.get(graph.found_in)
    template = graph.template if isinstance(graph.template, Case) or not call else call.template
    if isinstance(template, Case) and not tester.findings.blames_compiler():
        backend = template.settings.backend
        table = untested(tester.client, None, backend).with_outcome(Outcome(EAGER, "ok"))
        tester.findings.add((graph.found_in, 0), str(graph.found_in), table.with_outcome(Outcome(backend, "ok")))


def close_sites_without_graphs(ledger: Ledger, recording: Recording) -> None:
    """An export has no graph of Dynamo's, and some functions give Dynamo nothing to compile."""
    with_graphs = {where for graph in recording.graphs for where in graph.sites}
    for where, call in recording.first_calls.items():
        settings = call.template.settings if isinstance(call.template, Case) else Settings()
        if where not in with_graphs and call.ended and not call.graphs:
            has_results = settings.hides_its_graphs and call.real is not None
            if against := recording.client.options.against:
                text = f"the call at {where} was not compared with {against}: it has no graph of Dynamo's"
                ledger.omit(where, [Check.AGAINST], Omission(Reason.UNSUPPORTED, text))
            if settings.entry == AOT_COMPILE and recording.saw_backward and _requires_grad(call):
                text = f"the gradients of the call at {where} cannot be compared, since aot_compile hides its graph"
                ledger.omit(where, [Check.GRADIENTS], Omission(Reason.UNSUPPORTED, text))
            ledger.omit(where, [Check.GRADIENTS, *IN_WORKERS] if has_results else EVERY_CHECK, Reason.NOT_APPLICABLE)


def _requires_grad(call: WholeCall) -> bool:
    layout = call.real.seen.layout if call.real else {}
    return any(fact for at, fact in layout.items() if at.endswith(".requires_grad"))
