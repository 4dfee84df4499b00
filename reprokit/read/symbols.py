"""Choose values for a graph's symbols: the user's, then the file's, then guesses."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from reprokit.model.options import Options
from reprokit.read.listing import Listing, Spec, Symbolic
from reprokit.read.sizes import symbols_in

# (first, step). Symbols differ from each other where they can, since equal sizes hide mix-ups.
_GUESSES = ((4, 2), (16, 8), (16, 0), (64, 0), (128, 0), (256, 0))

Values = dict[str, Any]


def symbols_of(listing: Listing) -> list[str]:
    return list(dict.fromkeys(name for value in listing.inputs.values() for name in _symbols(value)))


def stated_values(listing: Listing) -> Values:
    values: Values = {}
    unnamed: list[Any] = []
    for value in listing.inputs.values():
        if isinstance(value, Symbolic) and value.hint is not None:
            if value.expression is None:
                unnamed.append(value.hint)
            elif value.expression.isidentifier():
                values[value.expression] = value.hint
        elif isinstance(value, Spec):
            # Dynamo puts the sizes that a tensor brings in just before that tensor.
            new = [name for name in _symbols(value) if name not in values and name not in listing.stated.symbols]
            if new and len(unnamed) >= len(new):
                values |= zip(new, unnamed[: len(new)], strict=True)
                del unnamed[: len(new)]
    return values | listing.stated.symbols


def candidates(listing: Listing, options: Options) -> Iterator[tuple[Values, Values]]:
    """Yield each choice of values for all symbols, paired with those of them that are guessed."""
    known = {**stated_values(listing), **dict(options.symbols)}
    unknown = [name for name in symbols_of(listing) if name not in known]
    guesses = [(options.default_symbol, 0)] if options.default_symbol is not None else _GUESSES
    for first, step in guesses if unknown else [(0, 0)]:
        guessed: Values = {}
        for index, name in enumerate(unknown):
            low, high = listing.stated.bounds.get(name, (0, math.inf))
            guessed[name] = 0.5 if name.startswith("z") else int(min(max(first + step * (index % 8), low), high))
        yield known | guessed, guessed


def _symbols(value: Any) -> list[str]:
    if isinstance(value, Spec):
        return symbols_in(*value.shape, *(value.stride or ()), value.offset)
    return symbols_in(value.expression) if isinstance(value, Symbolic) else []
