"""Which files are the user's, and which belong to tools. A program's processes import this as they start."""

from __future__ import annotations

import os
import re

INBOX = "REPROKIT_INBOX"  # the variable that names the folder through which a program reports
WRITABLE = "REPROKIT_WRITABLE"  # lists the folders in which a confined run of it can write
OUTPUT_FILES = ("repro.py", "inputs.pt", "report.json", "issue.md", "test_repro.py", "unverified_repro.py")
WRITING = os.O_WRONLY | os.O_RDWR
# Audit events that change files, with the positions of the paths that they change.
CHANGING_EVENTS = {
    **dict.fromkeys(("os.remove", "os.rmdir", "os.truncate", "os.mkdir", "shutil.rmtree"), (0,)),
    **{"os.rename": (0, 1), "os.link": (1,), "os.symlink": (1,)},
}

_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR")
_OF_TOOLS = re.compile(
    r"^/(dev|proc|sys)/|/(torchinductor_[^/]*|__pycache__|\.pytest_cache|\.triton|\.nv|torch_extensions|pymp-[^/]*)(/|$)"
)


def belongs_to_a_tool(path: str) -> bool:
    """Tell whether an absolute path is in a cache of Python's, pytest's or the compiler's, or is a device."""
    caches = (os.environ.get(name) for name in _CACHE_VARIABLES)
    return bool(_OF_TOOLS.search(path)) or any(cache and is_inside(path, os.path.abspath(cache)) for cache in caches)


def is_inside(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


def near(path: str) -> str:
    """Return the path from the current folder, if it is inside that."""
    relative = os.path.relpath(path)
    return path if relative.startswith("..") else relative
