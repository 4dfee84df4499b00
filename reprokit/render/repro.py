"""Cases as text. A query and the shipped repro are rendered from the same templates."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import cache
from typing import Any

import jinja2

from reprokit.model.case import AOT_COMPILE, Case, Source
from reprokit.model.costs import Goal
from reprokit.model.graph import Build, Code, Graph, Ref, names_in
from reprokit.model.header import PREDICATE_NAME, ReproHeader
from reprokit.model.outcome import (
    AOTI,
    BUILTIN_STAGES,
    COST,
    DYNAMO,
    EAGER,
    EXPORTING,
    FAKE,
    FROZEN,
    FROZEN_SEEDS,
    INDUCTOR,
    JUDGING,
    Divergence,
    FakeRun,
    Kind,
    Probe,
    is_compiling,
    ladder,
    uses_dynamo,
)
from reprokit.model.tensors import EXPORT_DIM, Recorded
from reprokit.protocol.redaction import REDACTED, redact
from reprokit.protocol.runnable import Runnable
from reprokit.render.expressions import Expressions, quote
from reprokit.render.forward import LOOPS, spell_forward
from reprokit.render.inputs import data_name, spell_call
from reprokit.render.layout import with_short_lines
from reprokit.render.text import code_block, comment, inline_code, public, table_cell

ALIGN_RNG = "torch._inductor.config.fallback_random = True"

REBUILD = """def rebuild(cls, /, **attributes):
    value = cls.__new__(cls)
    is_module = isinstance(value, torch.nn.Module)
    if is_module:
        torch.nn.Module.__init__(value)
    for name, attribute in attributes.items():
        (torch.nn.Module if is_module else object).__setattr__(value, name, attribute)
    return value"""

NO_GRAPH_CACHES = (("TORCHINDUCTOR_FX_GRAPH_CACHE", "0"), ("TORCHINDUCTOR_AUTOGRAD_CACHE", "0"))
_STANDARD_MODULES = (
    "base64",
    "faulthandler",
    "gc",
    "itertools",
    "logging",
    "math",
    "operator",
    "os",
    "pathlib",
    "random",
    "re",
    "socket",
    "subprocess",
    "sys",
    "tempfile",
    "threading",
    "time",
    "timeit",
    "traceback",
    "zlib",
)
_TORCH_IMPORTS = {
    "rand_strided(": "from torch._dynamo.testing import rand_strided",
    "FakeTensorMode(": "from torch._subclasses import FakeTensorMode",
    "enable_python_dispatcher(": "from torch._dispatch.python import enable_python_dispatcher",
    "SchemaCheckMode(": "from torch._subclasses.schema_check_mode import SchemaCheckMode",
    "DDPOptimizer(": "from torch._dynamo.backends.distributed import DDPOptimizer",
    "FakeStore(": "from torch.testing._internal.distributed.fake_pg import FakeStore",
    "ShapeEnv(": "from torch.fx.experimental.symbolic_shapes import ShapeEnv",
    "aoti_compile_and_package(": "import torch._inductor",
    "torch._inductor.compile": "import torch._inductor",
    "torch._inductor.standalone_compile": "import torch._inductor",
    "numpy.random.seed(": "import numpy",
    "triton.language.": "import triton.language",
    "tree_map(": "from torch.utils._pytree import tree_map",
    "tree_leaves(": "from torch.utils._pytree import tree_leaves",
    "tree_map_only(": "from torch.utils._pytree import tree_map_only",
}
# `import torch` does not load these.
_LAZY_MODULES = (
    "torch._inductor.config",
    "torch._functorch.config",
    "torch.utils.checkpoint",
    "torch.nn.attention",
    "torch.distributed.device_mesh",
    "torch.distributed.tensor",
)
MODULES_WITH_OPS = {
    "torch._inductor.inductor_prims": r"torch\.ops\.prims\.(inductor_|_low_memory|fma|prepare_softmax|_unsafe_index)",
    "torch.ao.quantization.fx._decomposed": r"torch\.ops\.quantized_decomposed\.",
    "torch._higher_order_ops.register_hook": r"torch\.ops\.higher_order\.register_hook\b",
}


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("reprokit"),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters.update(
        quote=quote,
        comment=comment,
        public=public,
        cell=table_cell,
        inline_code=inline_code,
        code_block=code_block,
    )
    return environment


def fill(template: str, **values: Any) -> str:
    return _templates().get_template(f"{template}.j2").render(**values)


def runnable(case: Case, stage: str = EAGER) -> Runnable:
    case = as_run_by(case, stage)
    body, settings = _program(case, None, stage, False), case.settings
    statements = [*_joining(case, starts_ranks=False), *_setup(case)]
    setup = "\n".join(["import torch", *_imports_for("\n".join(statements)), *statements]) if statements else ""
    return Runnable(
        setup,
        "\n".join(["import torch", *_imports_for(body + compile_call(case, stage)), body]),
        len(case.calls),
        len(case.distinct_calls) > 1,
        case.uses_cuda,
        settings.env,
        case.program.ops,
        settings.dynamic is True,
        settings.outside_fake_mode,
        isinstance(case.program, Source),
        settings.backward,
        settings.saved_tensor_hooks is not None,
        isinstance(case.program, Graph) and any(node.subgraphs for node in case.graph.nodes),
        settings.graph_caches,
        tuple(call[0] for call in case.calls) if case.is_snapshot else (),
        settings.world is not None,
        case.has_subclasses,
    )


def as_run_by(case: Case, stage: str) -> Case:
    """An exported program fits later calls only if the target exports too, and AOTInductor is for inference only."""
    if stage in EXPORTING and case.settings.backend not in EXPORTING:
        case = replace(case, calls=case.calls[:1])
    # Hooks may lose precision on purpose, and a partitioner is free to save other tensors than eager does.
    if case.settings.saved_tensor_hooks and stage not in (EAGER, *BUILTIN_STAGES[:2]):
        case = case.with_settings(saved_tensor_hooks=None)
    if stage == AOTI:
        case = case.map_tensors(lambda _, tensor: replace(tensor, requires_grad=False, parameter=False, leaf=True))
        case = case.with_settings(backward=False, no_gradient=(), grad_mode="no_grad")
    return case


def compile_call(case: Case, stage: str) -> str:
    settings = case.settings
    stage = settings.backend if stage == COST else stage
    if stage in EXPORTING:
        if case.is_snapshot:
            return f"exported_again({quote(stage)})"
        return "Repro(exported)" if case.is_scenario else "exported"
    if stage in JUDGING:
        return settings.predicate_code or ""
    kwargs: dict[str, Any] = {}
    if stage == settings.backend and settings.backend_code:
        kwargs["backend"] = Code(settings.backend_code)
    elif stage != "inductor":
        kwargs["backend"] = "eager" if stage == DYNAMO else stage
    if stage == settings.backend:
        kwargs.update({key: value for key, value in (("mode", settings.mode), ("options", settings.options)) if value})
    if stage == settings.backend and settings.ddp_bucket_bytes:
        named = Build("torch._dynamo.lookup_backend", (kwargs.get("backend", stage),))
        splitter = Expressions().call("DDPOptimizer", (settings.ddp_bucket_bytes, named))
        kwargs = {"backend": Code(f"{splitter}.compile_fn")}
    if settings.fullgraph:
        kwargs["fullgraph"] = True
    if settings.dynamic is not None:
        kwargs["dynamic"] = settings.dynamic
    if case.is_scenario:
        compiler = "saved_and_loaded" if _is_precompiled(case, stage) else "torch.compile"
        return f"Repro(lambda function: {Expressions().call(compiler, (Code('function'),), kwargs)})"
    compiled = Expressions().call("torch.compile", (Code("Repro()"),), kwargs)
    compiled = f"checkpointed({compiled})" if settings.checkpointed else compiled
    return f"then_called_again({compiled})" if settings.keeps_outputs else compiled


def _is_precompiled(case: Case, stage: str) -> bool:
    """Not every backend's result can be saved, so the stages in between use torch.compile."""
    return case.settings.entry == AOT_COMPILE and case.is_scenario and stage in (DYNAMO, case.settings.backend)


