"""See each call that some code makes, through Python's profile hook."""

import contextlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def profiled_by(hook: Callable[[types.FrameType, str, Any], object]) -> Iterator[None]:
    before = sys.getprofile()
    sys.setprofile(hook)
    try:
        yield
    finally:
        sys.setprofile(before)
