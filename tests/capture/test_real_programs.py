"""What real programs hold. Each is healthy as it is, and a fault in its one `erf` is traced to that line."""

import json
import textwrap

import pytest
from conftest import ROOT, ops_of, statuses

from reprokit.model.errors import CannotTest

ONE_PERCENT = "faults.on_op('erf', lambda y, *_: y * 1.01)"

PROGRAMS = {
    "dataclass and cache": """
        from dataclasses import dataclass

        @dataclass
        class Batch:
            x: torch.Tensor
            scale: float

        class Cache:
            def __init__(self):
                self.keys = []

        def step(batch, cache):
            cache.keys.append(batch.x.erf() * batch.scale)
            return Batch(torch.cat(cache.keys).sum(0, keepdim=True), 2.0), cache

        compiled, state = torch.compile(step, backend=BACKEND), (Batch(torch.randn(1, 4), 0.5), Cache())
        for _ in range(3):
            state = compiled(*state)
    """,
    "tied weights": """
        class Tied(nn.Module):
            def __init__(self):
                super().__init__()
                self.embedding, self.head = nn.Embedding(20, 8), nn.Linear(8, 20, bias=False)
                self.head.weight = self.embedding.weight

            def forward(self, words):
                return self.head(self.embedding(words).erf())

        torch.compile(Tied(), backend=BACKEND)(torch.randint(20, (2, 5))).square().sum().backward()
    """,
    "a lazy layer": """
        layer = nn.Sequential(nn.LazyLinear(4))
        torch.compile(lambda layer, x: layer(x).erf(), backend=BACKEND)(layer, torch.randn(2, 3))
    """,
    "hooks": """
        model, seen = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), []
        model[0].register_forward_pre_hook(lambda module, args: (args[0] * 2,))
        model[0].register_forward_hook(lambda module, args, out: out.erf())
        model[1].register_forward_hook(lambda module, args, out: seen.append(out.detach()))
        model[1].register_full_backward_hook(lambda module, given, passed: (given[0] * 3,))
        torch.compile(model, backend=BACKEND)(torch.randn(3, 4)).sum().backward()
    """,
    "a hook on a tensor": """
        def f(x):
            y = x.sin().erf()
            x.register_hook(lambda gradient: gradient * 2)
            return y

        torch.compile(f, backend=BACKEND)(torch.randn(4, requires_grad=True)).sum().backward()
    """,
    "checkpoint": """
        from torch.utils.checkpoint import checkpoint
        layer = nn.Linear(4, 4)

        def f(x):
            x = checkpoint(lambda x: nn.functional.dropout(layer(x).tanh(), 0.1), x, use_reentrant=False)
            return checkpoint(layer, x.erf(), use_reentrant=False)

        torch.compile(f, backend=BACKEND)(torch.randn(3, 4, requires_grad=True)).sum().backward()
    """,
    "selective checkpoint": """
        from functools import partial
        from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
        layer, saves_products = nn.Linear(4, 4), partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])

        def f(x):
            x = checkpoint(lambda x: layer(x).tanh(), x, use_reentrant=False, context_fn=saves_products)
            return layer(x.erf())

        torch.compile(f, backend=BACKEND)(torch.randn(3, 4, requires_grad=True)).sum().backward()
    """,
    "reentrant checkpoints of one layer": """
        from torch.utils.checkpoint import checkpoint

        def f(layer, x):
            for _ in range(2):
                x = checkpoint(layer, x, use_reentrant=True)
            return x.erf()

        layer = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.1))
        torch.compile(f, backend=BACKEND)(layer, torch.randn(3, 4, requires_grad=True)).square().sum().backward()
    """,
    "complex rotary embeddings": """
        layer, turns = nn.Linear(8, 8), torch.polar(torch.ones(3, 4), torch.randn(3, 4))

        def f(x):
            pairs = torch.view_as_complex(layer(x).reshape(2, 3, 4, 2))
            return torch.view_as_real(pairs.mul_(2) * turns).flatten(2).erf()

        torch.compile(f, backend=BACKEND)(torch.randn(2, 3, 8)).sum().backward()
    """,
    "autograd.Function": """
        class StraightThrough(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x.sign()

            @staticmethod
            def backward(ctx, gradient):
                return gradient * (ctx.saved_tensors[0].abs() < 1)

        def f(x):
            return (StraightThrough.apply(x) * x).erf()

        torch.compile(f, backend=BACKEND)(torch.randn(8, requires_grad=True)).sum().backward()
    """,
    "mark_dynamic": """
        compiled = torch.compile(lambda x: (x * x.shape[0]).reshape(-1).erf(), backend=BACKEND)
        for rows in (3, 5):
            x = torch.randn(rows, 2)
            torch._dynamo.mark_dynamic(x, 0, min=2, max=64)
            compiled(x)
    """,
    "unbacked sizes": """
        torch._dynamo.config.capture_scalar_outputs = torch._dynamo.config.capture_dynamic_output_shape_ops = True

        def f(x, count):
            n = count.item()
            torch._check(n > 0)
            return x[x > 0].erf().sum() + torch.ones(n).sum() / 100

        torch.compile(f, backend=BACKEND, fullgraph=True)(torch.randn(16), torch.tensor(3))
    """,
    "mark_unbacked": """
        x = torch.randn(5, 3)
        torch._dynamo.decorators.mark_unbacked(x, 0)
        torch.compile(lambda x: (x * 2).erf().sum(0), backend=BACKEND, fullgraph=True)(x)
    """,
    "a recurrent layer": """
        torch._dynamo.config.allow_rnn = True

        class Tagger(nn.Module):
            def __init__(self):
                super().__init__()
                self.gru, self.head = nn.GRU(4, 4, batch_first=True), nn.Linear(4, 2)

            def forward(self, x):
                return self.head(self.gru(x)[0].erf())

        torch.compile(Tagger(), backend=BACKEND)(torch.randn(2, 3, 4)).sum().backward()
    """,
    "argparse and sys.exit": """
        import argparse, sys

        def main():
            parser = argparse.ArgumentParser()
            parser.add_argument("--size", type=int, default=4)
            torch.compile(lambda x: x.cos().erf(), backend=BACKEND)(torch.randn(parser.parse_args().size))
            return 0

        if __name__ == "__main__":
            sys.exit(main())
    """,
    "a data loader with spawned workers": """
        class Squares(torch.utils.data.Dataset):
            def __len__(self):
                return 4

            def __getitem__(self, index):
                return torch.full((3,), index / 4) ** 2 + 0.1

        if __name__ == "__main__":
            compiled = torch.compile(lambda x: x.cos().erf(), backend=BACKEND)
            for batch in torch.utils.data.DataLoader(Squares(), 2, num_workers=1, multiprocessing_context="spawn"):
                compiled(batch)
    """,
    "a training step": """
        model = nn.Linear(4, 4)
        optimizer = torch.optim.AdamW(model.parameters())

        @torch.compile(backend=BACKEND)
        def step(x):
            with torch.autocast("cpu"):
                loss = model(x).float().erf().square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss

        for _ in range(2):
            step(torch.randn(8, 4))
    """,
}


