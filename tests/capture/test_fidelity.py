"""A fault that needs one fact about the real run shows only if the case keeps that fact."""

import pytest
from conftest import ROOT

FACTS = {
    "value": ("x[1] == 0.25", "x = torch.tensor([1.0, 0.25])"),
    "strides": ("x.stride() == (1, 6)", "x = torch.ones(3, 6)[:, :2].t()"),
    "offset": ("x.storage_offset() == 3", "x = torch.ones(9)[3:]"),
    "slice of a data set": ("x[0] == 700_001", "x = torch.arange(1e6)[700_001:700_005]"),
    "parameter": ("isinstance(x, nn.Parameter)", "x = nn.Parameter(torch.ones(2))"),
    "no_grad": ("not torch.is_grad_enabled()", "torch.set_grad_enabled(False)"),
    "inference": ("torch.is_inference_mode_enabled()", "mode = torch.inference_mode(); mode.__enter__()"),
    "autocast": ("torch.get_autocast_dtype('cpu') == torch.half", "torch.autocast('cpu', torch.half).__enter__()"),
    "precision": ("torch.get_float32_matmul_precision() == 'high'", "torch.set_float32_matmul_precision('high')"),
    "default dtype": ("torch.get_default_dtype() == torch.double", "torch.set_default_dtype(torch.double)"),
    "dynamo config": ("torch._dynamo.config.specialize_int", "torch._dynamo.config.specialize_int = True"),
    "inductor config": ("torch._inductor.config.cpp.simdlen == 1", "torch._inductor.config.cpp.simdlen = 1"),
    "functorch config": ("not torch._functorch.config.cse", "torch._functorch.config.cse = False"),
    "environment": ("torch._inductor.config.freezing", "import os; os.environ['TORCHINDUCTOR_FREEZING'] = '1'"),
}


@pytest.mark.parametrize(("condition", "arrangement"), FACTS.values(), ids=FACTS)
def test_the_case_keeps(user, condition, arrangement):
    report = user.check(
        f"""
        x = torch.ones(2)
        {arrangement}
        backend = faults.on_op("erf", faults.off_by_one, when=lambda x: {condition})
        torch.compile(lambda x: x.erf(), backend=backend)(x)
        """,
        stages=("faulty",),
    )
    assert report.verdict.label == "faulty/values"
    assert [node.op for node in report.table.case.graph.nodes] == ["erf"]


def test_shared_storage(user):
    report = user.minify("""
        shared = lambda a, b: a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
        base = torch.randn(40)
        torch.compile(lambda a, b: (a * b).sin(), backend=faults.on_op("mul", faults.off_by_one, shared))(base[:9], base[9:18])
    """)
    assert report.reduction.after["inputs"] == 1
    assert "shared storage" in " ".join(report.reduction.needs)


@pytest.mark.parametrize(
    "calls",
    ["x = torch.ones(3, 5); torch._dynamo.mark_dynamic(x, 1); f(x)", "f(torch.ones(3, 5)); f(torch.ones(3, 7))"],
    ids=["marked", "automatic"],
)
def test_dynamic_dimensions(user, calls):
    report = user.check(f"""
        def static_only(gm, example_inputs):
            assert not any(isinstance(value, torch.SymInt) for value in example_inputs)
            return gm.forward

        f = torch.compile(lambda x: x.sin() * x.size(1), backend=static_only)
        {calls}
    """)
    assert [tensor.dynamic_dims for tensor in report.table.case.tensors().values()] == [(1,)]


def test_mode_and_options_reach_the_backend(user):
    report = user.minify("""
        def picky(gm, example_inputs, options=None):
            if (options or {}).get("unroll") == 3:
                raise ValueError("cannot unroll")
            return gm.forward

        torch.compile(lambda x: x.sin(), backend=picky, options={"unroll": 3, "fuse": True})(torch.ones(2))
    """)
    assert report.table.case.settings.options == {"unroll": 3}


def test_earlier_calls(user):
    report = user.minify("""
        def wears_out(gm, example_inputs):
            calls = []

            def run(*args):
                calls.append(args)
                return [out + (len(calls) > 2) for out in gm(*args)]

            return run

        f = torch.compile(lambda x: x.sin().cos(), backend=wears_out)
        for _ in range(6):
            f(torch.randn(4))
    """)
    assert len(report.table.case.calls) == 3
    assert "3 calls" in report.reduction.needs


