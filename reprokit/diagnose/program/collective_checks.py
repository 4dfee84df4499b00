"""Compare the collectives of a job's compiled graphs across its ranks."""

from __future__ import annotations

from dataclasses import dataclass

from reprokit.diagnose.program.explain import bare_finding
from reprokit.diagnose.program.recording import GraphCall, RecordedGraph, Recording
from reprokit.diagnose.tester import Tester
from reprokit.model.case import Case
from reprokit.model.collectives import Collective, Turn
from reprokit.model.errors import Unsupported
from reprokit.model.outcome import EAGER, Divergence, Kind
from reprokit.model.reasons import Reason
from reprokit.protocol.events import Issued

_GIST = "collectives"


@dataclass
class CollectiveChecks:
    tester: Tester
    recording: Recording
    has_mismatch: bool = False

    def check(self) -> None:
        if not (self.has_mismatch or self.tester.findings.blames_compiler()):
            self._check_kinds()
            self._check_order()

    def _check_kinds(self) -> None:
        """All ranks of a group must ask for the same thing at each turn."""
        first: dict[tuple[Turn, tuple[int, ...]], tuple[GraphCall, Issued]] = {}
        all_issued = [(call, each) for _, call in self.recording.graph_calls() for each in call.issued]
        for call, issued in all_issued:
            if issued.turn:
                other, theirs = first.setdefault((issued.turn, issued.collective.ranks), (call, issued))
                if other.call.process != call.call.process and theirs.collective != issued.collective:
                    return self._report_mismatch((other, theirs), (call, issued))
        return None

    def _report_mismatch(self, *sides: tuple[GraphCall, Issued]) -> None:
        self.has_mismatch = True
        text = ", where ".join(f"rank {call.call.rank} issues {issued.collective}" for call, issued in sides)
        for call, issued in sides:
            if (graph := self.recording.graph_with_id(call.graph)) and self._differs_from_eager(graph, call, issued):
                return self._add(graph, call, f"{text}. In eager, rank {call.call.rank} does not", issued.phase)
        return self.tester.findings.ledger.omit_run(
            Reason.UNEXPLAINED, f"{text}. Their graphs do so in eager too, so the program itself is at fault."
        )

    def _differs_from_eager(self, graph: RecordedGraph, call: GraphCall, issued: Issued) -> bool:
        def in_group(collectives: list[Collective]) -> list[Collective]:
            return [each for each in collectives if each.ranks == issued.collective.ranks]

        compiled = in_group([each.collective for each in call.issued[: call.issued.index(issued) + 1]])
        case = graph.case([call])
        try:
            eager = self.tester.client.run(case.with_settings(backward=issued.phase == "backward"), EAGER)
        except Unsupported:
            return False
        return not eager.divergence and in_group(list(eager.collectives))[: len(compiled)] != compiled

    def _check_order(self) -> None:
        """A compiler may reorder collectives, if it does so alike on all ranks. Else they mix unrelated tensors."""
        earlier: dict[tuple[tuple[int, ...], Turn, Turn], GraphCall] = {}
        for graph, call in self.recording.graph_calls():
            groups = {exchange.turn: exchange.collective.ranks for exchange in call.exchanges}
            turns = [turn for turn in dict.fromkeys(call.turns) if turn]
            for at, turn in enumerate(turns):
                for later in (later for later in turns[at + 1 :] if later.group == turn.group):
                    other = earlier.get((groups[turn], later, turn))
                    if other and other.call.process != call.call.process:
                        moved = call if later.number < turn.number else other
                        ranks = f"ranks {other.call.rank} and {call.call.rank}"
                        text = f"compiled, {ranks} issue two collectives in opposite orders, which mixes their tensors"
                        return self._add(self.recording.graph_with_id(moved.graph) or graph, moved, text, "forward")
                    earlier[groups[turn], turn, later] = call
        return None

    def _add(self, graph: RecordedGraph, call: GraphCall, message: str, phase: str) -> None:
        assert isinstance(graph.template, Case)
        stage, self.has_mismatch = graph.template.settings.backend, True
        found = Divergence(stage, Kind.METADATA, message, phase=phase, gist=_GIST)
        self.tester.findings.add(call.position, str(call.call), bare_finding(self.tester, stage, found))
