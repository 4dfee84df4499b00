"""What differs between two observations of a call, in the contract's order of precedence."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from reprokit.model.margins import Margin
from reprokit.model.observation import A_TENSOR, ABSENT, AN_OBJECT, Change, Observation, SameAs, is_of_outputs
from reprokit.model.outcome import NUMERIC_KINDS, PYTHON_STATE, Divergence, Kind, Probe
from reprokit.worker.numerics.estimate import NoiseEstimate
from reprokit.worker.numerics.explained import COSTLY, Difference, Explained
from reprokit.worker.numerics.rounding import UNBOUNDED, Mismatch, Tolerance, judge

NoiseEstimates = dict[tuple[Kind, str], NoiseEstimate]  # by kind and path
_PRIVATE_ATTRIBUTE = re.compile(r'hasattr\(.*, "_\w+"\)')  # torch leaves marks on what it compiles
_LARGE = 100  # times the floor of rounding: 0.2% in float32
_GROSS_GRADIENT = 0.25  # of its largest element


@dataclass(frozen=True)
class Comparison:
    stage: str
    tolerance: Tolerance
    measure_noise: Callable[..., Generator[None]]  # costly, so it yields after each run that it adds
    # Gets the words for a large difference that is rounding, and whether it is gross.
    on_excused: Callable[[str, bool], None] = lambda text, is_gross: None
    slack: float = 0  # up to so many times the floor, a difference is left to other comparisons
    explained: Explained | None = None  # in the earlier calls of the graph
    has_real_cotangents: bool = False  # which may cancel every gradient, as those of a sum do after a norm

    def divergences(self, expected: Observation, actual: Observation, numeric: bool = True) -> list[Divergence]:
        """At most one of each kind. It takes the tensors that agree out of both observations."""
        if form := differing_fact(self.stage, Kind.METADATA, expected.form, actual.form):
            return [form]
        state = differing_state(self.stage, expected, actual) if numeric else {}
        resized = state.get(Kind.MUTATION) or differing_fact(
            self.stage, Kind.MUTATION, expected.input_form, actual.input_form
        )
        found = self._numeric(expected, actual) if numeric else {}
        scalar = differing_fact(self.stage, Kind.VALUES, expected.scalars, actual.scalars) if numeric else None
        strides = {fact: value for fact, value in expected.layout.items() if fact.endswith(")")}
        others = {fact: value for fact, value in expected.layout.items() if fact not in strides}
        ordered = (
            scalar or found.get(Kind.VALUES) or state.get(Kind.VALUES),
            resized or found.get(Kind.MUTATION),
            self._aliasing(expected, actual),
            differing_fact(self.stage, Kind.METADATA, others, actual.layout),
            self._lost_gradient(expected, actual) or found.get(Kind.GRADIENTS),
            differing_fact(self.stage, Kind.METADATA, strides, actual.layout),
        )
        return [divergence for divergence in ordered if divergence]

    def agree_plainly(self, expected: Observation, actual: Observation) -> bool:
        """Tell whether nothing differs that another eager run would have to explain. Both stay as they are."""

        def spare(seen: Observation) -> Observation:
            return replace(seen, outputs=dict(seen.outputs), inputs=dict(seen.inputs), gradients=dict(seen.gradients))

        without_reruns = replace(self, measure_noise=lambda estimates, **_: (_ for _ in ()))
        return not without_reruns.divergences(spare(expected), spare(actual))

    def _numeric(self, expected: Observation, actual: Observation) -> dict[Kind, Divergence]:
        suspects: NoiseEstimates = {}
        differences: dict[tuple[Kind, str], Difference] = {}
        gradients, size = len(expected.gradients), _bytes_of(expected)

        def first_look(key: tuple[Kind, str], *pair: Any) -> Mismatch | None:
            if self.explained and self.explained.covers(*key, *pair):
                return None
            if not (mismatch := judge(pair[0], pair[1], self.tolerance)) or mismatch.severity <= self.slack:
                return None
            differences[key] = Difference.between(*pair)
            return mismatch

        def second_look(key: tuple[Kind, str], *pair: Any) -> Mismatch | None:
            if size > COSTLY and not self.tolerance.given and differences[key].is_within(suspects[key]):
                return None
            return judge(pair[0], pair[1], self.tolerance, suspects[key])

        def unexplained(keys: Iterable[tuple[Kind, str]]) -> dict[tuple[Kind, str], Mismatch]:
            """The reruns need the memory, so what is settled goes. Most tensors, such as weights, are at once."""
            left = {}
            for kind, path in list(keys):
                key, pair = (kind, path), (expected.tensor(kind, path), actual.tensor(kind, path))
                if mismatch := (second_look if suspects else first_look)(key, *pair):
                    left[key] = mismatch
                    continue
                if suspects.pop(key, None) and self.explained:
                    self.explained.add(*key, differences[key], size)
                del expected.tensors_by_kind()[kind][path], actual.tensors_by_kind()[kind][path]
            return left

        mismatches = unexplained(_comparable(expected, actual))
        errors = {key: difference.largest for key, difference in differences.items()}
        # Many a gradient is nothing but rounding, as that of a bias before a norm.
        large = [
            key[1]
            for key, first in mismatches.items()
            if first.severity >= (_LARGE if key[0] == Kind.VALUES else UNBOUNDED)
        ]
        suspects.update({key: NoiseEstimate(expected.tensor(*key)) for key in mismatches})
        far = {path: (suspects[Kind.VALUES, path], actual.outputs[path]) for path in large if path in actual.outputs}
        # Each run can only explain more, and the first often explains all.
        if suspects:

            def may_be_chance() -> bool:
                """Among thousands of tensors, one lands a little beyond what a few runs have shown."""
                return not self.tolerance.given and all(m.severity < Margin.UNCONFIRMED for m in mismatches.values())

            with contextlib.closing(self.measure_noise(suspects, wants_more=may_be_chance)) as runs:
                for _ in runs:
                    if not (mismatches := unexplained(suspects)):
                        break
        lost = [path for (kind, path), error in errors.items() if kind == Kind.GRADIENTS and error > _GROSS_GRADIENT]
        lost = lost if 2 * len(lost) > gradients > 2 and not self.has_real_cotangents else []
        if (large or lost) and not mismatches:
            gross = [path for path, (estimate, tensor) in far.items() if estimate.is_gross(tensor)] + lost
            path = [*gross, *large][0]
            share = next(error for key, error in errors.items() if key[1] == path)
            how = f"by up to {100 * share:.3g}% of its largest element" if math.isfinite(share) else "in some elements"
            self.on_excused(f"{path} differs from eager's {how}", bool(gross))
        found: dict[Kind, Divergence] = {}
        for (kind, path), mismatch in mismatches.items():
            if kind not in found or mismatch.severity > found[kind].severity:
                found[kind] = Divergence(
                    self.stage,
                    kind,
                    f"{path}{' after the call' if kind is Kind.MUTATION else ''}: {mismatch.summary}",
                    gist=PYTHON_STATE if kind is Kind.MUTATION and path.startswith("torch.tensor(") else "",
                    phase="backward" if kind == Kind.GRADIENTS else "forward",
                    probe=Probe(path + mismatch.seen_by, (mismatch.rtol, mismatch.atol)),
                    severity=mismatch.severity,
                    expects_non_finite=mismatch.expects_non_finite,
                )
        return found

    def _aliasing(self, expected: Observation, actual: Observation) -> Divergence | None:
        for path, fellow in expected.aliases.items():
            other = actual.aliases.get(path, fellow)
            if other != fellow:
                shared_in_eager = fellow != path
                other = fellow if shared_in_eager else other
                where = "in eager, but not when compiled" if shared_in_eager else "when compiled, but not in eager"
                probe = Probe(f"{path}.untyped_storage().data_ptr() == {other}.untyped_storage().data_ptr()")
                return Divergence(
                    self.stage, Kind.ALIASING, f"{path} shares memory with {other} {where}", gist=where, probe=probe
                )
        return None

    def _lost_gradient(self, expected: Observation, actual: Observation) -> Divergence | None:
        for path, want in expected.gradients.items():
            got = actual.gradients.get(path, want)
            # A gradient that is left out means the same as one that is all zeros.
            if (want is None) != (got is None) and (got if want is None else want).any():
                fact = f"{path} is None"
                divergence = differing_fact(self.stage, Kind.GRADIENTS, {fact: want is None}, {fact: got is None})
                return divergence and replace(divergence, phase="backward")
        return None


def differing_fact(
    stage: str,
    kind: Kind,
    expected: dict[str, Any],
    actual: dict[str, Any],
    sides: tuple[str, str] = ("in eager", "when compiled"),
) -> Divergence | None:
    for expression, want in expected.items():
        got = actual.get(expression, want)
        if got != want:
            field = re.search(r"\.(shape|dtype|device|stride|requires_grad)(\(\d+\))?$", expression)
            gist = field[1] if field else "structure" if kind == Kind.METADATA else ""
            message = f"{expression} is {want!r} {sides[0]}, {got!r} {sides[1]}".replace("'torch.", "'")
            return Divergence(stage, kind, message[:400], gist=gist, probe=Probe(expression))
    return None


def differing_state(stage: str, expected: Observation, actual: Observation) -> dict[Kind, Divergence]:
    """Return the first fact about Python's objects that differs, of the results and of all else."""
    found: dict[Kind, Divergence] = {}
    for path in sorted(expected.changes | actual.changes, key=lambda path: (path.count("[") + path.count("."), path)):
        change = expected.changes.get(path) or actual.changes[path]
        want, got = (_after(seen, path, change) for seen in (expected, actual))
        if change.is_number or (path in actual.changes and actual.changes[path].is_number):
            if path in expected.changes and path in actual.changes:
                continue  # their values are compared
            if not (change.is_clear and (got if path in expected.changes else want) == change.before):
                continue
            where = "in eager, but not when compiled" if path in expected.changes else "when compiled, but not in eager"
            message, probe = f"{path} changes {where}", f"repr({path})"
        elif want == got or ABSENT in (want, got) or (got is True and _PRIVATE_ATTRIBUTE.fullmatch(path)):
            continue
        elif isinstance(want, SameAs):
            own = path.removeprefix("id(")[:-1]
            probe = f"{own} is {got.path if want.path == own else want.path}"
            message = f"{probe} is {want.path != own} in eager, {want.path == own} when compiled"
        elif AN_OBJECT in (want, got) and None not in (want, got):
            continue  # such as a number of NumPy's, and one of Python's
        else:
            shown = _without_a_default(path, expected, actual)
            message = f"{shown} is {want!r} in eager, {got!r} when compiled"
            probe = f"type({path}).__name__" if any(each in (A_TENSOR, AN_OBJECT) for each in (want, got)) else shown
        kind = Kind.VALUES if is_of_outputs(path) else Kind.MUTATION
        variable = re.search(r"args\[\d+\]\['(\w+)'\]|$", path)[1] or ""  # type: ignore[index]
        divergence = Divergence(stage, kind, message[:400], gist=PYTHON_STATE, site=variable, probe=Probe(probe))
        found.setdefault(kind, divergence)
    return found


