"""Make a repro fit a screen and an issue: break its long lines, and pack its recorded values as text."""

from __future__ import annotations

import base64
import io
import textwrap
import tokenize
import zlib

from reprokit.protocol.store import Store

_WIDTH, _TOO_LONG = 110, 160
_MOST_PACKED = 40_000  # characters, which leaves an issue room for the rest
_MOST_BYTES = 2**22


def packed_data(store: Store, names: list[str]) -> dict[str, list[str]]:
    """Return the lines of text for each of these recorded tensors, or nothing if they would not fit in an issue."""
    paths = {name: store.path(name.partition(".")[0]) for name in names}
    if sum(sizes := [path.stat().st_size for path in paths.values()]) > _MOST_BYTES or not all(sizes):
        return {}
    # Lowercase letters and digits cannot be taken for a path or a token, and removed from the issue.
    texts = {name: base64.b32encode(zlib.compress(path.read_bytes())).decode().lower() for name, path in paths.items()}
    if sum(map(len, texts.values())) > _MOST_PACKED:
        return {}
    return {name: textwrap.wrap(text, _WIDTH) for name, text in texts.items()}


def with_short_lines(source: str) -> str:
    """Break the lines that are far too long, after commas inside brackets."""
    lines = io.StringIO(source).readlines()
    if max(map(len, lines)) <= _TOO_LONG:
        return source
    commas: dict[int, list[int]] = {}
    brackets = strings = 0  # from Python 3.12 on, the inside of an f-string has tokens too
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        strings += {"FSTRING_START": 1, "FSTRING_END": -1}.get(tokenize.tok_name[token.type], 0)
        if token.type == tokenize.OP and not strings:
            brackets += (token.string in "([{") - (token.string in ")]}")
            if token.string == "," and brackets and len(token.line) > _TOO_LONG:
                commas.setdefault(token.end[0] - 1, []).append(token.end[1])
    for number, columns in commas.items():
        lines[number] = _broken(lines[number], columns)
    return "".join(lines)


def _broken(line: str, commas: list[int]) -> str:
    starts = [0]
    for column, following in zip(commas, [*commas[1:], len(line)], strict=True):
        if following - starts[-1] > _WIDTH and line[column:].strip():
            starts.append(column)
    first, *rest = (line[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True))
    indent = " " * (len(line) - len(line.lstrip()) + 4)
    return "\n".join([first, *(indent + piece.lstrip(" ") for piece in rest)])
