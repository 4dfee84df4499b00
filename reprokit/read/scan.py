"""Find the graphs among a stream's lines, and the statements around each.

FX code is straight-line and subgraphs are printed depth first, so none of this needs indentation.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from reprokit.protocol.store import key_of
from reprokit.read.listing import Line
from reprokit.read.text import BOUNDARY, Stream

_CLASS = re.compile(r"(?:\S+ ){0,6}?class (\S+?)\((?:torch\.)?nn\.Module\):")
_FORWARD = re.compile(r"def forward\s*\(")
_NODE = re.compile(r"%\w+ ?:")
_TITLE = re.compile(r"(?:TRACED GRAPH\s+)?===== (.*) =====$")
_SIZES_ROW = re.compile(r"(\w+(?: \(concrete\))?): (\(.*\))$")
_ATTRIBUTE = re.compile(r"self\.|setattr\(self")
_REPR = re.compile(r"[\w<>.]+\($")
_LOGGED_SYMBOL = re.compile(r"create_symbol (s\d+) = (\d{1,18}) ")
_MAY_BE_INPUTS = re.compile(r"(?:\w+ = )?reader\.\w+\(|(?:args|inps) = \[|args\.append\(")
INPUTS = re.compile(
    r"(?:\w+ = )?reader\.(?:storage|tensor|symint|const|generator|opaque|unsupported)\("
    r"|(?:args|inps) = \[\s*\(\s*(?:torch\.Size)?\([^=]{0,400}?\),\s*torch\.\w+|args\.append\(rand_strided\("
)
_PREAMBLE = re.compile(r"import (?:torch|os)$|[suz]f?\d+ = ")
_CONTINUED = re.compile(r"\b(?:run_repro|minifier|partial|compile|optimize|autocast|load_config)\(|^[\w.]+ ?= ?[\[{(]")
_STARTS_ANEW = re.compile(r"def |class |```|===== ")
_TOKENS = re.compile(r"""#.*|"(?:[^"\\]+|\\.)*"?|'(?:[^'\\]+|\\.)*'?|[][(){}]""")
_LAYOUT = re.compile(r"(?<=[(,])\s+|,\s*(?=\))")
_CONFIG = re.compile(r"torch\.[\w.]{1,40}config\.[\w.]+ ?=")
_GENERATED_NAMES = ("GraphModule", "<lambda>", "FxModule")
_FX_STYLE = re.compile(r";  \w+ = |torch\.ops\.\w+\.\w+")
ANNOTATED = re.compile(r"""\w: ?["']?(?:(?:b?f|[ibuc])\d\w*\[|Sym\()""")


@dataclass
class Block:
    """One printed module."""

    name: str
    line: int
    indent: int = 0
    attributes: list[Line] = field(default_factory=list)
    signature: Line | None = None  # None for %node text
    body: list[Line] = field(default_factory=list)
    returned: bool = False
    children: dict[str, Block] = field(default_factory=dict)
    referenced: set[str] = field(default_factory=set)
    module_repr: str = ""

    @property
    def code(self) -> str:
        """Return its text without line numbers, comments and layout, in which two printings of it differ."""
        blocks, lines = [self], [self.module_repr]
        for block in blocks:  # not by recursion, since the nesting is not yet checked
            blocks += block.children.values()
            texts = (text for _, text in (*block.attributes, *filter(None, [block.signature]), *block.body))
            lines += map(without_comments, texts) if block.signature else texts  # %node text has `[#users=1]`
        return _LAYOUT.sub("", "\n".join(filter(None, lines)))


