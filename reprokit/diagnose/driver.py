"""From a target to its diagnosis. Printed graphs and programs differ only in where their cases come from."""

from __future__ import annotations

import tempfile
from pathlib import Path

from reprokit.diagnose.costs.worst import worst_cost
from reprokit.diagnose.overrides import check_device
from reprokit.diagnose.printed import examine_graphs
from reprokit.diagnose.program.runs import examine_program
from reprokit.diagnose.tester import Tester
from reprokit.model.classification import Diagnosis
from reprokit.model.errors import CannotTest, Unreadable
from reprokit.model.outcome import INDUCTOR, Kind
from reprokit.pool.client import Client
from reprokit.protocol.environment import case_env
from reprokit.read.target import Target
from reprokit.report.progress import Progress

# Seconds spent on running a healthy case again. Whoever minifies it, or bisects its passes, has seen it fail.
CHECKING_PATIENCE, HUNTING_PATIENCE = 2, 8


def diagnose(client: Client, target: Target, progress: Progress, *, every_stage: bool, patience: float) -> Diagnosis:
    """Test a target. `patience` is the seconds to spend on a failure that may show only sometimes."""
    options, fork_server = client.options, client.pool.fork_server(case_env())
    is_hunting = not (every_stage or target.has_passed)
    if INDUCTOR in options.selected(options.backend or INDUCTOR):
        if is_hunting:  # a reduction ends by trying the CPU
            fork_server.start_warming()
        else:
            fork_server.start_warming_without_a_gpu()
    if options.device and (client.has_gpu or not (every_stage and options.only_fake)):
        check_device(client, options.device)
    if target.graphs and (options.costs or options.fail_on or options.reduce_for):
        raise CannotTest(f"costs are those of a running program, and {target.name} holds printed graphs.")
    if target.graphs:
        try:
            return examine_graphs(Tester(client, progress, every_stage, patience, is_hunting), target)
        except Unreadable as error:
            if target.script is None:
                raise
            progress.step(f"{error} It is trusted, so it is run instead.")
    elif options.graph or options.symbols or options.inputs or options.default_symbol is not None:
        raise CannotTest(
            f"--graph, --sym, --default-sym and --input are for printed graphs, and {target.name} is run as a script."
        )
    target = target.as_script(Path(tempfile.mkdtemp(dir=client.pool.scratch)))
    tester = Tester(client, progress, every_stage, patience, is_hunting, examined=target.examined)
    return (
        worst_cost(tester, target, Kind(options.reduce_for)) if options.reduce_for else examine_program(tester, target)
    )
