"""Start observing this process. Python imports this file because its folder is first on PYTHONPATH.

Any Python that the user's command starts comes here, of whatever version, and must go on as it would have.
"""

import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != here]
    if sys.version_info >= (3, 10):  # noqa: UP036
        sys.path.insert(0, os.path.abspath(os.path.join(here, *[os.pardir] * 4)))
        try:
            from reprokit.capture.script import entry as observing
        finally:
            del sys.path[0]
        observing.start()


def _run_the_one_that_this_hides() -> None:
    own = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # type: ignore[import-not-found]  # noqa: F401
    except ImportError as error:
        sys.modules["sitecustomize"] = own
        if error.name != "sitecustomize":
            raise


_start()
_run_the_one_that_this_hides()
