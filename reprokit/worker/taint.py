"""What a case leaves behind in its worker."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch

from reprokit import compat


@cache
def modes_at_rest() -> tuple[Any, ...]:
    """Return the modes as they were at the first call, which follows the worker's set-up."""
    return compat.modes.mode_state()


def is_tainted() -> bool:
    """Tell whether a mode was left on, or CUDA no longer works."""
    try:
        if torch.cuda.is_initialized():
            if torch.cuda.is_current_stream_capturing():
                return True
            # A capture that failed leaves the generator unable to draw, though other kernels run.
            torch.rand(1, device="cuda").item()
        return compat.modes.mode_state() != modes_at_rest()
    except RuntimeError:
        return True
