"""A program does the same with and without reprokit. To add one, add a line to PROGRAMS."""

import importlib.util
import shlex
import subprocess
import sys
import textwrap

import pytest

from reprokit.commands.check import check
from reprokit.model.options import Options
from reprokit.protocol.environment import PACKAGE_FOLDER
from reprokit.read.target import read_target
from reprokit.report.progress import Progress

PRELUDE = """
import atexit, functools, gc, hashlib, os, pathlib, random, sqlite3, subprocess, sys, weakref
import torch
from torch import nn

random.seed(1), torch.manual_seed(1)
compiled = functools.partial(torch.compile, backend="eager")

@atexit.register
def state():
    gc.collect()
    print("random", random.random(), hashlib.sha1(bytes(torch.get_rng_state().tolist())).hexdigest())
    print("tensors", sorted(tuple(t.shape) for t in gc.get_objects() if type(t) in (torch.Tensor, nn.Parameter)))

def steps(between, calls=4):
    "Call a compiled function that does something untraced between its two graphs."
    step = compiled(lambda x, n: (x.sin(), torch.compiler.disable(between)(n))[0].cos())
    for n in range(calls):
        step(torch.ones(3), n)

def train(model, calls=4, width=8, **how):
    step, optimizer = compiled(model, **how), torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(calls):
        batch = torch.randn(5, width)
        held = weakref.ref(batch), weakref.ref(batch.untyped_storage())
        step(batch).square().mean().backward()
        optimizer.step(), optimizer.zero_grad()
        del batch
        print([reference() is None for reference in held], sum(p.sum().item() for p in model.parameters()))

def spy(*bases, **members):
    "Make a class that tells of every hook that runs on its objects."
    def telling(name):
        def hook(self, *args):
            print("ran", name)
            return getattr(super(made, self), name)(*args)
        return hook
    hooks = "__reduce_ex__ __reduce__ __getstate__ __getattribute__ __getattr__ __iter__ __len__ __getitem__ items __repr__"
    made = type("Spy", bases, {name: telling(name) for name in hooks.split()} | members)
    return made

class Holding(nn.Module):
    def __init__(self, *held):
        super().__init__()
        self.layer, self.held = nn.Linear(8, 2), held
    def forward(self, x):
        return self.layer(x)
"""
PROGRAMS = {
    "training with dropout": "train(nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.BatchNorm1d(8)), backend='aot_eager')",
    "no collector": "gc.collect(); gc.disable(); train(Holding(), calls=40, backend='aot_eager')",
    "hooks of objects": "import collections as c; train(Holding(spy()(), spy(dict)(a=1), spy(list)([1]), spy(c.OrderedDict)(a=1), spy(tuple)([1]), spy(c.deque)([1]), spy(set)([1]), spy(str)('s'), spy(__slots__=['a'])()))",
    "a reducer in copyreg": "import copyreg; Own = type('Own', (), {}); copyreg.pickle(Own, lambda own: print('ran') or (Own, ())); train(Holding(Own()))",
    "locals": "def main(rate=0.1):\n    given = locals()\n    train(Holding())\n    later = compiled(torch.sin)\n    later(torch.ones(2))\n    print(given)\nmain()",
    "a local class": "def main(w):\n    class Local(nn.Module):\n        def forward(self, x):\n            return x * w\n    train(nn.Sequential(Holding(), Local())), compiled(Local())(w), torch.export.export(Local(), (w,)).module()(w)\nmain(torch.ones(1, 2)); torch.compiler.reset()",
    "a local function": "def main(w):\n    compiled(lambda x, f=lambda: w: x * f(), backend='aot_eager')(w).sum().backward()\nmain(torch.ones(7, requires_grad=True))",
    "a warning about its source": "import warnings; warnings.simplefilter('always'); pattern = '\\d'; train(Holding(), backend=lambda graph, inputs: graph)",
    "a mocked clock": "import time; from unittest import mock; step = compiled(lambda x: x.sin()); step(torch.ones(2))\nwith mock.patch('time.monotonic', side_effect=[1, 2]): print(time.monotonic(), step(torch.ones(2)), time.monotonic())",
    "frees its input": "free = compiled(lambda w: (w.sum(), w.untyped_storage().resize_(0))[0], fullgraph=True); print(free(torch.ones(10**5)), free(torch.ones(10**6)))",
    "writes from Python": "steps(lambda n: (print(n, file=open('log', 'a')), torch.save(n, 'last.pt'), os.mkdir(f'step-{len(os.listdir())}')))",
    "writes from C": "steps(lambda n: sqlite3.connect('metrics.db').executescript(f'create table if not exists t(n); insert into t values ({n})'))",
    "writes from a child": "steps(lambda n: subprocess.run(f'echo {n} >> log', shell=True))",
    "removes and renames": "steps(lambda n: (pathlib.Path('next').write_text(str(n)), os.replace('next', 'last'))); steps(lambda n: pathlib.Path('lock').unlink(True)); open('lock', 'w')",
    "modes and times": "open('last', 'w'); steps(lambda n: (os.chmod('last', 0o600), os.utime('last', (n, n)))); os.chmod('last', 0o640); os.utime('last', (9, 9))",
    "saves and fails": "steps(id); torch.save(1, f'epoch-{len(os.listdir())}.pt'); print(file=open('log', 'a')); sys.exit(3)",
    "its environment": "os.environ['TORCH_COMPILE_DEBUG']; steps(id); print(os.environ['TMPDIR'], os.environ['TORCH_COMPILE_JOB_ID'], __import__('resource').getrlimit(4))",
    "an export": "print(torch.export.export(Holding(), (torch.ones(2, 8),)).module()(torch.ones(2, 8)))",
}


