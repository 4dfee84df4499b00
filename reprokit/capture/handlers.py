"""Every module that handles a job and needs torch. Importing this one registers them all."""

# ruff: noqa: F401
from reprokit import fake_check
from reprokit.capture import aten, call_cases, global_state, isolate, patches
from reprokit.capture.opinfo import samples
from reprokit.capture.printed import prepare
from reprokit.worker import (
    compiler_hooks,
    costs,
    graph_dump,
    judges,
    kernel_file,
    launch_bounds,
    machine,
    stages,
    tracing,
)
from reprokit.worker.numerics import error_sizes, other_side, recorded
