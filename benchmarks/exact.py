"""Run the exact comparisons alone on the models of zoo.py, and list their suspects and their cost.

Runs are written as for models.py. Each gets a fork of this process, which spares starting reprokit and its workers.
A suspect is not yet a finding: `check` first makes its ops fail alone, which models.py measures.
"""

import argparse
import logging
import multiprocessing
import os
import time

os.environ |= {"TORCHINDUCTOR_FX_GRAPH_CACHE": "0", "TORCHINDUCTOR_AUTOGRAD_CACHE": "0"}
os.environ |= {"TORCHINDUCTOR_COMPILE_THREADS": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}

import torch
import zoo
from models import script_arguments

from reprokit.model.blame import Inspection
from reprokit.worker.numerics.exact.inspection import compare_exactly
from reprokit.worker.numerics.exact.recording import Recording


def measure(run):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch._inductor.config.fallback_random = True
    recording, start = Recording(), time.monotonic()
    try:
        with recording.watching():
            _optimizer = zoo.main(script_arguments(run))
            compiling = time.monotonic() - start
            found = compare_exactly(recording)
    except Exception:
        logging.exception("%s failed", run)
        return f"| {run} | failed | | | | |"
    return row(run, found, (time.monotonic() - start) / compiling - 1)


def row(run, found: Inspection, cost):
    graphs, buffers = (sum(count for _, count in gaps) for gaps in (found.graphs_left_out, found.buffers_left_out))
    suspects = "; ".join(
        f"{one} {one.error:.1e} {one.phase}{' clear' if one.is_clear else ''}" for one in found.suspects
    )
    gaps = "; ".join(f"{count}: {reason}" for reason, count in found.graphs_left_out + found.buffers_left_out)
    compared = f"{found.graphs} of {found.graphs + graphs} | {found.buffers} of {found.buffers + buffers}"
    return f"| {run} | {compared} | {cost:.0%} | {suspects or 'none'} | {gaps} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("-v", action="store_true", help="print why a comparison failed")
    chosen = parser.parse_args()
    logging.basicConfig()
    logging.getLogger("reprokit").setLevel(logging.INFO if chosen.v else logging.WARNING)
    print("| Run | Graphs | Buffers | Time, of the script's | Suspects | Not compared |\n" + "|---" * 6 + "|")
    with multiprocessing.get_context("fork").Pool(chosen.jobs, maxtasksperchild=1) as processes:
        for line in processes.imap_unordered(measure, chosen.runs):
            print(line, flush=True)


if __name__ == "__main__":
    main()
