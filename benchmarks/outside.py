"""Run a seeded sample of other projects' tests alone, under `pytest --reprokit`, and with a planted 1% fault.

CHECKOUTS has a folder for each project of SUITES, at the commit that is listed there, with what its tests import
installed. Results are added to a file as they come, and a second run goes on where the first has stopped.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SUITES = {
    "torch-xpu-ops": (
        "ab84f925a234f33ee70a29af59c03aefdeff68c3",
        ["test/xpu/dynamo/test_misc_xpu.py", "-k", "not cuda"],
    ),
    "kornia": ("b4f5a78a13891c7ac4c1cd9695941380273e981d", ["tests", "-k", "dynamo"]),
    "tensordict": ("a1a061e3dd4b4c892925525a726a72c9eef9a0cc", ["test/compile/test_compile.py"]),
}
WAYS = {"alone": [], "observed": ["--reprokit"], "planted": ["--reprokit", "--reprokit-time-limit=0"]}
# No test may download anything.
ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "http_proxy": "http://127.0.0.1:9", "https_proxy": "http://127.0.0.1:9"}
ENVIRONMENT |= {"KORNIA_TEST_OPTIMIZER": "inductor", "PYTHONDONTWRITEBYTECODE": "1"}
SECONDS_FOR_A_TEST = 120

# As a plugin of the pytest that is being measured

planted = []


def scale_a_product(graph):
    import torch

    products = graph.find_nodes(op="call_function", target=torch.ops.aten.mul.Tensor)
    for node in [node for node in products if torch.is_floating_point(node.meta["val"])][-1:]:
        with graph.inserting_after(node):
            scaled = graph.call_function(torch.ops.aten.mul.Tensor, (node, 1.01))
        scaled.meta = dict(node.meta)
        node.replace_all_uses_with(scaled, lambda user, scaled=scaled: user is not scaled)
        planted.append(node.name)


def pytest_collection_modifyitems(items):
    if wanted := json.loads(os.environ.get("OUTSIDE_TESTS", "[]")):
        by_id = {item.nodeid: item for item in items}
        items[:] = [by_id[test] for test in wanted]


def pytest_runtest_logstart(nodeid):
    planted.clear()
    if os.environ["OUTSIDE_WAY"] == "planted":
        import torch._inductor.config

        torch._inductor.config.post_grad_custom_post_pass = scale_a_product
    add_result(nodeid, {"outcome": "crashed or hung", "started": time.time()})


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        statuses = getattr(report, "reprokit", [])
        add_result(report.nodeid, {"outcome": report.outcome, "reprokit": statuses, "has_fault": bool(planted)})


def add_result(test, result):
    with open(os.environ["OUTSIDE_RESULTS"], "a") as file:
        key = [os.environ["OUTSIDE_SUITE"], os.environ["OUTSIDE_WAY"], test]
        print(json.dumps([key, {**result, "ended": time.time()}]), file=file)


# As a script


def read(results):
    found = {}
    for key, result in map(json.loads, results.read_text().splitlines() if results.exists() else ()):
        found.setdefault(tuple(key), {}).update(result)
    return found


def pytest(checkout, way, results, *options, tests=()):
    path = os.pathsep.join(map(str, (Path(__file__).absolute().parent, checkout)))
    own = {"SUITE": checkout.name, "WAY": way, "RESULTS": str(results), "TESTS": json.dumps(tests)}
    environment = os.environ | ENVIRONMENT | {f"OUTSIDE_{name}": value for name, value in own.items()}
    with tempfile.TemporaryDirectory() as folder:
        command = ["timeout", "-k", "10", str(SECONDS_FOR_A_TEST * (len(tests) + 2)), sys.executable, "-m", "pytest"]
        command += ["-p", "outside", "-p", "no:cacheprovider", "-o", "addopts=", "--continue-on-collection-errors"]
        command += [f"--reprokit-output={folder}", *WAYS[way], *options, *SUITES[checkout.name][1]]
        run = subprocess.run(command, cwd=checkout, env=environment | {"PYTHONPATH": path}, capture_output=True)
    return run.stdout.decode(errors="replace")


def run_the_rest(checkout, way, results, tests):
    """A crash costs the test that was running."""
    while left := [test for test in tests if (checkout.name, way, test) not in read(results)]:
        output = pytest(checkout, way, results, tests=left)
        if (checkout.name, way, left[0]) not in read(results):
            sys.exit(output)


def row(suite, tests, found):
    alone, observed, with_fault = ([found[suite, way, test] for test in tests] for way in WAYS)

    def having(status, results):
        return [each for each in results if status in dict(each.get("reprokit", ()))]

    def seconds(results):
        return sum(each["ended"] - each["started"] for each in results)

    alarms, faulty = having("diverges", observed), [each for each in with_fault if each.get("has_fault")]
    changed = sum(each["outcome"] != "passed" and each not in alarms for each in observed)
    not_checked = f"{len(having('not checked', observed))} of {sum(bool(each.get('reprokit')) for each in observed)}"
    flagged = f"{len(having('diverges', faulty))} of {len(faulty)}"
    return suite, len(tests), changed, len(alarms), not_checked, flagged, f"{seconds(observed) / seconds(alone):.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", type=Path)
    parser.add_argument("suites", nargs="*", default=list(SUITES))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=200, help="tests of each suite")
    parser.add_argument("--results", type=Path, default=Path("outside.jsonl"))
    chosen = parser.parse_args()
    results = chosen.results.absolute()
    print(
        "| Suite | Pass alone | Changed | Alarms | Not checked | Planted fault found | Time ratio |\n"
        + "|---" * 7
        + "|"
    )
    for suite in chosen.suites:
        checkout = (chosen.checkouts / suite).absolute()
        head = subprocess.run(["git", "-C", checkout, "rev-parse", "HEAD"], capture_output=True, text=True).stdout
        if head.strip() != SUITES[suite][0]:
            sys.exit(f"{checkout} is not a checkout of {SUITES[suite][0]}")
        listed = [
            line for line in pytest(checkout, "alone", results, "--collect-only", "-q").splitlines() if "::" in line
        ]
        tests = random.Random(chosen.seed).sample(sorted(listed), min(chosen.count, len(listed)))
        run_the_rest(checkout, "alone", results, tests)
        if not (tests := [test for test in tests if read(results)[suite, "alone", test]["outcome"] == "passed"]):
            sys.exit(f"no test of {suite} passes alone")
        for way in ("observed", "planted"):
            run_the_rest(checkout, way, results, tests)
        print("|", " | ".join(map(str, row(suite, tests, read(results)))), "|", flush=True)


if __name__ == "__main__":
    main()
