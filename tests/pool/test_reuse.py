"""A new worker costs seconds on a GPU, so one is replaced only for what a case has really left in it."""

import contextlib
from dataclasses import replace

import pytest
import torch

from reprokit import compat
from reprokit.model.errors import Unsupported
from reprokit.model.options import Options
from reprokit.model.tensors import Random
from reprokit.pool.client import Client

PADS = "lambda x: nn.functional.pad(x, (1, 1), 'reflect')"
MAPS = "torch.vmap(lambda x: x.sin().sum())"


@pytest.fixture
def client(user, monkeypatch):
    """Its `workers` are those that it was lent."""
    client = Client.set_up(user.pool, user.pool.scratch, Options())
    client.workers, lease = [], client._lease

    @contextlib.contextmanager
    def noted(*arguments, **how):
        with lease(*arguments, **how) as lent:
            client.workers.append(lent.worker)
            yield lent

    monkeypatch.setattr(client, "_lease", noted)
    return client


def case_of(user, function):
    case = user.check(f"torch.compile({function}, backend='aot_eager')(torch.randn(1, 4))").table.case
    assert case.uses_private_calls
    user.pool.dismiss_idle()
    return case.map_tensors(lambda _, tensor: replace(tensor, data=Random()))


@pytest.mark.parametrize("function", [PADS, MAPS])
def test_private_calls_cost_no_worker(user, client, function):
    case = case_of(user, function)
    eager = client.run(case, "eager")
    assert [client.run(case, stage, eager).status for stage in ("fake", "aot_eager")] == ["ok", "ok"]
    assert len(client.workers) == 3 and len(set(client.workers)) == 1


@pytest.mark.parametrize("first_job", ["run", "describe_values"])
def test_a_transform_that_is_left_open_costs_one(user, client, first_job):
    case = case_of(user, MAPS)
    nodes = tuple(node for node in case.graph.nodes if "decrement_nesting" not in node.target)
    cut = replace(case, program=replace(case.graph, nodes=nodes))
    with contextlib.suppress(Unsupported):
        client.run(cut, "eager") if first_job == "run" else client.describe_values(cut)
    assert client.run(case, "eager").status == "ok"
    assert len(set(client.workers)) == 2


@pytest.mark.parametrize(
    "switch",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.autocast("cpu", enabled=False),
        lambda: torch.device("meta"),
        lambda: torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
        torch.autograd.forward_ad.dual_level,
    ],
)
def test_an_open_block_shows_in_the_modes(switch):
    before = compat.modes.mode_state()
    with switch():
        assert compat.modes.mode_state() != before
    assert compat.modes.mode_state() == before


@pytest.mark.parametrize(
    "transform",
    [torch.func.grad, torch.vmap, torch.no_grad(), lambda f: lambda x: torch.func.jvp(f, (x,), (x,))],
    ids=["grad", "vmap", "no_grad", "jvp"],
)
def test_a_graph_that_raises_halfway_leaves_no_mode_on(transform):
    graphs, x = [], torch.ones(3)
    function = transform(lambda x: x.erf().sum())
    torch.compile(lambda x: function(x), backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)(x)
    torch.compiler.reset()
    (erf,) = graphs[0].graph.find_nodes(op="call_method", target="erf")
    erf.target = "no_such_method"
    graphs[0].recompile()
    before = compat.modes.mode_state()
    with pytest.raises(AttributeError), compat.modes.unwinding():
        graphs[0].forward(x)
    assert compat.modes.mode_state() == before
    assert torch.func.jvp(torch.neg, (x,), (x,))[1].tolist() == [-1, -1, -1]
