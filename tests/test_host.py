"""The tightest limit of the operating system is found, in trees laid out as Linux lays out /proc and /sys."""

import os
import subprocess
import sys

import pytest

from tilewise.host import available_memory_bytes, usable_cpus

GB = 10**9
MEMINFO = {"proc/meminfo": "MemTotal:  64000000 kB\nMemFree:  1000 kB\nMemAvailable:  32000000 kB\n"}
VERSION_2 = {
    "proc/self/cgroup": "0::/job/step\n",
    "proc/self/mountinfo": "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n",
}
VERSION_1_IN_A_CONTAINER = {
    "proc/self/cgroup": "4:memory:/docker/abc\n3:cpuset:/other\n2:cpu,cpuacct:/docker/abc\n",
    "proc/self/mountinfo": (
        "40 36 0:36 /docker/abc /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"
        "41 36 0:37 /docker/abc /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n"
    ),
}


@pytest.fixture
def system(tmp_path, monkeypatch):
    """Makes the root directory of a system with 16 CPUs and no resource limits."""
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    if sys.platform != "win32":
        import resource

        monkeypatch.setattr(resource, "getrlimit", lambda _: (resource.RLIM_INFINITY, resource.RLIM_INFINITY))

    def make(files):
        for name, text in (MEMINFO | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path

    return make


def test_without_limits_the_whole_machine_is_available(system):
    limits = {"sys/fs/cgroup/job/memory.max": "max\n", "sys/fs/cgroup/job/cpu.max": "max 100000\n"}
    root = system(VERSION_2 | limits)
    assert available_memory_bytes(root) == 32_000_000 * 1024
    assert usable_cpus(root) == 16


def test_a_limit_on_an_ancestor_group_counts_less_what_is_used_but_not_cached(system):
    limits = {
        "sys/fs/cgroup/job/step/memory.max": f"{20 * GB}\n",
        "sys/fs/cgroup/job/memory.max": f"{8 * GB}\n",
        "sys/fs/cgroup/job/memory.current": f"{5 * GB}\n",
        "sys/fs/cgroup/job/memory.stat": f"anon {2 * GB}\nactive_file {GB}\ninactive_file {2 * GB}\n",
    }
    assert available_memory_bytes(system(VERSION_2 | limits)) == 6 * GB


def test_a_group_over_its_limit_has_nothing_available(system):
    limits = {"sys/fs/cgroup/job/memory.high": f"{GB}\n", "sys/fs/cgroup/job/memory.current": f"{2 * GB}\n"}
    assert available_memory_bytes(system(VERSION_2 | limits)) == 0


def test_version_1_limits_are_found_inside_a_container(system):
    limits = {
        "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{4 * GB}\n",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{2 * GB}\n",
        "sys/fs/cgroup/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {GB}\n",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "300000\n",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
    }
    root = system(VERSION_1_IN_A_CONTAINER | limits)
    assert available_memory_bytes(root) == 3 * GB
    assert usable_cpus(root) == 3


def test_a_negative_quota_is_no_quota(system):
    limits = {
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "-1\n",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
    }
    assert usable_cpus(system(VERSION_1_IN_A_CONTAINER | limits)) == 16


@pytest.mark.parametrize(("quota", "cpus"), [(10_000, 1), (250_000, 3), (6_400_000, 16)])
def test_a_cpu_quota_is_rounded_up_and_never_exceeds_the_affinity(system, quota, cpus):
    assert usable_cpus(system(VERSION_2 | {"sys/fs/cgroup/job/cpu.max": f"{quota} 100000\n"})) == cpus


@pytest.mark.parametrize(("value", "cpus"), [("4", 4), (" 4,2", 4), ("64", 16), ("0", 16), ("", 16), ("all", 16)])
def test_omp_num_threads_lowers_the_count_and_is_ignored_when_malformed(system, monkeypatch, value, cpus):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert usable_cpus(system({})) == cpus


def test_a_system_without_proc_still_gets_answers(tmp_path):
    assert available_memory_bytes(tmp_path) > 0
    assert usable_cpus(tmp_path) >= 1


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_an_address_space_limit_counts_less_what_is_mapped():
    script = """
import resource
from tilewise.host import available_memory_bytes
mapped_bytes = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped_bytes + 100_000_000,) * 2)
print(available_memory_bytes())
"""
    assert 90_000_000 < int(subprocess.check_output([sys.executable, "-c", script])) <= 100_000_000
