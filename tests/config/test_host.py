"""cgroup limits, read from a fake Linux file system."""

import os

import pytest

from pagetide.config import host

pytestmark = pytest.mark.unit

MIB = 2**20
VERSION_2 = {
    "proc/self/cgroup": "0::/pod/container\n",
    "sys/fs/cgroup/pod/cpu.max": "350000 100000\n",
    "sys/fs/cgroup/pod/memory.max": "max\n",
    "sys/fs/cgroup/pod/container/cpu.max": "max 100000\n",
    "sys/fs/cgroup/pod/container/memory.max": f"{100 * MIB}\n",
    "sys/fs/cgroup/pod/container/memory.stat": f"anon {30 * MIB}\nfile {60 * MIB}\n",
}
# Without a cgroup namespace the path is the host's, while the mount's root is the container's own group.
VERSION_1 = {
    "proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n1:name=systemd:/a b\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "350000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{100 * MIB}\n",
    "sys/fs/cgroup/memory/memory.stat": f"total_cache {60 * MIB}\ntotal_rss {30 * MIB}\n",
}


@pytest.fixture(autouse=True)
def large_host(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2], ids=["v1", "v2"])
def test_cgroup_limits_apply_and_exclude_the_page_cache(tmp_path, files):
    assert host.count_usable_cores(write_files(tmp_path, files)) == 3
    assert host.get_available_memory(tmp_path) == 70 * MIB


def test_fractional_cpu_quota_rounds_up_to_one_core(tmp_path):
    assert (
        host.count_usable_cores(write_files(tmp_path, VERSION_2 | {"sys/fs/cgroup/cpu.max": "20000 100000"}))
        == 1
    )


def test_host_resources_apply_without_cgroup_limits(tmp_path):
    assert host.count_usable_cores(tmp_path) == 64
    assert host.get_available_memory(tmp_path) > 100 * MIB
