"""Run a seeded sample of other projects' tests alone, under reprokit, and with a planted 1% fault.

CHECKOUTS has a folder for each project of SUITES, at the commit that is listed there, with what its tests import
installed or on PYTHONPATH. Results are added to a folder as they come, and a second run goes on where the first has
stopped. Each of the three ways has its own compile caches there, so that none is spared work by another. Shards that
run side by side each keep to their share of the cores.
"""

import argparse
import ctypes
import json
import math
import os
import platform
import random
import re
import runpy
import socket
import struct
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import cache, partial
from multiprocessing.pool import ThreadPool
from pathlib import Path


@dataclass(frozen=True)
class Suite:
    commit: str
    selection: tuple[str, ...]  # arguments of pytest, or patterns of model files
    devices: tuple[str, ...]
    shard: int = 1  # so many tests are worth a process of their own
    source: str = "."
    is_pytest: bool = True


SUITES = {
    "torch-xpu-ops": Suite(
        "ab84f925a234f33ee70a29af59c03aefdeff68c3", ("test/xpu/dynamo/test_misc_xpu.py", "-k", "not cuda"), ("cpu",), 80
    ),
    "tensordict": Suite("a1a061e3dd4b4c892925525a726a72c9eef9a0cc", ("test/compile/test_compile.py",), ("cpu",), 40),
    "diffusers": Suite(
        "58eb52c0803ea9af3abec60841c2a093bdf1f951",
        ("tests/models", "-m", "compile and not quantization"),
        ("cuda",),
        5,
        "src",
    ),
    "kornia": Suite("b4f5a78a13891c7ac4c1cd9695941380273e981d", ("tests", "-k", "dynamo"), ("cpu", "cuda"), 18),
    "Liger-Kernel": Suite("ead96b618e5c67bddc6a6e9bcb99bfe6b5ab661c", ("test/chunked_loss",), ("cuda",), 14, "src"),
    "KernelBench": Suite(
        "21fbe5a642898cd60b8f60c7aefb43d475e11f33", ("KernelBench/level[23]/*.py",), ("cuda",), is_pytest=False
    ),
}
WAYS = ALONE, OBSERVED, PLANTED = "alone", "observed", "planted"
ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "KORNIA_TEST_OPTIMIZER": "inductor"}
STATUSES = {0: "healthy", 1: "diverges", 125: "not checked"}
COLUMNS = (
    "Suite",
    "Sampled",
    "Pass alone",
    "Changed",
    "Alarms",
    "Not checked",
    "Planted fault found",
    "Time",
    "CPU time",
)

# In the processes that are measured

seen = {}  # of the running test


def products_in(graph):
    import torch

    products = graph.find_nodes(op="call_function", target=torch.ops.aten.mul.Tensor)
    if products := [node for node in products if torch.is_floating_point(node.meta["val"])]:
        seen["has_product"] = True
    return products


def scale_the_products(graph):
    import torch

    for node in products_in(graph):
        with graph.inserting_after(node):
            scaled = graph.call_function(torch.ops.aten.mul.Tensor, (node, 1.01))
        scaled.meta = dict(node.meta)
        node.replace_all_uses_with(scaled, lambda user, scaled=scaled: user is not scaled)


def note_graph(hand_over, args, kwargs):
    from reprokit.compat import dynamo, watching

    compiled = watching.ready_to_call(hand_over(*args, **kwargs))
    uses_inductor = dynamo.unwrap_backend(watching.backend_of_graph(args[0]))[0] == "inductor"

    def run_graph(*inputs):
        outputs = compiled(*inputs)
        seen.update(has_graph=True, uses_inductor=uses_inductor or seen.get("uses_inductor"))
        return outputs

    return run_graph


@cache
def prepare():
    """Which tests run a graph is noted where they run alone, so that reprokit has no say in it."""
    import torch._inductor.config

    from reprokit.compat import watching

    if os.environ["OUTSIDE_WAY"] == ALONE:
        watching.backend_calls(note_graph).__enter__()
    elif os.environ["OUTSIDE_WAY"] == PLANTED:
        torch._inductor.config.post_grad_custom_post_pass = scale_the_products


def refuse_to_look_up(host, *_, **__):
    raise OSError(f"no test may download anything, and this one asks for {host}")


