"""Each kind of object is made again from its source: as one expression, and as the statements of a scenario."""

import importlib
import sys

import pytest
import torch

from reprokit.capture.scenario import state
from reprokit.capture.scenario.heap import Heap
from reprokit.capture.scenario.reach import Reach
from reprokit.capture.source.definitions import Definitions
from reprokit.capture.source.project import Project
from reprokit.protocol.store import Store
from reprokit.render.repro import REBUILD
from reprokit.worker.saved_calls import LoadedCall

MODULE = """
import argparse, collections, dataclasses, enum, functools, random
from unittest import mock
import numpy as np
import torch
from torch.nn.attention import flex_attention

class Mode(enum.Enum):
    FAST = 1

@dataclasses.dataclass(frozen=True)
class Config:
    size: int

class Tool:
    def __init__(self, size):
        self.size = size
    def twice(self):
        return self.size * 2
    @classmethod
    def name(cls):
        return "tool"

class Stateless:
    pass

Pair = collections.namedtuple("Pair", "left right")

def add(a, b):
    "A docstring."
    return a + b

def make(n):
    return lambda: n

def value():
    return {}
"""
# The expression for each, and something that is true of it.
KINDS = {
    "enum": ("Mode.FAST", "x.value == 1"),
    "dataclass": ("Config(3)", "x.size == 3"),
    "namespace": ("argparse.Namespace(size=3)", "x.size == 3"),
    "named tuple": ("Pair(1, [2])", "x.right == [2]"),
    "ordered dict": ("collections.OrderedDict(b=1, a=2)", "list(x.items()) == [('b', 1), ('a', 2)]"),
    "keys that are objects": ("{Mode.FAST: 2}", "[key.name for key in x] == ['FAST']"),
    "instance": ("Tool(3)", "x.twice() == 6"),
    "instance without state": ("Stateless()", "type(x).__name__ == 'Stateless'"),
    "method": ("Tool(3).twice", "x() == 6"),
    "class method": ("Tool.name", "x() == 'tool'"),
    "function bound by hand": ("add.__get__(1)", "x(2) == 3"),
    "method of a library's object": ("random.randint", "x(2, 2) == 2"),
    "static method": ("staticmethod(add)", "x.__func__(1, 2) == 3"),
    "property": ("property(make)", "x.fget(2)() == 2"),
    "partial": ("functools.partial(add, 1, b=2)", "x() == 3"),
    "closure": ("make(3)", "x() == 3"),
    "mock": ("mock.Mock(return_value=3)", "x() == 3"),
    "array": ("np.array([1, 2], dtype='uint16')", "(x.tolist(), x.dtype.name) == ([1, 2], 'uint16')"),
    "number of NumPy's": ("np.float16(0.5)", "(x, x.dtype.name) == (0.5, 'float16')"),
    "layer": ("torch.nn.Dropout(0.25).eval()", "(x.p, x.training) == (0.25, False)"),
    "method of Tensor": ("torch.Tensor.sin", "x is torch.Tensor.sin"),
    "operator": ("torch.ops.aten.sin.default", "x is torch.ops.aten.sin.default"),
    "function of a module that stands in for itself": ("torch.backends.cudnn.flags", "x is torch.backends.cudnn.flags"),
}


def as_an_expression(value, project, folder):
    definitions = Definitions(project, [])
    expression = definitions.spell_setting(value)
    return [*(statement.text for statement in definitions.statements), f"x = {expression}"]


def as_statements(value, project, folder):
    heap = Heap(Reach(is_lean=False), Store(folder / "data"), ["x"], state.create, state.slots_of)
    heap.begin(LoadedCall(None, (), {}, None, [], [], {}, []))
    expression = heap.value(value)
    heap.finish()
    return [*heap.imports, REBUILD, *heap.lines, f"x = {expression}"]


@pytest.fixture(params=[as_an_expression, as_statements])
def source_of(request, tmp_path, monkeypatch):
    def write(expression):
        (tmp_path / "things.py").write_text(MODULE.format(expression))
        project = Project()
        monkeypatch.syspath_prepend(tmp_path)
        module = importlib.import_module("things")
        if request.param is as_statements:
            module.__spec__ = None  # as a snapshot makes the user's modules
        try:
            return "\n".join(["import torch", *request.param(module.value(), project, tmp_path)])
        finally:
            del sys.modules["things"]

    return write


@pytest.mark.parametrize(("expression", "fact"), KINDS.values(), ids=KINDS)
def test_an_object_is_made_again(source_of, expression, fact):
    source = source_of(expression)
    exec(source, names := {"__name__": __name__})
    assert eval(fact, {"x": names["x"], "torch": torch}) and "things" not in source


def test_a_part_of_torch_that_does_not_load_with_it_is_imported(source_of):
    assert "import torch.nn.attention.flex_attention\n" in source_of("flex_attention.create_block_mask")