@pytest.mark.long
@pytest.mark.parametrize("source", PROGRAMS.values(), ids=PROGRAMS)
def test_it_is_healthy(user, source, request):
    if "spawn" in source:  # a warm start does not pass the recorder on
        request.getfixturevalue("new_python")
    report = user.check(source.replace("BACKEND", "'aot_eager'"))
    assert (report.findings, statuses(report)["aot_eager"]) == ([], "ok")
    assert "cannot be made fake" not in (report.table.outcome("fake").message or "")


@pytest.mark.long
@pytest.mark.parametrize("source", PROGRAMS.values(), ids=PROGRAMS)
def test_a_small_fault_is_traced_to_its_line(user, source):
    report = user.minify(source.replace("BACKEND", ONE_PERCENT), stages=("faulty",))
    assert report.verdict.kind == "values" and "erf" in ops_of(report) and report.reduction.after["ops"] <= 3
    assert any(".erf()" in location.code for _, location in report.origins)


def test_wrong_gradients_are_traced_to_the_wrong_values_behind_them(user):
    source = f"""
        def loss(x, y):
            return ((x.erf() + 1).exp() * y).sin().sum() + 1e6

        torch.compile(loss, backend={ONE_PERCENT})(torch.randn(8), torch.randn(8, requires_grad=True)).backward()
    """
    assert user.check(source).verdict.kind == "gradients"
    report = user.minify(source)
    assert (report.verdict.kind, ops_of(report)) == ("values", ["erf"])
    assert any("faulty/gradients" in note for note in report.notes)


def test_a_failure_that_first_shows_at_step_50(user):
    report = user.minify("""
        step = torch.compile(lambda x: (x * 2).erf() + 1, backend=faults.on_op("erf", faults.off_by_one, lambda x: x.max() > 98))
        for number in range(1, 80):
            step(torch.full((3,), float(number)))
    """)
    assert (report.where.partition(",")[0], ops_of(report), len(report.table.case.calls)) == ("call 50", ["erf"], 1)


