"""Turn a torch.compile failure into a few-line repro and name the stage to blame."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reprokit.commands.api import assert_consistent, check, minify
    from reprokit.model.errors import CannotTest
    from reprokit.model.outcome import Divergence, Outcome
    from reprokit.report.progress import Progress
    from reprokit.report.report import Reduction, Report

__version__ = "0.1.0"
__all__ = [
    "CannotTest",
    "Divergence",
    "Outcome",
    "Progress",
    "Reduction",
    "Report",
    "assert_consistent",
    "check",
    "minify",
]
_MODULES = ("model.errors", "model.outcome", "report.progress", "report.report", "commands.api")

# `reprokit.minify` is the function. Python binds a subpackage's name only at its first import, so that comes now.
importlib.import_module("reprokit.minify")
del globals()["minify"]


def __getattr__(name: str) -> Any:
    """Late, so that the command line starts at once."""
    if name not in __all__:
        raise AttributeError(f"module 'reprokit' has no attribute {name!r}")
    modules = (importlib.import_module(f"reprokit.{module}") for module in _MODULES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))