class Output(Progress):
    def __init__(self):
        self.text = ""

    def target_output(self, line):
        self.text += line


def files_in(folder):
    paths = (path for path in folder.rglob("*") if "torch_compile_debug" not in path.parts)
    # The time of a file counts if the program has set it.
    return {
        str(path.relative_to(folder)): (
            path.is_file() and path.read_bytes(),
            path.stat().st_mode,
            min(path.stat().st_mtime, 100),
        )
        for path in paths
    }


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_does_the_same_when_it_is_checked(user, monkeypatch, name):
    if name == "its environment":
        for variable, value in {"TORCH_COMPILE_DEBUG": "0", "TORCH_COMPILE_JOB_ID": "job", "TMPDIR": "/tmp"}.items():
            monkeypatch.setenv(variable, value)
    for folder in ("alone", "checked"):
        user.write(PRELUDE + PROGRAMS[name], f"{folder}/job.py")
    command = (
        "sh",
        "-c",
        f'{shlex.quote(sys.executable)} -u job.py 2>&1; status=$?; echo "status $status"; exit $status',
    )
    alone = subprocess.Popen(command, cwd="alone", stdout=subprocess.PIPE, text=True)
    monkeypatch.chdir("checked")
    report = check(user.pool, read_target("--", command), Options(), checked := Output())
    printed = alone.communicate()[0]
    assert "Traceback" not in printed and "tensors" in printed
    assert checked.text == printed.replace("/alone/job.py", "/checked/job.py")
    assert files_in(user.folder / "checked") == files_in(user.folder / "alone")
    assert (report.verdict, report.error) == (None, None)


def test_a_profile_holds_only_the_programs_ops(user):
    user.check("""
        step, x = torch.compile(lambda x: x.sin(), backend="eager"), torch.ones(3)
        step(x)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            step(x).cos()
        open("ops", "w").write(" ".join(event.name for event in profile.events() if "aten" in event.name))
    """)
    assert (user.folder / "ops").read_text() == "aten::sin aten::cos"


def test_dynamo_is_handed_no_frame_of_the_recorders(user):
    report = user.check("""
        converter = torch._dynamo.convert_frame.ConvertFrame
        convert, files = converter.__call__, open("files", "w", 1)
        converter.__call__ = lambda self, frame, *a, **k: print(frame.f_code, file=files) or convert(self, frame, *a, **k)
        torch._dynamo.config.compiled_autograd, model = True, nn.Linear(8, 2)
        torch.compile(lambda x: model(x).sum().backward(), backend="eager")(torch.ones(8))
    """)
    frames = (user.folder / "files").read_text()
    assert "model.py" in frames and PACKAGE_FOLDER not in frames and report.findings == []


