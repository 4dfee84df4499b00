"""The command line: options and exit status. Imports are late, so that --help answers at once."""

from __future__ import annotations

import logging
import os
import re
import sys
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import click
from click import option

import reprokit
from reprokit.report.status import CANNOT_TEST, EXIT_CODES, INTERRUPTED, NOTHING_TO_MINIFY

if TYPE_CHECKING:
    from reprokit.model.options import Options
    from reprokit.report.progress import Progress

# Options that several commands share

POSITIVE = click.FloatRange(min=0, min_open=True)
COUNT = click.IntRange(min=1)
PATH = click.Path(path_type=Path)
COST_KIND = click.Choice(["graph_break", "recompile", "compile_time", "slow", "memory"])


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


def _verbosity(context: click.Context, parameter: click.Parameter, value: int) -> None:
    if value:
        from reprokit.protocol.redaction import redact

        class Redacting(logging.Formatter):
            def format(self, record: logging.LogRecord) -> str:
                return redact(super().format(record))

        (handler := logging.StreamHandler()).setFormatter(Redacting("%(asctime)s %(name)s: %(message)s"))
        logging.basicConfig(handlers=[handler])
        logging.getLogger("reprokit").setLevel(logging.INFO if value == 1 else logging.DEBUG)


def _as_spec(word: str) -> str:
    return word.replace("\0", "-m ")


