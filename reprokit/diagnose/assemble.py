"""Turn a listing into a case that runs in eager, by trying sizes and values until they are valid."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace

from reprokit.diagnose.overrides import apply_overrides
from reprokit.model.case import Case
from reprokit.model.cut import mutated_values
from reprokit.model.errors import CannotTest
from reprokit.model.graph import Node, plain_name, renamed_inputs
from reprokit.model.outcome import EAGER, Divergence, Kind, Outcome
from reprokit.pool.client import Client
from reprokit.protocol.environment import available_memory
from reprokit.protocol.jobs import CaptureSetup
from reprokit.read import symbols
from reprokit.read.bind import Bound, bind
from reprokit.read.complete import refuse_missing_shapes
from reprokit.read.invent import FLOAT_STYLES, INTEGER_STYLES, invented, likely_counts, masks_among, with_count
from reprokit.read.listing import BadLine, Listing, PrepareListing, Spec
from reprokit.read.needs import Need, needs_of
from reprokit.read.target import Target

_OTHER_VERSION = re.compile(r"Declaration: |Overloaded torch operator|^(TypeError|AttributeError)")
_OTHER_DEVICE = re.compile(r"Could not run '.*' with arguments from the|not implemented for '|not compiled with")
_MOST_MASKS, _MOST_COUNTS = 6, 16
_VIEWS = {"torch.ops.aten.view.default", "torch.ops.aten._unsafe_view.default"}


@dataclass(frozen=True)
class Assembled:
    case: Case
    eager: Outcome
    notes: list[str]


def assemble(client: Client, target: Target, listing: Listing) -> Assembled:
    listing, template = client.job(PrepareListing(CaptureSetup(client.options, client.store, target.cwd), listing))
    refuse_missing_shapes(listing)
    known = symbols.symbols_of(listing)
    unknown = [name for name, _ in client.options.symbols if name not in known]
    if unknown and (len(target.graphs) == 1 or client.options.graph):
        raise CannotTest(f"--sym {unknown[0]}: the graph has no such symbol. It has: {', '.join(known) or 'none'}.")
    problems = []
    for values, guessed in symbols.candidates(listing, client.options):
        try:
            return _Attempt(client, listing, bind(listing, template, values), guessed).run()
        except BadLine as error:
            problems.append(CannotTest(f"{listing.at()}: {error.cause}. {_size_remedy(guessed)}"))
        except CannotTest as error:
            problems.append(error)
    raise problems[0]


class _Attempt:
    """An attempt to make a case that runs in eager, with one choice of sizes."""

    def __init__(self, client: Client, listing: Listing, bound: Bound, guessed: symbols.Values) -> None:
        self.client, self.listing, self.invented, self.guessed = client, listing, bound.invented, guessed
        mutated = mutated_values(list(bound.case.graph.nodes), {})
        self.case = apply_overrides(bound.case, client.options, mutated)
        self.moved = self.case.devices != bound.case.devices
        tensors = self.case.tensors()
        self.integers = [name for name in self.invented if not tensors[name].floating]
        specs = [spec for name in tensors if isinstance(spec := listing.inputs.get(name), Spec)]
        self.lacks_strides = any(spec.stride is None and len(spec.shape) > 1 for spec in specs)
        self.notes = list(listing.notes)

    def run(self) -> Assembled:
        if self.client.options.only_fake and self.case.uses_cuda and not self.client.has_gpu:
            return Assembled(self.case, Outcome(EAGER, "skipped"), self.notes)
        self._check_room()
        case, eager = self._with_best_values()
        if eager.divergence and "view size is not compatible" in eager.divergence.message:
            self.case = replace(self.case, program=self.case.graph.map_nodes(_view_as_reshape))
            self.notes.append("its views do not fit the strides that eager has, so they became reshapes")
            case, eager = self._with_best_values()
        if eager.divergence:
            self._refuse_unless_the_file_fails(case, eager.divergence)
        if eager.non_finite and self.invented:
            self.notes.append("eager's results hold NaN or infinities with all values that were tried")
        return Assembled(_with_plain_names(case), eager, [*self._what_was_invented(), *self.notes])

    def _check_room(self) -> None:
        gpus = len(self.client.machine.gpus) if self.case.uses_cuda and self.client.has_gpu else 0
        here = {"cpu", "cuda", *(f"cuda:{index}" for index in range(gpus))} if gpus else {"cpu"}
        if absent := sorted(self.case.devices - here):
            other = "cuda" if gpus or self.client.has_gpu else "cpu"
            raise CannotTest(
                f"{self.listing.at()}: the graph needs the {absent[0].partition(':')[0].upper()} device {absent[0]!r}, "
                f"which this machine lacks. Pass --device {other} to try it there."
            )
        size = self.case.measure()["input_bytes"]
        if size > max(available_memory(), self.client.machine.free_gpu_bytes if gpus else 0):
            raise CannotTest(
                f"{self.listing.at()}: its inputs take {size / 2**30:,.0f} GiB, more than this machine has. "
                "Choose smaller sizes with --sym or --input."
            )

    def _with_best_values(self) -> tuple[Case, Outcome]:
        """Return the case with the first values for which eager runs and stays finite, else with the closest ones."""
        case, client = self.case, self.client
        shapes = {name: tensor.shape for name, tensor in case.tensors().items()}
        needs = needs_of(case.graph, shapes, set())
        # Indices are bounded by shapes inside the graph, which a run with the safest ones shows.
        infos = client.describe_values(invented(case, self.invented, needs, ("normal", "zeros"), client.store))
        floating = {name for name, info in infos.items() if "float" in (info.dtype or "")}
        needs = needs_of(case.graph, {name: info.shape for name, info in infos.items()} | shapes, floating)
        nested = {name for name, info in infos.items() if info.shape is None and info.holds_tensors}
        nodes = (replace(n, holds_many=True) if n.name in nested else n for n in case.graph.nodes)
        case = replace(case, program=replace(case.graph, nodes=tuple(nodes)))

        tried: dict[str, tuple[Case, Outcome]] = {}

        counts: dict[str, int] = {}

        def attempt(floats: str, integers: str, *more_counts: tuple[str, int]) -> Outcome:
            candidate = invented(case, self.invented, needs, (floats, integers), client.store)
            for mask, count in (*counts.items(), *more_counts):
                candidate = with_count(candidate, mask, needs.get(mask, Need()), count, client.store)
            if candidate.digest not in tried:
                tried[candidate.digest] = (candidate, client.run(candidate, EAGER))
            return tried[candidate.digest][1]

        # Another input's size may be the count of a mask. A count stays if eager gets further with it.
        for mask in masks_among(case, self.invented, needs)[:_MOST_MASKS]:
            first = attempt("normal", "varied")
            if (reached := _lines_run(first)) == math.inf or "CUDA error" in str(first.message):
                break
            for count in likely_counts(case, mask)[:_MOST_COUNTS]:
                if _lines_run(attempt("normal", "varied", (mask, count))) > reached:
                    counts[mask] = count
                    break
        integers = next((style for style in INTEGER_STYLES if not attempt("normal", style).divergence), "varied")
        for floats in FLOAT_STYLES:
            if not ((outcome := attempt(floats, integers)).divergence or outcome.non_finite):
                break
        return min(tried.values(), key=lambda entry: (bool(entry[1].divergence), entry[1].non_finite))

    def _refuse_unless_the_file_fails(self, case: Case, failure: Divergence) -> None:
        """Raise CannotTest unless the failure in eager is the file's own: nothing invented can have caused it."""
        nodes = case.graph.nodes
        node = nodes[failure.line] if failure.line is not None and failure.line < len(nodes) else None
        if guessed := sorted(self.listing.guessed_dtypes):
            remedy = f"The log gives no dtypes, so they were guessed: give them as in --input '{guessed[0]}=f16[4,8]'."
        elif _OTHER_DEVICE.search(failure.detail):
            remedy = "This device has no kernel for it: run it on the one that it was written for."
        elif _OTHER_VERSION.search(failure.detail):
            remedy = "This torch's op takes other arguments: use the version that wrote the file, or edit that line."
        elif self.guessed or self.client.options.symbols or self.client.options.inputs:
            remedy = _size_remedy(self.guessed)
        elif self.listing.layers and not self.listing.state:
            remedy = "A layer's printed form lacks its dtype: give it as in --input 'fc=Linear(4,3).half()'."
        elif self.moved:
            remedy = "Try it on the device that it was written for."
        elif self.lacks_strides and re.search("stride|contiguous", failure.message):
            remedy = "The text gives no strides: pass them as in --input 'x=f32[4,8][1,4]'."
        elif not self.invented or (
            not self.integers if failure.kind != Kind.ERROR else self.client.fails_on_fakes(case)
        ):
            return
        else:
            remedy = "No valid values could be made up for it. Use a repro that has its saved storages beside it."
        place = self.listing.at_node(node.name) if node else self.listing.at()
        raise CannotTest(f"{place}: the graph does not run in eager ({failure.message}). {remedy}")

    def _what_was_invented(self) -> list[str]:
        names = [name for name in self.case.graph.inputs if name in self.invented]
        few = ", ".join(names) if len(names) <= 5 else f"{names[0]} and {len(names) - 1} more inputs"
        parts = [f"values for {few}"] if names else []
        if self.listing.guessed_dtypes:
            parts.append("dtypes (int64 for indices, bool for conditions, else float32)")
        if self.lacks_strides:
            parts.append("contiguous strides")
        if self.guessed:
            parts.append(_assignments(self.guessed))
        return [f"invented, since the file lacks them: {'; '.join(parts)}"] if parts else []


def _lines_run(eager: Outcome) -> float:
    return (eager.divergence.line or 0) if eager.divergence else math.inf


def _assignments(values: symbols.Values) -> str:
    return ", ".join(f"{name}={value}" for name, value in list(values.items())[:12])


def _size_remedy(guessed: symbols.Values) -> str:
    if not guessed:
        return "Check the sizes in the file, and those given with --sym and --input."
    return f"The sizes {_assignments(guessed)} were guessed: give the real ones with --sym NAME=N."


def _view_as_reshape(node: Node) -> Node:
    return replace(node, target="torch.ops.aten.reshape.default") if node.target in _VIEWS else node


def _with_plain_names(case: Case) -> Case:
    """Shorten the names of inputs, which Dynamo makes from the whole path to each."""
    long = [name for name in case.graph.inputs if re.match("[LG]_|self_", name)]
    names = {name: "_".join(plain_name(name.lower()).rstrip("_0123456789").split("_")[-3:]) for name in long}
    names = {old: new if new.isidentifier() else "x" for old, new in names.items()}
    return replace(case, program=renamed_inputs(case.graph, names)) if names else case
