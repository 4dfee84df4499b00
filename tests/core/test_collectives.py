import pytest

from reprokit.core.collectives import partition
from reprokit.core.inbox import Phase, Status
from reprokit.diagnose.program.ranks import Rank, first_to_end, first_to_stall


@pytest.mark.parametrize(
    ("ranks", "size", "groups"),
    [([2, 3], 4, [[0, 1], [2, 3]]), ([1, 3], 4, [[0, 2], [1, 3]]), ([0, 3], 5, [[0, 3], [1, 4], [2]])],
)
def test_a_group_is_completed_to_a_partition(ranks, size, groups):
    assert partition(ranks, size) == groups


def test_a_rank_that_only_lost_its_peer_did_not_go_first():
    ranks = {10: Rank(0, 1.0, "RuntimeError: Connection closed by peer"), 11: Rank(1, 1.1, "KeyError: 3")}
    assert first_to_end(ranks) == "rank 1 ended first (KeyError: 3)"


@pytest.mark.parametrize(
    "other",
    [Status(3, 7, Phase.FORWARD, 9.0), Status(2, 0, Phase.OUTSIDE, 9.0), None],
    ids=["busy", "behind", "absent"],
)
def test_a_rank_that_waits_did_not_stall_first(other):
    statuses = {10: Status(3, 7, Phase.WAITING, 1.0), **({11: other} if other else {})}
    assert first_to_stall({10: Rank(0), 11: Rank(1)}, statuses) == 11
