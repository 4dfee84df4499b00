"""Torch releases, and cached virtual environments that hold one each."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import shutil
import sys
from functools import cached_property
from pathlib import Path

from reprokit.commands.bisect.external import run_command
from reprokit.core.errors import CannotTest
from reprokit.core.store import key_of

_PIP_TO_UV = {"index-url": "UV_INDEX_URL", "extra-index-url": "UV_EXTRA_INDEX_URL", "find-links": "UV_FIND_LINKS"}
_UV_SETTINGS = ("UV_INDEX", "UV_DEFAULT_INDEX", "UV_CONFIG_FILE", *_PIP_TO_UV.values())
_COMPLETE = ".complete"


def version_key(version: str) -> tuple[int, ...]:
    found = re.match(r"v?(\d+(?:\.\d+)*)(?:\.?(dev|a|b|rc)(\d+))?", version)
    if not found:
        raise CannotTest(f"{version} is not a version. Give one like 2.9.1.")
    release = [*map(int, found[1].split(".")), 0, 0][:3]
    return (*release, ("dev", "a", "b", "rc", None).index(found[2]), int(found[3] or 0))


def is_prerelease(version: str) -> bool:
    return version_key(version)[3] < 4


def foreign_environment() -> dict[str, str]:
    """Return the environment variables for running a Python other than ours."""
    return {name: value for name, value in os.environ.items() if name not in ("PYTHONHOME", "VIRTUAL_ENV")}


def torch_version_of(python: Path) -> str:
    run = run_command(
        [str(python), "-c", "import torch; print('torch', torch.__version__)"], Path("/"), foreign_environment()
    )
    found = re.search(r"(?m)^torch (\S+)$", run.output)
    if run.status or not found:
        raise CannotTest(f"{python} cannot import torch: {run.last_line}")
    return found[1]


class Environments:
    def __init__(self, folder: Path | None, index_url: str | None) -> None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self.folder, self.index_url = (folder or cache / "reprokit" / "environments").absolute(), index_url
        self.uv = shutil.which("uv")

    def _run(self, *command: str, environment: dict[str, str] | None = None) -> str:
        run = run_command(command, Path.cwd(), {**foreign_environment(), **(environment or {})})
        if run.status != 0:
            errors = [line for line in run.output.splitlines() if "error" in line.lower()]
            raise CannotTest((errors or [run.last_line])[0].strip())
        return run.output

    @cached_property
    def _pip(self) -> list[str]:
        """Return a command that runs pip, from a new venv if need be: an environment that uv made has no pip."""
        with contextlib.suppress(CannotTest):
            self._run(sys.executable, "-m", "pip", "--version")
            return [sys.executable, "-m", "pip"]
        self._run(sys.executable, "-m", "venv", str(self.folder / "pip"))
        return [str(self.folder / "pip/bin/python"), "-m", "pip"]

    @cached_property
    def _settings(self) -> dict[str, str]:
        """Return the user's index settings as variables for both pip and uv, whichever they were made for."""
        settings = {}
        for key, value in re.findall(r"(?m)^[\w:]+\.([\w-]+)='(.*)'$", self._run(*self._pip, "config", "list")):
            if key in _PIP_TO_UV and not any(name in os.environ for name in _UV_SETTINGS):
                settings[_PIP_TO_UV[key]] = ("," if key == "find-links" else " ").join(
                    value.replace("\\n", " ").split()
                )
        if url := self.index_url or os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL"):
            settings |= {"PIP_INDEX_URL": url, "UV_INDEX_URL": url, "UV_DEFAULT_INDEX": url}
        # As pip does: the best version from any index.
        return {"UV_INDEX_STRATEGY": os.environ.get("UV_INDEX_STRATEGY", "unsafe-best-match"), **settings}

    def releases(self, prereleases: bool) -> list[str]:
        """Return the torch releases for this Python and platform, oldest first."""
        try:
            listed = self._run(
                *self._pip,
                "index",
                "versions",
                "torch",
                *(["--pre"] if prereleases else []),
                environment=self._settings,
            )
        except CannotTest as error:
            raise CannotTest(f"the index lists no torch ({error}). Check --index-url, or use --python.") from None
        names = "".join(re.findall(r"Available versions: (.*)", listed)).split(", ")
        return sorted({name.partition("+")[0].strip() for name in names if name}, key=version_key)

    def download_size(self, versions: list[str], count: int) -> str:
        missing = min(count, sum(not (self._place(version) / _COMPLETE).exists() for version in versions))
        is_cpu = sys.platform != "linux" or "cpu" in self._settings.get(
            "PIP_INDEX_URL", self._settings.get("UV_INDEX_URL", "")
        )
        each = 0.2 if is_cpu else 3.0
        hint = "" if is_cpu else " CPU wheels, by --index-url, are about 0.2 GB each."
        return f"this may download {missing} release(s), about {missing * each:.1f} GB, into {self.folder}.{hint}"

    def _place(self, version: str) -> Path:
        origin = key_of(repr((sorted(self._settings.items()), sys.base_prefix)).encode())[:8]
        return self.folder / f"torch-{version}-py{sys.version_info[0]}.{sys.version_info[1]}-{origin}"

    def python_with(self, version: str) -> Path:
        place = self._place(version)
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / f".{place.name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                if not (place / _COMPLETE).exists():
                    self._install(version, place)
                    (place / _COMPLETE).touch()
            finally:
                if not (place / _COMPLETE).exists():
                    shutil.rmtree(place, ignore_errors=True)
        return place / "bin" / "python"

    def _install(self, version: str, place: Path) -> None:
        shutil.rmtree(place, ignore_errors=True)
        python = str(place / "bin" / "python")
        if self.uv:
            self._run(self.uv, "venv", "--quiet", "--python", sys.executable, str(place))
            install = [self.uv, "pip", "install", "--python", python]
            if is_prerelease(version):
                install.append("--prerelease=allow")
        else:
            self._run(sys.executable, "-m", "venv", "--without-pip", str(place))
            install = [*self._pip, "--python", python, "install", "--no-compile", "--only-binary=torch"]
        try:
            self._run(*install, f"torch=={version}", environment=self._settings)
        except CannotTest as error:
            raise CannotTest(f"it does not install: {error}") from None
        with contextlib.suppress(CannotTest):  # Inductor uses them without asking for them; not every index has them
            self._run(
                *install,
                "setuptools",
                "numpy<2" if version_key(version) < (2, 3) else "numpy",
                environment=self._settings,
            )
