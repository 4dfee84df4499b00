"""The order of the passes. Within a phase, every success starts again from the first."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial, wraps

from reprokit.minify.edit import Context, Edit, Pass
from reprokit.minify.passes import (
    arguments,
    launches,
    layout,
    nodes,
    recurrent,
    settings,
    shapes,
    subgraphs,
    values,
    world,
)
from reprokit.minify.passes import source as statements
from reprokit.minify.private_values import drop_private_values
from reprokit.model.case import Case


def _changing_layouts(*passes: Pass) -> tuple[Pass, ...]:
    """Wrap passes so that they skip cases with Triton kernels or tensor subclasses.

    They rely on eager to refuse an invalid program, which neither of those does.
    """

    def guarded(propose: Pass) -> Pass:
        return wraps(propose)(
            lambda case, context: iter(()) if case.launches_kernels or case.has_subclasses else propose(case, context)
        )

    return tuple(map(guarded, passes))


def _changing_values(*passes: Pass) -> tuple[Pass, ...]:
    """Wrap passes so that they leave the integers of a case with subclasses, which may be offsets into its values."""

    def guarded(propose: Pass) -> Pass:
        @wraps(propose)
        def proposing(case: Case, context: Context) -> Iterator[Edit]:
            for edit in propose(case, context):
                yield replace(edit, build=partial(_with_same_offsets, case, edit)) if case.has_subclasses else edit

        return proposing

    return tuple(map(guarded, passes))


def _with_same_offsets(case: Case, edit: Edit) -> Case | None:
    candidate, before = edit.build(), case.tensors()
    for label, tensor in candidate.tensors().items() if candidate else ():
        if tensor.dtype in ("int32", "int64") and label in before and tensor.data != before[label].data:
            return None
    return candidate


PHASES: tuple[tuple[Pass, ...], ...] = (
    # Real values, strides and settings stay until the graph is small: giving them up early hides bugs.
    (
        settings.drop_calls,
        recurrent.shrink_networks,  # first, since a compiler unrolls every step of them
        nodes.follow_clues,
        nodes.cut_ranges,
        nodes.cut_single_nodes,
        nodes.drop_outputs,
        subgraphs.inline_subgraphs,
        *_changing_layouts(subgraphs.shrink_subgraphs),
        statements.drop_statements,
        statements.drop_attributes,
        statements.simplify_expressions,
    ),
    (
        settings.drop_setup,
        settings.drop_settings,
        drop_private_values,
        world.drop_ranks,
        statements.reduce_definitions,
        nodes.inline_scalars,
        nodes.inline_sizes,
    ),
    _changing_values(values.randomise, values.plant),
    _changing_layouts(arguments.shorten_lists, arguments.drop_arguments, layout.simplify_layouts),
    _changing_layouts(shapes.shrink_everything, arguments.infer_sizes, shapes.shrink_sizes, shapes.drop_dimensions),
    (launches.shrink_launches,),
    (
        values.write_literals,
        *_changing_values(values.blank_halves),
        *_changing_layouts(layout.simplify_dtypes),
        settings.move_to_cpu,
    ),
)
PHASES_OF_THE_SAME_SIZE = PHASES[:3]