def test_a_graph_break_under_fullgraph(user):
    report = user.minify("""
        def f(x):
            x = x.sin()
            print("step")
            return x.cos()

        torch.compile(f, backend="aot_eager", fullgraph=True)(torch.ones(3))
    """)
    assert report.verdict.label == "dynamo/error" and "print" in report.reduction.text


def test_a_branch_under_fullgraph_is_traced_to_its_line(user):
    source = """
        def f(x):
            x = x.sin()
            if x.sum() > 0:
                x = x.cos()
            return x

        torch.compile(f, backend="aot_eager", fullgraph=True)(torch.ones(3))
    """
    for report in (user.check(source), user.minify(source)):
        assert [location.code for _, location in report.origins] == ["if x.sum() > 0:"]


SMOOTH = "f = torch.compile(lambda x: (x * x).exp().sin().sum(), backend='aot_eager', dynamic={})\nx = torch.randn(3, requires_grad=True)\n"
RETAINS = "y = f(x)\ny.backward(retain_graph=True)\ny.backward()"


@pytest.mark.long
@pytest.mark.parametrize(
    ("source", "how"),
    [
        (
            SMOOTH.format(None) + "torch.autograd.grad(f(x), x, create_graph=True)[0].square().sum().backward()",
            "create_graph",
        ),
        (SMOOTH.format(True) + RETAINS, "retain_graph"),
    ],
)
def test_a_failure_of_a_second_backward_pass(user, source, how):
    report = user.minify(source)
    assert report.verdict.label == "aot_eager/error" and f"{how}=True" in report.reduction.text
    assert report.reduction.after["ops"] <= 3


def test_another_refusal_of_a_second_backward_pass_is_not_taken_for_the_scripts(user):
    report = user.check(SMOOTH.format(None) + "f(x).backward()\n" + RETAINS)
    assert "donated buffers" in report.verdict.message


def test_a_script_that_saves_its_compiled_model(user):
    report = user.check("""
        model = torch.compile(nn.Linear(3, 3), backend="aot_eager")
        for _ in range(2):
            model(torch.ones(3))
            torch.save(model, "model.pt")
    """)
    assert (report.findings, report.calls) == ([], 2) and b"reprokit" not in (user.folder / "model.pt").read_bytes()


@pytest.mark.parametrize("stub", ["None", "mock.MagicMock()"])
def test_a_script_that_blocks_or_stubs_an_import(user, stub):
    report = user.check(f"""
        import sys
        from unittest import mock

        sys.modules["yaml"] = sys.modules["torch._not_built"] = {stub}
        torch.compile(lambda x: x.erf(), backend=faults.on_op("erf", faults.off_by_one))(torch.ones(2))
    """)
    assert report.verdict.label == "faulty/values"


def test_a_graph_break_is_mentioned(user):
    report = user.check("torch.compile(lambda x: (x.sin(), print(), x.cos()), backend='eager')(torch.ones(3))")
    assert report.verdict is None and any("runs uncompiled" in note for note in report.notes)


def test_a_graph_with_numpy_calls_is_tested_through_its_source(user):
    source = """
        import numpy as np

        def f(x, weights):
            scale = torch.from_numpy(np.tanh(weights).cumsum() * 2)
            return x.erf() * scale

        torch.compile(f, backend=BACKEND)(torch.randn(4), np.arange(4.0))
    """
    assert user.check(source.replace("BACKEND", "'aot_eager'")).findings == []
    assert user.minify(source.replace("BACKEND", ONE_PERCENT)).table.case.program.body == "return x.erf()"


def test_an_op_that_an_installed_package_registers_on_demand(user):
    user.write("def model():\n    from . import ops\n    return lambda x: ops.twice(x).erf()", "site/lazy/__init__.py")
    user.write(
        """
        import torch

        @torch.library.custom_op("on_demand::twice", mutates_args=())
        def twice(x: torch.Tensor) -> torch.Tensor:
            return x * 2

        twice.register_fake(lambda x: x.double())
        """,
        "site/lazy/ops.py",
    )
    user.script("import lazy\ntorch.compile(lazy.model(), backend='eager')(torch.ones(3))")
    done = user.cli("minify", "model.py", "--fake", "--json", env={"PYTHONPATH": f"{user.folder / 'site'}:{ROOT}"})
    assert (done.returncode, json.loads(done.stdout)["verdict"]["op"]) == (0, "on_demand.twice")
    assert "import lazy.ops\n" in (user.folder / "reprokit_out/repro.py").read_text()


