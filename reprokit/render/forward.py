"""Render the program of a case as the body of `forward`, one op a line."""

from __future__ import annotations

import builtins
import keyword
import re
from dataclasses import dataclass, replace
from typing import Any

from reprokit.model.case import Case, Source
from reprokit.model.graph import IN_PLACE, Graph, Namer, Node, Ref, names_in
from reprokit.render.expressions import Expressions
from reprokit.render.text import comment

AUTOGRAD_FUNCTION = "torch.ops.higher_order.autograd_function_apply"
_NESTED_REGION = "torch.ops.higher_order.invoke_subgraph"
# Dynamo cannot trace its own operators for loops, so a function of the repro's puts each in its public form.
LOOPS = {
    f"torch.ops.higher_order.{op}": f"call_{op.removesuffix('_impl')}" for op in ("scan", "while_loop", "map_impl")
}
RESERVED = frozenset(
    {*dir(builtins), *keyword.kwlist, "self", "torch", "operator", "math", "call", "rand_strided", "DATA"}
    | {"Repro", "make_args", "run", "rebuild", "sys", "os", "compiled", "expected", "actual", "exported"}
    | {*LOOPS.values(), "random", "cotangent"}
)
# Longer graphs free each value after its last use, as the user's program did. Short ones read better without.
FREE_VALUES_ABOVE = 20
END_OF_BLOCK = "# end of autocast"


@dataclass(frozen=True)
class Function:
    name: str
    parameters: list[str]
    lines: list[str]
    decorator: str | None = None


@dataclass(frozen=True)
class AutogradFunction:
    name: str
    forward: str
    backward: str
    non_differentiable: list[int]
    dirty: list[int]


@dataclass(frozen=True)
class Forward:
    function: Function
    variables: dict[str, str]  # the variable that holds each input and node
    helpers: list[Function]
    autograd_functions: list[AutogradFunction]


def spell_forward(case: Case) -> Forward:
    program = case.program
    if isinstance(program, Source):
        function = Function("forward", list(program.inputs), program.body.splitlines())
        return Forward(function, {name: name for name in program.inputs}, [], [])
    speller = _Speller(RESERVED | {node.target.split(".")[0] for node in program.all_nodes()})
    function, variables = speller.function("forward", program, case.names)
    if program.ops <= FREE_VALUES_ABOVE:
        _note_modules(program, function.lines)
    return Forward(function, variables, speller.helpers, speller.autograd_functions)


class _Speller:
    def __init__(self, reserved: frozenset[str]) -> None:
        self.reserved = reserved
        self.helpers: list[Function] = []
        self.autograd_functions: list[AutogradFunction] = []

    def function(self, name: str, graph: Graph, shown: dict[str, str]) -> tuple[Function, dict[str, str]]:
        namer = Namer(self.reserved)

        def variable(name: str) -> str:
            # Without the numbers of the big graph, and so that no variable hides a helper.
            return namer.fresh(re.sub(r"(_\d+)+$", "", name).replace("subgraph", "value") or "value")

        variables = {name: variable(shown.get(name, name)) for name in graph.inputs}
        spell = Expressions(lambda leaf: variables[leaf.name] if isinstance(leaf, Ref) else self._helper(leaf))
        lines = []
        for node in graph.nodes:
            line = self._statement(node, spell)
            if node.target in IN_PLACE:
                variables[node.name] = variables[node.args[0].name]
            elif node.name in graph.used:
                variables[node.name] = variable(node.name)
                line = f"{variables[node.name]} = {line}"
            lines.append(line)
        if len(lines) > FREE_VALUES_ABOVE:
            for index, dead in _last_uses(graph, variables).items():
                lines[index] += f"; del {', '.join(dead)}"
        _write_autocast_as_blocks(graph, lines, spell)
        lines.append(f"return {spell.value(graph.outputs)}")
        return Function(name, [variables[name] for name in graph.inputs], lines), variables

    def _statement(self, node: Node, spell: Expressions) -> str:
        if node.target in LOOPS:
            return spell.call(LOOPS[node.target], node.args)
        if node.target == _NESTED_REGION:  # whose operator has no backward pass in eager
            return spell.call(self._helper(node.args[0], "torch.compiler.nested_compile_region"), node.args[2:])
        if node.target != AUTOGRAD_FUNCTION:
            return spell.node(node)
        # Dynamo cannot trace its own operator for an autograd.Function, so the class is written out again.
        forward, backward = map(self._helper, node.args[:2])
        name = f"Function{len(self.autograd_functions)}"
        marks = (list(node.kwargs.get(key, ())) for key in ("non_differentiable_idx", "dirty_idx"))
        self.autograd_functions.append(AutogradFunction(name, forward, backward, *marks))
        return spell.call(f"{name}.apply", node.args[2:])

    def _helper(self, graph: Any, decorator: str | None = None) -> str:
        function = replace(self.function("", graph, {})[0], decorator=decorator)
        for helper in self.helpers:
            if replace(helper, name="") == function:
                return helper.name
        # Dynamo calls its own regions subgraph_0 and so on, and loses one if a global has that name.
        name = f"{'subgraph_region' if decorator else 'subgraph'}_{len(self.helpers)}"
        self.helpers.append(replace(function, name=name))
        return name


def _note_modules(graph: Graph, lines: list[str]) -> None:
    """Say where in the user's model the ops are, at the first of each module."""
    last = None
    for index, node in enumerate(graph.nodes):
        module = node.location and node.location.module_in_words
        if module and module != last and END_OF_BLOCK not in lines[index]:
            lines[index] += f"  {comment(f'in {module}')}"
        last = module


def _write_autocast_as_blocks(graph: Graph, lines: list[str], spell: Expressions) -> None:
    """Rewrite autocast's enter and exit nodes as `with` blocks, keeping one line for each node.

    Not every release of Dynamo can trace its own calls for autocast.
    """
    opened: list[int] = []
    for end, node in enumerate(graph.nodes):
        if node.op == "_enter_autocast" and not node.operands:
            opened.append(end)
        elif node.op == "_exit_autocast" and opened and node.args == (Ref(graph.nodes[opened[-1]].name),):
            start = opened.pop()
            enter = graph.nodes[start]
            args = enter.args[:3] if enter.args[3:] == (None,) else enter.args
            lines[start] = f"with {spell.call('torch.autocast', args, enter.kwargs)}:"
            lines[start + 1 : end] = [f"    {line}" for line in lines[start + 1 : end]]
            lines[end] = END_OF_BLOCK if end > start + 1 else f"    pass  {END_OF_BLOCK}"


def _last_uses(graph: Graph, variables: dict[str, str]) -> dict[int, list[str]]:
    last = {variables[name]: index for index, node in enumerate(graph.nodes) for name in node.operands}
    kept = {variables[name] for name in (*graph.inputs, *names_in(graph.outputs))}
    dead: dict[int, list[str]] = {}
    for variable, index in last.items():
        if variable not in kept:
            dead.setdefault(index, []).append(variable)
    return dead
