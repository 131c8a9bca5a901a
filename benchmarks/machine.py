"""Describe the hardware and the libraries that a run's figures belong to."""

import contextlib
import json
import platform
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from benchmarks.measure import clean_environment
from tilewise.host import usable_cpus

_PACKAGES = ("tilewise", "llvmlite", "numpy", "jax", "torch")
_BLAS_QUERY = "import json, numpy, threadpoolctl; print(json.dumps(threadpoolctl.threadpool_info()))"


def describe_machine() -> dict[str, str]:
    facts = {"cpu": _cpu_name(), "threads": str(usable_cpus()), "python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            facts[package] = metadata.version(package)
    return facts | {"blas": _blas()}


def _cpu_name() -> str:
    with contextlib.suppress(OSError):
        if match := re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return match[1]
    return platform.processor() or platform.machine()


def _blas() -> str:
    # Asked of a fresh process, because this one has loaded its BLAS under another environment.
    query = subprocess.run(
        [sys.executable, "-c", _BLAS_QUERY], env=clean_environment(), capture_output=True, check=False
    )
    for pool in json.loads(query.stdout or "[]"):
        if pool["user_api"] == "blas":
            return " ".join(str(pool[key]) for key in ("internal_api", "version", "architecture") if pool.get(key))
    return "unknown"
