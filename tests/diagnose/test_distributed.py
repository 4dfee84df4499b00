"""Jobs with real ranks. They are forks, which saves each of them importing torch."""

import json
import textwrap

import pytest
from conftest import ops_of

from reprokit.commands.record import record
from reprokit.diagnose.program import endings
from reprokit.model.errors import CannotTest
from reprokit.read.target import read_target
from reprokit.report.progress import Progress

JOB = """
import datetime, multiprocessing, os, signal, sys, tempfile, time
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch._dynamo.backends.common import aot_autograd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

def with_pass(change):
    def compiler(gm, inputs):
        change(gm.graph)
        gm.recompile()
        return torch._functorch.aot_autograd.make_boxed_func(gm)
    def edited(gm, inputs):
        return aot_autograd(fw_compiler=compiler)(gm, inputs)
    return edited

{definitions}

def main(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    signal.alarm(300)  # reprokit waits for a job as long as it runs, and a test must not
    sys.excepthook = sys.__excepthook__
    dist.init_process_group("gloo", store, rank=rank, world_size={ranks}, timeout=datetime.timedelta(seconds=60))
    torch.manual_seed(rank)
{body}

with tempfile.TemporaryDirectory() as folder:
    ranks = [multiprocessing.get_context("fork").Process(target=main, args=(rank, f"file://{{folder}}/store")) for rank in range({ranks})]
    [rank.start() for rank in ranks]
    [rank.join() for rank in ranks]
sys.exit(any(rank.exitcode for rank in ranks))
"""


def job(body, definitions="", ranks=2):
    return JOB.format(
        body=textwrap.indent(textwrap.dedent(body), "    "), definitions=textwrap.dedent(definitions), ranks=ranks
    )


def editing(op, edit, when="True"):
    return f"""
        def change(graph):
            for node in graph.nodes:
                if "{op}" in str(node.target) and {when}:
                    {edit}

        backend = with_pass(change)
    """


TENSOR_PARALLEL = """
    mesh = init_device_mesh("cpu", ({ranks} // 2, 2), mesh_dim_names=("dp", "tp"))["tp"]
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))
    parallelize_module(model, mesh, {{"0": ColwiseParallel(input_layouts=Shard(0)), "2": RowwiseParallel(output_layouts=Shard(0))}})
    compiled = torch.compile(model, backend={backend})
    for _ in range(2):
        compiled(torch.randn(4, 8, requires_grad=True)).square().sum().backward()
"""
REDUCING = """
    step = lambda x: collectives.all_reduce(x.tanh(), "{reduction}", dist.group.WORLD).cos() + x
    torch.compile(step, backend=backend)(torch.randn(4, 8))
"""


def test_every_rank_of_a_healthy_job_is_compared_forward_and_backward(user):
    report = user.check(job(TENSOR_PARALLEL.format(ranks=4, backend="'aot_eager'"), ranks=4))
    assert (report.findings, report.error) == ([], None)
    assert (report.coverage.calls, report.coverage.compared) == (8, 8)


def test_each_kind_of_collective_is_replayed(user):
    report = user.check(
        job("""
            def step(x):
                world = dist.group.WORLD
                gathered = collectives.all_gather_tensor(x.sin(), 0, world)
                mixed = collectives.all_to_all_single(gathered * 2, None, None, world)
                dist.all_reduce(x, dist.ReduceOp.MAX)
                parts = collectives.all_reduce_coalesced([x + 1, x[0].exp()], "sum", world)
                return collectives.reduce_scatter_tensor(mixed, "sum", 0, world) + collectives.broadcast(x, 1, world), parts

            torch.compile(step, fullgraph=True)(torch.randn(4, 8))
        """)
    )
    assert (report.findings, report.error, report.coverage.compared) == ([], None, 2)


def test_a_fault_beside_dtensors_gives_a_repro_of_plain_tensors(user):
    fault = editing("relu", "node.target = torch.ops.aten.abs.default")
    report = user.minify(job(TENSOR_PARALLEL.format(ranks=2, backend="backend"), fault))
    assert (report.verdict.label, ops_of(report)) == ("edited/values", ["relu"])
    assert "distributed" not in report.reduction.text
    assert report.as_json()["verdict"]["rank"] in (0, 1)


