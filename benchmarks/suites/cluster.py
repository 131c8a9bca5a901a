"""The programs give their results on two Dask workers within each one's budget, and long work loses little speed.

A worker's scratch is the rise of its peak resident memory in a warm call, less the most that it held at once of the
arguments and the results. Two single-threaded workers and two local threads take turns. A long case has the mean of all
its calls, compiling included, and any other has its second.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

import tilewise as tw
from benchmarks.accuracy import MismatchError, error_against
from benchmarks.suites import Row, Settings, attempt
from benchmarks.workloads import WORKLOADS
from tilewise.resident import PeakMeter
from tilewise.units import format_bytes

_LEAST_SPEED = 0.8
_LONG_ROUNDS = 3
_MOST_ERROR = 1e-4
_COLUMNS = "{:>10}{:>10}{:>7}{:>7}{:>11}{:>11}{:>11}{:>9}{:>9}  {}"
HEADER = _COLUMNS.format(
    "2 workers", "2 threads", "ratio", "tasks", "resident", "scratch", "planned", "budget", "error", ""
)

# The program, and how many times longer its axes are.
CASES = {name: (name, 1.0) for name in WORKLOADS}
CASES |= {"long gravity": ("gravity", 25.0), "long df_mp2": ("df_mp2", 2.2), "long triples": ("triples", 1.9)}

_QUIET = {
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.worker.profile.enabled": False,
}
"""With Dask's own monitoring, an idle cluster takes a tenth of two cores from the local threads beside it."""


@contextlib.contextmanager
def two_workers() -> Iterator[Any]:
    """A client of two single-threaded processes on the loopback interface."""
    import dask
    from distributed import Client, LocalCluster

    local = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None, "memory_limit": 0}
    with dask.config.set(_QUIET), LocalCluster(**local) as cluster, Client(cluster) as client:
        yield client


def wait_until_forgotten(client: Any, seconds: float = 30) -> None:
    """Dask drops the tasks of a call a moment after it has returned."""
    end = time.monotonic() + seconds
    while held := [key for keys in client.run(lambda dask_worker: [*dask_worker.state.tasks]).values() for key in keys]:
        if time.monotonic() > end:
            raise TimeoutError(f"the workers still hold tasks of a call that has returned: {held}")
        time.sleep(0.05)


def rows(settings: Settings) -> Iterator[Row]:
    if cases := settings.select(CASES):
        with two_workers() as client:
            client.run(_load_compiler)
            for case in cases:
                yield attempt(case, _measure, settings, client)


def closing(rows: list[Row]) -> str:
    fullest = max(rows, key=lambda row: row.figures["scratch_bytes"] / row.figures["budget_bytes"])
    share = fullest.figures["scratch_bytes"] / fullest.figures["budget_bytes"]
    line = f"A worker's scratch is at most {share:.0%} of its budget ({fullest.case})."
    ratios = [row.figures["speed"] for row in rows if row.case not in WORKLOADS]
    return line + (
        f" On long work, two workers have at least {min(ratios):.2f} of two threads' speed." if ratios else ""
    )


def _measure(case: str, settings: Settings, client: Any) -> Row:
    name, scale = CASES[case]
    workload, is_long = WORKLOADS[name], case != name
    inputs, budget_bytes = workload.inputs(scale * settings.scale), settings.budget_bytes(workload.budget)
    remote = tw.jit(workload.fn, memory=budget_bytes, executor=client, strict=True)
    local = tw.jit(workload.fn, memory=budget_bytes, threads=2, strict=True)
    report = remote.explain(*inputs)
    rounds = []
    for number in range(_LONG_ROUNDS if is_long else 2):
        client.run(_start_watching)
        remote_seconds, got = _timed(remote, inputs)
        watched = client.run(_stop_watching)
        if number == 1:
            rises, held = zip(*watched.values(), strict=True)
        wait_until_forgotten(client)
        local_seconds, wanted = _timed(local, inputs)
        rounds.append((remote_seconds, local_seconds))
    if is_long:
        remote_seconds, local_seconds = np.mean(rounds, axis=0).tolist()
    if (error := error_against(got, wanted)) > _MOST_ERROR:
        raise MismatchError(f"differs from the local result by {error:.1e} of the largest magnitude")
    scratch_bytes = max(max(rise - nbytes, 0) for rise, nbytes in zip(rises, held, strict=True))
    speed = local_seconds / remote_seconds
    sizes = map(format_bytes, (max(rises), scratch_bytes, report.peak_bytes, budget_bytes))
    mark = "SLOW" if is_long and speed < _LEAST_SPEED else ""
    times = f"{remote_seconds:.2f} s", f"{local_seconds:.2f} s"
    cells = _COLUMNS.format(*times, f"{speed:.2f}", report.tasks, *sizes, f"{error:.1e}", mark)
    figures = {"seconds": remote_seconds, "local_seconds": local_seconds, "speed": speed, "tasks": report.tasks}
    figures |= {"resident_bytes": max(rises), "scratch_bytes": scratch_bytes, "budget_bytes": budget_bytes}
    return Row(case, cells, figures, "a worker exceeded the budget" if scratch_bytes > budget_bytes else None)


def _timed(function: Any, inputs: list[np.ndarray]) -> tuple[float, list[np.ndarray]]:
    start = time.perf_counter()
    result = function(*inputs)
    return time.perf_counter() - start, [*map(np.asarray, result if isinstance(result, tuple) else [result])]


class _Watch:
    """A worker's plugin, which notes the most that it holds of arguments and results."""

    def __init__(self, worker: Any) -> None:
        self.worker, self.meter, self.held_bytes = worker, PeakMeter(), 0

    def transition(self, key: Any, start: str, finish: str, **_: Any) -> None:
        pieces = []
        for name, task in self.worker.state.tasks.items():
            if name[0].startswith(("tilewise-send", "tilewise-result")):
                # A piece of an argument arrives inside its task, which keeps it.
                pieces += self.worker.data.get(name) or getattr(task.run_spec, "value", ())
        self.held_bytes = max(self.held_bytes, sum(part.nbytes for part in pieces))


def _load_compiler() -> None:
    """A short call may pass a worker by, which would then load the compiler while its memory is watched."""
    tw.jit(np.exp, strict=True)(np.zeros(100))


def _start_watching(dask_worker: Any) -> None:
    dask_worker.plugins["watch"] = _Watch(dask_worker)


def _stop_watching(dask_worker: Any) -> tuple[int, int]:
    watch = dask_worker.plugins.pop("watch")
    return watch.meter.rise_bytes() or 0, watch.held_bytes
