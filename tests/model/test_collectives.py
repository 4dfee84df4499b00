import subprocess
import sys

import pytest

from reprokit.diagnose.program.ranks import Rank, first_to_end, first_to_stall
from reprokit.model.collectives import World, partition
from reprokit.model.graph import Graph, Node, Ref
from reprokit.protocol.inbox import Phase, Status
from reprokit.render.repro import fill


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


@pytest.mark.parametrize(("attempts", "starts"), [(1, 2), (5, 6)])
def test_a_flaky_repro_starts_its_ranks_until_they_fail(tmp_path, attempts, starts):
    """Each rank notes its start, and those of the third attempt fail."""
    starting = fill("world.py", world=World(2, 0), starts_ranks=True, attempts=attempts, cuda=False)
    rank = "name = 'rank' + os.environ['REPRO_RANK']\nprint(file=open(name, 'a'), flush=True)\nsys.exit(len(open(name).read()) == 3)"
    script = "import os, socket, subprocess, sys, tempfile\n" + starting.partition("torch.distributed")[0] + rank
    (tmp_path / "repro.py").write_text(script)
    status = subprocess.run([sys.executable, "repro.py"], cwd=tmp_path, check=False).returncode
    assert (status, sum(len(path.read_text()) for path in tmp_path.glob("rank*"))) == (int(attempts > 1), starts)


def test_one_wait_can_serve_several_collectives():
    first, second = (Node(name, "torch.ops._c10d_functional.all_reduce", (Ref("x"), "sum", "0")) for name in "ab")

    def waiting_for(*names):
        wait = Node("wait", "torch.ops._c10d_functional.wait_tensors", ([Ref(name) for name in names],))
        return Graph(inputs=("x",), nodes=(first, second, wait), outputs=(Ref("wait"),))

    assert waiting_for("a", "b").waits == {"a": {"wait"}, "b": {"wait"}}
    assert not waiting_for("a", "b").has_a_race and waiting_for("a").has_a_race
