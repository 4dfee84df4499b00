"""The order of the passes. Within a phase, every success starts again from the first."""

from __future__ import annotations

from reprokit.reduction import arguments, layout, nodes, recurrent, settings, shapes, statements, subgraphs, values
from reprokit.reduction.edit import Pass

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
        subgraphs.shrink_subgraphs,
        statements.reduce_statements,
        statements.drop_attributes,
    ),
    (
        settings.drop_setup,
        settings.drop_settings,
        statements.reduce_definitions,
        nodes.inline_scalars,
        nodes.inline_sizes,
    ),
    (values.randomise, values.plant),
    (arguments.shorten_lists, arguments.drop_arguments, layout.simplify_layouts),
    (shapes.shrink_everything, arguments.infer_sizes, shapes.shrink_sizes, shapes.drop_dimensions),
    (values.write_literals, values.blank_halves, layout.simplify_dtypes, settings.move_to_cpu),
)
