"""AOTAutograd and its partitioners."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from reprokit.compat.patching import find, replacement

_INDUCTOR = "torch._inductor.compile_fx"


def aot_backend(compiler: Callable[..., Any], backward_compiler: Callable[..., Any], decompose: bool) -> Any:
    """A backend that hands the ATen forward and backward graphs to these compilers."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.partitioners import default_partition, min_cut_rematerialization_partition
    from torch._inductor.decomposition import select_decomp_table

    def boxed(compile_graph: Callable[..., Any]) -> Callable[..., Any]:
        return lambda graph, inputs: torch._functorch.aot_autograd.make_boxed_func(compile_graph(graph, inputs))

    return aot_autograd(
        fw_compiler=boxed(compiler),
        bw_compiler=boxed(backward_compiler),
        decompositions=select_decomp_table() if decompose else None,
        partition_fn=min_cut_rematerialization_partition if decompose else default_partition,
        keep_inference_input_mutations=True,
    )


def changed_aot_autograd(
    uncompiled_backward: bool, on_use: Callable[[], None]
) -> contextlib.AbstractContextManager[Any]:
    """Give whatever backend uses AOTAutograd an uncompiled backward graph, or else the other partitioner."""
    from torch._dynamo.backends import debugging
    from torch._functorch.partitioners import default_partition, min_cut_rematerialization_partition

    def by_default(*args: Any, compiler: str, **kwargs: Any) -> Any:
        return default_partition(*args, **kwargs)

    def changed(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        on_use()
        if uncompiled_backward:
            kwargs["bw_compiler"] = debugging.boxed_nop
        elif kwargs.get("partition_fn") is find(f"{_INDUCTOR}.partition_fn"):  # which runs the joint graph's passes too
            with (
                torch._inductor.config.patch(custom_partitioner_fn=None),
                replacement(f"{_INDUCTOR}.min_cut_rematerialization_partition", lambda _: by_default),
            ):
                return original(*args, **kwargs)
        elif kwargs.get("partition_fn", default_partition) is default_partition:
            kwargs["partition_fn"] = min_cut_rematerialization_partition
        else:
            kwargs["partition_fn"] = default_partition
        return original(*args, **kwargs)

    return replacement("torch._dynamo.backends.common.aot_module_simplified", lambda f: partial(changed, f))