def test_a_checkpoint_with_dropout_is_wrong_for_the_eager_backend(user):
    # Selective, since the eager backend of torch 2.11 does not recompute a plain one.
    source = PROGRAMS["selective checkpoint"].replace("layer(x).tanh()", "nn.functional.dropout(layer(x).tanh())")
    assert user.check(source.replace("BACKEND", "'eager'")).verdict.label == "dynamo/gradients"
    assert user.check(source.replace("BACKEND", "'aot_eager'")).findings == []


def test_dynamos_reason_for_capturing_nothing_is_given(user):
    with pytest.raises(CannotTest, match=r"captured no graph \(.*builtin"):
        user.check("torch.compile(lambda x: print(x), backend='eager')(torch.ones(3))")


def test_a_layer_that_its_compile_method_leaves_alone_is_named(user):
    source = """
class Block(nn.Sequential):
    pass
block = Block(nn.Linear(2, 2), nn.ReLU())
block.compile(backend="eager")
block(torch.ones(2))
print("graphs:", torch._dynamo.utils.counters["stats"]["unique_graphs"])
"""
    if "graphs: 1" in user.python(user.script(source)).stdout:  # a newer Dynamo does compile it
        assert user.check(source).verdict is None
        return
    with pytest.raises(CannotTest, match=r"no graph.* skips its own Sequential .* torch\.compile\(module\)"):
        user.check(source)


WRAPPER = "class Tagged(torch.Tensor):\n    pass\n"


@pytest.mark.parametrize(
    ("call", "name"),
    [
        ("f(torch.ones(2, 2).as_subclass(Tagged), torch.ones(2, 2))", "tensor subclass Tagged"),
        ("f(torch.eye(2).to_sparse(), torch.ones(2, 2))", "captured no graph.*[Ss]parse"),
        ("f(torch.eye(2).to_sparse_csr(), torch.ones(2, 2))", "captured no graph.*[Ss]parse"),
    ],
)
def test_what_is_not_supported_is_named(user, call, name):
    with pytest.raises(CannotTest, match=name):
        user.check(f"{WRAPPER}f = torch.compile(lambda a, x: (a @ x.sin()).cos(), backend='eager')\n{call}")


DISTRIBUTED = textwrap.dedent("""
    import os
    import torch.distributed as dist
    dist.init_process_group("gloo")
    dist.new_group(backend="gloo")
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 2**16), nn.Linear(2**16, 8), faults.Stack()), bucket_cap_mb=1)
""")


def test_under_torchrun_reprokit_refuses_to_test_one_rank(user):
    user.script("raise SystemExit('it was run')")
    done = user.cli("check", "model.py", env={"TORCHELASTIC_RUN_ID": "none", "LOCAL_RANK": "0"})
    assert done.returncode == 2 and "reprokit check -- torchrun" in done.stderr and "it was run" not in done.stderr


@pytest.mark.long
def test_a_rank_that_is_run_alone_is_minified(user):
    loop = "for _ in range(2):\n    compiled(torch.randn(4, 8)).sum().backward()\n    dist.barrier()"
    user.script(f"{DISTRIBUTED}compiled = torch.compile(model, backend={ONE_PERCENT})\n{loop}")
    rank = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "GLOO_SOCKET_IFNAME": "lo"}
    done = user.cli("minify", "model.py", "--stage", "faulty", "--json", "-o", "out", env=rank)
    report = json.loads(done.stdout)
    assert (done.returncode, report["after"]["ops"], report["verified"]) == (0, 1, True)
    assert any("rank 0 of 2" in note for note in report["notes"])
    assert "distributed" not in (user.folder / "out/repro.py").read_text()


