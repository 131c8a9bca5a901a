"""Measure how far this process's resident memory rises, as the operating system counts it.

Linux keeps a high-water mark that can be reset, so the peak is exact, up to the kernel's batching of its counters
(some pages for each CPU). Elsewhere the peak is reported as not measured.
"""

import ctypes
import gc
import re
import sys
from pathlib import Path


class PeakMeter:
    """Measures from the moment it is made. One at a time: making a meter resets the mark of the whole process.

    Memory that the process has freed but kept is first given back, since its reuse would not show as a rise.
    """

    def __init__(self) -> None:
        gc.collect()
        give_back_freed_memory()
        self._start_bytes = _status_bytes("VmRSS") if _reset_high_water_mark() else None

    def rise_bytes(self) -> int | None:
        """The highest resident size so far less the size at the start, or `None` where it cannot be measured."""
        peak_bytes = _status_bytes("VmHWM")
        if peak_bytes is None or self._start_bytes is None:
            return None
        return max(0, peak_bytes - self._start_bytes)

    def scratch_bytes(self, result_bytes: int) -> int | None:
        """The rise that a call's results do not account for."""
        rise_bytes = self.rise_bytes()
        return None if rise_bytes is None else max(0, rise_bytes - result_bytes)


def give_back_freed_memory() -> None:
    """Make `malloc` return what it keeps. Only glibc needs this: musl gives memory back as it is freed."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


def _reset_high_water_mark() -> bool:
    if sys.platform != "linux":
        return False
    try:
        Path("/proc/self/clear_refs").write_bytes(b"5")
    except OSError:
        return False
    return True


def _status_bytes(field: str) -> int | None:
    try:
        status = Path("/proc/self/status").read_text(encoding="ascii", errors="replace")
    except OSError:
        return None
    match = re.search(rf"^{field}:\s+(\d+) kB", status, re.MULTILINE)
    return int(match[1]) * 1024 if match else None
