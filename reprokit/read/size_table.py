"""The TENSOR SIZES table, which is all that older logs say of a Dynamo graph's inputs."""

from __future__ import annotations

import contextlib

from reprokit.model.graph import Ref
from reprokit.read import syntax
from reprokit.read.listing import BadLine, Listing, Missing, Size, Spec, Symbolic
from reprokit.read.needs import Need, needs_of
from reprokit.read.sizes import sizes_of, symbols_in

_CONDITION_AT = {"torch.where": 0, ".where": 1, ".masked_fill": 1, ".masked_fill_": 1, "torch.masked_fill": 1}


def apply_size_table(listing: Listing, rows: dict[str, str]) -> None:
    """Give the inputs that lack a shape the table's. It has no dtypes, so those are guessed from each input's use."""
    table: dict[str, tuple[Size, ...]] = {}
    for name, text in rows.items():
        with contextlib.suppress(BadLine, RecursionError):
            table[name.lower()] = sizes_of(syntax.expression(text))
    missing = [name for name, value in listing.inputs.items() if isinstance(value, Missing) and value.what == "shape"]
    if not (table and missing):
        return
    needs = needs_of(listing.graph, {}, set())
    conditions = [
        node.args[_CONDITION_AT[node.target] :][:1] for node in listing.graph.nodes if node.target in _CONDITION_AT
    ]
    symbols = symbols_in(*(size for shape in table.values() for size in shape))
    for name in missing:
        row = listing.paths.get(name, name).lower()
        if row in table:
            is_index = needs.get(name, Need()).low == 0
            dtype = "bool" if (Ref(name),) in conditions else "int64" if is_index else "float32"
            listing.inputs[name] = Spec(dtype, table[row])
            listing.guessed_dtypes.add(name)
            for size, value in zip(table[row], table.get(f"{row} (concrete)", ()), strict=False):
                if size in symbols and isinstance(size, str) and isinstance(value, int):
                    listing.stated.symbols[size] = value
        elif name in symbols:
            listing.inputs[name] = Symbolic(name)
