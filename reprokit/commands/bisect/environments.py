"""Torch releases, and cached virtual environments that hold one each."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import shutil
import sys
from collections.abc import Sequence
from functools import cached_property
from importlib.machinery import PathFinder
from pathlib import Path

from reprokit.commands.bisect.external import run_command
from reprokit.commands.bisect.sources import Sources, without_installer_settings
from reprokit.model.errors import CannotTest
from reprokit.protocol.store import key_of
from reprokit.render.text import one_line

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


def find_uv() -> str | None:
    return shutil.which("uv")


class Environments:
    def __init__(self, folder: Path | None, index_url: str | None) -> None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self.folder, self.index_url = (folder or cache / "reprokit" / "environments").absolute(), index_url
        self.uv = find_uv()

    @cached_property
    def _pip(self) -> list[str]:
        """Return a command that runs pip, from a new venv if need be: an environment that uv made has no pip."""
        # Asked for pip, setuptools' finder turns itself off, and Inductor can then build no C++ in this process.
        if PathFinder.find_spec("pip"):
            return [sys.executable, "-m", "pip"]
        _run([sys.executable, "-m", "venv", str(self.folder / "pip")], without_installer_settings(os.environ))
        return [str(self.folder / "pip/bin/python"), "-m", "pip"]

    @cached_property
    def _sources(self) -> Sources:
        loud = {**foreign_environment(), "PIP_QUIET": "0"}
        return Sources.of_the_user(_run([*self._pip, "config", "list"], loud), os.environ, self.index_url)

    def _install_with(self, *command: str) -> str:
        return _run(command, without_installer_settings(foreign_environment()) | self._sources.variables())

    def releases(self, prereleases: bool) -> list[str]:
        """Return the torch releases for this Python and platform, oldest first."""
        try:
            listed = self._install_with(*self._pip, "index", "versions", "torch", *["--pre"] * prereleases)
        except CannotTest as error:
            raise CannotTest(f"the index lists no torch ({error}). Check --index-url, or use --python.") from None
        names = "".join(re.findall(r"Available versions: (.*)", listed)).split(", ")
        return sorted({name.partition("+")[0].strip() for name in names if name}, key=version_key)

    def download_size(self, versions: list[str], count: int) -> str:
        missing = min(count, sum(not (self._place(version) / _COMPLETE).exists() for version in versions))
        is_cpu = sys.platform != "linux" or any("cpu" in url for url in self._sources.urls)
        each = 0.2 if is_cpu else 3.0
        hint = "" if is_cpu else " CPU wheels, by --index-url, are about 0.2 GB each."
        return f"this may download {missing} release(s), about {missing * each:.1f} GB, into {self.folder}.{hint}"

    def _place(self, version: str) -> Path:
        origin = key_of(repr((self._sources.indexes, self._sources.links, sys.base_prefix)).encode())[:8]
        return self.folder / f"torch-{version}-py{sys.version_info[0]}.{sys.version_info[1]}-{origin}"

    def python_with(self, version: str) -> Path:
        place = self._place(version)
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / f".{place.name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                if not (place / _COMPLETE).exists():
                    self._install(version, place)
                    self._verify(version, place)
                    (place / _COMPLETE).touch()
                else:
                    self._verify(version, place)
            finally:
                if not (place / _COMPLETE).exists():
                    shutil.rmtree(place, ignore_errors=True)
        return place / "bin" / "python"

    def _verify(self, version: str, place: Path) -> None:
        """An installer's config may override the version, and PYTHONPATH may hide what was installed."""
        if version_key(found := torch_version_of(place / "bin" / "python")) != version_key(version):
            raise CannotTest(
                f"its environment {place} imports torch {found}. Check PYTHONPATH and the overrides in uv's config."
            )

    def _install(self, version: str, place: Path) -> None:
        shutil.rmtree(place, ignore_errors=True)
        python = str(place / "bin" / "python")
        if self.uv:
            self._install_with(self.uv, "venv", "--quiet", "--no-project", "--python", sys.executable, str(place))
            install = [self.uv, "pip", "install", "--python", python, "--only-binary=torch"]
            install += ["--prerelease=allow"] * is_prerelease(version) + ["--no-index"] * (not self._sources.indexes)
        else:
            self._install_with(sys.executable, "-m", "venv", "--without-pip", str(place))
            install = [*self._pip, "--python", python, "install", "--no-compile", "--only-binary=torch"]
        try:
            self._install_with(*install, f"torch=={version}")
        except CannotTest as error:
            raise CannotTest(f"it does not install: {error}") from None
        with contextlib.suppress(CannotTest):  # Inductor uses them without asking for them; not every index has them
            self._install_with(*install, "setuptools", "numpy<2" if version_key(version) < (2, 3) else "numpy")


def _run(command: Sequence[str], environment: dict[str, str]) -> str:
    run = run_command(command, Path.cwd(), environment)
    if run.status != 0:
        # uv marks its errors with a cross, and gives the cause in the lines below.
        start = re.search(r"(?im)^.*(error|\u00d7)", run.output)
        raise CannotTest(one_line(run.output[start.start() :] if start else run.last_line))
    return run.output
