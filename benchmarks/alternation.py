"""Time one product under several systems in turns, so that a drift in the host's speed meets them all alike.

Each system has one long-lived process. A turn ends only once that process's threads have stopped spinning, so the
next system has the cores to itself. A system's figure is its best run of any turn.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks.accuracy import checked_error
from benchmarks.measure import Measurement, timed
from benchmarks.systems import Call, under_numpy, under_tilewise, under_torch_eager
from benchmarks.worker import Worker, WorkerError

_SYSTEMS = {"numpy": under_numpy, "torch": under_torch_eager, "tilewise": under_tilewise}
_QUIET_SECONDS = 0.02
_MOST_WAITS = 100


@dataclass(frozen=True)
class Product:
    fn: Callable
    """A module's function, or a `functools.partial` of one."""
    shapes: list[tuple[int, ...]]
    dtype: str
    budget_bytes: int | None

    def inputs(self) -> list[np.ndarray]:
        rng, real = np.random.default_rng(0), np.finfo(self.dtype).dtype
        parts = np.dtype(self.dtype).itemsize // real.itemsize
        numbers = (rng.random(parts * math.prod(shape), real) - 0.5 for shape in self.shapes)
        return [each.view(self.dtype).reshape(shape) for each, shape in zip(numbers, self.shapes, strict=True)]


@contextlib.contextmanager
def workers_for(systems: Sequence[str], timeout_seconds: float) -> Iterator[dict[str, Worker]]:
    """For tilewise and NumPy, which are always needed, and for any other of `systems` that can take part."""
    with contextlib.ExitStack() as stack:
        names = [name for name in _SYSTEMS if name in ("tilewise", "numpy", *systems)]
        yield {name: stack.enter_context(Worker(timeout_seconds)) for name in names}


def alternate(product: Product, workers: dict[str, Worker], rounds: int, turn_seconds: float) -> dict[str, Measurement]:
    """The best time of each system, and its error. Raises if any of them fails, since a ratio needs them all."""

    def ask(system: str, function: Callable, *arguments: object) -> object:
        try:
            return workers[system].run(function, *arguments)
        except WorkerError as error:
            raise WorkerError(f"{system}: {error}") from None

    for system in workers:
        ask(system, _prepare, system, product)
    turns = [{system: ask(system, _take_turn, turn_seconds) for system in workers} for _ in range(rounds)]
    reference = ask("numpy", _hand_over_result)
    return {
        system: Measurement(
            warm_seconds=min(turn[system] for turn in turns),
            error=None if system == "numpy" else checked_error([ask(system, _hand_over_result)], [reference]),
        )
        for system in workers
    }


@dataclass
class _Prepared:
    call: Call | None = None
    result: object = None


_prepared = _Prepared()
"""What a worker keeps from one request to the next."""


def _prepare(system: str, product: Product) -> None:
    _prepared.call = _prepared.result = None
    _prepared.call = _SYSTEMS[system](product.fn, product.inputs(), product.budget_bytes)()


def _take_turn(least_seconds: float) -> float:
    runs: list[float] = []
    while sum(runs) < least_seconds:
        # Freed first, so that its memory can be used again and freeing it is not timed.
        _prepared.result = None
        _prepared.result, seconds = timed(_prepared.call)
        runs.append(seconds)
    wait_until_quiet()
    return min(runs)


def wait_until_quiet() -> None:
    """The threads of BLAS and OpenMP spin for a while after a call, in case another follows."""
    for _ in range(_MOST_WAITS):
        start = time.process_time()
        time.sleep(_QUIET_SECONDS)
        if time.process_time() - start < _QUIET_SECONDS / 10:
            return


def _hand_over_result() -> np.ndarray:
    result, _prepared.result = _prepared.result, None
    return np.asarray(result)
