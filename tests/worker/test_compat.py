"""A patch whose place is gone from torch costs time, or is named."""

import pytest
import torch._inductor.graph

from reprokit import compat
from reprokit.model.errors import CannotTest


def test_a_patch_for_speed_is_left_out(monkeypatch):
    monkeypatch.delattr(torch._inductor.graph.GraphLowering, "_compile_to_module_lines")
    with compat.inductor.before_each_kernel_build(lambda: None):
        assert not hasattr(torch._inductor.graph.GraphLowering, "_compile_to_module_lines")


def test_a_patch_that_is_needed_is_named(monkeypatch):
    monkeypatch.delattr("torch._inductor.compiler_bisector.CompilerBisector.disable_subsystem")
    with pytest.raises(CannotTest, match="cannot leave passes out"), compat.inductor.compiler_steps(None, None):
        pass


def test_the_sources_of_torch_are_hashed_once_for_all_forks(user):
    source = """
from reprokit import compat
compat.inductor.hash_installed_sources()
from torch._inductor import codecache
codecache.build_code_hash = None
print(len(codecache.torch_key()), torch.cuda.is_initialized())
"""
    assert user.python(user.script(source)).stdout == "32 False\n"
