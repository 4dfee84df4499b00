"""Whichever part of reprokit breaks, a faulty program is not called healthy."""

import ast

import pytest
from conftest import ROOT

from reprokit.model.errors import CannotTest
from reprokit.pool.process import Worker

# No compilation in a worker shows these, so one chain from the recorder to the comparison has to hold.
LATE = """
def late(gm, example_inputs):
    calls = []

    def run(*args):
        calls.append(1)
        return [{} if len(calls) == 5 else out for out in gm(*args)]

    return run

f = torch.compile(lambda x: x.tanh(), backend=late)
for _ in range(6):
    f(torch.randn(4, requires_grad=True)).sum().backward()
open("finished", "w").close()
"""
FAULTY = {"values": LATE.format("out + 1"), "gradients": LATE.format("2 * out - out.detach()")}

BREAKING = """
import reprokit.recorder.{module} as module

def broken(*args, **kwargs):
    open("reached", "w").close()
    raise ZeroDivisionError("injected")

module.{owner}.{name} = broken
"""


def hooks():
    """Return the methods that the recorder calls in the program's process, each under its guard."""
    trees = {path.stem: ast.parse(path.read_text()) for path in sorted((ROOT / "reprokit/recorder").glob("*.py"))}
    blocks = [node for tree in trees.values() for node in ast.walk(tree) if isinstance(node, ast.With)]
    called = {
        node.func.attr if isinstance(node.func, ast.Attribute) else f"{ast.unparse(node.func)}.__init__"
        for block in blocks
        if ".guarded(" in ast.unparse(block.items[0])
        for statement in block.body
        for node in ast.walk(statement)
        if isinstance(node, ast.Call)
    }
    return [
        (module, owner.name, method.name)
        for module, tree in trees.items()
        for owner in tree.body
        if isinstance(owner, ast.ClassDef)
        for method in owner.body
        if isinstance(method, ast.FunctionDef) and {method.name, f"{owner.name}.{method.name}"} & called
    ]


def status(user, source):
    try:
        return user.check(source).status
    except (CannotTest, ZeroDivisionError):  # the command line makes 125 of both
        return "cannot_test"


def test_the_hooks_are_found():
    assert {"_announce", "_after_call", "_before_recorded_call", "__init__", "post"} <= {name for *_, name in hooks()}


@pytest.mark.parametrize(("module", "owner", "name"), hooks())
def test_a_hook_of_the_recorder_raises(user, module, owner, name):
    result = status(user, BREAKING.format(module=module, owner=owner, name=name) + FAULTY["gradients"])
    assert result == "diverges" or (result == "cannot_test" and (user.folder / "reached").exists())
    assert (user.folder / "finished").exists()


@pytest.mark.parametrize("source", FAULTY.values(), ids=FAULTY)
def test_each_job_raises(user, monkeypatch, source):
    call, used, broken = Worker.call, {}, None

    def breaking(worker, job, **waiting):
        used[type(job)] = None
        if type(job) is broken:
            raise ZeroDivisionError("injected")
        return call(worker, job, **waiting)

    monkeypatch.setattr(Worker, "call", breaking)
    assert status(user, source) == "diverges"
    assert {"CompareWithEager", "RunCompiled", "RunEager", "RunFake"} <= {job.__name__ for job in used}
    for broken in list(used):
        assert status(user, source) != "healthy", broken
