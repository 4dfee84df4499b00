"""Patches of torch's internals, which another release may not have."""

from __future__ import annotations

import contextlib
import logging
import pkgutil
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from reprokit.model.errors import CannotTest

Wrap = Callable[[Any], Any]  # makes the replacement from the original

_log = logging.getLogger(__name__)


def find(path: str) -> Any:
    """Return the object at a dotted path, or None if this torch has none."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return None


def replacement(path: str, wrap: Wrap, *, needed_to: str | None = None) -> contextlib.AbstractContextManager[Any]:
    """Make a patch. If its place is gone, do without it, or raise CannotTest if it is `needed_to` do something."""
    if (original := find(path)) is not None:
        owner, _, name = path.rpartition(".")
        return mock.patch.object(find(owner), name, wrap(original))
    if needed_to:
        raise CannotTest(f"torch {torch.__version__} has no {path}, so reprokit cannot {needed_to}. Upgrade reprokit.")
    _log.info("torch %s has no %s, so reprokit works without its patch", torch.__version__, path)
    return contextlib.nullcontext()


def replace_for_good(path: str, wrap: Wrap, *, needed_to: str | None = None) -> None:
    replacement(path, wrap, needed_to=needed_to).__enter__()
