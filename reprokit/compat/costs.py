"""Where Dynamo and Inductor say that they break a graph, compile again or skip CUDA graphs, and what they time."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from reprokit.compat.patching import find, replacement
from reprokit.compat.static import namespace

_BUILDS = ("PyCodeCache.load_by_key_path", "CachingAutotuner.benchmark_all_configs")
_PASSES = ("_recursive_pre_grad_passes", "_recursive_joint_graph_passes", "_recursive_post_grad_passes")
_SKIPPING = "log_cudagraph_skip_and_bump_counter"


def graph_breaks(on_break: Callable[[str, Any, Any], None]) -> contextlib.AbstractContextManager[Any]:
    """Call back with the text and the traced stack of each break, and with the code that Dynamo skips for it."""

    def watching(log: Callable[..., None]) -> Callable[..., None]:
        def watched(translator: Any, code_options: Any, reason: str, exc: Any) -> None:
            if not exc.logged:
                stack = getattr(exc, "real_stack", None) or torch._guards.TracingContext.extract_stack()
                is_skipped = "Skipping the function" in reason
                on_break(str(getattr(exc, "msg", exc)), stack, translator.f_code if is_skipped else None)
            log(translator, code_options, reason, exc)

        return watched

    return replacement("torch._dynamo.symbolic_convert.InstructionTranslatorBase.log_graph_break", watching)


@contextlib.contextmanager
def recompilations(on_recompile: Callable[[Any, str], None], on_limit: Callable[[], None]) -> Iterator[None]:
    """Call back with the frame and the guard that failed in its latest code, and then if the limit is reached."""

    def watching_reasons(reasons_for: Callable[..., list[str]]) -> Callable[..., list[str]]:
        def watched(entries: Any, frame: Any, *args: Any, **kwargs: Any) -> list[str]:
            reasons = reasons_for(entries, frame, *args, **kwargs)
            if not kwargs.get("skip_logging"):
                on_recompile(frame, reasons[0] if reasons else "of an object that is gone")
            return reasons

        return watched

    def watching_limit(exceeds: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            answer = exceeds(*args, **kwargs)
            if answer[0]:
                on_limit()
            return answer

        return watched

    with (
        replacement("torch._dynamo.convert_frame.get_and_maybe_log_recompilation_reasons", watching_reasons),
        replacement("torch._dynamo.convert_frame.exceeds_recompile_limit", watching_limit),
    ):
        yield


@contextlib.contextmanager
def skipped_cuda_graphs(on_skip: Callable[[str], None]) -> Iterator[None]:
    original = find(f"torch._inductor.cudagraph_utils.{_SKIPPING}")

    def watched(message: str) -> None:
        on_skip(message)
        original(message)

    with contextlib.ExitStack() as patches:
        for name, module in list(sys.modules.items()) if original else ():  # several import it by name
            if name.startswith("torch._") and namespace(module).get(_SKIPPING) is original:
                patches.enter_context(replacement(f"{name}.{_SKIPPING}", lambda _: watched))
        yield


def seconds_so_far() -> dict[str, float]:
    """Return this process's totals for the phases that torch times."""

    def total(*names: str) -> float:
        return sum(sum(torch._dynamo.utils.compilation_time_metrics.get(name, ())) for name in names)

    return {
        "graph passes": total(*_PASSES),
        "lowering and codegen": total("GraphLowering.run", "GraphLowering.codegen"),
        "building kernels": total(*_BUILDS),
    }
