"""Recover the lines that PyTorch printed from text that people saved or pasted."""

from __future__ import annotations

import ast
import codecs
import html
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from reprokit.model.quiet import parse_quietly
from reprokit.read.listing import Line

BOUNDARY = "```"  # stands for every line that ends a piece of code

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
# Where a colour code went through a web page or a pager, its escape character is spelled out or lost.
_COLOUR = re.compile(r"(?:\x1b|\u241b|\ufffd|\^\[)\[[0-9;?]{0,32}[A-Za-z]")
_LINE = re.compile(r"[^\r\n]*(?:\r{0,2}\n|\r)|[^\r\n]+")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f\ufeff\u200b]")
_TYPOGRAPHY = str.maketrans({"\xa0": " ", "\u201c": '"', "\u201d": '"', "\u2018": "'", "\u2019": "'"})
_QUOTING = re.compile(r"(?:\s{0,8}> ?){1,8}")
_FENCE = re.compile(r"\s*(?:[-*] |\d+\. )?(?:```|~~~|</?(?:pre|code|details)\b|Traceback \(most recent call last\))")
# What launchers, CI services and pytest put before each line of a process.
_TAGS = re.compile(
    r"(?:\d{4}-\d\d-\d\dT[\d:.]+Z ?"
    r"|\([\w .:=,-]{0,60}pid=\d+[\w .:=,-]{0,60}\) ?"
    r"|\[(?:rank|default|trainer)[ _]?\d+\]: ?"
    r"|\[\d+,\d+\]<std(?:out|err)>:"
    r"|\d{1,5}:(?: |$)"
    r"|[\w-]{1,60} {1,30}\|(?: |$)"
    r"|E(?= {3}|$)){1,4}"
)
_RECORD = re.compile(
    r"(?:[VDIWEC]\d{4} \d\d:\d\d:\d\d\.\d+ +(?P<pid>\d+) \S{1,300}:\d+\] ?"
    r"(?:\[[!\d/_-]+\] ?)?(?:\[__\w+\] ?)?"
    r"|\[\d{4}-\d\d-\d\d [\d:,.]+\] (?:\[[\d/_]+\] )?[\w.]+: \[[A-Z]+\] ?"
    r"|(?:DEBUG|INFO):torch[\w.]*:)"
)
_RANK = re.compile(r"(?:rank|default|trainer)[ _]?(\d+)")
_PAYLOAD = re.compile(r'\{"(?:artifact": \{"name": ")?(\w+)"')
_TIME = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+Z ?")
_NUMBERED = re.compile(r"(?m)^ {0,8}(\d{1,7})(?:\t|: ?|$)")
_TRIPLE_QUOTE = re.compile("\"\"\"|'''")


@dataclass
class Stream:
    """The lines of one process. Several write to one log at the same time."""

    rank: str = ""
    logged: bool = False
    lines: list[Line] = field(default_factory=list)


def decode(data: bytes) -> str:
    encoding = next((name for mark, name in _BOMS if data.startswith(mark)), None)
    head = data[:400]
    if encoding is None and head.count(0) > len(head) // 3:
        encoding = "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    return data.decode(encoding or "utf-8", errors="replace")


def plain_lines(text: str) -> Iterator[Line]:
    """Yield the numbered lines without colour codes, typographic characters and quote markers."""
    for number, found in enumerate(_LINE.finditer(text), 1):
        line = found[0].rstrip()
        if not (line.isascii() and line.isprintable()) or "^[" in line:
            line = _CONTROL.sub("", _COLOUR.sub("", line)).translate(_TYPOGRAPHY)
        quoting = _QUOTING.match(line)
        yield number, line[quoting.end() :] if quoting else line


def streams_of(text: str, is_python: bool) -> list[Stream]:
    """Return each process's lines without their log prefixes. Long strings hold no code, and are left out."""
    if is_python:
        quoted = _lines_of_long_strings(text)
        return [Stream(lines=[line for line in plain_lines(text) if line[1] and line[0] not in quoted])]
    streams: dict[tuple[str, str], Stream] = {}
    quote: str | None = None
    held: list[tuple[Stream, Line]] = []

    def release() -> None:
        for owner, line in held:
            owner.lines.append(line)
        held.clear()

    for number, line in plain_lines(_strip_paste_artifacts(text)):
        tags, pid, message = _without_prefix(line)
        if pid is not None and '"has_payload"' in message and (payload := _PAYLOAD.match(message)):
            pid, message = None, f"===== {payload[1]} ====="  # the payload follows without a prefix
        elif _FENCE.match(message):
            message = BOUNDARY
        key = (tags, pid or "")
        if key not in streams:
            rank = _RANK.search(tags)
            streams[key] = Stream(f"rank {rank[1]}" if rank else "")
        stream = streams[key]
        stream.logged |= pid is not None
        if quote and pid is None and (message == BOUNDARY or message.startswith("===== ")):
            quote = None  # it was never closed, so it was no string
            release()
        if quote and pid is None and quote in message:
            quote = None
            held.clear()
        elif quote or (pid is None and (quote := _opened_string(message))):
            held.append((stream, (number, message)))
        elif message:
            stream.lines.append((number, message))
    release()
    return list(streams.values())


def _lines_of_long_strings(source: str) -> set[int]:
    if not _TRIPLE_QUOTE.search(source):
        return set()
    strings = [node for node in ast.walk(parse_quietly(source)) if isinstance(node, ast.Constant | ast.JoinedStr)]
    return {n for s in strings if s.end_lineno != s.lineno for n in range(s.lineno, (s.end_lineno or 0) + 1)}


def _strip_paste_artifacts(text: str) -> str:
    """Strip the line numbers of `cat -n` or `grep -n`, a diff's plus signs, and HTML's entities."""
    head = [line for line in text[:20000].splitlines()[:60] if line.strip()]
    numbers = [found[1] for line in head if (found := _NUMBERED.match(line))]
    if len(set(numbers)) > 0.7 * len(head):  # a launcher's rank numbers repeat
        text = _NUMBERED.sub("", text)
    elif sum(line.startswith("+") for line in head) > 0.7 * len(head):
        text = re.sub(r"(?m)^\+", "", text)
    if re.search(r"&(quot|lt|gt|#39|#x27);", text[:200000]):
        text = html.unescape(re.sub(r"</?(pre|code)\b[^<>\n]{0,200}>", "", text))
    return text


def _without_prefix(line: str) -> tuple[str, str | None, str]:
    """Split a line into the tags that tell processes apart, a log record's process id (else None), and the message."""
    body = line.lstrip()
    tags = _TAGS.match(body)
    record = _RECORD.match(body, tags.end() if tags else 0) or ("] " in body[:400] and _RECORD.search(body, 0, 400))
    if record and not body.startswith("#"):
        before = body[: record.start()]
        return _TIME.sub("", before).strip() if tags else "", record["pid"] or "", body[record.end() :]
    if tags:
        return _TIME.sub("", tags[0]).strip(), None, body[tags.end() :]
    return "", None, line


def _opened_string(message: str) -> str | None:
    found = _TRIPLE_QUOTE.search(message)
    return found[0] if found and message.count(found[0]) % 2 and "#" not in message[: found.start()] else None


def code_blocks(text: str) -> list[str]:
    """Return the fenced code blocks of a Markdown text."""
    blocks: list[list[str]] = []
    inside = False
    for _, line in plain_lines(text):
        if re.match(r"\s*(```|~~~)", line):
            inside = not inside
            if inside:
                blocks.append([])
        elif inside:
            blocks[-1].append(line)
    return ["\n".join(block) + "\n" for block in blocks]


def word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())
