"""The order of the passes. Within a phase, every success starts again from the first."""

from __future__ import annotations

from functools import wraps

from reprokit.minify.edit import Pass
from reprokit.minify.passes import arguments, launches, layout, nodes, recurrent, settings, shapes, subgraphs, values
from reprokit.minify.passes import source as statements


def _changing_layouts(*passes: Pass) -> tuple[Pass, ...]:
    """Wrap passes so that they skip cases with Triton kernels.

    They rely on eager to refuse an invalid program, which a Triton kernel does not do.
    """

    def guarded(propose: Pass) -> Pass:
        return wraps(propose)(lambda case, context: iter(()) if case.launches_kernels else propose(case, context))

    return tuple(map(guarded, passes))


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
        statements.reduce_definitions,
        nodes.inline_scalars,
        nodes.inline_sizes,
    ),
    (values.randomise, values.plant),
    _changing_layouts(arguments.shorten_lists, arguments.drop_arguments, layout.simplify_layouts),
    _changing_layouts(shapes.shrink_everything, arguments.infer_sizes, shapes.shrink_sizes, shapes.drop_dimensions),
    (launches.shrink_launches,),
    (values.write_literals, values.blank_halves, *_changing_layouts(layout.simplify_dtypes), settings.move_to_cpu),
)