class WithScriptArguments(click.Command):
    """What follows -- reaches the command as `arguments`: the script's, or with no target the command to run."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        words = args[:cut]
        while "-m" in words[:-1]:  # the two words are one target, which must not look like an option
            at = words.index("-m")
            words[at : at + 2] = [f"\0{words[at + 1]}"]
        rest = super().parse_args(ctx, words)
        for name in {"target", "specs"} & ctx.params.keys():
            if not ctx.params[name] and not ctx.resilient_parsing:
                if not args[cut + 1 :]:
                    raise click.UsageError("Missing argument 'TARGET'. Name one, or put a command after --.", ctx)
                ctx.params[name] = "--" if name == "target" else ("--",)
        for name in {"target", "repro", "specs"} & ctx.params.keys():
            given = ctx.params[name]
            ctx.params[name] = _as_spec(given) if isinstance(given, str) else tuple(map(_as_spec, given or ()))
        ctx.params["arguments"] = tuple(args[cut + 1 :])
        return rest

    def invoke(self, ctx: click.Context) -> Any:
        if "TORCHELASTIC_RUN_ID" in os.environ:  # it has started one reprokit for each rank
            raise click.UsageError(
                f"put reprokit before torchrun: reprokit {ctx.info_name} -- torchrun ... train.py", ctx
            )
        return super().invoke(ctx)

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- SCRIPT ARGUMENTS | -- COMMAND]"]


def combined(*decorators: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def apply(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def flag(*names: str, help: str) -> Any:
    return click.option(*names, is_flag=True, help=help)


reporting = combined(
    flag("--json", "as_json", help="Print the report on stdout, and nothing else there."),
    option(
        "-v",
        "--verbose",
        count=True,
        expose_value=False,
        callback=_verbosity,
        help="Log each test; -vv in more detail.",
    ),
)
testing = combined(
    flag("--fake", help="Run eager and fake tensors only."),
    option(
        "--stage", "stages", multiple=True, metavar="NAME", help="Run eager and this stage only, or all. Repeatable."
    ),
    option("--backend", metavar="NAME|MODULE:FUNCTION", help="The last stage. Default: the target's, else inductor."),
    option(
        "--device",
        metavar="cpu|cuda[:N]",
        callback=_device,
        help="Test the graphs there. Default: the target's own devices.",
    ),
    option("--dynamic/--no-dynamic", default=None, help="Dynamic shapes. Default: as the target does."),
    option("--backward/--no-backward", default=None, help="The backward pass. Default: as the target does."),
    option("--fallback-kernels/--no-fallback-kernels", default=True, help="Whether a fake op may run a real kernel."),
    option("--rtol", type=click.FloatRange(min=0), help="A relative tolerance in place of the measured rounding."),
    option("--atol", type=click.FloatRange(min=0), help="An absolute tolerance in place of the measured rounding."),
    option("--seed", type=click.IntRange(0, 2**62), default=0, metavar="N", help="Seeds the script and random inputs."),
    option("--jobs", type=COUNT, metavar="N", help="Tests at once. Default: by cores and memory."),
    option(
        "--timeout", type=POSITIVE, metavar="SECONDS", help="For each compiled call. Default: scaled from the first."
    ),
    option("--memory-limit", metavar="SIZE", callback=_bytes, help="Host memory for each test, as in 8G or 500M."),
    option("--repeat", type=COUNT, metavar="N", help="Try up to N times, for a rare failure."),
    option("--import", "imports", multiple=True, metavar="MODULE", help="Import this first, for its custom ops."),
)
on_a_target = combined(
    testing,
    option("--match", metavar="REGEX", callback=_regex, help="Count only a failure whose message matches."),
    flag("--nan", help="Look for the op that first makes a NaN or an infinity in eager."),
    option("--predicate", metavar="MODULE:FUNCTION", help="It fails where function(graph_module, args) is true."),
    option("--max-calls", type=COUNT, metavar="N", help="Stop the script after N compiled calls."),
    flag("--every-call", help="Compare every call of a long run, not a sample."),
    flag("--rerun", help="Run your code again also where it cannot be confined."),
    flag("--trust", help="Run or unpickle what cannot be read as data, and pasted scripts."),
    option("--graph", type=COUNT, metavar="N", help="Take only this printed graph."),
    option("--sym", "symbols", multiple=True, metavar="NAME=N", callback=_symbols, help="A symbol's value."),
    option(
        "--default-sym",
        "default_symbol",
        type=click.IntRange(min=0),
        metavar="N",
        help="The value of symbols that have none.",
    ),
    option("--input", "inputs", multiple=True, metavar="NAME=f32[4,8]", callback=_inputs, help="An input's shape."),
    reporting,
)
against = option("--against", metavar="PYTHON|cpu|cuda", help="Compare with another Python's or device's results too.")
failing_on = option("--fail-on", multiple=True, type=COST_KIND, help="A cost of this kind is a failure. Repeatable.")
listing = flag("--list", "only_list", help="List the printed graphs in TARGET, and stop.")
target = combined(click.argument("target", required=False), listing, on_a_target)
writing = combined(
    option("-o", "--output", type=PATH, metavar="DIR", help="Default: a new reprokit_out folder."),
    flag("--force", help="Replace an earlier run's files in DIR."),
)


# Exit status


def _exit_after(
    work: Callable[[Progress], Any], status_of: Callable[[Any], int], as_json: bool, **blank: Any
) -> NoReturn:
    from reprokit.commands.running import run_and_print

    report = run_and_print(work, as_json, **blank)
    sys.exit(INTERRUPTED if report.interrupted else CANNOT_TEST if report.error else status_of(report))


def _check_status(result: Any) -> int:
    return EXIT_CODES[result.status]


def _checked_options(given: dict[str, Any]) -> Options:
    from reprokit.commands.api import options_from

    try:
        return options_from(given)
    except ValueError as error:
        raise click.UsageError(str(error)) from None


def _list_graphs(target: str, trust: bool, as_json: bool) -> NoReturn:
    from reprokit.commands.running import list_graphs

    _exit_after(lambda _: list_graphs(target, trust), lambda _: 0, as_json)


def _write_repro(
    own: dict[str, Any],
    status_of: Callable[[Any], int],
    target: str,
    arguments: tuple[str, ...],
    only_list: bool,
    as_json: bool,
    **options: Any,
) -> NoReturn:
    _checked_options(options)
    if only_list:
        _list_graphs(target, options["trust"], as_json)
    _exit_after(
        lambda progress: reprokit.minify(target, arguments, progress=progress, **own, **options), status_of, as_json
    )


# Commands


def _taken(given: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: given.pop(name) for name in names}


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(reprokit.__version__, prog_name="reprokit")
def main() -> None:
    """Turn a torch.compile failure into a few-line repro, and name the stage to blame.

    TARGET is a script that calls torch.compile, -m package.module, a pytest node id, a model file, file.py:factory, or
    a repro: these are run once, as is a COMMAND after --. Or it is what PyTorch printed or generated (a graph, a log, a
    .pt2 file): that is only read. - is stdin. Or it is a folder that `record` wrote.
    """


@main.command(cls=WithScriptArguments)
@click.argument("specs", nargs=-1, metavar="[TARGET]...")
@listing
@on_a_target
@against
@option("--expect", type=PATH, metavar="REPORT.json", help="Exit 125 if it fails in another way.")
@flag("--explain", help="Say whether it is a bug or rounding, and at which op it starts.")
@option("--dump-graphs", type=PATH, metavar="DIR", help="Save each stage's graphs, kernels and logs.")
@option("--ignore", multiple=True, type=click.Choice(["strides"]), help="Warnings that never set the exit status.")
@option(
    "--fail-on",
    multiple=True,
    type=click.Choice([*COST_KIND.choices, "warning"]),
    help="A cost of this kind, or a warning, is a failure. Repeatable.",
)
@flag("--costs", help="Also measure time and memory, and test remedies.")
@option("--baseline", type=PATH, metavar="FILE", help="Known costs, which do not fail.")
@flag("--update-baseline", help="Write this run's costs into the baseline.")
@option("--junit", type=PATH, metavar="FILE", help="Write the results as JUnit XML.")
def check(
    specs: tuple[str, ...], arguments: tuple[str, ...], junit: Path | None, only_list: bool, as_json: bool, **given: Any
) -> None:
    """Say which stage diverges from eager, and how. A folder stands for the repros in it.

    Exits 1 if a target diverges or has a cost of --fail-on, else 125 if one cannot be tested, else 0.
    """
    from reprokit.commands.ci import check_targets

    own = _taken(given, "expect", "explain", "dump_graphs", "baseline")
    if (updates := given.pop("update_baseline")) and not own["baseline"]:
        raise click.UsageError("--update-baseline needs --baseline FILE")
    new_baseline = own.pop("baseline") if updates else None
    _checked_options(given)
    if len(specs) > 1 and (only_list or own["dump_graphs"]):
        raise click.UsageError("--list and --dump-graphs take one target. Arguments for a script go after --.")
    if only_list:
        _list_graphs(specs[0], given["trust"], as_json)

    def work(progress: Progress) -> Any:
        check_one = partial(reprokit.check, args=arguments, progress=progress, **own, **given)
        return check_targets(specs, check_one, junit, progress, new_baseline)

    _exit_after(work, _check_status, as_json)


@main.command(cls=WithScriptArguments)
@target
@writing
@against
@option(
    "--level",
    type=click.Choice(["torch", "aten", "kernel"]),
    default="torch",
    help="aten: go on in the ATen graph. kernel: also write kernel.py.",
)
@option("--time-limit", type=POSITIVE, metavar="SECONDS", help="Then verify the best repro so far, and stop.")
@flag("--resume", help="Go on with an unfinished run.")
@option("--for", "reduce_for", type=COST_KIND, help="Reduce the worst cost of this kind, and no divergence.")
@flag("--bisect", help="Also find the compiler pass at fault.")
@option("--workaround/--no-workaround", default=True, help="Whether to end with a tested workaround.")
def minify(**given: Any) -> None:
    """Write the smallest repro.py that fails the same way.

    Exits 0 with a verified repro, 3 if nothing diverges, and 125 if no repro can be made and verified.
    """

    own = _taken(given, "output", "force", "level", "time_limit", "resume", "bisect", "workaround")
    _write_repro(own, lambda report: 0 if report.verdict else NOTHING_TO_MINIFY, **given)


@main.command(cls=WithScriptArguments)
@target
@writing
def render(**given: Any) -> None:
    """Write a repro.py of the whole graph, without reducing it."""

    own = {**_taken(given, "output", "force"), "reduce": False}
    _write_repro(own, lambda report: 0, **given)


@main.command()
@click.argument("folder", type=PATH)
@click.argument("command", nargs=-1, required=True, metavar="-- COMMAND...")
@reporting
def record(folder: Path, command: tuple[str, ...], as_json: bool) -> None:
    """Run COMMAND and keep its compiled calls in FOLDER, which check and minify take later.

    Run it on each machine of a job. Exits as COMMAND does.
    """
    from reprokit.commands import api
    from reprokit.commands import record as recording
    from reprokit.commands.running import run_and_print
    from reprokit.read.target import COMMAND, read_target

    result = run_and_print(
        lambda progress: recording.record(api.current_pool(), read_target(COMMAND, command), folder, progress),
        as_json,
        recording.Recorded,
        lets_programs_decide=True,
    )
    sys.exit(INTERRUPTED if result.interrupted else CANNOT_TEST if result.status is None else result.status)


def _shard(context: click.Context, parameter: click.Parameter, value: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d+)/(\d+)", value)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise click.BadParameter("use I/N with I from 1 to N, as in 1/4")
    return int(found[1]), int(found[2])


def _dtypes(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name.removeprefix("torch.") for value in values for name in value.split(",")))


@main.command()
@click.argument("patterns", nargs=-1, metavar="[OP_PATTERN]...")
@option("--ops", metavar="MODULE:LIST", help="Your own (op, samples) pairs, in place of PyTorch's OpInfo database.")
@option("--dtype", "dtypes", multiple=True, metavar="NAME", callback=_dtypes, help="Repeatable. Default: float32.")
@option("--shard", default="1/1", metavar="I/N", callback=_shard, help="Take every Nth operator, from the Ith on.")
@option("--max-samples", type=COUNT, metavar="N", help="Of each operator, before its layouts are varied.")
@flag("--minify", help="Write a repro for each new finding.")
@option("-o", "--output", type=PATH, default=Path("reprokit_sweep"), metavar="DIR", help="Default: reprokit_sweep.")
@option("--baseline", type=PATH, metavar="FILE", help="Known failures, which do not count.")
@flag("--update-baseline", help="Write this sweep's findings into the baseline, and exit 0.")
@flag("--resume", help="Go on with an interrupted sweep.")
@testing
@reporting
def sweep(as_json: bool, **given: Any) -> None:
    """Run operators down the stages, with their samples in several layouts.

    OP_PATTERN is a name or a glob. Exits 0 without new findings, 1 with any, and 125 if nothing can be tested.
    """
    from reprokit.commands import api
    from reprokit.commands.sweep.result import SweepReport
    from reprokit.commands.sweep.run import SweepRequest, sweep

    request = SweepRequest(**_taken(given, *(field.name for field in fields(SweepRequest))))
    options = _checked_options(given)
    if request.update_baseline and not request.baseline:
        raise click.UsageError("--update-baseline needs --baseline FILE")
    _exit_after(
        lambda progress: sweep(api.current_pool(), options, request, progress),
        _check_status,
        as_json,
        blank=SweepReport,
    )


# Bisecting

_repro = combined(click.argument("repro"), on_a_target)
_find_fix = flag("--find-fix", help="The old end fails and the new one does not: find what fixed it.")


@main.group()
def bisect() -> None:
    """Find the commit, the torch version or the compiler pass that broke it.

    REPRO is any target of check. Exits 0 with a culprit, 1 if the ends do not differ, 3 if only a range is known, and
    125 if it cannot be tested.
    """


def _run(
    function: Callable[..., Any], kind: Any, repro: str, arguments: tuple[str, ...], as_json: bool, **given: Any
) -> NoReturn:
    from reprokit.commands.bisect.result import BisectReport
    from reprokit.read.target import read_target

    request = [kind(**{field.name: given.pop(field.name) for field in fields(kind)})] if kind else []
    options = _checked_options(given)
    _exit_after(
        lambda progress: function(read_target(repro, arguments, options.trust), options, *request, progress),
        lambda report: report.status,
        as_json,
        blank=BisectReport,
    )


@bisect.command(cls=WithScriptArguments)
@option("--good", metavar="REV", help="A commit without the failure.")
@option("--bad", metavar="REV", help="A commit with it. Default: HEAD.")
@option("--repo", type=PATH, default=Path(), metavar="DIR", help="Default: the repository of this folder.")
@option("--build", metavar="COMMAND", help="Run by the shell in each checkout. A commit for which it fails is skipped.")
@flag("--in-place", help="Check commits out in the repository itself, for incremental builds.")
@_find_fix
@failing_on
@option("--baseline", type=PATH, metavar="FILE", help="Known costs, which do not fail.")
@_repro
def git(**given: Any) -> None:
    """Find the first bad commit, in a temporary worktree."""
    from reprokit.commands.bisect.commits import GitRequest, bisect_commits

    if not (given["good"] or (given["find_fix"] and given["bad"])):
        raise click.UsageError("name a commit without the failure: --good REV")
    _run(bisect_commits, GitRequest, **given)


class _WithManyPythons(WithScriptArguments):
    """`--python a b c` stands for `--python a --python b --python c`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words: list[str] = []
        for word in args:
            is_python = os.path.isfile(word) and os.access(word, os.X_OK) and not word.endswith(".py")
            continues = words[-2:-1] == ["--python"] and (is_python or Path(word, "bin", "python").exists())
            words += ["--python", word] if continues and "--" not in words else [word]
        return super().parse_args(ctx, words)