def test_a_changed_reduction_gives_a_repro_that_starts_the_fewest_ranks(user):
    report = user.minify(job(REDUCING.format(reduction="max"), editing("all_reduce", "node.update_arg(1, 'min')"), 3))
    assert ops_of(report) == ["all_reduce", "wait_tensor"]
    assert "world_size=2" in report.reduction.text and '"gloo"' in report.reduction.text


@pytest.mark.long
def test_an_error_about_a_collective_needs_only_the_fake_process_group(user):
    report = user.minify(job(REDUCING.format(reduction="sum"), editing("all_reduce", "raise KeyError('no lowering')")))
    assert report.verdict.label == "edited/error"
    assert 'init_process_group("fake"' in report.reduction.text


def test_a_fault_on_one_rank_names_it(user):
    fault = editing("tanh", "node.target = torch.ops.aten.sin.default", when="dist.get_rank() == 1")
    report = user.check(job(REDUCING.format(reduction="sum"), fault))
    assert [(finding["kind"], finding["rank"]) for finding in report.as_json()["findings"]] == [("values", 1)]


def test_a_fault_that_needs_the_true_result_of_a_collective(user):
    fault = """
        def change(graph):
            for node in graph.nodes:
                if node.target is torch.ops.aten.cos.default:
                    with graph.inserting_before(node):
                        node.update_arg(0, graph.call_function(torch.ops.aten.relu.default, (node.args[0],)))

        backend = with_pass(change)
    """
    body = """
        step = lambda x: collectives.all_reduce(x, "sum", dist.group.WORLD).cos()
        torch.compile(step, backend=backend)(torch.rand(8) + 1 if rank == 0 else torch.rand(8) - 4)
    """
    # Rank 1's graph stands for neither: on rank 0, only the peer makes the sum negative.
    report = user.check(job(body.replace("    torch.compile", "    time.sleep(rank)\n        torch.compile"), fault))
    assert (report.verdict.label, report.verdict.rank, ops_of(report)) == ("edited/values", 0, ["cos"])


def test_collectives_that_one_rank_swaps_are_found(user):
    swap = """
        def change(graph):
            first, second = (node for node in graph.nodes if "all_reduce" in str(node.target))
            if dist.get_rank() == 1:
                first.prepend(second)

        backend = with_pass(change)
    """
    body = """
        step = lambda x, y: [collectives.all_reduce(t, "sum", dist.group.WORLD) * 2 for t in (x, y)]
        torch.compile(step, backend=backend)(torch.randn(8), torch.randn(8))
    """
    verdict = user.check(job(body, swap)).verdict
    assert (verdict.label, verdict.rank) == ("edited/metadata", 1) and "opposite orders" in verdict.message


def test_ranks_that_disagree_in_eager_too_are_no_fault_of_the_compiler(user):
    report = user.check(
        job(REDUCING.replace('"{reduction}"', '("sum", "max")[rank]'), "backend = 'aot_eager'"), untestable=True
    )
    assert report.verdict is None and "the program itself is at fault" in report.error


def test_an_error_of_the_backend_for_collectives_is_not_blamed_on_the_compiler(user):
    body = """
        step = lambda x: collectives.all_reduce_coalesced([x, x.long()], "sum", dist.group.WORLD)
        torch.compile(step, backend="aot_eager")(torch.randn(8))
    """
    with pytest.raises(CannotTest, match=r"a collective fails .*same type"):
        user.check(job(body))


def failing_step(line):
    return job(f"""
        def step(x):
            {line}

        torch.compile(step, backend="aot_eager", fullgraph=True)(torch.randn(8))
    """)


@pytest.mark.parametrize(
    "line",
    [
        "x = x * dist.get_world_size(); torch._dynamo.graph_break(); return x",
        "return (x * dist.group.WORLD.size()).view(3)",
        "return x.view(3) if dist.is_initialized() else x",
    ],
)
def test_a_replay_without_the_process_group_blames_no_stage(user, line):
    with pytest.raises(CannotTest, match=r"cannot be run again to say why: it uses the process group"):
        user.check(failing_step(line))


