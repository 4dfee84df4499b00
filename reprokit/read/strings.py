"""Keep the strings of a parsed graph from becoming code.

Dynamo and Inductor paste strings into the Python, C++ and Triton that they generate, with quotes around them or none.
So a string may hold no character that ends a literal, starts a line or makes a call. A graph can join and slice its
strings, which adds no character. It cannot format one, since `%` is not allowed either.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from reprokit.model.errors import Unreadable
from reprokit.model.graph import Build, Code, Graph, Node, map_leaves
from reprokit.read.listing import Listing

_UNSAFE = re.compile(r"[^A-Za-z0-9_ .,<>=+*-]")
_QUOTED_WORD = re.compile(r"'\w+'", re.ASCII)


def with_plain_messages(graph: Graph) -> Graph:
    """Blank out the unsafe characters in the messages of assertions, which compute nothing."""

    def blanked(leaf: Any) -> Any:
        return _UNSAFE.sub(" ", leaf) if isinstance(leaf, str) else leaf

    def change(node: Node) -> Node:
        return node.map_args(blanked) if "assert" in node.op else node

    return graph.map_nodes(change)


def refuse_unsafe_strings(listing: Listing) -> None:
    """Raise Unreadable for any argument, keyword, input or output that could be read as code."""
    for node in listing.graph.all_nodes():
        for text in _unsafe_in(_without_quoted_options(node)):
            raise _refusal(listing.at_node(node.name if node.name in listing.lines else node.target), text)
    for text in _unsafe_in([list(listing.inputs.values()), [graph.outputs for graph in listing.graph.all_graphs()]]):
        raise _refusal(listing.at(), text)


def refuse_callable_inputs(listing: Listing) -> None:
    """Raise Unreadable for an input that is an operator or a graph.

    An archive can pass one, and no check of the nodes would see it.
    """

    def refuse(leaf: Any) -> None:
        if isinstance(leaf, Graph) or (isinstance(leaf, Code) and leaf.text.startswith("torch.ops.")):
            raise Unreadable(f"{listing.at()}: an input is an operator or a graph, which is no value. Remove it.")

    map_leaves(list(listing.inputs.values()), refuse)


def _without_quoted_options(node: Node) -> Node:
    """Leave out the options of flex_attention that bring their own quotes, as FLOAT32_PRECISION does."""

    def is_quoted_word(value: Any) -> bool:
        return isinstance(value, str) and _QUOTED_WORD.fullmatch(value) is not None

    def rest(arg: Any) -> Any:
        return {key: None if is_quoted_word(v) else v for key, v in arg.items()} if isinstance(arg, dict) else arg

    is_flex = node.target.startswith("torch.ops.higher_order.flex")
    return replace(node, args=tuple(map(rest, node.args))) if is_flex else node


def _unsafe_in(value: Any) -> Iterator[str]:
    if isinstance(value, Node | Build):
        yield from _unsafe_in([value.args, value.kwargs])
    elif isinstance(value, dict):
        yield from (key for key in value if isinstance(key, str) and not re.fullmatch(r"\w+", key, re.ASCII))
        yield from _unsafe_in(list(value.values()))
    elif isinstance(value, slice):
        yield from _unsafe_in([value.start, value.stop, value.step])
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _unsafe_in(item)
    elif isinstance(value, str) and _UNSAFE.search(value):
        yield value


def _refusal(place: str, text: str) -> Unreadable:
    return Unreadable(f"{place}: the string {text[:60]!a} could end up in generated code as more than text. Remove it.")
