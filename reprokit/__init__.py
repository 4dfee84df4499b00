"""Turn a torch.compile failure into a few-line repro and name the stage to blame."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reprokit.api import assert_consistent, check, minify
    from reprokit.errors import CannotTest
    from reprokit.outcome import Divergence, Outcome
    from reprokit.progress import Progress
    from reprokit.report import Reduction, Report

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
_MODULES = ("errors", "outcome", "progress", "report", "api")


def __getattr__(name: str) -> Any:
    """Late, so that the command line starts at once."""
    if name not in __all__:
        raise AttributeError(f"module 'reprokit' has no attribute {name!r}")
    modules = (importlib.import_module(f"reprokit.{module}") for module in _MODULES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))
