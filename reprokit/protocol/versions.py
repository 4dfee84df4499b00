"""The torch releases that reprokit works with."""

from __future__ import annotations

import re

from reprokit.model.errors import CannotTest

OLDEST_TORCH = (2, 11)


def require_torch() -> None:
    """Raise CannotTest if torch is missing or too old.

    Call it before importing private APIs, which an older release may not have.
    """
    try:
        import torch
    except Exception as error:
        raise CannotTest(f"torch cannot be imported ({error}). Install it for this Python.") from None
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        raise CannotTest(f"torch {torch.__version__} is too old: reprokit needs {oldest} or newer.")
