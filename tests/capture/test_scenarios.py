"""Bugs in the Python around the graphs. Dynamo is made to lose guards or side effects, so any change goes unseen."""

import json
import textwrap

import pytest
from conftest import ROOT

from reprokit.model.errors import CannotTest

NO_GUARDS = """
import collections, contextlib, dataclasses, enum, functools, random, types
import numpy as np
import torch._dynamo.guards

torch._dynamo.guards.GuardBuilder.EQUALS_MATCH = lambda *args, **kwargs: None
x = torch.ones(2)
"""
NO_SIDE_EFFECTS = """
import torch._dynamo.side_effects

torch._dynamo.side_effects.SideEffects.codegen_update_mutated = lambda *args, **kwargs: None
x = torch.ones(2)
"""


def twice(definitions, change):
    calls = f"fast = torch.compile(f, backend='eager')\nfast(x)\n{change}\nfast(x)"
    return "\n".join([NO_GUARDS, textwrap.dedent(definitions), calls])


CHANGES = {
    "a global": ("how = 'sin'\ndef f(x): return getattr(x, how)()", "how = 'cos'"),
    "a variable that two closures share": (
        """
        def make(how):
            def choose(new):
                nonlocal how
                how = new
            return choose, lambda x: getattr(x, how)()
        choose, f = make("sin")
        """,
        "choose('cos')",
    ),
    "closures from one factory": (
        """
        def make(how):
            def apply(x):
                return getattr(x, how)()
            return apply
        steps = [make("exp"), make("sin")]
        def f(x): return steps[1](steps[0](x))
        """,
        "steps[1] = make('cos')",
    ),
    "an inherited class attribute behind a property": (
        """
        class Base:
            how = "sin"
            def __init__(self, unused): self.handle = open(__file__)
            @classmethod
            def name(cls): return cls.how
        class Derived(Base):
            @property
            def chosen(self): return super().name()
            @staticmethod
            def apply(x, name): return getattr(x, name)()
        tool = Derived(1)
        def f(x): return tool.apply(x, tool.chosen)
        """,
        "Base.how = 'cos'",
    ),
    "records, enums and containers": (
        """
        Mode = enum.Enum("Mode", "FAST SLOW")
        Pair = collections.namedtuple("Pair", "mode names")
        @dataclasses.dataclass(frozen=True)
        class Config:
            pair: Pair
            sizes: list = dataclasses.field(default_factory=list)
        class Holder:
            __slots__ = ("config",)
        holder = Holder()
        holder.config = Config(Pair(Mode.FAST, collections.defaultdict(list, how=collections.deque(["sin"]))))
        def f(x):
            pair = holder.config.pair
            return getattr(x, pair.names["how"][0])() if pair.mode is Mode.FAST else x
        """,
        "holder.config.pair.names['how'][0] = 'cos'",
    ),
    "a module with decorators, a hook and a buffer": (
        """
        def doubled(function):
            @functools.wraps(function)
            def wrapper(*args): return function(*args) * 2
            return wrapper
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers, self.options = nn.Sequential(nn.Linear(2, 2), nn.Dropout()), types.SimpleNamespace(how="sin")
                self.register_buffer("shift", torch.ones(2))
                self.layers.register_forward_hook(functools.partial(self.hook, scale=3))
            def hook(self, module, args, out, *, scale=1): return out * scale
            @doubled
            @torch.no_grad()
            def forward(self, x): return getattr(self.layers(x) + self.shift, self.options.how)()
        f = Net().eval()
        """,
        "f.options.how = 'cos'",
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_two_calls(user, name):
    report = user.check(twice(*CHANGES[name]))
    assert report.verdict.label == "dynamo/values" and "call 2" in report.where
    assert report.table.case.is_scenario or len(report.table.case.calls) == 2


@pytest.mark.long
def test_the_repro_has_the_shortest_history_and_repeats_no_side_effect(user):
    definitions = """
        class Tool:
            how, calls = "sin", 0
            def unused(self): raise SystemExit
        tool = Tool()
        @torch.compiler.disable
        def log():
            with open("log.txt", "a") as file:
                file.write("call\\n")
        def f(x):
            log()
            return getattr(x * 2, tool.how)().exp()
    """
    report = user.minify(twice(definitions, "for tool.calls in range(4): fast(x)\nTool.how = 'cos'"))
    body = report.table.case.program.body
    assert body.count("fast(x)") == 2 and body.index("fast(x)") < body.index("how = 'cos'")
    assert not any(word in body for word in ("log", "unused", "calls", "exp")) and body.count("\n") < 14
    assert (user.folder / "log.txt").read_text() == "call\n" * 6
    assert report.reduction.before["ops"] > report.reduction.after["ops"]
    assert user.check_file("out/repro.py").verdict.label == "dynamo/values"


@pytest.mark.parametrize(
    ("effect", "shown_by"),
    [("global steps; steps += 1", "steps"), ("stats.last = x.sin()", "last"), ("stats.sizes.append(2)", "sizes")],
)
def test_a_lost_side_effect(user, effect, shown_by):
    report = user.check(f"""{NO_SIDE_EFFECTS}
class Stats: pass
steps, stats = 0, Stats()
stats.last, stats.sizes = x, []
def f(x):
    {effect}
    return x + 1
torch.compile(f, backend="eager")(x)
""")
    assert report.verdict.label == "dynamo/mutation" and report.table.case.is_scenario
    assert shown_by in report.verdict.message


@pytest.mark.parametrize(
    ("in_class", "before", "after"),
    [
        ("pass", "stats.last = None", "(x, 1)"),
        ("pass", "stats.last = None", "x"),
        ("pass", "stats.last = {'x': x}", "None"),
        ("last = None", "", "[x]"),
    ],
    ids=["a tuple for None", "a tensor for None", "None for a dict", "a default of the class"],
)
def test_a_lost_assignment_of_another_type_has_a_repro(user, in_class, before, after):
    source = f"""{NO_SIDE_EFFECTS}
class Stats: {in_class}
stats = Stats()
{before}
def f(x):
    stats.last = {after}
    return x + 1
torch.compile(f, backend="eager")(x)
"""
    report = user.minify(source, reduce=False)
    assert report.verdict.label == "dynamo/mutation" and "last" in report.verdict.message
    assert user.check(source.replace(NO_SIDE_EFFECTS, "x = torch.ones(3)")).findings == []


def test_a_replay_may_import_a_package_that_vendors_another(user):
    user.write("FACTOR = 2", "site-packages/library/_vendor/vendored.py")
    vendoring = "import sys\nsys.path.append(__path__[0] + '/_vendor')\nfrom vendored import FACTOR"
    user.write(vendoring, "site-packages/library/__init__.py")
    script = user.script("""
        import importlib
        importlib.import_module("library")  # as torch imports setuptools, which no worker then has at its start

        def scaled(x):
            return x * importlib.import_module("library").FACTOR

        torch.compile(scaled, backend="eager")(torch.randn(4))
    """)
    result = user.cli("check", script, "--json", env={"PYTHONPATH": f"{ROOT}:{user.folder}/site-packages"})
    results = {check["check"]: check["result"] for check in json.loads(result.stdout)["sites"][0]["checks"]}
    assert (result.returncode, results["python_state"]) == (0, "passed")


@pytest.mark.long
def test_caches_counters_and_logs_are_no_alarm(user):
    report = user.check("""
        import collections, functools, logging, random, time

        @functools.cache
        def table(size):
            return torch.arange(size).cos()

        class Net(nn.Module):
            instances = collections.Counter()

            def __init__(self):
                super().__init__()
                self.layer, self.cache, self.losses, self.mean = nn.Linear(4, 4), {}, collections.deque(maxlen=2), 0.0
                self.activations, self.eager_calls = [], 0
                self.layer.register_forward_hook(lambda module, args, out: self.activations.append(out))

            def forward(self, x):
                global steps
                steps += 1
                Net.instances["forward"] += 1
                if not torch.compiler.is_compiling():
                    self.eager_calls += 1
                keys = self.cache["keys"] = torch.cat([*self.cache.values(), self.layer(x).detach()])
                loss = (self.layer(keys) * table(4)).sum()
                self.losses.append(loss.item())
                self.mean, self.when, self.draw = 0.9 * self.mean + 0.1 * loss.item(), time.time(), random.random()
                logging.getLogger("net").info("step %d", steps)
                return loss

        steps, net = 0, torch.compile(Net(), backend="aot_eager")
        for _ in range(3):
            net(torch.randn(2, 4)).backward()
    """)
    assert (report.findings, report.error) == ([], None) and report.coverage.compared == 3
    assert not any("differs from eager in your run" in note or "not tested" in note for note in report.notes)


def test_a_count_that_rounding_decides_is_no_alarm(user):
    report = user.check("""
        class Tally:
            above = 0

        def step(x):
            Tally.above += int((x.erf() > 0.5204999).sum()) + 1

        backend = faults.on_op("erf", lambda y, x: y.nextafter(y + 1).nextafter(y + 1))
        torch.compile(step, backend=backend)(torch.full((8,), 0.5))
    """)
    assert (report.findings, report.error) == ([], None) and report.coverage.compared == 1


def test_hooks_that_compress_saved_tensors_are_no_alarm(user):
    report = user.check("""
        x = torch.randn(64, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.bfloat16(), lambda t: t.float()):
            y = torch.compile(lambda x: (x * 3).sin().exp() * x, backend="aot_eager")(x)
        y.sum().backward()
    """)
    assert (report.findings, report.error) == ([], None) and report.table.case.settings.saved_tensor_hooks


DETACHING = """
def backend(gm, inputs):
    return lambda *args: [{} for out in gm(*args)]
"""


@pytest.mark.long
def test_a_lost_tangent(user):
    source = DETACHING.format("torch.autograd.forward_ad.unpack_dual(out).primal")
    source += """
with torch.autograd.forward_ad.dual_level():
    torch.compile(lambda x: x.sin() * 2, backend=backend)(torch.autograd.forward_ad.make_dual(torch.ones(3), torch.ones(3)))
print("graphs:", torch._dynamo.utils.counters["stats"]["unique_graphs"])
"""
    if "graphs: 0" in user.python(user.script(source)).stdout:  # a newer Dynamo leaves such a call uncompiled
        with pytest.raises(CannotTest, match=r"captured no graph .*dual tensor"):
            user.minify(source)
        return
    report = user.minify(source)
    assert report.verdict.label == "backend/metadata" and "make_dual on x" in report.reduction.needs


def test_a_retained_gradient_that_stays_empty(user):
    report = user.check(
        DETACHING.format("out.clone()")
        + """
hidden, loss = torch.compile(lambda x: ((h := x.sin()), h.square().sum()), backend=backend)(torch.ones(3, requires_grad=True))
hidden.retain_grad()
loss.backward()
""",
        stages=("backend",),
    )
    assert report.verdict.label == "backend/gradients" and "outputs[0].grad" in report.verdict.message


def test_numpy_code_gets_a_repro_with_seeded_generators(user):
    report = user.minify("""
        import random
        import numpy as np

        def backend(gm, inputs):
            return lambda *args: [out + 1 for out in gm(*args)]

        @torch.compiler.disable
        def draw():
            return random.random() + np.random.rand()

        @torch.compile(backend=backend)
        def f(a):
            scale = draw()
            return np.tanh(np.cumsum(a) * scale)

        f(np.arange(5.0))
    """, reduce=False)  # fmt: skip
    assert report.verdict.label == "backend/values" and report.reduction.rate is None
    assert "numpy.random.seed(0)" in report.reduction.text and " random.seed(0)" in report.reduction.text


def test_a_graph_break_stays_the_one_that_the_user_met(user):
    report = user.minify("""
        def only_in_eager(x):
            print("checked")

        def f(x):
            if not torch.compiler.is_compiling():
                only_in_eager(x)
            return x * 2 if x.max() > 0 else x

        torch.compile(f, fullgraph=True, backend="eager")(torch.randn(4))
    """)
    assert "Data-dependent" in report.verdict.message and "print" not in report.table.case.program.body


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("assert t.is_contiguous()", "assert t.shape[-1] % 4 == 0"),
        ("check(t.is_contiguous(), 3)", "check(t.shape[-1] % 4 == 0, 7)"),
    ],
    ids=["bare asserts", "error codes"],
)
def test_a_reduction_does_not_slip_to_a_similar_error(user, first, second):
    report = user.minify(f"""
        def check(is_right, code):
            if not is_right:
                raise RuntimeError(f"failed with error code {{code}}")

        def backend(gm, inputs):
            for t in inputs:
                {first}
                {second}
            return gm

        torch.compile(lambda x: x + 1, backend=backend)(torch.randn(8, 8).t())
    """)
    assert not next(iter(report.table.case.tensors().values())).contiguous and report.reduction.other_failures