BACKENDS = {
    "registered": "@torch._dynamo.register_backend\ndef mine(gm, inputs):\n    return fault(gm, inputs)\nbackend = 'mine'",
    "partial": "import functools\nbackend = functools.partial(lambda gm, inputs, inner: inner(gm, inputs), inner=fault)",
    "object": "class Mine:\n    def __call__(self, gm, inputs):\n        return fault(gm, inputs)\nbackend = Mine()",
    "aot": "from torch._dynamo.backends.common import aot_autograd\n"
    "backend = aot_autograd(fw_compiler=faults.on_op('erf.default', faults.off_by_one))",
    "a name that repros use": "def run(gm, inputs):\n    return fault(gm, inputs)\nbackend = run",
}


@pytest.mark.parametrize("definition", BACKENDS.values(), ids=BACKENDS)
def test_backends_travel(user, definition):
    source = f"fault = faults.on_op('erf', faults.off_by_one)\n{definition}\n"
    report = user.check(source + "torch.compile(lambda x: x.erf(), backend=backend)(torch.ones(2))")
    assert report.verdict.kind == "values"
    assert report.table.case.graph.ops == 1


def test_an_op_defined_in_main_travels_and_a_packages_op_is_imported(user, monkeypatch):
    package = """
        import torch
        @torch.library.custom_op("theirs::op", mutates_args=())
        def op(x: torch.Tensor) -> torch.Tensor:
            return x + 1
        op.register_fake(lambda x: x.double())
    """
    user.write(package, "site/theirs.py")
    user.script("""
        import theirs

        def main(scale):
            @torch.library.custom_op("mine::op", mutates_args=())
            def op(x: torch.Tensor) -> torch.Tensor:
                return x * scale

            op.register_fake(lambda x: x.clone())
            torch.compile(lambda x: theirs.op(op(x)), backend="eager")(torch.ones(2))

        if __name__ == "__main__":
            main(3)
    """)
    done = user.cli("render", "model.py", "--fake", "-o", "out", env={"PYTHONPATH": f"{user.folder / 'site'}:{ROOT}"})
    text = (user.folder / "out/repro.py").read_text()
    assert done.returncode == 0, done.stderr
    assert "import theirs" in text
    assert "scale = 3" in text
    assert "x + 1" not in text
    assert user.python("out/repro.py").returncode == 125  # the package is absent


@pytest.mark.long
def test_a_patched_lowering_travels(user):
    report = user.minify(
        """
        from torch._inductor import lowering
        lowering.lowerings[torch.ops.aten.erf.default] = lowering.lowerings[torch.ops.aten.tanh.default]
        torch.compile(lambda x: x.erf() * 2)(torch.randn(8))
    """,
    )
    assert (report.verdict.label, report.reduction.after["ops"]) == ("inductor/values", 1)
    # The patched compilation must not stay in the user's cache, nor a healthy one hide it.
    assert "TORCHINDUCTOR_FX_GRAPH_CACHE" in report.reduction.text


@pytest.mark.slow
@pytest.mark.long
def test_a_repro_that_was_made_in_ci_fails_elsewhere(user):
    """An op that returns its input is an error in CI, and a warning elsewhere."""
    script = user.script(
        """
        library = torch.library.Library("aliasing", "DEF")
        library.define("same(Tensor x) -> Tensor")
        library.impl("same", lambda x: x, "CPU")
        torch.library.register_fake("aliasing::same", lambda x: torch.empty_like(x), lib=library)
        torch.compile(lambda x: torch.ops.aliasing.same(x.sin()) + 1, backend="aot_eager")(torch.randn(8))
    """,
    )
    user.cli("minify", script, env={"CI": "true"})
    elsewhere = user.python("reprokit_out/repro.py")
    assert (elsewhere.returncode, elsewhere.stdout) == (1, "REPRODUCED: aot_eager/error\n")


