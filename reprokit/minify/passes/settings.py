"""Passes over how a case is run: its calls, modes, options, config and carried code."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from reprokit.minify.chunks import chunks
from reprokit.minify.edit import Context, Edit, ready
from reprokit.model.case import Case, Statement, reachable
from reprokit.render import repro as render


def drop_calls(case: Case, context: Context) -> Iterator[Edit]:
    calls, count = case.calls, len(case.calls)
    if count == 1:
        return
    yield Edit("last call", ready(replace(case, calls=calls[-1:])), "earlier calls")
    yield Edit("same calls", ready(replace(case, calls=calls[-1:] * count)))
    alike = len(case.distinct_calls) == 1
    for chunk in chunks("calls", count - 1, context.accepted, longest=count // 2):  # the last call stays
        key = ("calls", count, 0 if alike else chunk.start, chunk.length)
        needs = f"{count} calls" if chunk.length == 1 else None
        yield Edit(key, ready(replace(case, calls=chunk.removed_from(calls))), needs=needs, chunk=chunk)


def drop_settings(case: Case, context: Context) -> Iterator[Edit]:
    settings = case.settings

    def without(what: str, **plain: object) -> Edit:
        return Edit(("setting", what), ready(case.with_settings(**plain)), what, what)

    if settings.backward:
        yield without(
            "the backward pass", backward=False, second_backward=None, no_gradient=(), cotangent_scale=None, retained=()
        )
    if settings.second_backward:
        how = "under vmap" if settings.second_backward == "vmap" else f"{settings.second_backward}=True"
        yield without(f"a second backward pass ({how})", second_backward=None)
    if settings.no_gradient:
        yield Edit("all gradients", ready(case.with_settings(no_gradient=())))
    if settings.cotangent_scale:
        yield without(f"cotangents of about {settings.cotangent_scale:g}", cotangent_scale=None)
    if settings.retained:
        yield without("retain_grad", retained=())
    if settings.saved_tensor_hooks:
        yield without("saved-tensor hooks", saved_tensor_hooks=None)
    if settings.graph_caches:
        yield without("the graph caches", graph_caches=False)
    if settings.keeps_outputs:
        yield without("a later call before the result is read", keeps_outputs=False)
    if settings.checkpointed:
        yield without("a checkpoint around the compiled call", checkpointed=False)
    if settings.ddp_bucket_bytes:
        yield without("DistributedDataParallel's splitting of the graph", ddp_bucket_bytes=None)
    if settings.autocast:
        yield without("autocast", autocast=())
    if settings.dynamic is not None:
        static = case.map_tensors(lambda _, tensor: replace(tensor, static=False)).with_settings(dynamic=None)
        topic = "dynamic shapes" if settings.dynamic else None
        yield Edit("static", ready(static), topic, topic or "dynamic=False")
    if settings.mode:
        yield without(f"mode={settings.mode}", mode=None)
    if settings.outside_fake_mode:
        yield Edit("fake mode", ready(case.with_settings(outside_fake_mode=False)), needs="not entering the fake mode")
    if settings.strict_export:
        yield without("strict export", strict_export=False)
    if settings.fullgraph and not settings.entry:  # aot_compile insists on it
        yield without("fullgraph", fullgraph=False)
    if settings.grad_mode != "enable_grad":
        yield without(settings.grad_mode, grad_mode="enable_grad")
    for key in settings.options:
        yield without(f"the option {key}", options={k: value for k, value in settings.options.items() if k != key})
    for name, value in settings.env:
        yield without(f"{name}={value}", env=tuple(entry for entry in settings.env if entry[0] != name))


def move_to_cpu(case: Case, context: Context) -> Iterator[Edit]:
    # The raising frame is part of a failure, and no CPU reaches Triton's code generation. Asking would build C++.
    is_in_triton = context.failure is not None and context.failure.frame.startswith("triton")
    if case.uses_cuda and not (context.device_pinned or is_in_triton):
        yield Edit("cpu", ready(case.on_device("cpu")), "CUDA", "CUDA")


def drop_setup(case: Case, context: Context) -> Iterator[Edit]:
    """Drop config changes and carried code that neither the program nor the compile call refers to."""
    setup = case.setup
    if not setup:
        return

    def without(dropped: tuple[Statement, ...]) -> Case:
        return replace(case, setup=tuple(statement for statement in setup if statement not in dropped))

    needed = [*used_by_program(case), *used_by_compiler(case), *_variables_in_use(case)]
    optional = [statement for statement in reversed(setup) if statement not in needed]  # uses before definitions
    for chunk in chunks("setup", len(optional), context.accepted, longest=len(optional)):
        dropped = chunk.of(optional)[::-1]
        topic = ", ".join(filter(None, map(_config_name, dropped))) or None
        needs = dropped[0].text if topic and chunk.length == 1 else None
        yield Edit(dropped, ready(without(dropped)), topic, needs, chunk=chunk)


def _variables_in_use(case: Case) -> Iterator[Statement]:
    """A query cannot tell that these are needed, since workers inherit the user's environment."""
    for statement in case.setup:
        if variable := re.match(r"os\.environ\[(.+?)\] = ", statement.text):
            others = replace(case, setup=tuple(other for other in case.setup if other != statement))
            if any(variable[1] in text for text in (render.runnable(others).body, *(s.text for s in others.setup))):
                yield statement


def _config_name(statement: Statement) -> str | None:
    return re.split(r"[ (]", statement.text)[0] if statement.role == "config" else None


def used_by_program(case: Case) -> list[Statement]:
    return reachable(case.setup, render.runnable(replace(case, setup=())).body)


def used_by_compiler(case: Case) -> list[Statement]:
    return reachable(case.setup, f"{render.compile_call(case, case.settings.backend)} {case.settings.predicate_code}")
