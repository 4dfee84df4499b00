"""Whose code a file or a module holds: Python's, torch's or reprokit's, a package's, or the user's."""

import sys
import sysconfig
from functools import cache

# The top-level modules that every process which runs a case has.
BASIC_MODULES = frozenset({*sys.stdlib_module_names, "torch", "reprokit"} - {"__main__"})


@cache
def is_pythons(file: str) -> bool:
    return file.startswith((sysconfig.get_path("stdlib"), "<frozen")) and "-packages" not in file


def is_installed(file: str) -> bool:
    """Tell whether a file belongs to Python or to a package, and so not to the user."""
    return "-packages" in file or is_pythons(file)


def is_basic(module: str, *others: str) -> bool:
    """Tell whether a module is Python's, torch's or reprokit's, or in one of these other packages."""
    return (top := module.partition(".")[0]) in BASIC_MODULES or top in others
