"""Fill in what a listing lacks: from --input, and from a file beside it that holds the same graph."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from reprokit.model.errors import CannotTest, Unreadable
from reprokit.read import syntax
from reprokit.read.attributes import value_of
from reprokit.read.documents import Found, read_file
from reprokit.read.listing import CALL_LAYER, BadLine, Layer, Listing, Missing, Spec
from reprokit.read.sizes import described

_MAX_SIBLINGS, _LARGEST_SIBLING = 500, 2**25


def given_input(option: str) -> tuple[str, Any]:
    """Parse an --input option: NAME=f32[4,8], NAME=3 or NAME=Linear(4, 3). Raise ValueError for anything else."""
    name, _, value = option.partition("=")
    try:
        if not (spec := described(value)):
            node = syntax.expression(value)
            with contextlib.suppress(BadLine):
                return name.strip().lstrip("%"), syntax.literal(node)
        return name.strip().lstrip("%").removeprefix("self."), spec or value_of(node)
    except (BadLine, RecursionError):
        raise ValueError(f"{option!r} is not NAME=f32[4,8], NAME=NUMBER or NAME=Linear(4,3)") from None


def completed(found: Found, inputs: tuple[str, ...], is_only_graph: bool) -> Listing:
    listing = found.read()
    for name, value in map(given_input, inputs):
        if not _supply(listing, name, value) and is_only_graph:
            known = ", ".join(itertools.islice(listing.inputs, 20))
            raise CannotTest(f"--input {name}: the graph has no such input. It has: {known}.")
    for sibling in _siblings(found, listing) if _gaps(listing) else ():
        before = _gaps(listing)
        _borrow(listing, sibling)
        if filled := sorted(before - _gaps(listing)):
            listing.notes.append(f"{', '.join(filled[:8])} taken from {sibling.file}, which holds the same graph")
        if not _gaps(listing):
            break
    _refuse_missing_parts(listing)
    return listing


def refuse_missing_shapes(listing: Listing) -> None:
    if missing := _missing(listing, "shape"):
        names = [listing.paths.get(name, name) for name in missing]
        options = " ".join(f"--input '{name}=f32[4,8]'" for name in names[:4])
        if len(names) > 4:
            options += " ..."
        raise CannotTest(
            f"{listing.at(next(iter(missing.values())).line)}: the text gives no shape for {', '.join(names[:20])}. "
            f"Give each its dtype and shape, as in {options}."
        )


def _refuse_missing_parts(listing: Listing) -> None:
    for name, missing in _missing(listing, "subgraph").items():
        raise CannotTest(
            f"{listing.at(missing.line)}: the body of the subgraph {listing.paths[name]} is not in the file. "
            "Put the fx_graph_readable.py of the same graph beside it, or pass that file."
        )
    for path in _unknown_layers(listing):
        raise Unreadable(
            f"{listing.at_node(f'self.{path}')}: the graph calls the module {path}, and the text does not say what "
            f"that is. Name its layer, as in --input '{path}=Linear(4,3)'."
        )


def _missing(listing: Listing, what: str) -> dict[str, Missing]:
    values = ((name, value) for name, value in listing.inputs.items() if name in listing.graph.used)
    return {name: value for name, value in values if isinstance(value, Missing) and value.what == what}


def _called_layers(listing: Listing) -> list[str]:
    return list(dict.fromkeys(node.args[0] for node in listing.graph.nodes if node.target == CALL_LAYER))


def _unknown_layers(listing: Listing) -> list[str]:
    return [path for path in _called_layers(listing) if path not in listing.layers]


def _gaps(listing: Listing) -> set[str]:
    return {*_missing(listing, "shape"), *_missing(listing, "subgraph"), *_unknown_layers(listing)}


def _supply(listing: Listing, name: str, value: Any) -> bool:
    if isinstance(value, Layer):
        listing.layers[name] = value
        return name in _called_layers(listing)
    name = next((known for known, path in listing.paths.items() if path == name), name)
    if name not in listing.inputs:
        return False
    if isinstance(value, Spec) and isinstance(old := listing.inputs[name], Spec):
        kept = {"requires_grad": old.requires_grad, "parameter": old.parameter, "device": value.device or old.device}
        value = replace(value, **kept)  # type: ignore[arg-type]
    listing.inputs[name] = value
    listing.guessed_dtypes.discard(name)
    return True


def _outline(listing: Listing) -> list[Any]:
    return [(node.name, node.target) for node in listing.graph.nodes]


def _siblings(found: Found, listing: Listing) -> Iterator[Listing]:
    if found.path is None or not found.path.is_file():
        return
    outline = _outline(listing)
    files = sorted(
        itertools.islice(found.path.parent.iterdir(), _MAX_SIBLINGS), key=lambda f: ("readable" not in f.name, f)
    )
    for path in files:
        graphs: list[Found] = []
        with contextlib.suppress(OSError, CannotTest):
            if path != found.path and path.is_file() and path.stat().st_size < _LARGEST_SIBLING:
                graphs = read_file(path, path.name).graphs
        for other in graphs:
            with contextlib.suppress(CannotTest):
                if _outline(sibling := other.read()) == outline:
                    yield sibling


def _borrow(listing: Listing, sibling: Listing) -> None:
    listing.layers = {**sibling.layers, **listing.layers}
    if _missing(listing, "subgraph") and not _missing(sibling, "subgraph"):
        if not set(sibling.inputs) <= set(listing.inputs):
            return
        listing.graph = replace(sibling.graph, inputs=listing.graph.inputs)
        listing.notes += sibling.notes
    for name in _missing(listing, "shape").keys() & sibling.inputs.keys():
        if not isinstance(sibling.inputs[name], Missing):
            listing.inputs[name] = sibling.inputs[name]
            listing.stated.symbols = {**sibling.stated.symbols, **listing.stated.symbols}