@pytest.mark.long
@pytest.mark.parametrize(
    "loop",
    [
        "torch._higher_order_ops.scan(lambda s, u: (body(s + u), s.clone()), x[0] * 0, x)[1]",
        "torch.while_loop(lambda k, v: k < 2, lambda k, v: (k + 1, body(v)), (torch.tensor(0), x))[1]",
    ],
    ids=["scan", "while_loop"],
)
def test_a_loop_is_reduced_inside_its_body(user, loop):
    report = user.minify(f"""
        def backend(gm, inputs):
            assert not any(node.target == "erf" for part in gm.children() for node in part.graph.nodes), "no erf"
            return gm

        w = torch.ones(2)
        body = lambda v: (v.sin() * w).erf().exp()
        torch.compile(lambda x: {loop}.cos(), backend=backend, fullgraph=True)(torch.randn(3, 2))
    """)
    ops = {node.op for node in report.table.case.graph.all_nodes()}
    assert "erf" in ops and ops.isdisjoint({"sin", "mul", "exp", "cos"})


def test_a_scan_that_eager_can_run_only_with_dynamo_gets_its_repro(user):
    script = user.script("""
        def model(x, w):
            return torch._higher_order_ops.scan(lambda s, u: (s * w + u, s.clone()), torch.zeros(2), x)[1].erf()

        x, w = torch.randn(3, 2, requires_grad=True), torch.ones(2, requires_grad=True)
        torch.compile(model, backend=faults.on_op("erf", faults.off_by_one), fullgraph=True)(x, w).sum().backward()
    """)
    report = user.minify_file(script, reduce=False)
    assert report.reduction.verified and "scan" in {node.op for node in report.table.case.graph.nodes}


def test_a_printed_graph_with_a_scan(user):
    printed = """
        class GraphModule(torch.nn.Module):
            def forward(self, L_x_: "f32[4, 3]", L_w_: "f32[3]"):
                x: "f32[3]" = torch.zeros(3)
                scan_combine_fn_0 = self.scan_combine_fn_0
                scan = torch.ops.higher_order.scan(scan_combine_fn_0, [x], [L_x_], [L_w_]);  scan_combine_fn_0 = None
                out: "f32[4, 3]" = scan[1];  scan = None
                return (out,)

            class scan_combine_fn_0(torch.nn.Module):
                def forward(self, child: "f32[3]", child_1: "f32[3]", l_w_: "f32[3]"):
                    mul: "f32[3]" = child * l_w_;  l_w_ = None
                    child_2: "f32[3]" = mul + child_1;  mul = None
                    child_3: "f32[3]" = child_2.sin()
                    return [child_2, child_3]
    """
    report = user.check_file(user.write(printed, "graph.txt"), stages=("aot_eager",))
    assert (report.findings, report.error) == ([], None) and report.table.outcome("aot_eager").status == "ok"