def test_a_script_is_seeded(user, new_python):
    numpy = "import numpy; assert numpy.random.get_state()[1][0] == 7" if importlib.util.find_spec("numpy") else ""
    source = f"assert torch.initial_seed() == 7\n{numpy}\ntorch.compile(torch.sin, backend='eager')(torch.ones(2))"
    assert user.check(source, seed=7).error is None


def test_the_memory_limit_is_not_the_programs(user, new_python):
    source = """
        torch.compile(torch.sin, backend="eager")(torch.ones(2))
        held = bytearray(b"x") * 2**31
        __import__("time").sleep(0.5)
        open("finished", "w")
    """
    assert user.check(source, memory_limit=1500 * 2**20).error is None and (user.folder / "finished").exists()


def test_trouble_of_reprokits_own_lets_the_program_finish(user, monkeypatch):
    monkeypatch.setattr("reprokit.diagnose.program.examination.Examination._test", lambda *_, **__: 1 / 0)
    source = """
        print(file=open("log", "w"))
        torch.compile(torch.sin, backend="eager")(torch.ones(2))
        __import__("time").sleep(5)
        open("finished", "w")
    """
    with pytest.raises(ZeroDivisionError):
        user.check(source)
    assert (user.folder / "finished").exists()


def test_an_object_with_hooks_is_replayed_as_it_was(user):
    report = user.check("""
        import collections, enum

        class Table(collections.OrderedDict):
            def __getattr__(self, name):
                return self[name] if name in self else object.__getattribute__(self, name)

        class Scale:
            __slots__ = ["factor"]
            def __getstate__(self):
                raise TypeError("not to be pickled")

        class Mode(enum.Enum):
            FAST = 1
            def __reduce_ex__(self, protocol):
                raise TypeError

        class Recurrent(nn.GRU):
            def __len__(self):
                return 1

        table, scale, mode, layer = Table(b=2, a=3), Scale(), Mode.FAST, Recurrent(2, 2)
        scale.factor, total = 5, torch.compiler.disable(lambda: layer.weight_hh_l0.sum())

        @torch.compile(backend="eager")
        def step(x):
            return x.sin() * total() * table.a * list(table.values())[0] * scale.factor * (mode is Mode.FAST)

        step(torch.ones(1, 2)), step(torch.ones(1, 2))
    """)
    assert (report.verdict, report.error) == (None, None)
    assert not [note for note in report.notes if "Python" in note or "again" in note]


LOOP = """
    def late(gm, example_inputs):
        return lambda x: [out * torch.where(x[0] == 1901, {factor}, 1.0) for out in gm(x)]

    step = torch.compile(lambda x: x.tanh(), backend={backend})
    batches = torch.arange(2000.0, device="cuda").repeat(4, 1).t().contiguous()
    step(batches[0])
    torch.cuda.set_sync_debug_mode("error")
    for batch in batches:
        step(batch)
        assert torch.cuda.get_sync_debug_mode() == 2
    open("finished", "w")
"""


@pytest.mark.parametrize("backend", ["late", "'inductor'"])
def test_no_call_raises_under_the_sync_debug_mode(user, needs_cuda, backend):
    report = user.check(LOOP.format(factor=1.0, backend=backend))
    assert (report.verdict, report.error) == (None, None) and (user.folder / "finished").exists()
    assert [reason for reason, _ in report.coverage.not_compared] == ["not in the sample; --every-call compares all"]


def test_a_nan_on_the_gpu_is_seen_without_waiting_for_it(user, needs_cuda):
    report = user.check(LOOP.format(factor="torch.nan", backend="late"))
    assert report.verdict.label == "late/values" and report.where.startswith("call 1903,")


def test_a_call_outside_the_sample_does_not_wait_for_the_gpu(user, needs_cuda):
    source = textwrap.dedent("""
        step, x = torch.compile(lambda x: x.tanh(), backend="eager"), torch.ones(2**24, device="cuda")
        for call in range(41):
            torch.cuda._sleep(10**10 if call == 40 else 0)
            step(x)
        assert not torch.cuda.current_stream().query()
        open("finished", "w")
    """)
    assert user.check(source).error is None and (user.folder / "finished").exists()