def test_a_repro_that_was_made_in_ci_sets_it_only_if_it_matters(user, monkeypatch):
    monkeypatch.setenv("CI", "true")
    report = user.minify("torch.compile(lambda x: x.sin() + 1, backend=lambda *_: 1 / 0)(torch.randn(8))")
    (mention,) = [line for line in report.reduction.text.splitlines() if "CI" in line]
    assert mention.startswith("# does not matter: ")


@pytest.mark.slow
@pytest.mark.parametrize(("arguments", "verdict"), [((), None), (("--patch",), "inductor/values")])
def test_a_patched_lowering_counts_only_in_a_branch_that_ran(user, arguments, verdict):
    script = user.script(
        """
        import sys
        from torch._inductor import lowering
        if "--patch" in sys.argv:
            lowering.register_lowering(torch.ops.aten.erf.default)(lowering.lowerings[torch.ops.aten.tanh.default])
        torch.compile(lambda x: x.erf() * 2)(torch.randn(8))
    """,
    )
    report = user.check_file(script, arguments)
    assert (report.verdict and report.verdict.label) == verdict


@pytest.mark.slow
@pytest.mark.parametrize(
    ("remedy", "verdict"),
    [
        ("", "aot_eager_decomp_partition/values"),
        ("decompositions.pop(erf)", None),
        ("if erf in decompositions: del decompositions[erf]", None),
        ("torch._decomp.remove_decompositions(decompositions, [erf])", None),
        ("decompositions.pop(erf); lowering.lowerings.update({erf: tanh})", "inductor/values"),
        ("decompositions.pop(erf); lowering.register_lowering(erf)(tanh); lowering.make_fallback(erf)", None),
        ("torch._dynamo.disallow_in_graph(torch.erf)", None),
    ],
)
def test_a_fault_that_the_program_keeps_away_is_no_alarm(user, remedy, verdict):
    script = user.script(
        f"""
        from torch._inductor import lowering
        from torch._inductor.decomposition import decompositions, register_decomposition
        erf, tanh = torch.ops.aten.erf.default, lowering.lowerings[torch.ops.aten.tanh.default]
        register_decomposition(erf)(lambda x: x.tanh())
        {remedy}
        torch.compile(lambda x: torch.erf(x) * 2)(torch.randn(8))
    """,
    )
    report = user.check_file(script)
    assert (report.verdict and report.verdict.label) == verdict
    assert not any("agreed with eager" in note for note in report.notes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "kind"), [("lowering.lowerings[aten.tanh.default]", "values"), ("lambda x: 1 / 0", "error")]
)
def test_a_fault_that_only_replays_meet_says_so(user, fault, kind):
    source = f"""
        import os
        from unittest import mock
        from torch._inductor import lowering
        aten, PROGRAM = torch.ops.aten, os.getpid()
        wrong, right = {fault}, lowering.fallback_handler(aten.erf.default)
        lowering.register_lowering(aten.erf.default)(wrong)
        with mock.patch.dict(lowering.lowerings, {{aten.erf.default: LOWERING}}):
            torch.compile(lambda x: x.erf() * 2)(torch.randn(8))
    """
    assert user.check(source.replace("LOWERING", "right"), stages=("inductor",)).findings == []
    only_here = "lambda x: (right if os.getpid() == PROGRAM else wrong)(x)"
    report = user.check(source.replace("LOWERING", only_here), stages=("inductor",))
    assert report.verdict.label == f"inductor/{kind}"
    assert any("agreed with eager" in note for note in report.notes)


@pytest.mark.slow
@pytest.mark.long
def test_a_repro_sets_the_variable_that_its_patch_reads(user):
    user.script("""
        import os, sys
        from torch._inductor.decomposition import decompositions
        def erf(x):
            return x.tanh() if os.environ.get("APPROXIMATE") == "1" and "--fast" in sys.argv else NotImplemented
        decompositions[torch.ops.aten.erf.default] = erf
        torch.compile(lambda x: x.erf() * 2)(torch.randn(8))
    """)
    done = user.cli("minify", "model.py", "-o", "out", "--", "--fast", env={"APPROXIMATE": "1"})
    assert done.returncode == 0, done.stderr
    assert user.python("out/repro.py").returncode == 1
