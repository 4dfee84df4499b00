"""The options that several commands share."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click import option

POSITIVE = click.FloatRange(min=0, min_open=True)
COUNT = click.IntRange(min=1)
PATH = click.Path(path_type=Path)


def _device(context: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
    if value is not None and not re.fullmatch(r"cpu|cuda(:\d+)?", value):
        raise click.BadParameter("use cpu, cuda or cuda:N")
    return value


def _regex(context: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
    try:
        re.compile(value or "")
    except re.error as error:
        raise click.BadParameter(f"not a regular expression: {error}") from None
    return value


def _bytes(context: click.Context, parameter: click.Parameter, value: str | None) -> int | None:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([MGT])(?:I?B)?", (value or "").upper())
    if value is not None and not (found and float(found[1])):
        raise click.BadParameter("use a size with its unit, as in 8G or 500M")
    return int(float(found[1]) * 1024 ** " KMGT".index(found[2])) if found else None


def _symbols(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> tuple[Any, ...]:
    found = [re.fullmatch(r"(\w+)=(\d{1,18}(\.\d+)?)", item.strip()) for value in values for item in value.split(",")]
    if not all(found):
        raise click.BadParameter("use NAME=N, as in s0=10")
    return tuple((match[1], (float if match[3] else int)(match[2])) for match in found if match)


def _inputs(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    for value in values:
        from reprokit.read.complete import given_input

        try:
            given_input(value)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None
    return values


def _as_spec(word: str) -> str:
    return word.replace("\0", "-m ")


class WithScriptArguments(click.Command):
    """What follows -- is the script's, and reaches the command as `arguments`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        words = args[:cut]
        while "-m" in words[:-1]:  # the two words are one target, which must not look like an option
            at = words.index("-m")
            words[at : at + 2] = [f"\0{words[at + 1]}"]
        rest = super().parse_args(ctx, words)
        for name in {"target", "repro", "specs"} & ctx.params.keys():
            given = ctx.params[name]
            ctx.params[name] = _as_spec(given) if isinstance(given, str) else tuple(map(_as_spec, given or ()))
        ctx.params["arguments"] = tuple(args[cut + 1 :])
        return rest

    def invoke(self, ctx: click.Context) -> Any:
        # torchrun starts one reprokit for each rank, and fails if any of them does.
        if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("LOCAL_RANK", "0") != "0":
            return click.echo(f"reprokit: rank {os.environ.get('RANK')} is left out; local rank 0 is tested.", err=True)
        return super().invoke(ctx)

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- SCRIPT ARGUMENTS]"]


def combined(*decorators: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def apply(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def flag(*names: str, help: str) -> Any:
    return click.option(*names, is_flag=True, help=help)


as_json = flag("--json", "as_json", help="Print the report on stdout, and nothing else there.")
testing = combined(
    flag("--fake", help="Run eager and fake tensors only."),
    option("--stage", "stages", multiple=True, metavar="NAME", help="Run eager and this stage only. Repeatable."),
    option("--backend", metavar="NAME|MODULE:FUNCTION", help="The last stage. Default: the target's, else inductor."),
    option("--device", metavar="cpu|cuda[:N]", callback=_device, help="Default: the target's own devices."),
    option("--dynamic/--no-dynamic", default=None, help="Dynamic shapes. Default: as the target does."),
    option("--backward/--no-backward", default=None, help="The backward pass. Default: as the target does."),
    option("--fallback-kernels/--no-fallback-kernels", default=True, help="Whether a fake op may run a real kernel."),
    option("--rtol", type=click.FloatRange(min=0), help="A relative tolerance in place of the measured rounding."),
    option("--atol", type=click.FloatRange(min=0), help="An absolute tolerance in place of the measured rounding."),
    option("--seed", type=click.IntRange(0, 2**62), default=0, metavar="N", help="For the script and random inputs."),
    option("--jobs", type=COUNT, metavar="N", help="Queries at once. Default: by cores and memory."),
    option(
        "--timeout", type=POSITIVE, metavar="SECONDS", help="For each compiled call. Default: scaled from the first."
    ),
    option("--memory-limit", metavar="SIZE", callback=_bytes, help="For each worker, as in 8G or 500M."),
    option("--repeat", type=COUNT, metavar="N", help="Try up to N times, for a rare failure."),
    option("--import", "imports", multiple=True, metavar="MODULE", help="Import this first, for its custom ops."),
)
on_a_target = combined(
    testing,
    option("--match", metavar="REGEX", callback=_regex, help="Count only a failure whose message matches."),
    flag("--nan", help="Look for the op that first makes a NaN or an infinity in eager."),
    option("--predicate", metavar="MODULE:FUNCTION", help="It fails where function(graph_module, args) is true."),
    option("--max-calls", type=COUNT, metavar="N", help="Stop the script after N compiled calls."),
    flag("--trust", help="Run or unpickle what cannot be read as data, and pasted scripts."),
    option("--graph", type=COUNT, metavar="N", help="Take only this printed graph."),
    option("--sym", "symbols", multiple=True, metavar="NAME=N", callback=_symbols, help="A symbol's value."),
    option("--default-sym", "default_symbol", type=click.IntRange(min=0), metavar="N", help="For symbols without one."),
    option("--input", "inputs", multiple=True, metavar="NAME=f32[4,8]", callback=_inputs, help="An input's shape."),
    as_json,
)
listing = flag("--list", "only_list", help="List the printed graphs in TARGET, and stop.")
target = combined(click.argument("target"), listing, on_a_target)
writing = combined(
    option("-o", "--output", type=PATH, metavar="DIR", help="Default: a new reprokit_out folder."),
    flag("--force", help="Replace an earlier run's files in DIR."),
)
