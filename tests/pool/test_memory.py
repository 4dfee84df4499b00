"""Memory that reprokit's own processes take is never the user's bug, and a large model is held once."""

import pytest
import torch
from conftest import statuses

from reprokit.model.errors import CannotTest, OutOfMemory
from reprokit.pool.client import Client
from reprokit.recorder.values.snapshot import LARGE_TENSOR
from reprokit.worker.numerics.rounding import Tolerance, judge

# An op that fails as a full device does, in the runs for which `full` holds.
CROWDED = """
    import os
    from torch.utils._python_dispatch import _get_current_dispatch_mode as mode

    @torch.library.custom_op("test::crowded", mutates_args=())
    def crowded(x: torch.Tensor) -> torch.Tensor:
        import traceback
        if any({place!r} in frame.filename for frame in traceback.extract_stack()) and {full}:
            open({mark!r}, "w").close()
            raise {error}
        return x.clone()

    crowded.register_fake(torch.empty_like)
    reordered = faults.on_op("sum", lambda y, x: x[::2].sum() + x[1::2].sum())
    torch.compile(lambda x: torch.cat([crowded(x).sum()[None], x[1:16:2]]), backend=reordered)(torch.tensor([1e8, 1.0, -1e8, -1.0] * 64))
"""
ERRORS = [
    "torch.OutOfMemoryError('CUDA out of memory')",
    "RuntimeError('Triton Error [CUDA]: out of memory')",
    "RuntimeError('CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate')",
]


@pytest.mark.parametrize("error", ERRORS)
def test_running_out_while_measuring_rounding_is_no_alarm(user, error):
    mark = str(user.shared("ran out"))
    source = CROWDED.format(place="numerics/reruns.py", full=f"not os.path.exists({mark!r})", mark=mark, error=error)
    assert user.check(source, stages=("faulty",)).findings == []
    assert user.shared("ran out").exists()


def test_running_out_while_comparing_is_tried_again(user):
    mark = str(user.shared("ran out"))
    report = user.check(f"""
        import os, sys

        def equal(first, second):
            if sys._getframe(1).f_code.co_name == "judge" and not os.path.exists({mark!r}):
                open({mark!r}, "w").close()
                raise {ERRORS[0]}
            return first.equal(second)

        torch.equal = equal
        torch.compile(lambda x: x.sin(), backend="aot_eager")(torch.ones(3))
    """)
    assert report.status == "healthy" and user.shared("ran out").exists()


@pytest.mark.parametrize(("place", "stage"), [("reruns.py", "faulty"), ("fake_check.py", "fake")])
def test_what_never_fits_is_neither_healthy_nor_a_bug(user, place, stage):
    source = CROWDED.format(place=place, full="True", mark=str(user.shared("ran out")), error=ERRORS[0])
    with pytest.raises(CannotTest, match="out of memory"):
        user.check(source, stages=(stage,))


@pytest.mark.parametrize(("place", "said"), [("runtime_wrappers.py", "does not fit"), ("error_sizes.py", "not known")])
def test_a_finding_stands_although_a_closer_look_does_not_fit(user, place, said):
    source = CROWDED.format(place=place, full="True", mark=str(user.shared("ran out")), error=ERRORS[0])
    report = user.check(source.replace("x[::2].sum() + x[1::2].sum()", "y + 1e9"), explain=True)
    assert report.verdict.label == "faulty/values" and said in repr(report)


def test_a_call_whose_real_results_agree_need_not_fit_when_it_is_traced_again(user, monkeypatch):
    run = Client.run

    def crowded(client, case, stage, *rest):
        if case.is_snapshot and stage == "dynamo":
            raise OutOfMemory("out of memory")
        return run(client, case, stage, *rest)

    monkeypatch.setattr(Client, "run", crowded)
    report = user.check("torch.compile(lambda x: x.sin(), backend='aot_eager')(torch.ones(3))")
    assert report.status == "healthy" and any("only its real results" in note for note in report.notes)


def test_a_script_never_runs_beside_itself(user):
    report = user.check(f"""
        import fcntl

        only_one = open({str(user.folder / "lock")!r}, "w")
        fcntl.flock(only_one, fcntl.LOCK_EX | fcntl.LOCK_NB)
        step = torch.compile(lambda x: x.erf(), backend=faults.on_op("erf", faults.off_by_one, lambda x: x.max() > 5))
        x = torch.zeros(3)
        for _ in range(9):
            step(x.add_(1))
    """)
    assert (report.verdict.label, report.where.partition(",")[0], report.notes) == ("faulty/values", "call 6", [])


LARGE_LAYER = f"layer = nn.Linear({LARGE_TENSOR // 2048}, 512)\nx = torch.randn(2, layer.in_features)\n"


def test_a_change_to_mapped_weights_stays_in_its_run(user):
    step = "lambda x: layer(x) + layer.weight.mul_(0.5).sum()"
    report = user.check(f"{LARGE_LAYER}with torch.no_grad():\n    torch.compile({step}, backend='aot_eager')(x)")
    assert report.findings == []


@pytest.mark.parametrize(
    ("fault", "verdict"), [("(x.double() @ w.double().T + b).float()", None), ("y * 1.01", "values")]
)
def test_large_weights_are_judged_against_float64_too(user, fault, verdict):
    cancelling = "with torch.no_grad():\n    layer.weight[:, :2] = torch.tensor([1e3, -1e3])\nx[:, :2] = 1\n"
    backend = f"faults.on_op('linear', lambda y, x, w, b: {fault})"
    report = user.check(f"{LARGE_LAYER}{cancelling}torch.compile(layer, backend={backend})(x)", stages=("faulty",))
    assert (report.verdict and report.verdict.kind) == verdict


def test_a_long_tensor_is_judged_to_its_end():
    expected = torch.ones(2**20 + 3)
    actual = expected.clone()
    actual[5], actual[-1] = 1.5, 3
    assert judge(expected, actual, Tolerance()).summary == "2 of 1048579 elements differ: eager gives 1, compiled 3"


@pytest.mark.whole_gpu
def test_stages_that_do_not_fit_side_by_side(user, needs_cuda):
    source = """
        count = int(0.6 * torch.cuda.mem_get_info()[1])
        f = lambda x: x + torch.ones(count, dtype=torch.uint8, device="cuda")[-1]
        torch.compile(f, backend="aot_eager")(torch.ones(3, device="cuda"))
    """
    report = user.check(source, jobs=4)
    assert report.findings == [] and set(statuses(report).values()) == {"ok"}


@pytest.mark.whole_gpu
def test_a_long_script_that_fits_only_once(user, needs_cuda):
    report = user.check("""
        held = torch.empty(int(0.6 * torch.cuda.mem_get_info()[1]), dtype=torch.uint8, device="cuda")
        step = torch.compile(lambda x: x.sin(), backend="aot_eager")
        for _ in range(205):
            step(torch.ones(3, device="cuda"))
    """)
    assert (report.findings, report.calls) == ([], 205)
