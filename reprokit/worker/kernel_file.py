"""Write a generated kernel that is at fault, with its launch and its reference, as a script."""

from __future__ import annotations

import contextlib
import re
from typing import Any

import torch
from torch.fx.node import map_arg

from reprokit import compat
from reprokit.model.blame import Blame
from reprokit.protocol.jobs import ExtractKernel, Running
from reprokit.recorder.values.snapshot import storage_of
from reprokit.render.repro import fill
from reprokit.worker import channel
from reprokit.worker.numerics.exact.frozen import FrozenGraph
from reprokit.worker.numerics.exact.interpreter import as_it_is, interpret
from reprokit.worker.numerics.exact.kernels import KernelComparison
from reprokit.worker.numerics.exact.recording import KernelRun, Recording, copies
from reprokit.worker.numerics.rounding import Mismatch, Tolerance, judge
from reprokit.worker.program import Program, RunFailed

_LONGEST_LITERAL = 4096
_BENCHMARK = re.compile(r"^def (get_args|benchmark_compiled_module)\(", re.MULTILINE)


@ExtractKernel.handler
def extract_kernel(request: ExtractKernel) -> str | None:
    job, recording = request.run, Recording()
    channel.retire()
    program = Program(job)
    compat.config.reset_compiler()
    compat.config.set_compile_threads(1)
    aligned = compat.randomness.as_in_eager() if request.failure.aligned_rng else contextlib.nullcontext()
    with recording.watching(), aligned, contextlib.suppress(RunFailed):
        compiled = eval(job.compile_call, program.namespace)
        for call in range(job.runnable.calls):
            channel.emit(Running(call, "forward"))
            program.observe(compiled, call)
    for run in recording.kernel_runs:
        for suspect in KernelComparison(run).suspects():
            if differences := _differences(run):
                kernel = run.lowered.kernels.get(suspect.result, suspect.name)
                blame = Blame(suspect.level, kernel, tuple(dict.fromkeys(op.label for op in suspect.ops)))
                return _script(run, blame, request.failure.label, *max(differences, key=lambda d: d[1].severity))
    return None


def _inputs(run: KernelRun) -> list[Any]:
    return list(map(run.input, run.lowered.graph.inputs))


def _differences(run: KernelRun) -> list[tuple[str, Mismatch]]:
    """Compare the launch's results with the reference's, each named as the script does."""

    def results(function: Any) -> dict[str, Any]:
        args = copies([v.detach() if torch.is_tensor(v) else v for v in _inputs(run)], lambda _: True)
        with torch.no_grad():
            outputs = function(list(args))
        named = {f"outputs[{at}]": value for at, value in enumerate(outputs)}
        mutated = compat.compilation.mutated_inputs(run.lowered.compiled)
        return named | {f"args[{at}]": args[at] for at in mutated}

    expected = results(lambda args: interpret(run.lowered.runnable_graph, args, as_it_is))
    actual = results(run.lowered.compiled)
    pairs = ((name, want, actual[name]) for name, want in expected.items() if torch.is_tensor(want))
    return [(name, found) for name, want, got in pairs if (found := judge(want, got, Tolerance()))]


def _script(run: KernelRun, blame: Blame, label: str, result: str, mismatch: Mismatch) -> str:
    source = _BENCHMARK.split(compat.compilation.source_of(run.lowered.compiled))[0]
    lines = (line for line in source.splitlines() if "# kernel path:" not in line)
    reference, attributes = _reference(run.lowered.runnable_graph)
    constants = compat.compilation.constants_of(run.lowered.compiled) | attributes
    inputs = _inputs(run)
    return fill(
        "kernel.py",
        blame=blame,
        version=str(torch.__version__),
        generated="\n".join(lines).strip(),
        constants=[(name, _spelled(value)) for name, value in constants.items()],
        reference=reference,
        inputs=list(map(_spelled, inputs)),
        result=result + mismatch.seen_by,
        rtol=mismatch.rtol,
        atol=mismatch.atol,
        label=label,
        cuda=any(torch.is_tensor(value) and value.is_cuda for value in inputs),
    )


def _reference(frozen: FrozenGraph) -> tuple[str, dict[str, Any]]:
    """Return a graph as the source of a function, and the constants that it reads."""
    graph, nodes, attributes = torch.fx.Graph(), dict[Any, Any](), dict[str, Any]()
    for op in frozen.ops:
        target = op.target
        if op.kind == "get_attr":
            target = f"constant_{len(attributes)}"
            attributes[target] = op.target
        args, kwargs = map_arg((op.args, op.kwargs), nodes.__getitem__)
        nodes[op.node] = graph.create_node(op.kind, target, args, kwargs, op.node.name)
    code = graph.python_code("self").src.replace("self.constant_", "constant_")
    code = re.sub(r"def forward\(self,? ?", "def reference(", code, count=1)
    return re.sub(r";  [\w =]+ = None$", "", code, flags=re.MULTILINE).strip(), attributes


def _spelled(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return repr(value)
    layout, kind = f"{tuple(value.shape)}, {value.stride()}", f"dtype={value.dtype}, device={str(value.device)!r}"
    stored = storage_of(value.detach())
    if len(stored) > _LONGEST_LITERAL:
        return f"rand_strided({layout}, {kind})"
    return f"torch.tensor({stored.tolist()}, {kind}).as_strided({layout}, {value.storage_offset()})"