def test_a_ranks_own_mistake_is_blamed_on_eager(user):
    verdict = user.check(failing_step("return x.view(3)")).verdict
    assert verdict.label == "eager/error" and "shape '[3]' is invalid" in verdict.message


def test_a_fault_after_a_coalesced_collective_gives_a_repro_without_ranks(user):
    body = """
        step = lambda x: collectives.all_reduce_coalesced([x.sin(), x[0].exp()], "sum", dist.group.WORLD)[1].relu()
        torch.compile(step, backend=backend)(-torch.rand(4, 8))
    """
    report = user.minify(job(body, editing("relu", "node.target = torch.ops.aten.neg.default")))
    assert (report.verdict.label, ops_of(report)) == ("edited/values", ["relu"])
    assert "distributed" not in report.reduction.text


def test_the_rank_that_died_is_named_and_its_peer_is_not_blamed(user):
    body = """
        step = torch.compile(lambda x: collectives.all_reduce(x, "sum", dist.group.WORLD).cos(), backend="aot_eager")
        for number in range(3):
            if (rank, number) == (1, 2):
                os._exit(7)
            step(torch.randn(8))
    """
    report = user.check(job(body))
    assert report.verdict is None and report.coverage.compared == 4
    assert "rank 1 ended first" in report.notes


def test_the_rank_that_hangs_is_named_and_the_one_that_waits_is_not_blamed(user, monkeypatch):
    monkeypatch.setattr(endings, "FIRST_TIMEOUT", 0)
    body = """
        step = torch.compile(lambda x: collectives.all_reduce(x, "sum", dist.group.WORLD).cos(), backend="aot_eager")
        for number in range(3):
            if (rank, number) == (1, 2):
                time.sleep(600)
            step(torch.randn(8))
    """
    report = user.check(job(body), timeout=25, untestable=True)
    assert report.verdict is None and "the job hangs: rank 1 stopped first, after 2 compiled call(s)" in report.error


def test_a_fault_of_ddps_splitting_is_reproduced_without_ranks(user):
    backend = """
        def only_whole(gm, inputs):
            if not any(node.target is torch.erf for node in gm.graph.nodes) and any("tanh" in str(node.target) for node in gm.graph.nodes):
                raise KeyError("a part without erf")
            return gm

        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.wide, self.narrow = nn.Linear(8, 2**16), nn.Linear(2**16, 8)

            def forward(self, x):
                return torch.erf(self.narrow(self.wide(x.tanh())))
    """
    body = """
        model = nn.parallel.DistributedDataParallel(Model(), bucket_cap_mb=1)
        torch.compile(model, backend=only_whole)(torch.randn(2, 8))
    """
    report = user.check(job(body, backend))
    assert report.verdict.label == "only_whole/error" and report.table.case.settings.ddp_bucket_bytes


def test_a_recording_is_tested_later_and_only_with_trust(user, pool):
    user.script(job(REDUCING.format(reduction="sum"), editing("cos", "node.target = torch.ops.aten.sin.default")))
    recorded = record(pool, read_target("--", ("\0python", "model.py")), user.folder / "kept", Progress())
    assert (recorded.status, recorded.calls, recorded.error) == (0, 2, None)
    (user.folder / "model.py").unlink()
    with pytest.raises(CannotTest, match="--trust"):
        user.check_file("kept")
    with (recorded.part / "events.jsonl").open("a") as events:
        events.write('{"GraphFound": {"gra')  # the machine was lost here
    before = sorted(recorded.part.rglob("*"))
    report = user.minify_file("kept", trust=True)
    assert (report.reduction.verified, ops_of(report)) == (True, ["cos"])
    assert sorted(recorded.part.rglob("*")) == before


def test_a_recording_of_a_newer_format_is_refused(tmp_path):
    (part := tmp_path / "part-a").mkdir()
    (part / "recording.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(CannotTest, match="newer reprokit"):
        read_target(str(tmp_path), trust=True)