def uses_inductor(case: Case, stage: str) -> bool:
    """A user's backend may wrap it."""
    stage = case.settings.backend if stage == COST else stage
    return stage in (INDUCTOR, AOTI) or (stage not in ladder(INDUCTOR) and "inductor" in str(case.setup))


def measuring(case: Case, goal: Goal) -> str:
    """Return the source that defines `measure`, with its imports."""
    source = _measure(case, goal)
    return "\n".join([*_imports_for(source), source])


def _measure(case: Case, goal: Goal) -> str:
    calls, varies = len(case.calls), len(case.distinct_calls) > 1
    return fill("measure.py", goal=goal, calls=calls, varies=varies, cuda=case.uses_cuda, ops=case.program.ops)


def data_names(case: Case) -> list[str]:
    """What the repro reads from inputs.pt."""
    return sorted({data_name(tensor) for _, tensor in case.all_tensors() if isinstance(tensor.data, Recorded)})


def repro(
    case: Case,
    failure: Divergence,
    header: list[str],
    *,
    watchdog: float = 60,
    attempts: int = 1,
    eager_raises: bool = False,
    starts_ranks: bool = False,
    packed: dict[str, list[str]] | None = None,
) -> str:
    """The standalone script. It starts itself up to `attempts` times, for a failure that shows only sometimes.

    A case with a world gets a fake process group, or with `starts_ranks` a real one. With `packed`, it holds
    its recorded values itself.
    """
    case, compiles = as_run_by(case, failure.stage), is_compiling(failure.stage)
    if (pieces := REDACTED.split(redact(failure.marker))[::2]) != [failure.marker]:
        failure = replace(failure, marker=max(map(str.strip, pieces), key=len) or failure.exception)
    if failure.stage == FAKE and failure.phase == "forward":
        case = case.with_settings(backward=False, no_gradient=())
    calls = failure.call + 1
    last = f", {failure.call}" if len(case.distinct_calls) > 1 else ""
    check = fill(
        "cost.py" if failure.stage == COST else "check.py",
        measure=_measure(case, case.settings.goal) if case.settings.goal else None,
        failure=failure,
        subject="compiled" if compiles else "under_test" if failure.stage == FAKE else "Repro()",
        compile_call=compile_call(case, failure.stage) if compiles else None,
        predicate=case.settings.predicate_code,
        predicate_name=PREDICATE_NAME,
        graph_caches=case.settings.graph_caches,
        frozen_seeds=FROZEN_SEEDS if failure.gist == FROZEN else 0,
        align_rng=ALIGN_RNG if failure.aligned_rng else None,
        earlier_calls=calls - 1 if compiles else 0,
        earlier=", call" if last else "",
        last=last,
        cuda=case.uses_cuda,
        watchdog=round(watchdog),
        attempts=attempts,
        starts_ranks=starts_ranks,
        eager_raises=eager_raises,
    )
    program = _program(case, None if failure.stage == FAKE else failure.probe, failure.stage, starts_ranks)
    # Torch's graph caches do not know of carried code: they would hide its effect, or keep it for other programs.
    carries_code = any(statement.role != "config" for statement in case.setup)
    without_caches = carries_code and uses_inductor(case, failure.stage) and not case.settings.graph_caches
    env = (*case.settings.env, *(NO_GRAPH_CACHES if without_caches else ()))
    definitions = [*_joining(case, starts_ranks, attempts), *_setup(case, without="import")]
    imports = _imports_for("\n".join([*definitions, program, check, "sys.", "os." if env else ""]))
    imports += ["import base64", "import zlib"] if packed else ["import pathlib"] if data_names(case) else []
    standard = sorted({line for line in imports if line.removeprefix("import ") in _STANDARD_MODULES})
    stated = ReproHeader(
        failure.stage,
        failure.kind,
        failure.exception,
        attempts,
        dynamic_fakes=FakeRun.SYMBOLIC in failure.fake_run,
        fallback_kernels=FakeRun.NO_FALLBACK not in failure.fake_run,
        outside_fake_mode=FakeRun.OUTSIDE in failure.fake_run,
    )
    wanted = [statement.text for statement in case.setup if statement.role == "import"]
    script = fill(
        "repro.py",
        crash=failure.exception if failure.kind is Kind.CRASH and attempts == 1 and not starts_ranks else None,
        packed=packed,
        mark=stated.line(),
        header=header,
        env=env,
        standard_imports=standard,
        imports=[line for line in dict.fromkeys(["import torch", *imports, *wanted]) if line not in standard],
        definitions=definitions,
        has_data=bool(data_names(case)),
        program=program,
        check=check,
    )
    return with_short_lines(script)