def _without_a_default(path: str, *runs: Observation) -> str:
    """Ask for an instance's own attribute if its class has one of that name."""
    own = re.sub(r'^hasattr\((.*), ("\w+")\)$', r"\2 in vars(\1)", path)
    return own if any(own in run.facts or own in run.changes for run in runs) else path


def _after(seen: Observation, path: str, known: Change) -> Any:
    if path in seen.changes:
        return seen.changes[path].after
    if f"len({path})" in seen.changes or f"id({path})" in seen.changes:  # a recording of version 1 says no more
        return AN_OBJECT
    return seen.facts.get(path, known.before if known.before is False else ABSENT) if seen.facts else known.before


def _bytes_of(seen: Observation) -> int:
    return sum(each.nbytes for held in seen.tensors_by_kind().values() for each in held.values() if each is not None)


def _comparable(expected: Observation, actual: Observation) -> Iterator[tuple[Kind, str]]:
    for kind in NUMERIC_KINDS:
        for path in list(expected.tensors_by_kind()[kind]):
            want, got = expected.tensor(kind, path), actual.tensor(kind, path)
            if want is not None and got is not None and (want.shape, want.dtype) == (got.shape, got.dtype):
                yield kind, path


def add_run(estimates: NoiseEstimates, run: Observation, *, float64: bool = False) -> None:
    for (kind, path), estimate in estimates.items():
        tensor = run.tensor(kind, path)
        if tensor is None or tensor.shape != estimate.shape:
            continue
        if float64:
            estimate.add_float64_run(tensor, run.uses_rng)
        else:
            estimate.add_run(tensor)
