import pytest
from conftest import ops_of

SCALED = """
class Scaled(torch.Tensor):
    def __new__(cls, data, scale):
        return torch.Tensor._make_wrapper_subclass(cls, data.shape, strides=data.stride(), dtype=data.dtype)

    def __init__(self, data, scale):
        self.inner, self.scale = data, scale

    def __repr__(self):
        return "Scaled"

    def __tensor_flatten__(self):
        return ["inner"], self.scale

    @staticmethod
    def __tensor_unflatten__(parts, scale, size, stride):
        return Scaled(parts["inner"], scale)

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func in (torch.ops.aten.detach.default, torch.ops.aten.t.default):
            return Scaled(func(args[0].inner), args[0].scale)
        return func(*[arg.inner * arg.scale if isinstance(arg, Scaled) else arg for arg in args], **(kwargs or {}))

model = nn.Sequential(nn.Linear(8, 8), faults.Stack())
model[0].weight = nn.Parameter(Scaled(torch.randn(8, 8), 0.5), requires_grad=False)
"""
JAGGED = """
x = torch.nested.nested_tensor([torch.randn(n, 8) for n in (2, 5, 3)], layout=torch.jagged, requires_grad=True)
layer = nn.Linear(8, 8)
torch.compile(lambda x: torch.erf(layer(x)) + x, backend={})(x).values().sum().backward()
"""


@pytest.mark.parametrize(
    "source",
    [
        f"{SCALED}\ntorch.compile(model, backend='aot_eager')(torch.randn(4, 8)).sum().backward()",
        JAGGED.format("'aot_eager'"),
        "s = torch.eye(2).to_sparse()\nspread = lambda x: s @ x\ntorch.compile(lambda x: spread(x.sin()).cos(), backend='eager')(torch.ones(2, 2))",
        "torch.compile(lambda x: (x.sin().to_sparse_csr() @ x).cos(), backend='eager')(torch.ones(2, 2))",
    ],
    ids=["wrapper", "jagged", "sparse global", "sparse on the way"],
)
def test_healthy_programs_are_compared(user, source):
    report = user.check(source)
    assert (report.findings, report.error, report.coverage.compared) == ([], None, 1)
    assert not [note for note in report.notes if "was not tested" in note]


@pytest.mark.long
def test_a_subclass_that_the_fault_does_not_need_is_gone(user):
    report = user.minify(
        f"{SCALED}\ntorch.compile(model, backend=faults.on_op('erf', faults.off_by_one))(torch.randn(4, 8))"
    )
    assert ops_of(report) == ["erf"] and "Scaled" not in report.reduction.text


@pytest.mark.long
def test_a_subclass_that_the_fault_needs_stays(user):
    backend = "faults.on_op('linear', faults.off_by_one, lambda x, weight, bias=None: hasattr(weight, 'scale'))"
    report = user.minify(f"{SCALED}\ntorch.compile(model, backend={backend})(torch.randn(4, 8))")
    assert ops_of(report) == ["linear"] and "class Scaled" in report.reduction.text


@pytest.mark.long
def test_a_fault_on_jagged_tensors_keeps_valid_offsets(user):
    report = user.minify(JAGGED.format("faults.on_op('erf', faults.off_by_one, lambda x: x.is_nested)"))
    assert ops_of(report) == ["erf"] and "[0, 2, 7, 10]" in report.reduction.text
