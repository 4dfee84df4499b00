"""Keep foreign text inert, and private details out, in comments and Markdown."""

from __future__ import annotations

import os
import re
from pathlib import Path

from reprokit.protocol.environment import is_named_as_secret

_SECRET_SHAPE = re.compile(r"\b(?:hf_|gh[pousr]_|github_pat_|sk-|xox[a-z]-|AKIA)[\w-]{16,}|(?<=://)[^/\s:@]+:[^/\s@]+@")
_ABSOLUTE_FOLDERS = re.compile(r"(?<![\w.:/)\]])/(?:[^\s/\"'`:]+/)+(?=[^\s/])")
# A maintainer needs the rest of a package's path.
_PACKAGES_FOLDER = re.compile(r"(?<![\w.:/)\]])/(?:[^\s/\"'`:]+/)*(?:site|dist)-packages/")


def _without_secrets(text: str) -> str:
    for name, value in os.environ.items():
        if len(value) >= 8 and is_named_as_secret(name, value):
            text = text.replace(value, "[redacted]")
    return _SECRET_SHAPE.sub("[redacted]", text)


def public(text: str) -> str:
    """Return the text without secrets and without the folders of this machine."""
    text = _without_secrets(text)
    for folder in (str(Path.cwd()), str(Path.home())):  # by name, since they can hold spaces
        if len(folder) > 1:
            text = text.replace(folder + "/", "/home/")
            text = re.sub(rf"(?<![\w/]){re.escape(folder)}(?![\w-])", "~", text)
    return _ABSOLUTE_FOLDERS.sub("", _PACKAGES_FOLDER.sub("", text))


def one_line(text: str, limit: int = 300) -> str:
    text = " ".join("".join(char if char.isprintable() else " " for char in text).split())
    return text if len(text) <= limit else text[: limit - 3] + "..."


def comment(text: str) -> str:
    return f"# {one_line(public(text))}"


def _longest_ticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)


def inline_code(text: str) -> str:
    text = one_line(text)
    ticks = "`" * (_longest_ticks(text) + 1)
    return f"{ticks} {text} {ticks}" if "`" in text else f"`{text}`"


def table_cell(text: str | None) -> str:
    return inline_code(public(text)).replace("|", "\\|") if text else ""


def code_block(text: str, language: str = "") -> str:
    fence = "`" * max(3, _longest_ticks(text) + 1)
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"