@pytest.mark.long
def test_a_script_that_spawns_its_ranks(user, new_python, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    report = user.check(f"""
        def main(rank, world_size):
            store = torch.distributed.FileStore("store", world_size)
            torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
            torch.compile(nn.parallel.DistributedDataParallel(faults.Stack()), backend={ONE_PERCENT})(torch.ones(2, 8))

        if __name__ == "__main__":
            torch.multiprocessing.spawn(main, args=(2,), nprocs=2)
    """)
    assert report.verdict.label == "faulty/values" and report.calls == 2


def test_a_script_for_torchrun_says_so(user):
    with pytest.raises(CannotTest, match="torchrun --nproc-per-node"):
        user.check(DISTRIBUTED)


def test_a_name_that_only_type_checkers_import(user):
    user.write("class Inputs(list): ...", "hints.py")
    user.write("""
        from __future__ import annotations
        from typing import TYPE_CHECKING
        import torch

        if TYPE_CHECKING:
            import hints
            from hints import Inputs

        def dislikes_erf(gm: torch.fx.GraphModule, inputs: Inputs[int]) -> hints.Inputs | None:
            assert not any(node.target == "erf" for node in gm.graph.nodes), "an erf"
            return gm.forward

        torch.compile(lambda x: x.sin().erf(), backend=dislikes_erf)(torch.ones(3))
    """)
    report = user.minify_file("model.py")
    assert report.reduction.verified and ops_of(report) == ["erf"]


@pytest.mark.parametrize(("backend", "label"), [("'aot_eager'", None), (ONE_PERCENT, "faulty/values")])
def test_a_patch_that_refers_to_a_whole_library_stays_behind(user, backend, label):
    methods = "".join(f"    def method{n}(self):\n        return {n}\n" for n in range(2600))
    patch = "torch.nn.functional.gumbel_softmax = lambda x: Large()"
    user.write(f"import torch\nclass Large:\n{methods}\n{patch}", "library.py")
    report = user.check(f"import library\ntorch.compile(lambda x: x.erf(), backend={backend})(torch.ones(3))")
    assert (report.verdict and report.verdict.label) == label
    assert "method1" not in str(report.table.case.setup) if label else "cannot be copied" in str(report.notes)


def test_two_classes_from_one_factory(user):
    report = user.minify("""
        def dislikes(op):
            class Backend:
                def __call__(self, gm, inputs):
                    assert not any(node.target == op for node in gm.graph.nodes), "a disliked op"
                    return gm.forward
            return Backend

        first, second = dislikes("tan"), dislikes("erf")

        def both(gm, inputs):
            return first()(gm, inputs) and second()(gm, inputs)

        torch.compile(lambda x: x.sin().erf(), backend=both)(torch.ones(3))
    """)
    assert ops_of(report) == ["erf"]


def test_real_results_can_pass_though_a_patch_does_not_run_alone(user):
    source = """
        import os
        open("once", "w").close()

        def gumbel_softmax(x, scale=os.stat("once")):
            return x

        nn.functional.gumbel_softmax = gumbel_softmax
        os.remove("once")
        torch.compile(lambda x: x.erf(), backend=BACKEND)(torch.ones(3))
    """
    report = user.check(source.replace("BACKEND", "'aot_eager'"))
    assert report.findings == [] and "does not run alone" in str(report.notes)
    with pytest.raises(CannotTest, match="does not run alone"):
        user.check(source.replace("BACKEND", ONE_PERCENT))


REGIONS = """
layer = nn.Linear(4, 4)
block = torch.compiler.nested_compile_region(lambda x: x + layer(x).erf())
torch.compile(lambda x: block(block(x)), backend=BACKEND)(torch.randn(3, 4, requires_grad=True)).sum().backward()
"""


@pytest.mark.parametrize("stages", [(), ("all",)])
def test_nested_compile_regions_are_healthy(user, stages):
    report = user.check(REGIONS.replace("BACKEND", "'inductor'"), stages=stages)
    (checks,) = (site["checks"] for site in report.as_json()["sites"])
    assert report.findings == []
    assert {"gradients", "kernels"} <= {each["check"] for each in checks if each["result"] == "passed"}


def test_a_backend_that_cannot_be_copied_is_not_blamed_for_its_stand_in(user):
    backend = "exec('def made(*graph): return torch._dynamo.lookup_backend(\"aot_eager\")(*graph)')"
    report = user.check(backend + REGIONS.replace("BACKEND", "made"))
    assert report.findings == [] and "the backend cannot be copied" in str(report.notes)


def test_the_last_of_many_long_custom_ops_is_carried(user):
    op = "@torch.library.custom_op('many::op{0}', mutates_args=())\ndef op{0}(x: torch.Tensor) -> torch.Tensor:"
    ops = (op.format(n) + "\n" * 2000 + f"    return x + 1\nop{n}.register_fake(torch.empty_like)" for n in range(4))
    user.write("\n".join(["import torch", *ops]), "library.py")
    report = user.check("import library\ntorch.compile(lambda x: library.op3(x), backend='aot_eager')(torch.ones(3))")
    assert report.findings == [] and statuses(report)["fake"] == "ok"
