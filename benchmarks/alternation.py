"""Time one product under several systems in turns.

Each system has one long-lived process, and its figure is its best run of any turn.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks.accuracy import checked_error
from benchmarks.measure import Measurement
from benchmarks.systems import under_numpy, under_tilewise, under_torch_eager
from benchmarks.turns import hand_over_result, keep, take_turn
from benchmarks.worker import Worker, WorkerError

_SYSTEMS = {"numpy": under_numpy, "torch": under_torch_eager, "tilewise": under_tilewise}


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
    turns = [{system: ask(system, take_turn, turn_seconds) for system in workers} for _ in range(rounds)]
    reference = ask("numpy", hand_over_result)
    return {
        system: Measurement(
            warm_seconds=min(turn[system] for turn in turns),
            error=None if system == "numpy" else checked_error([ask(system, hand_over_result)], [reference]),
        )
        for system in workers
    }


def _prepare(system: str, product: Product) -> None:
    keep(None)
    keep(_SYSTEMS[system](product.fn, product.inputs(), product.budget_bytes)())