@dataclass
class Section:
    """A graph with the lines before and after it that belong to it."""

    title: str = ""
    block: Block | None = None
    around: list[Line] = field(default_factory=list)
    has_inputs: bool = False
    logged: bool = False
    symbols: dict[str, int] = field(default_factory=dict)
    sizes: dict[str, str] = field(default_factory=dict)  # the rows of its TENSOR SIZES table

    @property
    def digest(self) -> str:
        """Return what is equal for two printings of one graph, whatever their titles."""
        code = self.block.code if self.block else ""
        symbols = [entry for entry in self.symbols.items() if entry[0] in code]
        around = [text for _, text in self.around] if self.has_inputs or not self.logged else []
        return key_of(ascii((code, symbols, self.sizes, around)).encode())


def sections_of(stream: Stream) -> list[Section]:
    sections: list[Section] = []
    config: list[Line] = []  # from fences that hold no graph
    for section in _Scanner(stream).run():
        last = sections[-1] if sections else None
        if section.block and _is_graph(section):
            section.title = ", ".join(filter(None, (section.title, stream.rank)))
            section.around, config = config + section.around, []
            sections.append(section)
        elif last and section.has_inputs and not (section.block or last.has_inputs):  # in a fence of their own
            last.around, last.has_inputs = last.around + section.around, True
        elif any("torch.export.load(" in text for _, text in section.around) and not stream.logged:
            sections.append(section)
        elif not (section.logged or section.block):
            config += [line for line in section.around if _CONFIG.match(line[1].lstrip())]
    if sections:
        sections[-1].around += config
    return sections


def _is_graph(section: Section) -> bool:
    """Return whether the section is a printed graph. Logs and reports also quote the user's own `forward`."""
    block = section.block
    assert block
    if block.signature is None:
        return bool(block.body) or block.name in _GENERATED_NAMES
    return bool(
        block.name in _GENERATED_NAMES
        or (section.has_inputs and block.name == "Repro")
        or ANNOTATED.search(block.signature[1])
        or any(_FX_STYLE.search(text) for _, text in block.body)
    )


