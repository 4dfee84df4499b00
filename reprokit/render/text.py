"""Keep foreign text inert, and private details out, in comments and Markdown."""

from __future__ import annotations

import re
from pathlib import Path

from reprokit.protocol.redaction import redact

_ABSOLUTE_FOLDERS = re.compile(r"(?<![\w.:/)\]])/(?:[^\s/\"'`:]+/)+(?=[^\s/])")
# A maintainer needs the rest of a package's path.
_PACKAGES_FOLDER = re.compile(r"(?<![\w.:/)\]])/(?:[^\s/\"'`:]+/)*(?:site|dist)-packages/")


def public(text: str) -> str:
    """Return the text without secrets and without the folders of this machine."""
    return without_folders(redact(text))


def without_folders(text: str) -> str:
    for folder in (str(Path.cwd()), str(Path.home())):  # by name, since they can hold spaces
        if len(folder) > 1:
            text = text.replace(folder + "/", "/home/")
            text = re.sub(rf"(?<![\w/]){re.escape(folder)}(?![\w-])", "~", text)
    return _ABSOLUTE_FOLDERS.sub("", _PACKAGES_FOLDER.sub("", text))


def one_line(text: str, limit: int = 300) -> str:
    """Return foreign text as it may be shown: redacted, and without control characters."""
    text = " ".join("".join(char if char.isprintable() else " " for char in redact(text)).split())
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
