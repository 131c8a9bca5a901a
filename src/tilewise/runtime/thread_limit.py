"""Let `threadpoolctl.threadpool_limits` cap tilewise's threads as it caps those of BLAS and OpenMP.

threadpoolctl finds a pool by the shared library that it lives in. This one has none, so it is listed under NumPy's
core, which is always loaded and has no pool of its own.
"""

import contextlib
import sys

import threadpoolctl

from tilewise import host, version

_limit: int | None = None


def current() -> int:
    """The most threads that may work at once."""
    return sys.maxsize if _limit is None else _limit


class _Unlimited(int):
    """A count that is only reported. threadpoolctl hands it back when a limit ends."""


class _Controller(threadpoolctl.LibController):  # type: ignore[misc]
    user_api = internal_api = "tilewise"
    filename_prefixes = ("_multiarray_umath",)

    def get_num_threads(self) -> int:
        return _Unlimited(host.usable_cpus_now()) if _limit is None else _limit

    def set_num_threads(self, num_threads: int) -> None:
        global _limit  # noqa: PLW0603
        _limit = None if isinstance(num_threads, _Unlimited) else max(1, num_threads)

    def get_version(self) -> str:
        return version.VERSION


def register() -> None:
    threadpoolctl.register(_Controller)
    # If it has been used already, it remembers that no controller wanted that library.
    with contextlib.suppress(AttributeError):
        threadpoolctl._CDLL_CACHE._controller_cache.clear()
