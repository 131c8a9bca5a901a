"""What the operating system allows this process: how much more memory, and how many CPUs.

Containers and batch schedulers grant less than the machine has, so the tightest limit wins. Every call asks afresh,
and a source that is missing or unreadable is passed over.
"""

import ctypes
import functools
import math
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

_ASSUMED_MEMORY_BYTES = 2**31
"""For a system that reports nothing."""

_QUOTA_SECONDS = 10

_CGROUP_MEMORY_FILES = (
    # The limit, the usage, and the prefix of the lines of memory.stat that count the whole subtree.
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
_MOUNT = re.compile(r"^\S+ \S+ \S+ (\S+) /(\S*) .* - (\S+) \S+ (\S+)$", re.MULTILINE)


def available_memory_bytes(root: Path = Path("/")) -> int:
    """The memory that this process can still take without swapping, failing or being killed.

    `root` is the directory that holds `proc` and `sys`.
    """
    return max(0, min([_system_memory_bytes(root), *_cgroup_room_bytes(root), *_rlimit_room_bytes(root)]))


def usable_cpus(root: Path = Path("/")) -> int:
    """The number of threads worth running: the least of affinity, cgroup quota and `OMP_NUM_THREADS`."""
    return max(1, min([_affinity_cpus(), *_cgroup_cpus(root), *_openmp_threads()]))


def usable_cpus_now() -> int:
    """`usable_cpus` in microseconds, for every call: the quota that it uses may be some seconds old."""
    return max(1, min([_affinity_cpus(), *_recent_cgroup_cpus(time.monotonic() // _QUOTA_SECONDS), *_openmp_threads()]))


def environment(variable: str) -> str | None:
    """`os.environ.get`, which is slow for a variable that is not set. Every call asks for some of those."""
    return os.environ.get(variable) if may_be_set((variable.encode(),)) else None


def may_be_set(variables: Iterable[bytes]) -> bool:
    """False if the environment has none of these."""
    raw = getattr(os.environ, "_data", None) if os.supports_bytes_environ else None
    return raw is None or not raw.keys().isdisjoint(variables)


def affinity() -> set[int] | None:
    """The CPUs that this thread may run on, where the system tells."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None


@functools.lru_cache(maxsize=1)
def _recent_cgroup_cpus(period: float) -> list[int]:
    return list(_cgroup_cpus(Path("/")))


def _system_memory_bytes(root: Path) -> int:
    available_kib = _table(root / "proc/meminfo").get("MemAvailable")
    if available_kib is not None:
        return available_kib * 1024
    if sys.platform == "win32":
        # MEMORYSTATUSEX: its own size, then total and available physical memory, then five more counts.
        status = (ctypes.c_uint64 * 8)(64)
        return int(status[2]) if ctypes.windll.kernel32.GlobalMemoryStatusEx(status) else _ASSUMED_MEMORY_BYTES
    try:
        # macOS and the BSDs keep idle memory full of cache, so their count of free pages says little.
        physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (OSError, ValueError):
        return _ASSUMED_MEMORY_BYTES
    return physical_bytes // 2 if physical_bytes > 0 else _ASSUMED_MEMORY_BYTES


def _cgroup_room_bytes(root: Path) -> Iterator[int]:
    for group in _cgroups(root, "memory"):
        for limit_file, usage_file, prefix in _CGROUP_MEMORY_FILES:
            if limit := _integers(group / limit_file):
                # Usage includes the file cache, which the kernel drops before it kills anything.
                stat = _table(group / "memory.stat")
                cache_bytes = stat.get(f"{prefix}inactive_file", 0) + stat.get(f"{prefix}active_file", 0)
                yield limit[0] - max(0, sum(_integers(group / usage_file)) - cache_bytes)


def _rlimit_room_bytes(root: Path) -> list[int]:
    if sys.platform == "win32":
        return []
    import resource

    status = _table(root / "proc/self/status")
    limits = {"VmSize": resource.getrlimit(resource.RLIMIT_AS), "VmData": resource.getrlimit(resource.RLIMIT_DATA)}
    return [soft - status.get(used, 0) * 1024 for used, (soft, _) in limits.items() if soft != resource.RLIM_INFINITY]


def _affinity_cpus() -> int:
    return len(affinity() or ()) or os.cpu_count() or 1


def _cgroup_cpus(root: Path) -> Iterator[int]:
    for group in _cgroups(root, "cpu"):
        version_1 = _integers(group / "cpu.cfs_quota_us") + _integers(group / "cpu.cfs_period_us")
        match _integers(group / "cpu.max") or version_1:
            case [quota, period] if quota > 0 and period > 0:
                yield math.ceil(quota / period)


def _openmp_threads() -> Iterator[int]:
    # The variable is a list with one count for each level of nesting. Like OpenMP, ignore it if it is malformed.
    outermost = (environment("OMP_NUM_THREADS") or "").partition(",")[0].strip()
    if outermost.isdecimal() and int(outermost) > 0:
        yield int(outermost)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The directories of this process's control groups and their ancestors, any of which may set a limit."""
    paths = {}
    for controllers, path in re.findall(r"^\d+:([^:\n]*):(.*)$", _read(root / "proc/self/cgroup"), re.MULTILINE):
        if not controllers:
            paths["cgroup2"] = PurePosixPath(path)
        elif controller in controllers.split(","):
            paths["cgroup"] = PurePosixPath(path)

    for subtree, mount_point, version, flags in _MOUNT.findall(_read(root / "proc/self/mountinfo")):
        if version in paths and (version == "cgroup2" or controller in flags.split(",")):
            # A container mounts only its own subtree, while its path may still be given from the host's root.
            path = paths[version]
            inner = path.relative_to(subtree) if path.is_relative_to(subtree) else PurePosixPath()
            yield from (root / mount_point / group for group in (inner, *inner.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="surrogateescape")
    except OSError:
        return ""


def _integers(path: Path) -> list[int]:
    """The numbers in a file, or none if it holds a word such as "max"."""
    try:
        return [int(word) for word in _read(path).split()]
    except ValueError:
        return []


def _table(path: Path) -> dict[str, int]:
    """The lines of a file that read `name number` or `name: number`."""
    return {name: int(value) for name, value in re.findall(r"^(\w+):?[ \t]+(\d+)", _read(path), re.MULTILINE)}
