"""Find the graphs in a file or a folder, and decide whether it is to be parsed or is a script to run."""

from __future__ import annotations

import atexit
import re
import shutil
import tempfile
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

from reprokit.model.errors import CannotTest, Unreadable
from reprokit.model.outcome import AOTI
from reprokit.model.quiet import compile_quietly
from reprokit.protocol.store import key_of
from reprokit.read import pt2, text
from reprokit.read.code import read_code
from reprokit.read.launcher import apply_launcher, exported_program_of, take_settings
from reprokit.read.limits import MAX_FILE_BYTES
from reprokit.read.listing import BadLine, Listing
from reprokit.read.scan import ANNOTATED, Section, sections_of, without_comments
from reprokit.read.size_table import apply_size_table

ZIP_MARK = b"PK\x03\x04"
_MARKS = re.compile(
    r"def load_args\(reader|load_args\._version|(?:\w+ = )?reader\.(?:storage|tensor|symint)\("
    r"|from torch\._dynamo\.repro\.\w+ import|from torch(?:dynamo|inductor)\b"
    r"|(?:args|inps) = \[\s*\((?:torch\.Size)?\(.{0,200}\), torch\.\w+|args\.append\(rand_strided\("
    r"|(?:\w+ = )?(run_repro|minifier)\("
)
_RUNS_A_MODEL = re.compile(r"\b(?:compile|optimize)\b|^(?:def get_inputs|(?:\w+, *)?(?:inputs|args) *=)", re.M)
_LARGEST_SCRIPT = 2**26
# PyTorch writes these beside a runnable file of the same graph.
_SAME_AS_RUNNABLE = ("fx_graph_readable", "fx_graph_transformed")
_NO_GRAPHS = (".so", ".o", ".pt", ".pyc", ".svg", ".png", ".cubin", ".cpp", ".html", ".json")


@dataclass(frozen=True)
class Found:
    """A graph that is parsed only when it is wanted, since a log may hold thousands."""

    file: str
    line: int
    title: str
    parse: Callable[[], Listing]
    path: Path | None = None

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}" if self.line else self.file

    def read(self) -> Listing:
        try:
            return self.parse()
        except BadLine as error:
            raise unreadable(self.file, error) from None


@dataclass
class Document:
    name: str
    source: str = ""
    graphs: list[Found] = field(default_factory=list)
    mark: int | None = None  # the first line which shows that PyTorch generated it

    @cached_property
    def is_python(self) -> bool:
        return bool(self.source) and _compiles(self.source)

    @cached_property
    def script(self) -> str | None:
        """Return the runnable Python: the whole text, a fenced block, or the text without quoting and indentation."""
        if self.is_python:
            return self.source
        if len(self.source) > _LARGEST_SCRIPT:
            return None
        pieces = text.code_blocks(self.source) or ["\n".join(line for _, line in text.plain_lines(self.source))]
        scripts = [piece for piece in map(textwrap.dedent, pieces) if "torch" in piece and _compiles(piece)]
        return max(scripts, key=lambda script: bool(_RUNS_A_MODEL.search(script)), default=None)

    @property
    def is_generated(self) -> bool:
        """Return whether PyTorch generated this text.

        Graph code without a mark may have been pasted into a script that brings its own inputs.
        """
        if self.mark is not None or not self.graphs:
            return self.mark is not None
        if not (self.script and "def forward" in self.script):
            return True
        looks_printed = ";  " in self.script or "class GraphModule(" in self.script
        return (looks_printed or not self.is_python) and not _RUNS_A_MODEL.search(self.code)

    @cached_property
    def code(self) -> str:
        """Return the script without its comments, in which a printed graph quotes the user's source."""
        return "\n".join(map(without_comments, (self.script or "").splitlines()))


def unreadable(file: str, error: BadLine) -> Unreadable:
    place = f"{file}, line {error.line}" if error.line else file
    if "limit" in error.cause:
        return Unreadable(f"{place}: {error.cause}. Cut it down to the part that matters.")
    return Unreadable(f"{place}: {error.cause}. Get a whole copy of what PyTorch wrote, with its line breaks.")


def too_large(name: str) -> Unreadable:
    return unreadable(name, BadLine(f"it is larger than the limit of {MAX_FILE_BYTES:,} bytes"))


