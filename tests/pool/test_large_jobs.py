"""A job gets its verdict although eager, or float64, would not fit, and a long one is sampled to its end."""

import os
import threading

import pytest
import torch
from conftest import ROOT, ops_of

from reprokit.diagnose.program import examination, watching
from reprokit.pool.process import Worker
from reprokit.protocol.environment import NONE_LEFT
from reprokit.protocol.jobs import RunCompiled
from reprokit.protocol.replay_jobs import CompareWithEager
from reprokit.recorder.outbox import Outbox
from reprokit.recorder.values.snapshot import Snapshots, key_on_the_device
from reprokit.recorder.values.transfers import moved
from reprokit.worker import memory, monitor
from reprokit.worker.numerics.exact.parts import first_and_last

CAP = 2**30
# Its 96 activations take 0.8 GB in float64, and their gradients as much.
DEEP = """
import planted

class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(64))

    def forward(self, x):
        return x + torch.relu(x * self.scale).tanh()

torch._inductor.config.post_grad_custom_post_pass = {fault}
model = nn.Sequential(*(Layer() for _ in range(24))).to({dtype})
torch.compile(model)(torch.randn(2**14, 64).to({dtype})).sum().backward()
"""


@pytest.fixture
def deep(user):
    user.write((ROOT / "tests/planted.py").read_text(), "planted.py")
    return lambda dtype, fault: DEEP.format(dtype=dtype, fault=fault)


def results(report):
    return {entry.check: entry.result for entry in report.sites[0].checks}


def test_a_healthy_model_whose_float64_does_not_fit(user, deep):
    report = user.check(deep(torch.float32, None), memory_limit=CAP)
    assert report.status == "healthy" and set(results(report).values()) == {"passed"}
    assert report.coverage.inspection.graphs_left_out == ()


@pytest.mark.long
def test_a_small_fault_in_a_model_whose_float64_does_not_fit(user, deep):
    report = user.check(deep(torch.bfloat16, "planted.scaling(planted.aten.relu.default)"), memory_limit=CAP)
    assert report.status == "diverges" and report.blame.name == "post_grad_custom_post_pass: scale"


@pytest.mark.long
@pytest.mark.parametrize(("factor", "status"), [(1, "healthy"), (2, "diverges")])
def test_a_model_that_fits_only_when_compiled(user, factor, status):
    source = f"""
        def chain(x):
            for _ in range(64):  # eager saves 16 MB at each step
                x = x.sin()
            return x.erf()

        def recomputing(graph, inputs):
            return lambda x: [torch.utils.checkpoint.checkpoint_sequential([torch.sin] * 64, 8, x, False).erf() * {factor}]

        import torch.utils.checkpoint
        torch.compile(chain, backend=recomputing)(torch.rand(2**22, requires_grad=True)).sum().backward()
    """
    report = user.check(source, memory_limit=CAP, stages=("recomputing",))
    assert report.status == status and results(report)["outputs"] != "not_run"


def test_the_first_and_the_last_repeat_stand_for_all_but_an_odd_one():
    forms = ["embed", *["norm", "linear", "add"] * 30, "head"]
    assert first_and_last(forms) == [*range(11), *range(81, 92)]
    forms[45] = "odd"
    assert set(range(38, 53)) < set(first_and_last(forms))
    assert first_and_last(["a", "b"]) == [0, 1]


@pytest.mark.parametrize("free", [0, 2**40], ids=["in a file", "in memory"])
def test_a_shelved_tensor_keeps_its_values_and_strides(monkeypatch, free):
    monkeypatch.setattr(memory, "available_memory", lambda: free)
    tensor = torch.randn(1024, 1024).t()[3:, ::2]
    shelved, expected = memory.Shelf().put(tensor), tensor.clone()
    tensor.zero_()
    back = memory.taken_down(shelved, tensor.device)
    assert torch.equal(back, expected) and back.stride() == tensor.stride()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64, torch.bool])
def test_a_large_tensor_goes_to_the_gpu_and_back(needs_cuda, dtype):
    tensor = torch.randint(-1, 2, (2**13 + 1, 2**12 + 1)).to(dtype)
    there = moved(tensor, "cuda")
    assert torch.equal(there, tensor.cuda()) and torch.equal(moved(there, "cpu"), tensor)


def test_a_worker_is_stopped_before_the_host_is_full(monkeypatch):
    sizes, left = iter(range(0, 2**40, 2**26)), iter([2**31, 2**30, 2**27])
    monkeypatch.setattr(monitor, "own_memory", lambda pid: next(sizes))
    monkeypatch.setattr(monitor, "memory_of_the_host", lambda: next(left))
    assert monitor._wait_until_too_large(0, float("inf")) == NONE_LEFT and next(left, None) is None


