"""The meter sees memory that came and went, and is not misled by what happened before it was made."""

import subprocess
import sys

import pytest

from tilewise.resident import PeakMeter

needs_meter = pytest.mark.skipif(PeakMeter().rise_bytes() is None, reason="this system cannot measure a peak")


def measure_mb(before: str, during: str, result_bytes: int = 0) -> float:
    """The scratch of `during`, in a fresh process."""
    lines = [
        "from tilewise.resident import PeakMeter",
        before,
        "meter = PeakMeter()",
        during,
        f"print(meter.scratch_bytes({result_bytes}))",
    ]
    return int(subprocess.check_output([sys.executable, "-c", "\n".join(lines)])) / 1e6


@needs_meter
def test_memory_freed_since_counts_and_an_earlier_peak_does_not():
    assert 40 < measure_mb(before="n = 200_000_000; b'x' * n", during="n = 50_000_000; b'x' * n") < 60


@needs_meter
def test_pages_kept_by_the_allocator_do_not_hide_scratch():
    # The last piece stays alive, so that the heap cannot shrink from its end.
    pieces = "pieces = [b'x' * n for n in [50_000] * 1000]"
    assert 40 < measure_mb(before=f"{pieces}; last = pieces[-1]; del pieces", during=pieces) < 60


@needs_meter
def test_results_are_not_scratch():
    assert measure_mb(before="n = 50_000_000", during="result = b'x' * n", result_bytes=50_000_000) < 10


def test_a_system_that_cannot_measure_says_so(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert PeakMeter().scratch_bytes(0) is None