@cache
def cpu_counter():
    """Open Linux's task clock, which also counts the workers that nobody waits for. It is -1 where there is none."""
    call = {"x86_64": 298, "aarch64": 241}.get(platform.machine()) if sys.platform == "linux" else None
    software, task_clock, inherited_and_unprivileged, close_on_exec = 1, 1, 0b100010, 8
    event = struct.pack("II3Q8xQ80x", software, 128, task_clock, 0, 0, inherited_and_unprivileged)
    return ctypes.CDLL(None).syscall(call, event, 0, -1, -1, close_on_exec) if call else -1


def clocks():
    return time.time(), struct.unpack("Q", os.read(cpu_counter(), 8))[0] / 1e9 if cpu_counter() >= 0 else 0


def add_result(test, to=None, **result):
    with open(to or os.environ["OUTSIDE_RESULTS"], "a") as file:
        file.write(json.dumps([test, result]) + "\n")


def pytest_load_initial_conftests():
    cpu_counter()
    socket.getaddrinfo = refuse_to_look_up


def pytest_collection_modifyitems(items):
    if wanted := json.loads(os.environ["OUTSIDE_TESTS"]):
        by_id = {item.nodeid: item for item in items}
        items[:] = [by_id[test] for test in wanted]


def pytest_runtest_logstart(nodeid):
    prepare()
    seen.clear()
    add_result(nodeid, started=clocks())


def pytest_runtest_logreport(report):
    """A test's phases and subtests are reported one by one."""
    seen["reprokit"] = [*seen.get("reprokit", ()), *getattr(report, "reprokit", ())]
    if seen.get("outcome", "passed") == "passed":
        seen.update(outcome=report.outcome, error=report.longreprtext[-2000:])


def pytest_runtest_logfinish(nodeid):
    add_result(nodeid, **seen, ended=clocks())


def run_model(file, device):
    """Compile a KernelBench model and run it forward and backward, as `reprokit check --backward` does."""
    import torch._inductor.config

    from reprokit.capture.script.model_files import compiled

    prepare()
    if device == "cuda":  # a model that takes more could not be checked beside the others
        torch.cuda.set_per_process_memory_fraction(float(os.environ["OUTSIDE_GPU_SHARE"]))
    torch._inductor.config.post_grad_custom_post_pass = products_in  # reprokit's workers could not report them
    names = runpy.run_path(file)
    model = names["Model"](*names["get_init_inputs"]()).to(device)
    inputs = [each.to(device) if torch.is_tensor(each) else each for each in names["get_inputs"]()]
    outputs = compiled(True, model)(*inputs)
    sum(each.sum() for each in (outputs if isinstance(outputs, tuple) else [outputs])).backward()
    add_result(file, **seen)


def measure_model(file, device, seconds):
    """Run in a process of its own, whose children the task clock counts."""
    way, environment = os.environ["OUTSIDE_WAY"], dict(os.environ)
    command = ["-m", "reprokit", "check", file, "--backward", "--json", "--device", device]
    if way == ALONE:
        command = ["-c", "import outside, sys; outside.run_model(*sys.argv[1:])", file, device]
    elif way == PLANTED:
        command, environment["OUTSIDE_IMPORTED"] = [*command, "--import=outside"], "1"
    add_result(file, started=clocks())
    run = subprocess.run(
        [sys.executable, *command], env=environment, capture_output=True, text=True, timeout=int(seconds)
    )
    has_status = way != ALONE and run.returncode in STATUSES and run.stdout.startswith("{")
    report = json.loads(run.stdout) if has_status else {}
    statuses = [(STATUSES[run.returncode], str(report["verdict"] or report["error"]))] if has_status else []
    outcome = "passed" if has_status or run.returncode == 0 else "failed"
    add_result(file, outcome=outcome, error=run.stderr[-2000:], reprokit=statuses, ended=clocks())


if "OUTSIDE_IMPORTED" in os.environ:  # by `reprokit check --import`
    prepare()


# In the script


