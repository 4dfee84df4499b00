"""Run `reprokit check` on healthy distributed training, and compare its later steps with those of a plain run."""

from __future__ import annotations

import argparse
import json
import os
import re
import sys
import tempfile
from pathlib import Path

from healthy_check import measure

JOB = Path(__file__).with_name("llama_job.py")


def step_seconds(folder: Path) -> float:
    return float(
        re.search(r"seconds a step: (\S+)", (folder / "out.txt").read_text() + (folder / "log.txt").read_text())[1]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=["ddp:2", "fsdp:2", "tp:2", "sp:2", "ddp:4", "fsdp:4", "fsdp+tp:4"])
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--backend", default="inductor")
    options = parser.parse_args()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    print(
        "| Job | Ranks | Steps | A later step, against plain | Temporary files, MB | Calls compared |\n"
        + "|---" * 6
        + "|"
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for how, _, ranks in (job.partition(":") for job in options.jobs):
            launcher = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
            job = (*launcher, f"--nproc-per-node={ranks}", str(JOB), how, str(options.steps), options.backend)
            measure(folder, {}, *job)
            plain = step_seconds(folder)
            disk = measure(folder, {}, "-m", "reprokit", "check", "--json", "--", sys.executable, *job)["disk"]
            if (report := json.loads((folder / "out.txt").read_text()))["status"] != "healthy":
                sys.exit((folder / "log.txt").read_text())
            calls, compared = report["calls"], report["coverage"]["compared"]
            cells = (
                how,
                ranks,
                options.steps,
                f"{step_seconds(folder) / plain:.2f}",
                disk >> 20,
                f"{compared} of {calls}",
            )
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
