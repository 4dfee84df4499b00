"""A patch whose place is gone from torch costs time, or is named."""

import pytest
import torch._inductor.graph

from reprokit.core.errors import CannotTest
from reprokit.worker import compat


def test_a_patch_for_speed_is_left_out(monkeypatch):
    monkeypatch.delattr(torch._inductor.graph.GraphLowering, "_compile_to_module_lines")
    with compat.inductor.before_each_kernel_build(lambda: None):
        assert not hasattr(torch._inductor.graph.GraphLowering, "_compile_to_module_lines")


def test_a_patch_that_is_needed_is_named(monkeypatch):
    monkeypatch.delattr("torch._inductor.compiler_bisector.CompilerBisector.disable_subsystem")
    with pytest.raises(CannotTest, match="cannot leave passes out"), compat.inductor.compiler_steps(None, None):
        pass