def _joining(case: Case, starts_ranks: bool, attempts: int = 1) -> list[str]:
    if not (world := case.settings.world):
        return []
    return [fill("world.py", world=world, starts_ranks=starts_ranks, attempts=attempts, cuda=case.uses_cuda).strip()]


def _setup(case: Case, without: str | None = None) -> list[str]:
    ordered = sorted(case.setup, key=lambda statement: statement.role != "import")
    return [statement.text for statement in ordered if statement.role != without]


def _imports_for(text: str) -> list[str]:
    lines = [f"import {name}" for name in _STANDARD_MODULES if re.search(rf"(?<![\w.]){name}\.", text)]
    lines += [f"import {name}" for name in _LAZY_MODULES if f"{name}." in text]
    lines += [f"import {name}" for name, ops in MODULES_WITH_OPS.items() if re.search(ops, text)]
    return lines + [line for use, line in _TORCH_IMPORTS.items() if use in text]


def _program(case: Case, probe: Probe | None, stage: str, starts_ranks: bool) -> str:
    forward, settings = spell_forward(case), case.settings
    names = forward.function.parameters
    calls = [
        (indices, ["pass"] if case.is_snapshot else spell_call(names, case.calls[first]))
        for first, indices in case.distinct_calls.items()
    ]
    contexts = [] if settings.grad_mode == "enable_grad" else [f"torch.{settings.grad_mode}()"]
    contexts += [f"torch.autocast({quote(device)}, dtype=torch.{dtype})" for device, dtype in settings.autocast]
    if settings.saved_tensor_hooks:
        contexts.append(f"torch.autograd.graph.saved_tensors_hooks({settings.saved_tensor_hooks})")
    code = "\n".join([*forward.function.lines, *(line for _, lines in calls for line in lines)])
    nodes, outputs = (case.graph.all_nodes(), case.graph.outputs) if isinstance(case.program, Graph) else ((), ())
    return fill(
        "program.py",
        loops={LOOPS[node.target] for node in nodes if node.target in LOOPS},
        compiles_itself=case.is_scenario,
        precompiled=_is_precompiled(case, stage),
        dual=any(tensor.is_dual for _, tensor in case.all_tensors()),
        retained=[at for at, out in enumerate(outputs) if out in map(Ref, settings.retained)],
        other_generators=_other_generators(case, code),
        forward=forward,
        calls=calls,
        seed=settings.seed,
        starts_ranks=starts_ranks,
        subclasses=case.has_subclasses,
        contexts=contexts,
        backward=_differentiated(case) if settings.backward else None,
        second_backward=settings.second_backward,
        rebuilds="rebuild(" in code and REBUILD not in (statement.text for statement in case.setup),
        rebuild=REBUILD,
        cuda=case.uses_cuda,
        stage=stage,
        dynamic=settings.dynamic,
        strict=settings.strict_export,
        aoti_options=f", inductor_configs={Expressions().value(settings.options)}" if settings.options else "",
        has_dims=any(mark.function == EXPORT_DIM for _, tensor in case.all_tensors() for mark in tensor.marks),
        held=[name for name, value in zip(names, case.calls[0], strict=True) if type(value) in (Build, Code)],
        keeps_outputs=settings.keeps_outputs and uses_dynamo(stage),
        checkpointed=settings.checkpointed and uses_dynamo(stage),
        draws_on_the_device=case.is_snapshot and case.uses_cuda,  # it may return all logits, and is in no repro
        cotangent_scale=settings.cotangent_scale,
        result=probe.expression if probe else "outputs",
    )


def _other_generators(case: Case, code: str) -> list[str]:
    """Return the generators besides torch's that the case may draw from."""
    text = "" if case.is_snapshot else "\n".join([code, *(statement.text for statement in case.setup)])
    uses = {
        "random": r"(?m)^(import|from) random\b|(?<![\w.])random\.",
        "numpy.random": r"\b(np|numpy)\.random\b|from numpy import random",
    }
    return [generator for generator, use in uses.items() if re.search(use, text)]


def _differentiated(case: Case) -> str:
    """The outputs that the backward pass starts from."""
    if isinstance(case.program, Source) or any(
        name in case.graph.by_name and case.graph.by_name[name].holds_many for name in names_in(case.graph.outputs)
    ):
        return "tree_leaves(outputs)"
    if not case.settings.no_gradient:
        return "outputs"
    skipped = [Ref(name) for name in case.settings.no_gradient]
    return str([f"outputs[{i}]" for i, out in enumerate(case.graph.outputs) if out not in skipped]).replace("'", "")
