"""`--explain`: measure eager's and a stage's error against float64, op by op."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from reprokit.model.case import Case
from reprokit.model.classification import Classification
from reprokit.model.cut import Infos, keep, mutates
from reprokit.model.error_table import ErrorTable, Row
from reprokit.model.graph import Graph, Namer, Node, Ref
from reprokit.model.outcome import EAGER, MEAN_MAGNITUDE, Divergence, Kind, is_compiling
from reprokit.model.rounding import Errors
from reprokit.model.tensors import Filled, Tensor, contiguous_strides
from reprokit.pool.client import Client
from reprokit.protocol.jobs import MeasureErrors

Measured = dict[str, Errors]  # by path


def errors_along_graph(client: Client, table: Classification) -> ErrorTable | str:
    """Return the table of errors op by op, or the reason why there is none."""
    case, verdict = table.case, table.verdict
    if not (verdict and verdict.kind in (Kind.VALUES, Kind.GRADIENTS) and is_compiling(verdict.stage)):
        return "--explain is for a verdict of wrong values or gradients"
    if not (case and isinstance(case.program, Graph)):
        return "--explain needs a graph, and this failure shows only in the Python around one"
    tracer = ErrorTracer(client, replace(case, calls=case.calls[: verdict.call + 1]), verdict)
    found = tracer.at_gradients() if verdict.kind == Kind.GRADIENTS else tracer.at_values()
    return (
        found if found.first else "the error goes away once the values between the ops are kept; minify finds its ops"
    )


def measure(
    client: Client, case: Case, stage: str, kinds: tuple[Kind, ...], aligned_rng: bool, only_difference: bool = False
) -> Measured:
    eager = client.run(case, EAGER)
    job = MeasureErrors(client.stage_run(case, stage, eager), kinds, aligned_rng, only_difference)
    return (not eager.divergence and client.case_job(case, job, inductor=True)) or {}


class ErrorTracer:
    def __init__(self, client: Client, case: Case, verdict: Divergence) -> None:
        self.client, self.case, self.verdict = client, case, verdict
        self.infos: Infos = client.describe_values(case)
        self.nodes = [n for n in case.graph.nodes if n.name in self.infos and self.infos[n.name].shape is not None]
        self.nodes = [node for node in self.nodes if self.infos[node.name].recordable]
        self.has_mutations = any(mutates(node, self.infos) for node in case.graph.nodes)

    def _measure(self, case: Case) -> Measured:
        return measure(self.client, case, self.verdict.stage, (self.verdict.kind,), self.verdict.aligned_rng)

    def _returning(self, nodes: list[Node]) -> dict[str, Row]:
        return {node.name: _row(node, errors) for node, errors in self.at_each(nodes)}

    def at_each(self, nodes: list[Node]) -> list[tuple[Node, Errors]]:
        """Measure the values of these ops, as the results of one graph."""
        graph, namer = self.case.graph, Namer([*self.case.graph.inputs, *self.case.graph.by_name])
        # A copy, where a later op may write over the value.
        copies = {n.name: Node(namer.fresh("kept"), ".clone", (Ref(n.name),)) for n in nodes if self.has_mutations}
        steps = tuple(step for node in graph.nodes for step in (node, copies.get(node.name)) if step)
        outputs = tuple(Ref(copies.get(node.name, node).name) for node in nodes)
        measured = self._measure(
            replace(self.case, program=Graph(graph.inputs, steps, outputs)).with_settings(no_gradient=())
        )
        paths = {f"outputs[{index}]": node for index, node in enumerate(nodes)}
        return [(node, measured[path]) for path, node in paths.items() if path in measured]

    def at_values(self) -> ErrorTable:
        rows = self._returning(self.nodes)
        if any(row.exceeds_rounding for row in rows.values()):
            return ErrorTable(self.verdict.stage, "values", list(rows.values()))
        # Keeping every value has kept the ops from being fused. So end the graph at one op at a time.
        rows, suspects = {}, self._ancestors_of_the_wrong_output()
        while suspects:
            middle = suspects[len(suspects) // 2 if rows else -1]
            rows |= self._returning([middle])
            before = self.case.graph.ancestors({middle.name})
            is_wrong = middle.name in rows and rows[middle.name].exceeds_rounding
            suspects = [node for node in suspects if (node.name in before) == is_wrong and node is not middle]
        note = "keeping all values hides the error, so the graph was ended at each of these ops in turn"
        return ErrorTable(self.verdict.stage, "values", [rows[n.name] for n in self.nodes if n.name in rows], note)

    def _ancestors_of_the_wrong_output(self) -> list[Node]:
        graph, path = self.case.graph, self.verdict.probe.expression if self.verdict.probe else ""
        path = path.removesuffix(MEAN_MAGNITUDE)
        wrong = {out.name for i, out in enumerate(graph.outputs) if isinstance(out, Ref) and f"outputs[{i}]" in path}
        names = graph.ancestors(wrong)
        return [node for node in self.nodes if node.name in names]

    def at_gradients(self) -> ErrorTable:
        """Measure the error of the gradient that each op passes back.

        A zero is added to each operand, and that zero's gradient is the one to measure.
        """
        graph, namer = self.case.graph, Namer([*self.case.graph.inputs, *self.case.graph.by_name])
        zeros: dict[str, tuple[Node, Tensor]] = {}
        steps: list[Node] = []
        for node in graph.nodes:
            info = self.infos.get(node.name)
            keeps_aliases = self.has_mutations and (mutates(node, self.infos) or (info and info.is_view))
            probed: dict[str, Any] = {}
            for operand in node.operands if info and info.holds_tensors and not keeps_aliases else ():
                given = self.infos.get(operand)
                if given and given.recordable and given.requires_grad and given.shape is not None:
                    zero = namer.fresh("zero")
                    strides = contiguous_strides(given.shape)
                    zeros[zero] = (
                        node,
                        Tensor(given.shape, strides, str(given.dtype), given.device, Filled(0), requires_grad=True),
                    )
                    steps.append(Node(namer.fresh("probed"), "operator.add", (Ref(operand), Ref(zero))))
                    probed[operand] = Ref(steps[-1].name)
            steps.append(node.rewired(probed))
        last = replace(self.case, calls=self.case.calls[-1:])
        case = last.with_graph(
            Graph((*graph.inputs, *zeros), tuple(steps), graph.outputs), [{n: t for n, (_, t) in zeros.items()}]
        )
        measured, rows = self._measure(case), dict[str, Row]()
        for index, name in reversed(list(enumerate(case.graph.inputs))):
            if name in zeros and (errors := measured.get(f"args[{index}].grad")):
                row = _row(zeros[name][0], errors)
                rows[row.name] = max(rows.get(row.name, row), row, key=lambda r: (r.exceeds_rounding, r.stage_error))
        if any(row.exceeds_rounding for row in rows.values()):
            return ErrorTable(self.verdict.stage, "gradients", list(rows.values()))
        return self._bisect_gradients()

    def _bisect_gradients(self) -> ErrorTable:
        """Bisect for the op at fault by starting the graph at one op at a time.

        This is for when the added zeros hide the error, by changing what is fused or saved.
        """
        rows: dict[int, Row] = {}
        order, low, high = list(self.case.graph.by_name), 0, len(self.nodes)
        while low < high:
            middle = (low + high) // 2 if rows else 0
            node = self.nodes[middle]
            rest = keep(self.case, order[order.index(node.name) :], self)
            found = [_row(node, errors) for errors in self._measure(rest).values()] if rest else []
            nothing = Row(node.name, node.op, 0, 0, False, node.location)
            rows[middle] = max(found, key=lambda row: (row.exceeds_rounding, row.stage_error), default=nothing)
            low, high = (middle + 1, high) if rows[middle].exceeds_rounding else (low, middle)
        note = "watching all gradients hides the error, so the graph was started at each of these ops in turn"
        return ErrorTable(self.verdict.stage, "gradients", [rows[index] for index in sorted(rows, reverse=True)], note)

    def values(self, case: Case) -> Infos:
        return self.infos

    def record(self, case: Case, wanted: dict[str, int]) -> list[dict[str, Any]] | None:
        return self.client.record_values(case, wanted)


def _row(node: Node, errors: Errors) -> Row:
    return Row(node.name, node.op, *errors.largest_errors, errors.exceeds_tolerance, node.location)
