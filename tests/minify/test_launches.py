"""The arguments and the grid of a Triton launch follow its tensors."""

import pytest

from reprokit.minify.passes.launches import relaunched
from reprokit.model.graph import Node, Ref


@pytest.mark.parametrize(
    ("grid", "given", "changes", "new_grid", "new"),
    [
        ((4, 1, 1), {"count": 200, "BLOCK": 64}, {50: 20, 200: 80}, (2, 1, 1), {"count": 80, "BLOCK": 64}),
        (
            (64, 1, 1),
            {"N": 64, "BLOCK_N": 64, "num_warps": 64},
            {64: 2},
            (2, 1, 1),
            {"N": 2, "BLOCK_N": 64, "num_warps": 64},
        ),
        ((7, 3, 1), {"count": 200, "other": 3}, {200: 33}, (2, 3, 1), {"count": 33, "other": 3}),
    ],
)
def test_a_launch_for_other_sizes(grid, given, changes, new_grid, new):
    node = relaunched(Node("launch", "scale.triton_kernel", (grid,), {"source": Ref("x"), **given}), changes)
    assert (node.args, node.kwargs) == ((new_grid,), {"source": Ref("x"), **new})
