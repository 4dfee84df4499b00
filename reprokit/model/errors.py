"""Failures of the run itself, as opposed to divergences of the user's program."""

import errno
import os

FULL_DISK = "the disk is full. Free some space, or point -o, TMPDIR and TORCHINDUCTOR_CACHE_DIR at another disk."


def is_full_disk(message: str) -> bool:
    return any(os.strerror(number) in message for number in (errno.ENOSPC, errno.EDQUOT))


class CannotTest(Exception):
    """No verdict can be given. The message names the cause and the remedy."""

    def __init__(self, message: str = "", report: object = None) -> None:
        super().__init__(message)
        self.report = report  # of what was found up to then


class Unsupported(CannotTest):
    """The program holds something that cannot be written into a repro."""


class NeedsRanks(Unsupported):
    """Without the other ranks, not even the call's source can be tested."""


class Mishandled(Unsupported):
    """reprokit's own code has failed on a case. That spoils a candidate of a reduction, and is never healthy."""


class Unreadable(CannotTest):
    """A generated file cannot be taken as data. Running it might work, which only the user may decide."""


class OutOfMemory(CannotTest):
    """Perhaps only because other queries ran at the same time."""


class Cancelled(Exception):
    """The answer to a query is no longer wanted."""
