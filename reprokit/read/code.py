"""Parse the statements of a printed `forward` into a Graph. Which targets may be called is decided elsewhere."""

from __future__ import annotations

import ast
import re
from dataclasses import replace
from typing import Any

from reprokit.model.graph import Build, Code, Graph, Location, Namer, Node, Ref, inlined
from reprokit.model.tensors import Literal
from reprokit.read import node_text, syntax
from reprokit.read.attributes import attributes_of
from reprokit.read.limits import MAX_NESTING, MAX_NODES
from reprokit.read.listing import CALL_LAYER, BadLine, Layer, Listing, Missing, Spec
from reprokit.read.scan import Block
from reprokit.read.sizes import described
from reprokit.read.syntax import NOT_CONSTANT, dotted, shown

_OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod"},
    **{ast.Pow: "pow", ast.MatMult: "matmul", ast.BitAnd: "and_", ast.BitOr: "or_", ast.BitXor: "xor"},
    **{ast.LShift: "lshift", ast.RShift: "rshift", ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le"},
    **{ast.Gt: "gt", ast.GtE: "ge", ast.Is: "is_", ast.IsNot: "is_not"},
    **{ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert", ast.Not: "not_"},
}
_SPELLINGS = re.compile(r"^(?:builtins\.|_(?=operator\.))")
_ORIGIN = re.compile(r"# File: (.+?):(\d{1,9})(?: in [^,]*)?, code: ?(.*)")
_FREEING = re.compile(r";\s+(?:\w+ = )+None$")
_UNQUOTED = re.compile(r"(?<=\w): ((?:b?f|[ibuc])\d\w*\[[^\][]*\])")
_SUBGRAPH_NAME = re.compile(r"graph|sdpa_|score_mod|mask_fn|body|_fn_\d|submod|cond_(true|false)|lambda")
_BOOKKEEPING = re.compile(r"\w+ = iter\(\w+\)$|\w+\.clear\(\)$|(\w+ = )?self\._guards_fn\(|pass$|del ")


def read_code(block: Block, file: str) -> Listing:
    listing = Listing(file, block.line, Graph((), (), ()), {})
    graph = _Reader(block, listing, 0).graph()
    listing.graph = replace(graph, outputs=tuple(leaf for leaf in _flat(graph.outputs) if leaf is not None))
    return listing


def _flat(value: Any) -> list[Any]:
    items = list(value.values()) if isinstance(value, dict) else value
    return [leaf for item in items for leaf in _flat(item)] if isinstance(items, list | tuple) else [value]


class _Reader:
    def __init__(self, block: Block, listing: Listing, nesting: int) -> None:
        self.block = block if block.signature else node_text.as_code(block)
        self.listing, self.nesting = listing, nesting
        self.inputs: dict[str, Any] = {} if nesting else listing.inputs
        self.attributes = attributes_of(block)
        self.held: dict[str, Any] = {}  # the attributes that were read, by path
        self.variables: dict[str, Any] = {}
        self.declared: dict[str, ast.expr] = {}  # annotations that stand alone
        self.nodes: list[Node] = []
        self.namer = Namer()
        self.origin: Location | None = None
        self.line, self.text, self.depth, self.size = block.line, "", 0, 0

    def graph(self) -> Graph:
        block, last = self.block, self.block.body[-1][0] if self.block.body else self.block.line
        if self.nesting > MAX_NESTING:
            raise BadLine(f"its subgraphs nest deeper than the limit of {MAX_NESTING}", block.line)
        if not block.returned:
            raise BadLine(f"the graph that starts at line {block.line} is cut off before its return", last)
        if sum(not text.startswith("#") for _, text in block.body) > MAX_NODES:
            raise BadLine(f"the graph has more nodes than the limit of {MAX_NODES:,}", block.line)
        if not self.nesting:
            self.listing.layers = {path: value for path, value in self.attributes.items() if isinstance(value, Layer)}
        assert block.signature
        with syntax.on_line(block.signature[0]):
            self._take_parameters(*block.signature)
        for self.line, text in block.body:
            if text.startswith("#"):
                self._note_origin(text)
            elif not _BOOKKEEPING.match(text):
                self.text = _FREEING.sub("", text) if text.endswith("None") else text
                with syntax.on_line(self.line):
                    for statement in syntax.parse(_UNQUOTED.sub(r': "\1"', self.text, 1)):
                        outputs = self._statement(statement)
        if not isinstance(statement, ast.Return):
            raise BadLine("more statements follow the return", self.line)
        return Graph(tuple(self.inputs), tuple(self.nodes), outputs)

    def _take_parameters(self, line: int, signature: str) -> None:
        self.line = line
        match syntax.parse(_UNQUOTED.sub(r': "\1"', signature) + "\n pass"):
            case [ast.FunctionDef(args=ast.arguments(args=parameters, vararg=None, kwonlyargs=keyword_only))]:
                for parameter in (*parameters, *keyword_only):
                    if parameter.arg != "self":
                        self.variables[parameter.arg] = self._input(parameter.arg, parameter.annotation)
            case _:
                raise BadLine("this forward does not name each of its inputs")

    def _note_origin(self, comment: str) -> None:
        if found := _ORIGIN.match(comment):
            self.origin = Location(found[1], int(found[2]), found[3])
        elif "No stacktrace" in comment:
            self.origin = None

    def _input(self, name: str, annotation: ast.expr | None, known: Any = None) -> Ref:
        name = self.namer.fresh(name)
        self.inputs[name] = known or _described(annotation) or Missing("shape", self.line)
        return Ref(name)

    def _statement(self, statement: ast.stmt) -> Any:
        match statement:
            case ast.Return(ast.Call(function, [flat, *_])) if "unflatten" in dotted(function).partition("_")[2]:
                return self._value(flat)
            case ast.Return(value):
                return value and self._value(value)
            case ast.AnnAssign(ast.Name(name), annotation, None):
                self.declared[name] = annotation
            case ast.AnnAssign(ast.Name(name), annotation, value) if value:
                self._assign([name], value, annotation)
            case ast.Assign(targets, value) if all(isinstance(target, ast.Name) for target in targets):
                self._assign(list(map(dotted, targets)), value, None)
            case ast.Assign([ast.Tuple(targets) | ast.List(targets)], value) if all(map(_is_name, targets)):
                self._unpack(list(map(dotted, targets)), value)
            case ast.Assign([ast.Subscript(target, index)], value):
                self._node("operator.setitem", tuple(map(self._value, (target, index, value))))
            case ast.AugAssign(ast.Name(name) as target, op, value):
                operands = (self._value(target), self._value(value))
                in_place = f"i{_OPERATORS[type(op)].rstrip('_')}" if isinstance(operands[0], Ref) else None
                self.variables[name] = self._node(f"operator.{in_place or _OPERATORS[type(op)]}", operands)
            case ast.Expr(ast.Call() | ast.Constant() as value):
                self._value(value)
            case _:
                raise BadLine(f"{shown(statement)} is not a statement of a graph")
        return None

    def _assign(self, names: list[str], value: ast.expr, annotation: ast.expr | None) -> None:
        if isinstance(value, ast.Call) and dotted(value.func) == "next":  # the inputs came in one list
            self._forget_parameters(keep_annotated=True)
            result = self._input(names[0], annotation)
        elif (path := self._path(value)) is not None:
            result = self._attribute(path, annotation)
        else:
            result = self._value(value, names[0])
        self.variables.update(dict.fromkeys(names, result))

    def _unpack(self, names: list[str], value: ast.expr) -> None:
        if isinstance(value, ast.Call) and re.search("flatten_spec|tree_leaves|code_flatten", dotted(value.func)):
            given = {name: self.inputs.get(name) for name in names}
            self._forget_parameters(keep_annotated=False)
            for name in names:
                known = given[name] if not isinstance(given[name], Missing) else None
                self.variables[name] = self._input(name, self.declared.get(name), known)
            return
        whole = self._value(value)
        for index, name in enumerate(names):
            self.variables[name] = self._node("operator.getitem", (whole, index), name=name)

    def _forget_parameters(self, keep_annotated: bool) -> None:
        """Drop the inputs taken from the signature, when it named only containers and the real inputs follow."""
        assert self.block.signature
        if self.nodes or (keep_annotated and len(self.inputs) > 1):
            return
        for name, value in list(self.inputs.items()):
            if not keep_annotated or value == Missing("shape", self.block.signature[0]):
                del self.inputs[name]
                self.variables.pop(name, None)
                self.namer.taken.discard(name)

    def _value(self, node: ast.expr, name: str | None = None) -> Any:
        if isinstance(node, ast.Name) and node.id in self.variables:
            return self.variables[node.id]
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise RecursionError
        value = syntax.constant(node, self._value)
        if value is NOT_CONSTANT:
            value = self._computed(node, name)
        self.depth -= 1
        return value

    def _computed(self, node: ast.expr, name: str | None) -> Any:
        if (path := self._path(node)) is not None:
            return self._attribute(path, None)
        match node:
            case ast.Call():
                return self._call(node, name)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in _OPERATORS:
                target, operands = _OPERATORS[type(op)], [left, right]
            case ast.UnaryOp(op, operand):
                target, operands = _OPERATORS[type(op)], [operand]
            case ast.Subscript(container, index):
                target, operands = "getitem", [container, index]
            case ast.Attribute() if dotted(node).startswith("torch.ops.") and "torch" not in self.variables:
                self.listing.lines.setdefault(dotted(node), self.line)
                return Code(dotted(node))
            case ast.Attribute(owner, attribute) if not self._is_global(node):
                return self._node("getattr", (self._value(owner), attribute), name=name or attribute)
            case ast.Name(variable):
                raise BadLine(f"{variable} is used before it is defined, so earlier lines are missing")
            case _:
                raise BadLine(f"{shown(node)} is not a value that a graph can hold")
        return self._node(f"operator.{target}", tuple(map(self._value, operands)), name=name)

    def _call(self, call: ast.Call, name: str | None) -> Any:
        path, function = self._path(call.func), call.func
        is_method = path is None and isinstance(function, ast.Attribute) and not self._is_global(function)
        receiver = self._value(function.value) if is_method and isinstance(function, ast.Attribute) else None
        args, kwargs = syntax.arguments(call, self._value)
        if isinstance(receiver, Ref) and isinstance(function, ast.Attribute):
            return self._node(f".{function.attr}", (receiver, *args), kwargs, name)
        if path in self.block.children:
            return self._inline(self._attribute(str(path), None), args)
        if path is not None and not self.nesting:
            self.listing.lines.setdefault(f"self.{path}", self.line)
            return self._node(CALL_LAYER, (path, *args), kwargs, name)
        if path is not None or not self._is_global(function):
            raise BadLine(f"{shown(function)} is not an operator")
        return self._node(_SPELLINGS.sub("", dotted(function)).replace("math_", "math.", 1), args, kwargs, name)

    def _inline(self, body: Graph, args: tuple[Any, ...]) -> Any:
        if len(args) != len(body.inputs):
            raise BadLine(f"the subgraph takes {len(body.inputs)} arguments, not {len(args)}")
        self._grow(body.ops)
        nodes, result = inlined(body, args, self.namer)
        self.nodes += nodes
        return result

    def _is_global(self, node: ast.expr) -> bool:
        root = dotted(node).partition(".")[0]
        return bool(root) and root not in self.variables

    def _path(self, node: ast.expr) -> str | None:
        """Return the dotted path of an attribute of self: `a.0.b` for getattr(self.a, "0").b."""
        match node:
            case ast.Name("self"):
                return ""
            case ast.Attribute(owner, str(part)) | ast.Call(ast.Name("getattr"), [owner, ast.Constant(str(part))]):
                parent = self._path(owner)
                return None if parent is None else f"{parent}.{part}".lstrip(".")
        return None

    def _attribute(self, path: str, annotation: ast.expr | None) -> Any:
        if path in self.held:
            return self.held[path]
        if not re.fullmatch(r"\w[\w.]*", path, re.ASCII):
            raise BadLine(f"{path!r} is not the name of an attribute")
        known = self.attributes.get(path) or _described(annotation)
        if path in self.block.children:
            self.held[path] = _Reader(self.block.children[path], self.listing, self.nesting + 1).graph()
        elif self.nesting:
            self.held[path] = self._inner_constant(path, known)
        else:
            if isinstance(known, Layer) or (known is None and _SUBGRAPH_NAME.search(path)):
                known = Missing("subgraph", self.line)
            self.held[path] = self._input(re.sub(r"\W|^(?=\d)", "_", path).lstrip("_") or "constant", None, known)
            self.listing.paths[self.held[path].name] = path
        return self.held[path]

    def _inner_constant(self, path: str, known: Any) -> Build:
        """Return a call that makes a constant tensor inside a subgraph, which cannot take one more input."""
        if not isinstance(known, Spec) or not all(isinstance(size, int) for size in known.shape):
            raise BadLine(f"the subgraph {self.block.name} uses self.{path}, which the text does not hold")
        kwargs = {"dtype": Code(f"torch.{known.dtype}"), "device": syntax.device_of(known.device or "cpu")}
        if isinstance(known.data, Literal) and len(known.shape) == 1:
            return Build("torch.tensor", (list(known.data.values),), kwargs)
        self.listing.notes.append(f"the constant {path} of {self.block.name} has no values in the file; ones were used")
        return Build("torch.ones", (known.shape,), kwargs)

    def _node(self, target: str, args: Any, kwargs: dict[str, Any] | None = None, name: str | None = None) -> Any:
        if target == "operator.getitem" and isinstance(args[0], tuple | list) and args[1] in range(len(args[0])):
            return args[0][int(args[1])]
        if target.startswith("torch.ops.") and target.count(".") < 3:
            raise BadLine(f"{target} is not an operator")
        origin = self.origin or Location(self.listing.file, self.line, self.text[:200])
        node = Node("", target, args, kwargs or {}, origin)
        node = Node(self.namer.fresh(name or node.op.strip("_") or "value"), target, args, node.kwargs, origin)
        self.nodes.append(node)
        self.listing.lines.setdefault(target, self.line)
        if not self.nesting:
            self.listing.lines[node.name] = self.line
        self._grow(1 + (sum(body.ops for body in node.subgraphs) if self.block.children else 0))
        return Ref(node.name)

    def _grow(self, nodes: int) -> None:
        """Count nodes against the limit.

        A subgraph counts for each use, or a few lines could stand for billions of nodes.
        """
        self.size += nodes
        if self.size > MAX_NODES:
            raise BadLine(f"with its subgraphs, the graph has more nodes than the limit of {MAX_NODES:,}")


def _is_name(node: ast.expr) -> bool:
    return isinstance(node, ast.Name)


def _described(annotation: ast.expr | None) -> Any:
    if annotation is None:
        return None
    is_text = isinstance(annotation, ast.Constant) and isinstance(annotation.value, str)
    return described(annotation.value if is_text else ast.unparse(annotation))  # type: ignore[attr-defined]
