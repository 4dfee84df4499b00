"""Settings that may avoid a failure, each as the line to paste and as a change to a case."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from reprokit.model.case import Case
from reprokit.model.classification import Classification
from reprokit.model.outcome import BUILTIN_STAGES, DYNAMO, EAGER
from reprokit.model.switches import Switch, switched
from reprokit.pool.client import Client
from reprokit.protocol.jobs import CompilerStep, DescribeConfig

BEFORE_COMPILING = "Put it before the first compiled call, after any settings of your own."
IN_THE_CALL = "Change that argument of your torch.compile call."
_WITHOUT_CUDA_GRAPHS = {"max-autotune": "max-autotune-no-cudagraphs"}


@dataclass(frozen=True)
class Setting:
    line: str
    use: str  # where the line goes
    apply: Callable[[Case], Case]
    stage: str | None = None  # if it takes the place of the one that fails


def as_setting(candidate: Switch | CompilerStep, case: Case) -> Setting:
    """The only step of the compiler that has no switch of its own is CUDA graphs."""
    if isinstance(candidate, CompilerStep) and case.settings.mode:
        return _argument("mode", _WITHOUT_CUDA_GRAPHS.get(case.settings.mode, "default"))
    switch = candidate if isinstance(candidate, Switch) else Switch("torch._inductor.config.triton.cudagraphs", False)
    use = BEFORE_COMPILING
    if (option := switch.key.partition(".config.")[2]) in case.settings.options:
        use += f" Take {option} out of torch.compile's options, which would override it."
    return Setting(str(switch), use, partial(switched, switches=[switch]))


def users_own(client: Client, smallest: Case) -> Iterator[Setting]:
    """Undo what the user has turned on. The failure needs whatever is left of that in its smallest case."""
    settings = smallest.settings
    keys = [statement.text.partition(" = ")[0] for statement in smallest.setup if statement.role == "config"]
    keys += [f"torch._inductor.config.{option}" for option in settings.options]
    for key, default in client.job(DescribeConfig(tuple(keys))).items() if keys else ():
        yield as_setting(Switch(key, default), smallest)
    for name, _ in settings.env:
        yield Setting(f"unset {name}", "Run it in the shell that starts the program.", partial(_without_variable, name))
    if settings.fullgraph:
        yield _argument("fullgraph", False)
    if settings.mode:
        for mode in dict.fromkeys([_WITHOUT_CUDA_GRAPHS.get(settings.mode, "default"), "default"]):
            yield _argument("mode", mode)


def static_shapes(smallest: Case) -> Iterator[Setting]:
    def static(case: Case) -> Case:
        return case.map_tensors(lambda _, tensor: replace(tensor, dynamic_dims=())).with_settings(dynamic=False)

    may_turn_dynamic = smallest.settings.dynamic is None and len(smallest.calls) > 1
    if smallest.settings.dynamic or may_turn_dynamic or any(t.dynamic_dims for _, t in smallest.all_tensors()):
        yield Setting("torch.compile(..., dynamic=False)", f"{IN_THE_CALL} Each new shape is then compiled.", static)


def earlier_backends(table: Classification) -> Iterator[Setting]:
    """Yield the backends that pass the smallest case, the one that does the most first."""
    assert table.verdict
    for outcome in reversed(table.outcomes):
        if outcome.status == "ok" and outcome.stage in BUILTIN_STAGES and outcome.stage != table.verdict.stage:
            line = f"torch.compile(..., backend={'eager' if outcome.stage == DYNAMO else outcome.stage!r})"
            use = (
                "Change that argument of your torch.compile call, and drop its mode and options. It gives no speed-up."
            )
            yield Setting(line, use, lambda case: case, outcome.stage)


def no_compiler() -> Setting:
    use = "Add that argument to your torch.compile call. Nothing narrower was found."
    return Setting("torch.compile(..., disable=True)", use, lambda case: case, EAGER)


def _argument(name: str, value: object) -> Setting:
    changed = {name: None if value == "default" else value}
    return Setting(f"torch.compile(..., {name}={value!r})", IN_THE_CALL, lambda case: case.with_settings(**changed))


def _without_variable(name: str, case: Case) -> Case:
    return case.with_settings(env=tuple(entry for entry in case.settings.env if entry[0] != name))
