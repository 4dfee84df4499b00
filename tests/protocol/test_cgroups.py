"""Limits, read from trees laid out as the kernel's are."""

import math

import pytest

from reprokit.protocol import cgroups, environment

GB = 2**30


def process_in(folder, groups, mounts, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    (folder / "cgroup").write_text(groups)
    lines = [f"36 27 0:32 {root} {folder}/{at} rw,relatime shared:9 - {kind}" for root, at, kind in mounts]
    (folder / "mountinfo").write_text("\n".join(["22 1 8:1 / / rw - ext4 /dev/vda rw", *lines]))
    return folder


def test_a_slurm_job_whose_limits_are_on_a_group_above(tmp_path):
    files = {"v 2/job/cpu.max": "250000 100000", "v 2/job/memory.max": 8 * GB, "v 2/job/memory.current": 5 * GB}
    files |= {"v 2/job/memory.stat": f"anon 1\ninactive_file {2 * GB}"}
    files |= {"v 2/job/step/cpu.max": "max 100000", "v 2/job/step/memory.max": "max"}
    process = process_in(tmp_path, "0::/job/step\n", [("/", r"v\0402", "cgroup2 cgroup2 rw")], files)
    assert (cgroups.cpu_limit(process), cgroups.memory_left(process)) == (2.5, 5 * GB)


@pytest.mark.parametrize(("quota", "cores"), [(50000, 0.5), (-1, math.inf)])
def test_a_container_with_cgroup_v1(tmp_path, quota, cores):
    files = {"cpu/cpu.cfs_quota_us": quota, "cpu/cpu.cfs_period_us": 100000, "memory/memory.limit_in_bytes": 2 * GB}
    files |= {"memory/memory.usage_in_bytes": GB, "memory/memory.stat": "inactive_file 7\ntotal_inactive_file 9"}
    mounts = [("/docker/a", "cpu", "cgroup cgroup rw,cpu,cpuacct"), ("/docker/a", "memory", "cgroup cgroup rw,memory")]
    process = process_in(tmp_path, "4:memory:/docker/a\n2:cpu,cpuacct:/docker/a\n0::/\n", mounts, files)
    assert (cgroups.cpu_limit(process), cgroups.memory_left(process)) == (cores, GB + 9)


def test_without_cgroups(tmp_path):
    assert cgroups.cpu_limit(tmp_path) == cgroups.memory_left(tmp_path) == math.inf


def test_the_defaults_respect_them(monkeypatch):
    monkeypatch.setattr(cgroups, "cpu_limit", lambda: 0.5)
    monkeypatch.setattr(cgroups, "memory_left", lambda: 1000)
    assert (environment.available_cores(), environment.available_memory()) == (1, 1000)
