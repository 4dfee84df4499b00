"""Convert the %node lines of `print(gm.graph)` to the statements of the same graph's code."""

from __future__ import annotations

import re
from dataclasses import replace

from reprokit.read.limits import MAX_NESTING
from reprokit.read.listing import BadLine, Line
from reprokit.read.scan import Block
from reprokit.read.syntax import on_line

_NODE = re.compile(r"%(\w+) ?:([^=]*)(?:=\d+\] ?)?= (\w+)\[target=([^\]]*)\](.*)")
_PYTHON = re.compile(
    r"None|True|False|Ellipsis|-?(inf|nan)|[-+.\d][-+.\dej]*|torch\.\w+|(slice|device|torch\.Size)\(.*\)|'.*'|\".*\""
)
_OPERATOR = re.compile(r"\w+\.\w+\.\w+")
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_KEY = re.compile(r"(\w+): ")
_BUILT_IN = re.compile(r"<built-in method (\w+) of type object at \w+>")
_TAKE_A_MESSAGE = ("_assert_scalar", "_assert_async.msg", "torch._assert")


def as_code(block: Block) -> Block:
    parameters: list[str] = []
    body: list[Line] = []
    for number, text in block.body:
        with on_line(number):
            if text.startswith(("#", "return")):
                body.append((number, text if text.startswith("#") else text.replace("%", "")))
                continue
            found = _NODE.fullmatch(text)
            if not found:
                raise BadLine("it is not a whole %node line")
            name, kind, opcode, target, rest = found.groups()
            annotation = re.search(r'"[^"]*"', kind)
            name += f": {annotation[0]}" if annotation else ""
            if opcode == "placeholder":
                parameters.append(name)
            else:
                body.append((number, f"{name} = {_call(opcode, target, rest)}"))
    return replace(block, signature=(block.line, f"def forward({', '.join(['self', *parameters])}):"), body=body)


def _call(opcode: str, target: str, rest: str) -> str:
    if opcode == "get_attr":
        return f"getattr(self, {target!r})"
    args, _, kwargs = rest.removeprefix("(args = ").rpartition(", kwargs = ")
    if not (args.startswith("(") and kwargs.startswith("{") and kwargs.endswith("})")):
        raise BadLine("it is not a whole %node line")
    if any(name in target for name in _TAKE_A_MESSAGE):  # which is free text, commas and all
        condition, _, message = args[1:-1].partition(", ")
        items = [_Values(condition).value(), repr(message)]
    elif "einsum" in target and (operands := re.search(r", [%[(]", args)):
        items = [repr(args[1 : operands.start()]), *_Values(f"({args[operands.start() + 2 :]}").items()]
    else:
        items = _Values(args).items()
    listed = [*items, *(item.replace(": ", "=", 1) for item in _Values(kwargs[:-1]).items(quote_keys=False))]
    if opcode == "call_method" and listed:
        return f"{listed[0]}.{target}({', '.join(listed[1:])})"
    callee = f"getattr(self, {target!r})" if opcode == "call_module" else _BUILT_IN.sub(r"torch.\1", target)
    return f"{callee}({', '.join(listed)})"


class _Values:
    """A parser of a node's arguments. They were printed with str(), so strings and devices have lost their quotes."""

    def __init__(self, text: str) -> None:
        self.text, self.position, self.depth = text, 0, 0

    def items(self, quote_keys: bool = True) -> list[str]:
        closer = _CLOSERS[self.text[self.position]]
        self.position += 1
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise RecursionError
        items = []
        while not self._take(closer):
            key = _KEY.match(self.text, self.position) if closer == "}" else None
            self.position = key.end() if key else self.position
            items.append((f"{key[1]!r}: " if quote_keys else key[0]) + self.value() if key else self.value())
            if not (self._take(", ") or self._take(",") or self.text.startswith(closer, self.position)):
                raise BadLine("its brackets do not match")
        self.depth -= 1
        return items

    def value(self) -> str:
        opener = self.text[self.position : self.position + 1]
        if opener not in _CLOSERS:
            return _as_python(self._atom())
        items = self.items()
        is_complex = len(items) == 1 and items[0].endswith("j") and self.text[self.position - 2] == "j"
        comma = "," if len(items) == 1 and not is_complex else ""
        return f"{opener}{', '.join(items)}{comma}{_CLOSERS[opener]}"

    def _take(self, token: str) -> bool:
        found = self.text.startswith(token, self.position)
        if found:
            self.position += len(token)
        return found

    def _atom(self) -> str:
        start, depth = self.position, 0
        while self.position < len(self.text):
            char = self.text[self.position]
            if depth == 0 and (char in ")]}" or self.text.startswith((", ", ",)"), self.position)):
                break
            depth += (char in "([{") - (char in ")]}")
            self.position += 1
        return self.text[start : self.position]


def _as_python(atom: str) -> str:
    if atom.startswith("%") or atom.startswith(("slice(", "torch.Size(")):
        return atom.replace("%", "")
    if _PYTHON.fullmatch(atom):
        return atom
    return f"torch.ops.{atom}" if _OPERATOR.fullmatch(atom) else repr(atom)
