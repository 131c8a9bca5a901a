"""The suite that times callers in C and Rust."""

from benchmarks.suites import Settings, callers
from native_tools import tool


def test_the_suite_builds_both_callers_and_checks_their_results_and_memory():
    tool("cc"), tool("cargo")
    [row] = callers.rows(Settings(scale=0.1, only=("short",)))
    assert row.failure is None
    assert all(row.figures[language]["warm_seconds"] > 0 for language in ("c", "rust"))
    assert "gravity, short from" in callers.closing([row])
