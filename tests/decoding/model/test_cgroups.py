"""Containers' limits, read from copies of the files that Linux shows under each layout."""

import pytest
import torch

from decoding.model import cgroups
from decoding.model.devices import limit_threads
from decoding.model.memory import check_host

V2_MOUNT = "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1_MOUNTS = """\
36 27 0:32 / /sys/fs/cgroup rw - tmpfs tmpfs rw,mode=755
37 36 0:33 {0} /sys/fs/cgroup/cpu,cpuacct ro master:9 - cgroup cgroup rw,cpu,cpuacct
39 36 0:35 {0} /sys/fs/cgroup/cpuset ro - cgroup cgroup rw,cpuset
40 36 0:36 {0} /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory
46 36 0:42 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw
"""
V1_GROUPS = "4:memory:/docker/a\n3:cpuset:/\n1:cpu,cpuacct:/docker/a\n0::/\n"
# /proc/self/cgroup, /proc/self/mountinfo, the files under /sys/fs/cgroup, and the cores and bytes that they allow.
LAYOUTS = {
    "no cgroups": ("", "", {}, (None, None)),
    "v2 without limits": ("0::/\n", V2_MOUNT, {"cpu.max": "max 100000", "memory.max": "max"}, (None, None)),
    "v2 container, mostly page cache": (
        "0::/\n",
        V2_MOUNT,
        {
            "cpu.max": "250000 100000",
            "memory.max": "1000",
            "memory.current": "950",
            "memory.stat": "anon 200\nfile 750\nshmem 50\nactive_file 300\ninactive_file 400",
        },
        (2.5, 750),
    ),
    "v2 with a tighter parent": (
        "0::/pod/app\n",
        V2_MOUNT,
        {
            "pod/cpu.max": "50000 100000",
            "pod/app/cpu.max": "400000 100000",
            "pod/memory.max": "1000",
            "pod/memory.current": "700",
            "pod/app/memory.max": "800",
            "pod/app/memory.current": "100",
        },
        (0.5, 300),
    ),
    "v1 container with a limit outside it": (
        V1_GROUPS,
        V1_MOUNTS.format("/docker/a"),
        {
            "cpu,cpuacct/cpu.cfs_quota_us": "200000",
            "cpu,cpuacct/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "9223372036854771712",
            "memory/memory.usage_in_bytes": "600",
            "memory/memory.stat": "inactive_file 1\nhierarchical_memory_limit 1000\ntotal_inactive_file 100",
        },
        (2, 500),
    ),
    "v1 on the host": (
        V1_GROUPS,
        V1_MOUNTS.format("/"),
        {
            "cpu,cpuacct/docker/a/cpu.cfs_quota_us": "-1",
            "cpu,cpuacct/docker/a/cpu.cfs_period_us": "100000",
            "cpu,cpuacct/docker/cpu.cfs_quota_us": "150000",
            "cpu,cpuacct/docker/cpu.cfs_period_us": "50000",
            "memory/docker/a/memory.limit_in_bytes": "1000",
            "memory/docker/a/memory.usage_in_bytes": "100",
        },
        (3, 900),
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_tightest_limit_counts(layout, tmp_path):
    groups, mounts, limits, expected = LAYOUTS[layout]
    files = {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts}
    for name, text in (files | {f"sys/fs/cgroup/{name}": f"{text}\n" for name, text in limits.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (cgroups.cpu_limit(tmp_path), cgroups.free_memory_bytes(tmp_path)) == expected


@pytest.mark.parametrize(
    ("quota", "variable", "expected"), [(2.5, "", 2), (0.5, "", 1), (16, "", 4), (None, "", 4), (2, "4", 4)]
)
def test_threads_keep_to_the_quota_unless_their_number_is_given(quota, variable, expected, monkeypatch, request):
    monkeypatch.setattr(cgroups, "cpu_limit", lambda: quota)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(4)
    limit_threads()
    assert torch.get_num_threads() == expected


def test_weights_beyond_the_containers_memory_are_refused(monkeypatch):
    monkeypatch.setattr(cgroups, "free_memory_bytes", lambda: 2**28)
    with pytest.raises(ValueError, match=r"take 0\.50 GiB, and 0\.25 GiB of memory are free"):
        check_host(2**29)
