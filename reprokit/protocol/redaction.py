"""Keep the values of the environment and of the command line out of what reprokit writes.

No name tells which of them is a secret, so each counts as one. Only what everyone can read anyway is let through:
a word of torch's or reprokit's source, a name in the user's code, a short number, and the path of a file.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import io
import os
import re
import sys
import tokenize
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

REDACTED = re.compile(r"\[redacted(?: ([^]]*))?\]")

# Tokens that come from a file or stand in the code can be known only by their form.
_TOKEN = re.compile(r"\b(?:hf_|gh[pousr]_|github_pat_|sk-|xox[a-z]-|AKIA)[\w-]{16,}|(?<=://)[^/\s:@]+:[^/\s@]+@")
_OPTION = re.compile(r"--?[A-Za-z][\w.-]*")
_SHORT_NUMBER = re.compile(r"[-+]?(\d{0,5}|\d*\.\d+|[\d.]+e[-+]?\d+)")
_SHORTEST, _SHORTEST_PART, _FOUND_INSIDE_WORDS = 4, 8, 12

_learnt: dict[str, str] = {}
_sources: set[str] = set()


def values_of(environment: Mapping[str, str], arguments: Sequence[str]) -> dict[str, str]:
    """Return each value with its origin, such as `$TOKEN`, `--pwd` or `argument 2`."""
    values = {value: f"${name}" for name, value in environment.items()}
    for number, (previous, word) in enumerate(zip(["", *arguments], arguments, strict=False), 1):
        name, equals, value = word.partition("=")
        if equals and re.fullmatch(r"[\w.+-]+", name) and value.strip("="):
            values[value] = name
        elif not _OPTION.fullmatch(word):
            values[word] = previous if _OPTION.fullmatch(previous) else f"argument {number}"
        elif word[1] != "-":  # as in -pVALUE
            values.setdefault(word[2:], word[:2])
    return {value: origin for value, origin in values.items() if value}


def learn(values: Mapping[str, str], sources: Iterable[str] = ()) -> None:
    """Take in values that this process's environment lacks, and the files of the user's code."""
    _learnt.update(values)
    _sources.update(sources)


def redact(text: str) -> str:
    return Redactor().text(text)


def redact_all(data: Any) -> Any:
    return Redactor().data(data)


def without_tokens(text: str) -> str:
    return _TOKEN.sub("[redacted]", text)


class Redactor:
    """Knows the values as they are now."""

    def __init__(self) -> None:
        self.origins = values_of(os.environ, ()) | _learnt
        self._needles = _needles(tuple(self.origins.items()))

    def text(self, text: str) -> str:
        pieces, end = [], 0
        for start, stop, origin in sorted(self.spans(text), key=lambda span: (span[0], -span[1])):
            pieces += [text[end:start], f"[redacted {origin}]"] if start >= end else []
            end = max(end, stop)
        return without_tokens("".join([*pieces, text[end:]]))

    def data(self, data: Any) -> Any:
        """Redact the strings in what is about to become JSON. The codec's `bytes` are no text."""
        if isinstance(data, dict):
            return {key: item if key == "bytes" else self.data(item) for key, item in data.items()}
        if isinstance(data, list | tuple):
            return list(map(self.data, data))
        return self.text(data) if type(data) is str else data

    def restored(self, data: Any) -> Any:
        """Put back into stored data the values that are known here too."""
        values = {origin: value for value, origin in self.origins.items() if repr(value)[1:-1] == value}
        if isinstance(data, dict):
            return {key: self.restored(item) for key, item in data.items()}
        if isinstance(data, list):
            return list(map(self.restored, data))
        return REDACTED.sub(lambda found: values.get(found[1], found[0]), data) if type(data) is str else data

    def is_private(self, text: str) -> bool:
        """Tell whether a string holds a value that the user's code does not spell out."""
        return any(not _is_in(text[start:stop], frozenset(_sources), r"{}") for start, stop, _ in self.spans(text))

    def spans(self, text: str) -> Iterator[tuple[int, int, str]]:
        """Yield where the text holds a private value, whole or cut off by a limit on length, with its origin."""
        for head, value, origin in self._needles:
            start = text.find(head)
            while start >= 0:
                stop = start + len(os.path.commonprefix([value, text[start : start + len(value)]]))  # noqa: RUF071
                is_whole, around = stop - start == len(value), text[max(start - 1, 0) : start] + text[stop : stop + 1]
                is_cut = stop == len(text) or text.startswith(("...", "\n..."), stop)
                is_apart = stop - start >= _FOUND_INSIDE_WORDS or not any(map(str.isalnum, around))
                if (is_whole or is_cut) and is_apart and not (is_public(text[start:stop]) or _is_a_path(text)):
                    yield start, stop, origin
                start = text.find(head, start + 1)


@functools.lru_cache(4)
def _needles(origins: tuple[tuple[str, str], ...]) -> list[tuple[str, str, str]]:
    """Return how each value may stand in a text: as it is, quoted, or in parts, such as the password of a URL."""
    forms: dict[str, str] = {}
    for value, origin in origins:
        if len(value) >= _SHORTEST and not _is_a_path(value.partition(os.pathsep)[0]):
            forms |= dict.fromkeys((ascii(value)[1:-1], repr(value)[1:-1], value), origin)
            parts = re.findall(rf"""[^\s:@,;=&"']{{{_SHORTEST_PART},}}""", value)
            forms = dict.fromkeys(parts, f"part of {origin}") | forms
    return [(form[:_SHORTEST_PART], form, origin) for form, origin in forms.items()]


def is_public(value: str) -> bool:
    if _SHORT_NUMBER.fullmatch(value) or _is_a_path(value):
        return True
    folders = f"{sys.prefix}/{os.path.expanduser('~')}/{os.path.abspath('')}".split("/")  # any traceback shows them
    is_a_name = value.isidentifier() and any(_has_name(file, value) for file in list(_sources))
    return value in folders or is_a_name or _is_in(value, _published_files(), r"(?<![^\W_]){}(?![^\W_])")


def _has_name(file: str, name: str) -> bool:
    """Tell whether the code uses this name. A word in a string or a comment is none."""
    with contextlib.suppress(OSError, SyntaxError, ValueError, tokenize.TokenError):
        if os.fsencode(name) in (source := Path(file).read_bytes()):
            return any(token[:2] == (tokenize.NAME, name) for token in tokenize.tokenize(io.BytesIO(source).readline))
    return False


def _is_a_path(text: str) -> bool:
    is_home = text == os.path.expanduser("~")  # which a container's user may lack
    return is_home or (len(text) < 4096 and "\0" not in text and os.path.exists(text))


@functools.cache
def _published_files() -> tuple[str, ...]:
    torch = importlib.util.find_spec("torch")
    folders = [Path(__file__).parents[1], *([Path(torch.origin).parent] if torch and torch.origin else [])]
    return tuple(str(file) for folder in folders for file in folder.rglob("*.py"))


@functools.cache
def _is_in(value: str, files: Iterable[str], pattern: str) -> bool:
    wanted = os.fsencode(value)
    for file in files:
        with contextlib.suppress(OSError):
            source = Path(file).read_bytes()
            if wanted in source and re.search(os.fsencode(pattern.format(re.escape(value))), source):
                return True
    return False