class _Scanner:
    def __init__(self, stream: Stream) -> None:
        self.lines, self.position = stream.lines, 0
        self.logged = stream.logged
        self.sections = [Section(logged=self.logged)]
        self.open: list[Block] = []  # the latest block, below those that it is nested in
        self.module_repr = ""
        self.symbols: dict[str, int] = {}

    def run(self) -> list[Section]:
        while self.position < len(self.lines):
            number, raw = self.lines[self.position]
            text = raw.lstrip()
            if text == BOUNDARY or (text.endswith("=====") and _TITLE.match(text)):
                self.position += 1
                self._new_section("" if text == BOUNDARY else text.partition("===== ")[2].removesuffix(" ====="))
            elif text.endswith("TRACED GRAPH TENSOR SIZES"):
                self._read_size_table()
            elif "Module):" in text[:600] and not text.startswith("#") and (found := _CLASS.match(text)):
                self.position += 1
                self._start(Block(found[1], number, len(raw) - len(text)))
            elif _FORWARD.match(text) or _NODE.match(text):
                self._read_graph(number, is_code=text.startswith("def"))
            else:
                self._read_other(number, raw, text)
        return self.sections

    def _new_section(self, title: str = "") -> None:
        last = self.sections[-1]
        if not (last.block or last.has_inputs or (last.around and not last.logged and not last.title)):
            self.sections.pop()
        self.sections.append(Section(title, logged=self.logged))
        self.open, self.module_repr = [], ""

    def _start(self, block: Block) -> None:
        for depth in reversed(range(len(self.open))):
            parent = self.open[depth]
            unused = depth == 0 and block.indent > parent.indent + 1 and block.name not in _GENERATED_NAMES
            if parent.returned and block.name not in parent.children and (block.name in parent.referenced or unused):
                parent.children[block.name] = block
                self.open[depth + 1 :] = [block]
                return
        block.module_repr = self.module_repr
        if self.sections[-1].block:
            self._new_section()
        self.sections[-1].block, self.sections[-1].symbols = block, self.symbols
        self.open, self.module_repr = [block], ""

    def _read_graph(self, number: int, is_code: bool) -> None:
        if not self.open or self.open[-1].signature or self.open[-1].body:
            self._start(Block("", number))
        block = self.open[-1]
        block.signature = self._statement() if is_code else None
        while self.position < len(self.lines) and not block.returned:
            text = self.lines[self.position][1].lstrip()
            if _STARTS_ANEW.match(text) or text == "graph():" or (text.endswith("Module):") and _CLASS.match(text)):
                break
            line = self._statement() if is_code and not text.startswith("#") else self._line()
            block.body.append(line)
            block.returned = re.match(r"return\b", text) is not None
            if "self" in text and not text.startswith("#"):
                block.referenced.update(re.findall(r"""\bself(?:\.|, ['"])(\w+)""", line[1]))

    def _read_size_table(self) -> None:
        """Give the table to the graph of its title, which was printed before it."""
        self.position += 1
        title = self._line()[1].strip("= ") if self._is_at(_TITLE) else None
        owners = (section for section in reversed(self.sections[-50:]) if section.block and not section.sizes)
        owner = next((section for section in owners if title is None or section.title in (title, "")), Section())
        while row := self._is_at(_SIZES_ROW):
            owner.sizes[row[1]] = row[2]
            self.position += 1

    def _is_at(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        return pattern.match(self.lines[self.position][1].lstrip()) if self.position < len(self.lines) else None

    def _read_other(self, number: int, raw: str, text: str) -> None:
        section = self.sections[-1]
        if self.open and not (self.open[-1].signature or self.open[-1].body) and _ATTRIBUTE.match(text):
            self.open[-1].attributes.append(self._statement())
        elif _REPR.match(text) and self._next_starts_with("("):
            self.module_repr = self._statement()[1]
        elif "create_symbol" in text and (symbol := _LOGGED_SYMBOL.search(text)):
            self.position += 1
            self.symbols = {**dict(list(self.symbols.items())[-200:]), symbol[1]: int(symbol[2])}
        elif text.startswith("#"):
            self.position += 1
        else:
            is_code = _MAY_BE_INPUTS.match(text) or (not self.logged and _CONTINUED.search(text, 0, 300))
            statement = self._statement() if is_code else self._line()
            has_inputs = INPUTS.match(statement[1]) is not None
            starts_anew = (has_inputs and text.startswith(("args =", "inps ="))) or _PREAMBLE.match(text)
            if section.block and section.has_inputs and starts_anew and self._another_class_follows():
                self._new_section()
                section = self.sections[-1]
            section.has_inputs |= has_inputs
            section.around.append((number, raw[: len(raw) - len(text)] + statement[1]))

    def _another_class_follows(self) -> bool:
        """Return whether another module class starts within the length of a repro's preamble."""
        return any("Module):" in text[:600] for _, text in self.lines[self.position : self.position + 300])

    def _next_starts_with(self, prefix: str) -> bool:
        return any(text.lstrip().startswith(prefix) for _, text in self.lines[self.position + 1 : self.position + 2])

    def _line(self) -> Line:
        number, text = self.lines[self.position]
        self.position += 1
        return number, text.lstrip()

    def _statement(self) -> Line:
        """Read the next statement, with its continuation lines."""
        number, first = self._line()
        parts, depth = [first], _depth(first)
        while (depth > 0 or parts[-1].endswith("\\")) and self.position < len(self.lines):
            if _STARTS_ANEW.match(self.lines[self.position][1].lstrip()):
                break
            parts.append(self._line()[1])
            depth += _depth(parts[-1])
        return number, "\n".join(parts)


def without_comments(text: str) -> str:
    return (
        _TOKENS.sub(lambda token: "" if token[0].startswith("#") else token[0], text).rstrip() if "#" in text else text
    )


def _depth(text: str) -> int:
    if text.count("(") == text.count(")") and text.count("[") == text.count("]") and text.count("{") == text.count("}"):
        return 0
    return sum((token in "([{") - (token in ")]}") for token in _TOKENS.findall(text) if len(token) == 1)