@dataclass(frozen=True)
class Run:
    """One suite in one way."""

    checkout: Path
    way: str
    chosen: argparse.Namespace

    @property
    def suite(self):
        return SUITES[self.checkout.name]

    @property
    def file(self):
        return self.chosen.results.absolute() / f"{self.checkout.name}-{self.chosen.device}-{self.way}.jsonl"

    @property
    def timeout(self):
        return self.chosen.timeout * (1 if self.way == ALONE else 10)

    def results(self):
        found = {}
        for test, result in map(json.loads, self.file.read_text().split("\n")[:-1] if self.file.exists() else ()):
            found.setdefault(test, {}).update(result)
        return found

    def python(self, *arguments, tests=()):
        path = Path(__file__).absolute().parent, self.checkout / self.suite.source, os.environ.get("PYTHONPATH")
        environment = {
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, path))),
            "TORCHINDUCTOR_CACHE_DIR": str(self.file.with_suffix(".cache")),
            "KORNIA_TEST_DEVICE": self.chosen.device,
            "OUTSIDE_WAY": self.way,
            "OUTSIDE_GPU_SHARE": str(min(2 / self.chosen.jobs, 1.0)),
            "OUTSIDE_RESULTS": str(self.file),
            "OUTSIDE_TESTS": json.dumps(tests),
        }
        environment |= ENVIRONMENT | ({"CUDA_VISIBLE_DEVICES": ""} if self.chosen.device == "cpu" else {})
        how = {"cwd": self.checkout, "env": os.environ | environment, "timeout": self.timeout * (len(tests) + 2)}
        try:
            run = subprocess.run([sys.executable, *arguments], capture_output=True, **how)
        except subprocess.TimeoutExpired as error:
            return str(error)
        return (run.stdout + run.stderr).decode(errors="replace")

    def pytest(self, *options, tests=()):
        options += ("-p", "outside", "-p", "no:cacheprovider", "-o", "addopts=", "--continue-on-collection-errors")
        with tempfile.TemporaryDirectory() as folder:
            if self.way != ALONE:
                options += ("--reprokit", f"--reprokit-output={folder}", "--reprokit-time-limit=0")
            selection = sorted({test.partition("::")[0] for test in tests}) or self.suite.selection
            return self.python("-m", "pytest", *options, *selection, tests=tests)

    def listed(self):
        if self.suite.is_pytest:
            output = self.pytest("--collect-only", "-q")
            if not (tests := re.findall(r"(?m)^\S+\.py::.+", output)):
                raise RuntimeError(f"{self.checkout.name} lists no test:\n{output}")
            return sorted(tests)
        files = (file for pattern in self.suite.selection for file in self.checkout.glob(pattern))
        return sorted(str(file.relative_to(self.checkout)) for file in files)

    def shards(self, tests):
        if not self.suite.is_pytest:
            return [[file] for file in sorted(tests, reverse=True)]  # level 3 first, since it takes longest
        count = min(math.ceil(len(tests) / self.suite.shard), self.chosen.jobs)
        return [tests[at::count] for at in range(count)]

    def results_of(self, tests):
        results = self.results()
        return {test: results[test] for test in tests}

    def passing(self, tests):
        return [test for test, result in self.results_of(tests).items() if result["outcome"] == "passed"]

    def finish(self, tests):
        """Run those without a result. A crash costs the test that was running; if the script is stopped, none."""
        while left := self._without_outcome(tests):
            before = self.results()
            if self.suite.is_pytest:
                output = self.pytest(tests=left)
            else:
                code = "import outside, sys; outside.measure_model(*sys.argv[1:])"
                output = self.python("-c", code, left[0], self.chosen.device, str(self.timeout))
            if (after := self.results()).get(left[0]) == before.get(left[0]):
                raise RuntimeError(f"{left[0]} did not start:\n{output}")
            for test in self._without_outcome(left):
                if after.get(test) != before.get(test):
                    add_result(test, self.file, outcome="crashed or hung", error=output[-2000:])

    def _without_outcome(self, tests):
        results = self.results()
        return [test for test in tests if "outcome" not in results.get(test, ())]


def statuses(result):
    return {status for status, _ in result.get("reprokit", ())}


def ratio(alone, observed, clock):
    ended = [test for test in observed if "ended" in observed[test]]
    own, total = (sum(of[t]["ended"][clock] - of[t]["started"][clock] for t in ended) for of in (alone, observed))
    return f"{total / own:.1f}" if own else "-"


