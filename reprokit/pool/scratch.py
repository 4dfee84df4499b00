"""The folders in which confined processes may write: a temporary one, and the compilers' caches."""

from __future__ import annotations

import contextlib
import getpass
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from reprokit.model.paths import is_inside

# It waits for the end of its input, and tries again since a worker that is being killed may still add a file.
_JANITOR = 'trap "" HUP INT QUIT TERM USR1 USR2 ALRM XCPU; read -r _; for _ in 1 2 3; do sleep 1; rm -rf "$0"; done'


class Scratch:
    """A temporary folder that is removed however this process ends."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="reprokit-"))
        self._janitor = subprocess.Popen(
            ["/bin/sh", "-c", _JANITOR, self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={"PATH": os.defpath},
            start_new_session=True,
        )
        # Inductor keeps its precompiled headers under TMPDIR, wherever the rest of its cache is.
        self._usual_cache = Path(tempfile.gettempdir(), f"torchinductor_{_user()}")
        (self.folder / self._usual_cache.name).symlink_to(self._usual_cache)

    def variables(self, environment: Mapping[str, str]) -> dict[str, str]:
        """Return what sends a process's temporary files here, and leaves Inductor its usual cache."""
        cache = os.path.abspath(environment.get("TORCHINDUCTOR_CACHE_DIR") or self._usual_cache)
        if is_inside(os.getcwd(), cache):  # which would open the user's own folder to writes
            cache = str(self.folder / "inductor")
        return {"TMPDIR": str(self.folder), "TORCHINDUCTOR_CACHE_DIR": cache}

    def writable(self, environment: Mapping[str, str]) -> tuple[str, ...]:
        """Return the folders for a process with these variables, and make them, which it could not."""
        home, get = os.path.expanduser("~"), environment.get
        caches = [
            str(self._usual_cache),
            self.variables(environment)["TORCHINDUCTOR_CACHE_DIR"],
            get("TRITON_CACHE_DIR") or f"{get('TRITON_HOME', home)}/.triton",
            get("TORCH_EXTENSIONS_DIR") or f"{get('XDG_CACHE_HOME', f'{home}/.cache')}/torch_extensions",
        ]
        caches = [cache for cache in map(os.path.abspath, caches) if not is_inside(os.getcwd(), cache)]
        for cache in caches:
            with contextlib.suppress(OSError):
                os.makedirs(cache, exist_ok=True)
        of_cuda = [get("CUDA_CACHE_PATH", f"{home}/.nv"), get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps")]
        return (str(self.folder), *caches, *of_cuda)

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        if not self.folder.exists():
            self._janitor.kill()
        assert self._janitor.stdin
        self._janitor.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a fork of this process holds its input open
            self._janitor.wait(5)


def _user() -> str:
    """Spell the user as Inductor does."""
    try:
        return re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    except (KeyError, OSError):
        return f"uid_{os.getuid()}"
