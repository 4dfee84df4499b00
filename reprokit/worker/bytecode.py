"""Keep Python from writing __pycache__ in the user's folders."""

from __future__ import annotations

import sysconfig
from importlib.machinery import SourceFileLoader
from typing import Any


def cache_bytecode_of_packages_only() -> None:
    write = SourceFileLoader.set_data

    def write_if_installed(loader: SourceFileLoader, path: str, *args: Any, **kwargs: Any) -> None:
        if "-packages" in path or path.startswith(sysconfig.get_path("stdlib")):
            write(loader, path, *args, **kwargs)

    SourceFileLoader.set_data = write_if_installed  # type: ignore[method-assign,assignment]
