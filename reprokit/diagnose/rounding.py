"""Answer "bug or rounding?" for the graph whose results are furthest from eager's."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace

from reprokit.diagnose.error_growth import ErrorTracer, measure
from reprokit.model.case import Case
from reprokit.model.classification import Classification
from reprokit.model.graph import Graph, Node
from reprokit.model.outcome import EAGER, INDUCTOR, NUMERIC_KINDS, Divergence, Kind, is_compiling
from reprokit.model.rounding import Errors, Rounding, Start
from reprokit.model.switches import Switch, switched
from reprokit.pool.client import Client
from reprokit.protocol.jobs import DescribeConfig
from reprokit.render.names import with_names

_MOST_GRAPHS = 6
_CONFIG = "torch._inductor.config."
_CASTS, _ON_GPUS = ("emulate_precision_casts",), ("division_rounding", "disable_ftz", "use_pytorch_libdevice")
_NO_TF32 = Switch("torch.backends.cuda.matmul.allow_tf32", False)
_HALF_TYPES = ("float16", "bfloat16")
_PRODUCTS = re.compile(r"mm$|matmul|linear|conv|einsum")
_SUMS = re.compile(rf"sum|mean|var|std|norm|softmax|pool|loss|entropy|dot|{_PRODUCTS.pattern}")


def explain_rounding(client: Client, tables: Iterable[Classification], in_full: bool = True) -> Rounding | None:
    """Return None if no graph can be measured. Only `in_full` is the start looked for, and are settings tried."""
    with_graphs = {t.case.digest: t for t in tables if t.case and isinstance(t.case.program, Graph) and _stage(t)}
    measured = [
        (table, *found) for table in list(with_graphs.values())[-_MOST_GRAPHS:] for found in _all(client, table)
    ]
    if not measured:
        return None
    table, path, errors = max(measured, key=lambda each: _interest(*each[1:]))
    if not (in_full and errors.difference):
        return Rounding(with_names(path, _case(table)), errors)
    case, stage = _case(table), _stage(table)
    settings = []
    for switch in _switches(client, case) if stage == INDUCTOR and not errors.exceeds_rounding else ():
        left = measure(client, switched(case, [switch]), stage, NUMERIC_KINDS, table.outcome(EAGER).uses_rng, True)
        settings += [(str(switch), left[path].difference)] if path in left else []
    return Rounding(with_names(path, case), errors, _start(client, table, errors.exceeds_rounding), tuple(settings))


def _stage(table: Classification) -> str:
    """Return the stage with the verdict, or else the last one that ran."""
    if table.verdict and table.verdict.kind in NUMERIC_KINDS and is_compiling(table.verdict.stage):
        return table.verdict.stage
    return next((o.stage for o in reversed(table.outcomes) if is_compiling(o.stage) and o.status != "skipped"), "")


def _case(table: Classification) -> Case:
    assert table.case
    return replace(table.case, calls=table.case.calls[: table.verdict.call + 1]) if table.verdict else table.case


def _all(client: Client, table: Classification) -> Iterable[tuple[str, Errors]]:
    return measure(client, _case(table), _stage(table), NUMERIC_KINDS, table.outcome(EAGER).uses_rng).items()


def _interest(path: str, errors: Errors) -> tuple[object, ...]:
    """Outputs come before gradients, of which many are nothing but rounding."""
    is_output = bool(errors.difference) and path.startswith("outputs")
    return errors.exceeds_rounding, errors.exceeds_tolerance, is_output, errors.smallest_fault, errors.difference


def _uses_tf32(case: Case) -> bool:
    return case.uses_cuda and bool(re.search(r'tf32 = True|"tf32"|_precision\("(high|medium)"', str(case.setup)))


def _switches(client: Client, case: Case) -> list[Switch]:
    names = [*_CASTS, *(f"eager_numerics.{name}" for name in _ON_GPUS if case.uses_cuda)]
    wanted = [Switch(_CONFIG + name, True) for name in names]
    wanted += [Switch(f"{_CONFIG}split_reductions", False)] if case.uses_cuda else []
    if any(node.op == "softmax" for node in case.graph.all_nodes()):
        wanted.append(Switch(f"{_CONFIG}pattern_matcher", False))  # which fuses attention
    known = client.job(DescribeConfig(tuple(switch.key for switch in wanted)))
    return [switch for switch in wanted if switch.key in known] + [_NO_TF32] * _uses_tf32(case)


def _start(client: Client, table: Classification, beyond_rounding: bool) -> Start | None:
    case = _case(table)
    asked = Divergence(_stage(table), Kind.VALUES, "", aligned_rng=table.outcome(EAGER).uses_rng)
    tracer = ErrorTracer(client, case, asked)
    for node, errors in tracer.at_each(tracer.nodes):
        if errors.exceeds_rounding if beyond_rounding else errors.difference:
            dtypes = {tracer.infos[name].dtype for name in (node.name, *node.operands) if name in tracer.infos}
            return Start(node.op, node.location, None if beyond_rounding else _why(case, node, dtypes))
    return None


def _why(case: Case, node: Node, dtypes: set[str | None]) -> str | None:
    follows_an_op = any(operand in case.graph.by_name for operand in node.operands)
    if "attention" in node.op:
        return "fused attention"
    if _PRODUCTS.search(node.op):
        return "TF32" if _uses_tf32(case) and "float32" in dtypes else "another order of a sum"
    if follows_an_op and not dtypes.isdisjoint(_HALF_TYPES):
        return "a dropped cast: the compiled code keeps the operand in float32"
    return "another order of a sum" if _SUMS.search(node.op) else None