@dataclass(frozen=True)
class Sample:
    checkout: Path
    tests: list[str]
    to_plant: list[str]
    chosen: argparse.Namespace

    @staticmethod
    def named(spec, chosen):
        name, *counts = spec.split(":")
        count, planted = int(counts[0]) if counts else 200, int(counts[-1]) if counts else 200
        checkout = (chosen.checkouts / name).absolute()
        head = subprocess.run(["git", "-C", checkout, "rev-parse", "HEAD"], capture_output=True, text=True).stdout
        if head.strip() != SUITES[name].commit:
            raise RuntimeError(f"{checkout} is not a checkout of {SUITES[name].commit}")
        listed = Run(checkout, ALONE, chosen).listed()
        random.Random(chosen.seed).shuffle(listed)  # so that a larger sample begins with the smaller one
        return Sample(checkout, listed[:count], listed[: min(count, planted)], chosen)

    @property
    def runs(self):
        return [Run(self.checkout, way, self.chosen) for way in WAYS]

    def may_be_faulty(self, tests):
        alone = self.runs[0]
        sign = "uses_inductor" if alone.suite.is_pytest else "has_product"
        return [test for test, result in alone.results_of(tests).items() if result.get(sign) and test in self.to_plant]

    def finish(self, shard):
        """Run it in the three ways, one after the other, on the same cores."""
        alone, observed, planted = self.runs
        alone.finish(shard)
        observed.finish(passing := alone.passing(shard))
        planted.finish(self.may_be_faulty(passing))

    def results(self):
        alone, observed, planted = self.runs
        passing = alone.passing(self.tests)
        return (
            alone.results_of(self.tests),
            observed.results_of(passing),
            planted.results_of(self.may_be_faulty(passing)),
        )


def summary(name, alone, observed, planted):
    """Return the suite's row of the table, and a line for each test that counts against reprokit."""
    tests = list(observed)

    def is_refused(test):
        """An export has no graph of Dynamo's by which it would be counted."""
        return any("cannot be tested" in text for _, text in observed[test].get("reprokit", ()))

    alarms = [test for test in tests if "diverges" in statuses(observed[test])]
    changed = [test for test in tests if observed[test]["outcome"] != "passed" and test not in alarms]
    checked = [test for test in tests if statuses(observed[test]) - {"not checked"}]
    with_graph = [test for test in tests if alone[test].get("has_graph") or test in checked or is_refused(test)]
    not_checked = [test for test in with_graph if test not in checked]
    faulty = [test for test in planted if (alone[test] | planted[test]).get("has_product")]
    missed = [test for test in faulty if "diverges" not in statuses(planted[test])]
    row = [name, len(alone), len(tests), len(changed), len(alarms), f"{len(not_checked)} of {len(with_graph)}"]
    row += [f"{len(faulty) - len(missed)} of {len(faulty)}", ratio(alone, observed, 0), ratio(alone, observed, 1)]
    lists = {"changed": changed, "alarm": alarms, "not checked": not_checked, "missed": missed}
    return row, [
        f"{what}: {test}: {(planted if what == 'missed' else observed)[test].get('reprokit')}"
        for what in lists
        for test in lists[what]
    ]


def keep_to_a_share(shares):
    """Pin this thread, and so the processes that it starts."""
    if share := shares.pop():
        os.sched_setaffinity(0, share)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", type=Path)
    parser.add_argument(
        "suites",
        nargs="*",
        metavar="SUITE[:COUNT[:PLANTED]]",
        help=f"of {', '.join(SUITES)}; the size of its sample; and how many of those get the fault. "
        "Default: 200 of each suite that is for the device, and all of them.",
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="shards that run side by side")
    parser.add_argument(
        "--timeout", type=int, default=300, help="seconds for a test alone; reprokit gets ten times that"
    )
    parser.add_argument("--results", type=Path, default=Path("outside_results"))
    chosen = parser.parse_args()
    named = chosen.suites or [name for name in SUITES if chosen.device in SUITES[name].devices]
    chosen.results.mkdir(parents=True, exist_ok=True)
    cores = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
    shares = [cores[at :: chosen.jobs] for at in range(chosen.jobs)]
    with ThreadPool(chosen.jobs, keep_to_a_share, (shares,)) as threads:  # whose threads end with the script
        samples = threads.map(partial(Sample.named, chosen=chosen), named, chunksize=1)
        shards = [(sample, shard) for sample in samples for shard in sample.runs[0].shards(sample.tests)]
        threads.starmap(Sample.finish, shards, chunksize=1)
    summaries = [summary(sample.checkout.name, *sample.results()) for sample in samples]
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|")
    for row, _ in summaries:
        print("|", " | ".join(map(str, row)), "|")
    print("", *(line for _, lines in summaries for line in lines), sep="\n")


if __name__ == "__main__":
    main()
