"""The compiler settings worth toggling, as changes to a case."""

from __future__ import annotations

from dataclasses import dataclass, replace

from reprokit.model.case import Case, Statement

_INDUCTOR, _FUNCTORCH = "torch._inductor.config.", "torch._functorch.config."


@dataclass(frozen=True)
class Switch:
    key: str  # the whole dotted name
    value: object

    def __str__(self) -> str:
        return f"{self.key} = {self.value!r}"


def _switches(prefix: str, values: dict[str, object]) -> list[Switch]:
    return [Switch(prefix + name, value) for name, value in values.items()]


# PyTorch's own bisector tries these before it blames a lowering.
BEFORE_LOWERINGS = _switches(
    _INDUCTOR, {"emulate_precision_casts": True, "layout_optimization": False, "comprehensive_padding": False}
)
CODE_GENERATION = _switches(
    _INDUCTOR,
    {
        "epilogue_fusion": False,
        "inplace_buffers": False,
        "allow_buffer_reuse": False,
        "split_reductions": False,
        "loop_ordering_after_fusion": False,
        "triton.persistent_reductions": False,
        "cpp.enable_loop_tail_vec": False,
        "cpp.enable_tiling_heuristics": False,
        "max_fusion_size": 1,
        "cpp.simdlen": 1,
    },
)
AOT_AUTOGRAD = _switches(
    _FUNCTORCH,
    {"cse": False, "view_replay_for_aliased_outputs": False, "donated_buffer": False, "recompute_views": True},
)


def for_a_pass(subsystem: str, name: str, is_pattern: bool) -> list[Switch]:
    """Return the settings that disable a pass, from the narrowest to the widest."""
    values: dict[str, object] = {"disabled_passes": name}
    values |= {"pattern_matcher": False} if is_pattern else {}
    return _switches(_INDUCTOR, values | {f"use_{subsystem}": False})


def switched(case: Case, switches: list[Switch]) -> Case:
    """Return the case with these settings applied.

    The same keys leave torch.compile's options, which would override the config.
    """
    keys = {switch.key.removeprefix(_INDUCTOR) for switch in switches}
    case = case.with_settings(options={key: value for key, value in case.settings.options.items() if key not in keys})
    return replace(case, setup=(*case.setup, *(Statement(str(switch), "config") for switch in switches)))
