"""Stand in for torch.export and AOTInductor inside a running script."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from reprokit.core.outcome import AOTI, EXPORT
from reprokit.worker import compat
from reprokit.worker.snapshot import copy_unless_differentiable

StandIn = Callable[[str, Any, Callable[..., Any], dict[str, Any]], Any]


@contextlib.contextmanager
def intercepted(stand_in: StandIn) -> Iterator[None]:
    """Each use is announced as a call of the model with its example inputs, and then goes on as it really does."""
    inductor, export = compat.inductor.aoti_owner(), torch.export.export
    package = inductor.aoti_compile_and_package
    origins: list[tuple[Any, Any, dict[str, Any]]] = []  # programs, with their models and settings

    def announce(stage: str, model: Any, examples: Any, run: Callable[..., Any], how: dict[str, Any]) -> None:
        if call := stand_in(stage, model, run, how):
            # Exporting leaves its examples as they are, even for a model that changes its inputs.
            args, kwargs = compat.tree_map_only(torch.Tensor, copy_unless_differentiable, examples)
            call(*args, **(kwargs or {}))

    @functools.wraps(export)
    def exported(mod: Any, args: Any, kwargs: Any = None, **options: Any) -> Any:
        def run(*inputs: Any, **named: Any) -> Any:
            return export(mod, inputs, named, **options).module()(*inputs, **named)

        how = {"strict": options.get("strict"), "dynamic": True if options.get("dynamic_shapes") else None}
        if isinstance(mod, torch.nn.Module):
            announce(EXPORT, mod, (args, kwargs), run, how)
        origins.append((export(mod, args, kwargs, **options), mod, how))
        return origins[-1][0]

    @functools.wraps(package)
    def packaged(program: Any, *args: Any, **options: Any) -> Any:
        def run(*inputs: Any, **named: Any) -> Any:
            return inductor.aoti_load_package(package(program, *args, **options))(*inputs, **named)

        if getattr(program, "example_inputs", None):
            model, how = next((entry[1:] for entry in origins if entry[0] is program), None) or (program.module(), {})
            with torch.no_grad():
                announce(AOTI, model, program.example_inputs, run, {**how, "options": options.get("inductor_configs")})
        return package(program, *args, **options)

    with (
        mock.patch.object(torch.export, "export", exported),
        mock.patch.object(inductor, "aoti_compile_and_package", packaged),
    ):
        yield
