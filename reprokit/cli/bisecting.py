"""The `bisect` commands."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

import click
from click import option

from reprokit.cli import parameters
from reprokit.cli.parameters import PATH, WithScriptArguments, flag

_repro = parameters.combined(click.argument("repro"), parameters.on_a_target)
_find_fix = flag("--find-fix", help="The old end fails and the new one does not: find what fixed it.")


@click.group()
def bisect() -> None:
    """Find the commit, the torch version or the compiler pass that broke it.

    REPRO is any target of check. Exits 0 with a culprit, 1 if the ends do not differ, 3 if only a range is known, and
    125 if it cannot be tested.
    """


def _run(
    function: Callable[..., Any], kind: Any, repro: str, arguments: tuple[str, ...], as_json: bool, **given: Any
) -> NoReturn:
    from reprokit.bisect.result import BisectReport
    from reprokit.cli.running import checked_options, execute
    from reprokit.load.target import read_target

    request = [kind(**{field.name: given.pop(field.name) for field in fields(kind)})] if kind else []
    options = checked_options(given)
    execute(
        lambda progress: function(read_target(repro, arguments, options.trust), options, *request, progress),
        lambda report: report.status,
        as_json,
        BisectReport,
    )


@bisect.command(cls=WithScriptArguments)
@option("--good", metavar="REV", help="A commit without the failure.")
@option("--bad", metavar="REV", help="A commit with it. Default: HEAD.")
@option("--repo", type=PATH, default=Path(), metavar="DIR", help="Default: the repository of this folder.")
@option("--build", metavar="COMMAND", help="Run by the shell in each checkout. A commit for which it fails is skipped.")
@flag("--in-place", help="Check commits out in the repository itself, for incremental builds.")
@_find_fix
@_repro
def git(**given: Any) -> None:
    """Find the first bad commit, in a temporary worktree."""
    from reprokit.bisect.commits import GitRequest, bisect_commits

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
@_repro
def versions(**given: Any) -> None:
    """Find the first bad torch release."""
    from reprokit.bisect.versions import VersionsRequest, bisect_versions

    if not (given["pythons"] or given["good"] or (given["find_fix"] and given["bad"])):
        raise click.UsageError("name a release without the failure, --good VERSION, or environments with --python")
    _run(bisect_versions, VersionsRequest, **given)


@bisect.command(cls=WithScriptArguments)
@_repro
def passes(**given: Any) -> None:
    """Find the pass, pattern, decomposition or lowering at fault, and a workaround."""
    from reprokit.bisect.compiler import bisect_passes

    _run(bisect_passes, None, **given)