@bisect.command(cls=_WithManyPythons)
@option("--good", metavar="VERSION", help="A torch release without the failure.")
@option("--bad", metavar="VERSION", help="One with it. Default: the newest.")
@option(
    "--python", "pythons", type=PATH, multiple=True, metavar="PATH...", help="Use these environments, and build none."
)
@option("--index-url", metavar="URL", help="For CPU or nightly wheels. Default: as pip or uv is set up.")
@option("--cache-dir", type=PATH, metavar="DIR", help="For the environments. Default: ~/.cache/reprokit/environments.")
@flag("--all", "test_all", help="Test every version between the ends.")
@_find_fix
@failing_on
@_repro
def versions(**given: Any) -> None:
    """Find the first bad torch release."""
    from reprokit.commands.bisect.versions import VersionsRequest, bisect_versions

    if not (given["pythons"] or given["good"] or (given["find_fix"] and given["bad"])):
        raise click.UsageError("name a release without the failure, --good VERSION, or environments with --python")
    _run(bisect_versions, VersionsRequest, **given)


@bisect.command(cls=WithScriptArguments)
@_repro
def passes(**given: Any) -> None:
    """Find the pass, pattern, decomposition or lowering at fault, and a workaround."""
    from reprokit.commands.bisect.passes import bisect_passes

    _run(bisect_passes, None, **given)
