"""Describe the hardware and the libraries that a run's figures belong to."""

import contextlib
import functools
import platform
import re
from importlib import metadata
from pathlib import Path

from benchmarks.worker import WorkerError, run_fresh
from tilewise.host import usable_cpus

_PACKAGES = ("tilewise", "llvmlite", "numpy", "jax", "torch", "numba", "pykeops")


def describe_machine() -> dict[str, str]:
    facts = {"cpu": _cpu_name(), "threads": str(usable_cpus()), "python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            facts[package] = metadata.version(package)
    return facts | {"blas": blas_kernel()}


@functools.cache
def blas_kernel() -> str:
    """The library that NumPy multiplies with, and the kernel that it chose."""
    # Asked of a fresh process, because this one has loaded its BLAS under another environment.
    try:
        return run_fresh(60, _blas)
    except WorkerError:
        return "unknown"


def _cpu_name() -> str:
    with contextlib.suppress(OSError):
        if match := re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return match[1]
    return platform.processor() or platform.machine()


def _blas() -> str:
    import numpy  # noqa: F401 (loads the library)
    import threadpoolctl

    for pool in threadpoolctl.threadpool_info():
        if pool["user_api"] == "blas":
            return " ".join(str(pool[key]) for key in ("internal_api", "version", "architecture") if pool.get(key))
    return "unknown"