def test_keys_that_are_made_on_the_device_tell_contents_apart():
    x, one_hot = torch.randn(2**21 + 5, dtype=torch.float64), torch.eye(1024)
    last, swapped = x.clone(), x.clone()
    last[-1], swapped[:2] = 0, x[:2].flip(0)
    tensors = [x, -x, last, swapped, x[:-1], torch.zeros(2**18), torch.zeros(2**19), one_hot, one_hot.flip(0)]
    assert len({key_on_the_device(tensor.flatten()) for tensor in tensors}) == len(tensors)
    unaligned = x.bfloat16()[1:]
    assert key_on_the_device(unaligned) == key_on_the_device(unaligned.clone())


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_an_unchanged_weight_is_stored_once(request, tmp_path, device):
    if device == "cuda":
        request.getfixturevalue("needs_cuda")
    outbox, weight, keys = Outbox(tmp_path), torch.nn.Parameter(torch.randn(2**22 + 3, device=device)), []

    def record():
        outbox.post_with_data(lambda store: keys.append(Snapshots(store).take(weight).data.key), weight.nbytes)
        return {os.stat(path).st_ino for path in tmp_path.glob("parcel-*/*") if path.name in keys}

    assert record() == record()
    weight.data[7] += 1  # which no version counter shows
    assert len(record()) == 2 and keys[0] == keys[1] != keys[2]
    stored = next(tmp_path.glob(f"parcel-*/{keys[2]}"))
    assert torch.equal(torch.from_file(str(stored), size=len(weight)), weight.detach().cpu())


def test_calls_that_must_wait_are_spread_over_the_end_of_the_run(user, monkeypatch):
    monkeypatch.setattr(watching, "MOST_UNTESTED_BYTES", 0)  # nothing is tested while it runs
    report = user.check("""
        import reprokit.recorder.outbox
        reprokit.recorder.outbox._MOST_WAITING_BYTES = 2**27

        step = torch.compile(lambda x: x.erf(), backend=faults.on_op("erf", faults.off_by_one, lambda x: 3.3 < x[0] < 3.7))
        for number in range(400):
            step(torch.full((2**20,), number / 100))
    """)
    assert report.verdict.label == "faulty/values"


@pytest.mark.parametrize("factor", [1, 2], ids=["healthy", "wrong in a later call"])
def test_asking_ahead_changes_no_answer_and_repeats_no_question(user, monkeypatch, factor):
    monkeypatch.setattr(examination.Examination, "_has_room", lambda self: False)  # as for a job on a GPU
    source = f"""
        scaled = faults.on_op("erf", lambda result, x: result * {factor}, lambda x: x[0] > 4)
        step = torch.compile(lambda x: x.erf(), backend=scaled)
        for number in range(6):
            step(torch.full((3,), float(number), requires_grad=True)).sum().backward()
    """
    send, sent = Worker.send, []

    def spy(worker, job):
        sent.extend(
            [threading.current_thread() is threading.main_thread()] if isinstance(job, CompareWithEager) else []
        )
        send(worker, job)

    monkeypatch.setattr(Worker, "send", spy)
    in_turn = user.check(source, jobs=1)
    usual, sent[:] = list(sent), []
    ahead = user.check(source, jobs=4)
    assert (ahead.status, ahead.sites) == ("healthy" if factor == 1 else "diverges", in_turn.sites)
    assert all(usual) and not all(sent) and (factor == 2 or len(sent) == len(usual))


def test_a_fault_of_a_pass_is_reduced_without_building_kernels(user):
    user.write((ROOT / "tests/planted.py").read_text(), "planted.py")
    queries = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("reprokit.pool.process.Worker.send", spying(queries))
        report = user.minify("""
            import planted
            torch._inductor.config.post_grad_custom_post_pass = planted.scaling(planted.aten.relu.default, 2)
            torch.compile(planted.Deep())(torch.randn(16, 32)).sum().backward()
        """)
    ops = [job.runnable.ops for job in queries if job.stage == "inductor" and job.only_kind and not job.without_kernels]
    assert ops_of(report) == ["relu"] and set(ops) == {1} and any(job.without_kernels for job in queries)


def spying(runs):
    send = Worker.send

    def spy(worker, job):
        runs.extend([job.run] if isinstance(job, RunCompiled) else [])
        send(worker, job)

    return spy


@pytest.mark.whole_gpu
def test_a_job_whose_use_of_the_gpu_grows_late(user, needs_cuda):
    report = user.check("""
        import time

        step = torch.compile(lambda x: x.sin(), backend="aot_eager")
        for _ in range(5):
            step(torch.ones(3, device="cuda"))
        free = torch.cuda.mem_get_info()[0]
        time.sleep(15)
        torch.empty(free - 2**27, dtype=torch.uint8, device="cuda")
    """)
    assert report.status == "healthy" and not any("OutOfMemory" in note for note in report.notes)
