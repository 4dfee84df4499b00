"""The Python API. The command line is a layer on it."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
from collections.abc import Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from reprokit.commands import check as checking
from reprokit.commands import minify as run
from reprokit.minify.minification import Request
from reprokit.model.errors import CannotTest
from reprokit.model.options import OWN_PREDICATE, Options
from reprokit.pool.pool import Pool
from reprokit.protocol.redaction import redact
from reprokit.protocol.versions import require_torch
from reprokit.read.target import Target, read_target
from reprokit.report.progress import Progress
from reprokit.report.report import Report

PathLike = str | os.PathLike[str]

_pools: dict[int, Pool] = {}
_one_at_a_time = threading.RLock()


def check(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    explain: bool = False,
    dump_graphs: PathLike | None = None,
    expect: PathLike | None = None,
    baseline: PathLike | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Report:
    """Run `model(*args, **kwargs)` down the stages. `report.verdict` is None if none diverges from eager.

    `model` is a module, a function or a GraphModule, or a path as on the command line; with the path
    "--", `args` is a command. `options` are the command
    line's, and `mode`, `options` and `fullgraph` of torch.compile. Raises CannotTest where no verdict can be given.
    """
    target, chosen = _prepared(model, args, kwargs, options)
    extras = checking.Extras(
        expect=_path(expect), explain=explain, dump_graphs=_path(dump_graphs), baseline=_path(baseline)
    )
    with workers() as pool:
        return _unless_failed(checking.check(pool, target, chosen, progress or Progress(), extras))


def minify(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    output: PathLike | None = None,
    force: bool = False,
    reduce: bool = True,
    level: str = "torch",
    time_limit: float | None = None,
    resume: bool = False,
    bisect: bool = False,
    workaround: bool = True,
    progress: Progress | None = None,
    **options: Any,
) -> Report:
    """Write the smallest repro that fails the same way. `report.repro` is its path, or None if nothing diverges.

    With `predicate=f`, failing means that `f(graph_module, args)` is true. The rest is as for `check`.
    """
    target, chosen = _prepared(model, args, kwargs, options)
    if resume and target.live:
        raise CannotTest("a run on a live model cannot be resumed. Pass the path of the repro that it has left.")
    request = Request(
        _path(output),
        reduce=reduce,
        level=level,
        time_limit=time_limit,
        resume=resume,
        force=force,
        bisect=bisect,
        workaround=workaround and reduce,
    )
    with workers() as pool:
        return _unless_failed(run.minify(pool, target, chosen, request, progress or Progress()))


def assert_consistent(model: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None, **options: Any) -> Report:
    """`check`, raising AssertionError with the report if a stage diverges."""
    __tracebackhide__ = True
    report = check(model, args, kwargs, **options)
    if report.status == "diverges":
        raise AssertionError(redact(f"{report.verdict or report.failing_costs[0].message}") + f"\n\n{report}")
    if not report.compared:
        raise CannotTest("there is no CUDA device, so nothing real was compared.", report)
    return report


@contextlib.contextmanager
def workers() -> Iterator[Pool]:
    """One pool serves all calls of a process, since its start takes longer than most checks."""
    with _one_at_a_time:
        pool = current_pool()
        try:
            yield pool
        except KeyboardInterrupt:
            pool.interrupted = True
            raise
        except CannotTest as error:
            error.args = (redact(str(error)),)
            raise
        finally:
            if pool.interrupted:
                close_workers()


def current_pool() -> Pool:
    if os.getpid() not in _pools:
        _pools[os.getpid()] = Pool()
    return _pools[os.getpid()]


@atexit.register
def close_workers() -> None:
    if pool := _pools.pop(os.getpid(), None):
        pool.close()


def _unless_failed(report: Report) -> Report:
    if report.interrupted:
        close_workers()
        raise Interrupted(report)
    if report.error:
        raise CannotTest(report.error, report)
    return report


class Interrupted(KeyboardInterrupt):
    """Its argument is the report of the best repro so far."""


def _path(given: PathLike | None) -> Path | None:
    return None if given is None else Path(given)


def _prepared(model: Any, args: Any, kwargs: Mapping[str, Any] | None, given: dict[str, Any]) -> tuple[Target, Options]:
    given = dict(given)
    if isinstance(model, str | os.PathLike):
        options = options_from(given)
        arguments = (args,) if isinstance(args, str | os.PathLike) else args
        return read_target(os.fspath(model), tuple(map(str, arguments)), options.trust), options
    require_torch()
    from reprokit.capture.script.live import LiveCall

    if not callable(model):
        raise TypeError(f"model is a {type(model).__name__}. Pass a module, a function, a GraphModule or a path.")
    how = {name: given.pop(name) for name in ("backend", "mode", "options", "fullgraph") if given.get(name) is not None}
    if isinstance(how.get("backend"), str) and ":" in how["backend"]:
        given["backend"] = how.pop("backend")
    predicate = given.get("predicate") if callable(given.get("predicate")) else None
    options = options_from({**given, "predicate": OWN_PREDICATE} if predicate else given)
    live = LiveCall(
        model, tuple(args) if isinstance(args, tuple | list) else (args,), dict(kwargs or {}), how, predicate
    )
    name = getattr(model, "__name__", type(model).__name__)
    return Target(Path.cwd() / "<live>", name, None, (), Path.cwd(), "live", live=live), options


def options_from(given: dict[str, Any]) -> Options:
    given = {name: value for name, value in given.items() if value is not None}
    if unknown := given.keys() - {field.name for field in fields(Options)}:
        raise TypeError(f"unexpected option {sorted(unknown)[0]!r}")
    for name in ("backend", "predicate"):
        if not isinstance(given.get(name, ""), str):
            raise TypeError(f"with a path, give {name} as 'module:function'")
    for name in {"stages", "imports", "inputs", "ignore", "fail_on"} & given.keys():
        given[name] = (given[name],) if isinstance(given[name], str) else tuple(given[name])
    if "symbols" in given:
        given["symbols"] = tuple(dict(given["symbols"]).items())
    for name in {"device", "against"} & given.keys():
        given[name] = str(given[name])
    return Options(**given)
