"""Patches of the real torch reach workers and repros, whoever makes them."""

import pytest

import reprokit

SCALED = """
from unittest import mock
import pytest
from torch._inductor import decomposition, lowering
from torch._inductor.virtualized import ops

aten = torch.ops.aten

def scaled(original):
    return lambda x: lowering.lowerings[aten.mul.Tensor](original(x), 2.0)

def run():
    torch.compile(lambda x: (x + 1).erf() - 1)(torch.randn(8))
"""
FAULTS = {
    "mock": "with mock.patch.dict(lowering.lowerings, {aten.erf.default: scaled(lowering.lowerings[aten.erf.default])}):"
    "\n    run()",
    "monkeypatch": "with pytest.MonkeyPatch.context() as patch:\n"
    "    patch.setitem(lowering.lowerings, aten.erf.default, lowering.make_pointwise(lambda x: ops.cos(x)))\n    run()",
    "method": "class Engine:\n    def start(self, op):\n        @lowering.register_lowering(op)\n        def erf(x):\n"
    "            return lowering.make_pointwise(lambda x: ops.cos(x))(x)\nEngine().start(aten.erf.default)\nrun()",
    "another op's lowering": "lowering.lowerings[aten.erf.default] = lowering.lowerings[aten.cos.default]\nrun()",
    "decomposition": "@decomposition.register_decomposition([aten.erf])\ndef erf(x):\n    return x.cos()\nrun()",
}


@pytest.mark.parametrize("how", ["mock", *(pytest.param(how, marks=pytest.mark.long) for how in list(FAULTS)[1:])])
def test_a_fault_that_a_patch_causes_has_a_repro(user, how):
    report = user.minify(SCALED + FAULTS[how], workaround=False)
    assert report.verdict.kind == "values" and report.table.case.program.ops == 1


@pytest.mark.long
def test_a_patch_that_an_installed_package_makes_is_made_once(user, tmp_path, monkeypatch):
    package = (
        "import torch\n"
        + SCALED
        + "lowering.lowerings[aten.erf.default] = scaled(lowering.lowerings[aten.erf.default])"
    )
    user.write(package, "site/faster.py")
    user.write("import torch, faster\ntorch.compile(lambda x: x.erf())(torch.randn(8))")
    paths = {"PYTHONPATH": f"{tmp_path / 'site'}:{reprokit.__path__[0]}/.."}
    assert user.cli("minify", "--no-workaround", "-o", "out", "model.py", env=paths).returncode == 0
    repro = user.python("out/repro.py", env=paths)
    assert repro.returncode == 1 and "Greatest relative difference: 1.0 " in repro.stderr


def test_what_a_package_adds_for_its_own_use_stays_behind(user, tmp_path):
    package = "import torch\ndef set_up():\n    def walk(module):\n        return walk\n    torch.nn.Module.walk = walk"
    user.write(package, "site-packages/helpers.py")
    user.write(
        "import torch, faults, helpers\nhelpers.set_up()\ntorch.compile(torch.erf, backend=faults.on_op('erf', faults.raises))(torch.ones(2))"
    )
    paths = {"PYTHONPATH": f"{tmp_path / 'site-packages'}:{reprokit.__path__[0]}/.."}
    assert user.cli("render", "-o", "out", "model.py", env=paths).returncode == 0
    assert "walk" not in (tmp_path / "out/repro.py").read_text()


@pytest.mark.parametrize(
    "patch",
    [
        "old = torch.erf\ntorch.erf = lambda x: old(x) * 2",
        "old = nn.functional.softmax\nnn.functional.softmax = functools.wraps(old)(lambda *a, **k: old(*a, **k).clamp(0.1))",
        "torch.Tensor.double_it = lambda self: self * 2\ntorch.erf = lambda x: x.double_it()",
        "nn.Tanh.forward = lambda self, x: x.tanh() * 2",
    ],
)
def test_a_patch_that_dynamo_traces_is_no_false_alarm(user, patch):
    call = "torch.compile(lambda x: layer(nn.functional.softmax(torch.erf(x), 0)), backend='aot_eager')(torch.randn(8))"
    report = user.check(f"import functools\nlayer = nn.Tanh()\n{patch}\n{call}")
    assert report.findings == [] and report.coverage.compared == 1


def test_the_api_sees_what_was_taken_out_of_a_table_before_it_was_called(user):
    user.write("""
        import torch, reprokit
        from torch._inductor import decomposition, lowering

        lowering.make_fallback(torch.ops.aten.erf.default)
        del decomposition.decompositions[torch.ops.aten.silu.default]
        report = reprokit.check(lambda x: x.erf(), (torch.randn(8),), stages="dynamo")
        print(*(statement.text for statement in report.table.case.setup), sep="\\n")
    """)
    lines = [line for line in user.python("model.py").stdout.splitlines() if not line.startswith("import")]
    assert sorted(lines) == [
        "torch._inductor.decomposition.decompositions.pop(torch.ops.aten.silu.default, None)",
        "torch._inductor.lowering.make_fallback(torch.ops.aten.erf.default, warn=False, override_decomp=True)",
    ]


def test_torchs_own_changes_are_no_patches(user, new_python):
    report = user.check("""
        model = nn.Sequential(nn.Linear(4, 4), nn.GELU())
        optimizer, compiled = torch.optim.AdamW(model.parameters()), torch.compile(model)
        for size in (2, 3):
            compiled(torch.randn(size, 4)).sum().backward()
            optimizer.step()
        import gc, torch.utils.benchmark  # with this import, the generated modules are seen
        torch.compiler.reset(), gc.collect()
        torch.compile(lambda x: x.view(3), backend="eager")(torch.randn(4))
    """)
    assert report.verdict.stage == "eager" and all(each.role == "import" for each in report.table.case.setup)