def read_file(path: Path, name: str) -> Document:
    with path.open("rb") as file:
        head = file.read(len(ZIP_MARK))
        if head == ZIP_MARK and path.is_file():
            return _read_archive(path.absolute(), name)
        if path.suffix == ".pt2" and head != ZIP_MARK and (cause := pt2.in_place_of_archive(head + file.peek(200))):
            raise CannotTest(f"{name}: {cause}.")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise too_large(name)
        return read_text(head + file.read(MAX_FILE_BYTES), name, path.absolute())


def read_text(data: bytes, name: str, path: Path | None = None) -> Document:
    document = Document(name, text.decode(data))
    del data
    marks: list[int] = []
    first_printings: dict[tuple[str, str], Found] = {}
    own = {name for name in ("run_repro", "minifier") if f"def {name}(" in document.source}
    for stream in text.streams_of(document.source, document.is_python):
        sections = sections_of(stream)
        marks += _marks(stream, sections, own)
        for section in sections:
            if section.block or marks:
                line = section.block.line if section.block else 0
                found = Found(name, line, section.title, partial(_parse, section, name, path), path)
                first_printings.setdefault((stream.rank, section.digest), found)
    document.graphs = sorted(first_printings.values(), key=lambda found: found.line)
    document.mark = min(marks, default=None)
    return document


def read_folder(folder: Path, name: str) -> Document:
    document = Document(name, mark=0)
    for path in sorted(folder.rglob("*")):
        repeats = path.stem in _SAME_AS_RUNNABLE and path.with_name("fx_graph_runnable.py").exists()
        hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if path.is_file() and not (repeats or hidden or path.suffix in _NO_GRAPHS or path.parent.name == "storages"):
            inner = read_file(path, str(Path(name, path.relative_to(folder))))
            document.graphs += inner.graphs if inner.is_generated else []
    return document


def read_piped_archive(data: bytes, name: str) -> Document:
    """Read a .pt2 archive from bytes.

    Workers read its weights, so it stays in a file for as long as this process lives.
    """
    folder = tempfile.mkdtemp(prefix="reprokit-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    Path(folder, "piped.pt2").write_bytes(data)
    return replace(_read_archive(Path(folder, "piped.pt2"), name), source=key_of(data))


def _read_archive(path: Path, name: str) -> Document:
    try:
        members = pt2.programs_in(path)
    except BadLine as error:
        raise CannotTest(f"{name}: {error.cause}.") from None
    graphs = [Found(name, 0, "exported program", partial(_read_program, path, member, name)) for member in members]
    return Document(name, graphs=graphs, mark=0)


def _read_program(path: Path, member: str, name: str) -> Listing:
    """An archive has no line breaks to mend and no script to trust, so its errors bring their own remedies."""
    try:
        return pt2.read_program(path, member, name)
    except BadLine as error:
        raise CannotTest(f"{name}: {error.cause}.") from None


def _parse(section: Section, name: str, path: Path | None) -> Listing:
    folder = path.parent if path else None
    if section.block is None:
        program = exported_program_of(section, folder)
        listing = pt2.read_program(program, pt2.programs_in(program)[0], name)
        listing.notes += take_settings(listing.stated, section.around)
        listing.stated.exports = AOTI
        return listing
    listing = read_code(section.block, name)
    apply_launcher(listing, section, folder)
    apply_size_table(listing, section.sizes)
    return listing


def _marks(stream: text.Stream, sections: list[Section], own: set[str]) -> Iterator[int]:
    """Yield the numbers of the lines that mark a file as generated.

    A function that the file defines itself does not count, whatever its name.
    """
    if stream.logged and stream.lines:
        yield stream.lines[0][0]
        return
    yield from (section.block.line for section in sections if section.block and section.has_inputs)
    for block in (section.block for section in sections if section.block):
        statements = [block.signature, *block.body[:50]] if block.signature else []
        if not statements or any(ANNOTATED.search(code) for _, code in statements if not code.startswith("#")):
            yield block.line
    for number, line in stream.lines:
        found = _MARKS.match(line.lstrip())
        squeezed = "def forward(" in line and ANNOTATED.search(line) and not line.lstrip().startswith("#")
        if (found and found[1] not in own) or squeezed:
            yield number
            return


def _compiles(source: str) -> bool:
    if len(source) > _LARGEST_SCRIPT:
        return False
    try:
        compile_quietly(source, "script")
    except (SyntaxError, ValueError, MemoryError, RecursionError):
        return False
    return True
