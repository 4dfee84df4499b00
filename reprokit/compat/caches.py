"""Compile in a process that has compiled code of its own, which must be neither used nor lost."""

from __future__ import annotations

import contextlib
import copy
import gc
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from reprokit.compat.patching import replace_for_good
from reprokit.compat.paths import TORCH_FOLDER


def without_shape_profiles() -> None:
    """Keep Dynamo from reading and writing the profile of the user's job, however that job is named."""
    for name in ("get_cache_key", "get_extra_cache_key"):
        replace_for_good(f"torch._dynamo.pgo.{name}", lambda original: lambda *args: None)


@contextlib.contextmanager
def apart_from_compiled_code() -> Iterator[None]:
    """Start as after torch.compiler.reset(), and end as if nothing had been compiled here.

    Dynamo keeps its cache on code objects. So functions whose code it has seen run copies of that code meanwhile.
    """
    from torch._dynamo import convert_frame, pgo

    seen = {id(code): code for code in _codes(convert_frame.input_codes)}
    counters = torch._dynamo.utils.counters
    counted = copy.deepcopy(counters)
    with (
        _running_copies({key for key, code in seen.items() if _may_be_cached(code)}),
        mock.patch.object(convert_frame, "input_codes", convert_frame.Tracker()) as ours,
        mock.patch.multiple(pgo, _CODE_STATE=None, _INIT_CODE_STATE=None),  # which sizes have varied
    ):
        try:
            yield
        finally:
            for code in _codes(ours):
                if id(code) not in seen:
                    torch._C._dynamo.eval_frame.reset_code(code)
            counters.clear()
            counters.update(counted)


def _codes(tracker: Any) -> list[types.CodeType]:
    return [code for reference in tracker.seen if (code := reference())]


def _may_be_cached(code: types.CodeType) -> bool:
    """Dynamo also remembers that it gave up on a function, which for torch's own it would do again."""
    has_entries = torch._C._dynamo.eval_frame._debug_get_cache_entry_list(code)
    return bool(has_entries) or not code.co_filename.startswith(TORCH_FOLDER)


@contextlib.contextmanager
def _running_copies(cached: set[int]) -> Iterator[None]:
    copies: dict[int, types.CodeType] = {}

    def fresh(code: types.CodeType) -> types.CodeType:
        """Copy the code if it is cached, or if it defines a function whose code is."""
        if id(code) not in copies:
            constants = tuple(fresh(each) if type(each) is types.CodeType else each for each in code.co_consts)
            is_same = id(code) not in cached and all(
                new is old for new, old in zip(constants, code.co_consts, strict=True)
            )
            copies[id(code)] = code if is_same else code.replace(co_consts=constants)
        return copies[id(code)]

    functions = [each for each in gc.get_objects() if type(each) is types.FunctionType] if cached else []
    originals = [
        (function, function.__code__) for function in functions if fresh(function.__code__) is not function.__code__
    ]
    try:
        for function, code in originals:
            function.__code__ = fresh(code)
        yield
    finally:
        for function, code in originals:
            function.__code__ = code
