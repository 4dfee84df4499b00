"""What workers run in: environment variables, cores and memory."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import mmap
import os
import re
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from reprokit.model.paths import INBOX
from reprokit.model.variables import CHANGES_RESULTS
from reprokit.protocol import cgroups

PACKAGE_FOLDER = str(Path(__file__).parent.parent) + os.sep
LARGE_MODEL = 2**29  # bytes. Host memory gives no warning before it runs out, so one process at a time holds one.

# How the supervisor sets a worker up.
ROLE, WORKER, PROGRAM = "REPROKIT_ROLE", "worker", "program"
MEMORY_LIMIT, OVER_THE_LIMIT, NONE_LEFT = "REPROKIT_MEMORY_LIMIT", b"over the limit", b"no memory left"
REDIRECT = "REPROKIT_REDIRECT"

# What people and schedulers send to a job. The first four ask it to end.
ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
OUTSIDE_SIGNALS = (*ENDING_SIGNALS, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU)

COMPILER_OFF = ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE")

# Code that runs again leaves the job's shape profile, its logs and the remote caches alone.
_OF_THE_JOB = ("TORCH_COMPILE_JOB_ID", "TORCH_TRACE", "TORCH_DTRACE", "TORCH_LOGS_OUT", "TORCH_COMPILE_DEBUG")
_NO_REMOTE_CACHES = {
    **{
        f"TORCHINDUCTOR_{cache}_REMOTE_CACHE": "0" for cache in ("FX_GRAPH", "AUTOGRAD", "AUTOTUNE", "BUNDLED_AUTOTUNE")
    },
    "TORCH_DYNAMO_AUTOMATIC_DYNAMIC_REMOTE_PGO": "0",
}

Env = tuple[tuple[str, str], ...]

_PRIVATE_VALUE = re.compile(
    r"""
    / | ^~ | ^[A-Za-z]:\\ | ^\\\\ | \w@\w  # a path, a URL or an account
    | (?:^|\s)--?[A-Za-z]  # a flag for a compiler's command line
    | (?i:password|passwd|secret|token|api_?key)\s*[=:] | (?i:bearer)\s
    | (?<![A-Za-z0-9])(?:hf_|gh[opsur]_|github_pat_|glpat-|sk-|xox[abprs]-|AKIA|ASIA|AIza|eyJ)[\w-]{12}
    | (?=[A-Za-z]*[0-9])[A-Za-z0-9]{24} | [A-Za-z]{32}  # longer than any word of a setting
    """,
    re.VERBOSE,
)


def _looks_private(value: str) -> bool:
    return bool(_PRIVATE_VALUE.search(value))


def belongs_to_case(name: str, value: str) -> bool:
    """Whether the variable changes what torch compiles or computes, and its value is fit to publish."""
    return name in CHANGES_RESULTS and not _looks_private(value)


def case_env(environ: Mapping[str, str] = os.environ) -> Env:
    """The variables that change what torch computes, and that a repro must therefore set."""
    return tuple(sorted((name, value) for name, value in environ.items() if belongs_to_case(name, value)))


def apart_from_the_job(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if name not in _OF_THE_JOB} | _NO_REMOTE_CACHES


def plain_environment(env: Env = ()) -> dict[str, str]:
    """The user's environment for workers and repros, with `env` in place of the variables that belong to a case."""
    environment = apart_from_the_job({n: value for n, value in os.environ.items() if not belongs_to_case(n, value)})
    # PyTorch's own minifier would break healthy code. The others would let a compiler that is off pass for healthy.
    for name in (*COMPILER_OFF, "TORCHDYNAMO_REPRO_AFTER", "TORCHDYNAMO_SUPPRESS_ERRORS", INBOX):
        environment.pop(name, None)
    if paths := environment.get("PYTHONPATH"):
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
    return {**environment, **dict(env)}


def worker_environment(env: Env) -> dict[str, str]:
    return {
        "OMP_WAIT_POLICY": "PASSIVE",  # else the idle threads of workers spin on each other's cores
        # Large tensors go back to the system when they are freed, and huge pages make the new ones cheap.
        "GLIBC_TUNABLES": f"glibc.malloc.mmap_threshold={2**21}:glibc.malloc.hugetlb=1",
        **plain_environment(env),
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # else importing Inductor breaks CUDA in forked children
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TORCHINDUCTOR_FX_GRAPH_CACHE": "0",
        "TORCHINDUCTOR_AUTOGRAD_CACHE": "0",
    }


@functools.cache
def installed_path() -> list[str]:
    """Return the sys.path that a repro starts with."""
    command = [sys.executable, "-c", "import json, sys; print(); print(json.dumps([*filter(None, sys.path)]))"]
    return json.loads(
        subprocess.check_output(command, env=plain_environment(), stdin=subprocess.DEVNULL).splitlines()[-1]
    )


def available_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(cores, cgroups.cpu_limit()))


def available_memory() -> int:
    """Return what this process may still take. A worker has --memory-limit too."""
    allowed = float(os.environ.get(MEMORY_LIMIT) or math.inf) - own_memory(os.getpid())
    return int(max(min(memory_of_the_host(), allowed), 0))


def memory_of_the_host() -> int:
    return int(min(_memory_of_the_machine(), cgroups.memory_left()))


def _memory_of_the_machine() -> int:
    meminfo = Path("/proc/meminfo")
    for line in meminfo.read_text().splitlines() if meminfo.exists() else ():
        if line.startswith("MemAvailable:"):
            return int(line.split()[1]) * 1024
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2


def own_memory(pid: int) -> int:
    """Resident, without files."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/statm") as numbers:
        _, resident, shared, *_ = map(int, numbers.read().split())
        return (resident - shared) * mmap.PAGESIZE
    return 0


def why_compiler_is_off() -> str | None:
    switch = next((name for name in COMPILER_OFF if os.environ.get(name) == "1"), None)
    return switch and f"{switch}=1 turns torch.compile off, so nothing was compiled. Unset it."
