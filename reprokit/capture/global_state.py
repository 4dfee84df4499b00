"""The global state under which a call runs: modes, precision flags and compiler settings."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from reprokit import compat
from reprokit.capture.tooling import TOOLING
from reprokit.compat.flags import current_flags
from reprokit.compat.precision import Precision, current_precision, precision_flags, restore_precision
from reprokit.model.case import Statement
from reprokit.model.errors import Unsupported
from reprokit.protocol.jobs import DescribeDefaults
from reprokit.render.expressions import Expressions
from reprokit.worker.constants import to_data


class GlobalState:
    """Takes torch's flags and config, and gives the statements that recreate them in a new process.

    With `baseline`, the flags as they are now count as unchanged. Without, every flag has a statement, except that
    float32 precision has none while it is torch's default. Config entries always count against torch's defaults.
    """

    def __init__(self, baseline: bool = True) -> None:
        self._flags: dict[str, Any] = {}
        self._precision: Precision | None = None
        self._config: dict[str, Any] = {}
        self.look()
        self._unchanged = set(self._flag_statements()) if baseline else set()

    def look(self) -> None:
        """Take the state as it is now. Call it before a compilation, during which Dynamo changes settings too."""
        # This runs inside the user's program, which must go on whatever it has done to torch.
        self._flags = current_flags()
        with contextlib.suppress(Exception):
            self._precision = current_precision()
        with contextlib.suppress(Exception):
            self._config = compat.config.changed_config()

    def changes(self, spell: Callable[[Any], str], on_left_out: Callable[[str], None]) -> list[Statement]:
        """The statements for the state at the last look. Flags come first, as one of them writes a config entry."""
        texts = [text for text in self._flag_statements() if text not in self._unchanged]
        for name, value in self._config.items():
            try:
                if not TOOLING.search(name):
                    texts.append(f"{name} = {spell(value)}")
            except Unsupported as error:
                on_left_out(f"{name} cannot be copied ({error})")
        return [Statement(text, "config") for text in texts]

    def restore(self) -> None:
        """Put torch back as it was at the last look."""
        now = current_flags()
        for template, value in self._flags.items():
            if now.get(template) != value:
                exec(template.format(_literal(value)), {"torch": torch})
        if self._precision and self._precision != current_precision():
            restore_precision(self._precision)
        compat.config.restore_config(self._config)

    def _flag_statements(self) -> list[str]:
        """Spelled alike in every process, so that two processes' statements can be compared."""
        precision = precision_flags(self._precision) if self._precision else {}
        return [template.format(_literal(value)) for template, value in {**self._flags, **precision}.items()]


def _literal(value: Any) -> str:
    return Expressions().value(to_data(value))


@DescribeDefaults.handler
def describe_defaults(job: DescribeDefaults) -> frozenset[Statement]:
    return frozenset(GlobalState(baseline=False).changes(_literal, lambda text: None))
