"""Measure one program under every chosen system, and say how tilewise stands beside the others.

A speed-up is a peer's warm time over tilewise's, so that more than 1 means tilewise is faster. Specialists are not
peers.
"""

import contextlib
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from benchmarks.accuracy import MismatchError, error_against
from benchmarks.limits import Limit, Rates, limit_of
from benchmarks.measure import LEAST_WARM_RUNS, Job, Measurement, measure
from benchmarks.programs import PROGRAMS
from benchmarks.specialists import SPECIALISTS
from benchmarks.suites import Settings
from benchmarks.turns import take_turn
from benchmarks.worker import Worker, WorkerError

SPECIALIST = "specialist"
"""Among the chosen systems, it stands for all the specialists of a program."""
_PEERS = ("torch", "jax", "numpy")
"""The one that is usually fastest comes first, so that the others are known early to be outpaced."""
_OUTPACED = 2.0
"""Far more than the times of warm runs differ by."""
_CONTENDING = 1.5
"""A system that is this close to the fastest of its kind might overtake it."""
_LEAST_ROUNDS, _LEAST_SECONDS, _TURN_SECONDS = 4, 12.0, 0.1
_SPECIALIST_MARGIN = 1.1

Outcome = tuple[Measurement, list[np.ndarray]]


@dataclass(frozen=True)
class Comparison:
    program: str
    group: str
    budget_bytes: int
    systems: dict[str, Measurement]
    specialists: dict[str, Measurement] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    """The specialists that cannot run here, and why."""
    limit: Limit | None = None

    @property
    def tilewise(self) -> Measurement:
        return self.systems.get("tilewise", Measurement())

    @property
    def within_budget(self) -> bool | None:
        scratch_bytes = self.tilewise.scratch_bytes
        return None if scratch_bytes is None else scratch_bytes <= self.budget_bytes

    @property
    def limit_seconds(self) -> float | None:
        return self.limit and self.limit.seconds

    @property
    def share_of_limit(self) -> float | None:
        ours = self.tilewise.warm_seconds
        return self.limit_seconds / ours if self.limit_seconds and ours else None

    @property
    def peers(self) -> dict[str, Measurement]:
        return {name: figures for name, figures in self.systems.items() if name != "tilewise"}

    @property
    def fastest_peer(self) -> str | None:
        return _fastest(self.peers)

    @property
    def speedups(self) -> dict[str, float]:
        """Over each peer that ran, and over the fastest of them."""
        if not (self.tilewise.warm_seconds and self.fastest_peer):
            return {}
        rivals = {"fastest peer": self.systems[self.fastest_peer]} | self.peers
        return {
            name: figures.warm_seconds / self.tilewise.warm_seconds
            for name, figures in rivals.items()
            if figures.warm_seconds
        }

    @property
    def fastest_specialist(self) -> str | None:
        return _fastest(self.specialists)

    @property
    def time_over_specialist(self) -> float | None:
        if not (self.tilewise.warm_seconds and self.fastest_specialist):
            return None
        return self.tilewise.warm_seconds / self.specialists[self.fastest_specialist].warm_seconds

    @property
    def near_specialist(self) -> bool | None:
        """At most 10% slower than the fastest."""
        ratio = self.time_over_specialist
        return None if ratio is None else ratio <= _SPECIALIST_MARGIN


def compare(program: str, settings: Settings, toolchain: Mapping[str, str], rates: Rates) -> Comparison:
    """`toolchain` is from `shared_toolchain`."""
    workload = PROGRAMS[program]
    budget_bytes = settings.budget_bytes(workload.budget)
    workers, stack = dict[str, Worker](), contextlib.ExitStack()

    def measure_each(names: list[str]) -> dict[str, Outcome]:
        outcomes: dict[str, Outcome] = {}
        for name in names:
            best_seconds = min((each.warm_seconds or math.inf for each, _ in outcomes.values()), default=math.inf)
            warm_runs = 0 if name == "numpy" and name not in settings.systems else LEAST_WARM_RUNS
            job = Job(program, name, settings.scale, budget_bytes, warm_runs, _OUTPACED * best_seconds)
            workers[name] = stack.enter_context(Worker(settings.timeout_seconds, toolchain))
            outcomes[name] = measure(job, workers[name])
        return outcomes

    absences = {
        name: specialist.why_absent()
        for name, specialist in SPECIALISTS.items()
        if program in specialist.programs and SPECIALIST in settings.systems
    }
    with stack:
        specialists = measure_each([name for name, reason in absences.items() if reason is None])
        ours = measure_each(["tilewise"] if "tilewise" in settings.systems else [])
        # NumPy's results are the reference, so it runs even when it is not to be timed.
        peers = measure_each([name for name in _PEERS if name in (*settings.systems, "numpy")])
        if ours:
            take_turns([specialists, ours, peers], workers, _LEAST_SECONDS * min(settings.scale, 1))
    systems = ours | peers
    numpy_figures, references = systems["numpy"]

    limit = None
    if "tilewise" in systems and references:
        with contextlib.suppress(WorkerError):
            limit = limit_of(program, settings, rates, numpy_figures.input_bytes, references)
    return Comparison(
        program,
        workload.group,
        budget_bytes,
        {
            name: numpy_figures if name == "numpy" else _checked(*systems[name], references)
            for name in settings.systems
            if name != SPECIALIST
        },
        {name: _checked(*outcome, references) for name, outcome in specialists.items()},
        {name: reason for name, reason in absences.items() if reason is not None},
        limit,
    )


def take_turns(kinds: Sequence[dict[str, Outcome]], workers: Mapping[str, Worker], least_seconds: float) -> None:
    """Improve the times of the contenders of each kind, which were taken seconds apart and so at different speeds."""
    contenders = [(name, kind) for kind in kinds for name in _contenders(kind)]
    rounds, end = 0, time.monotonic() + least_seconds
    while len(contenders) > 1 and (rounds < _LEAST_ROUNDS or time.monotonic() < end):
        rounds += 1
        for name, kind in contenders:
            kind[name] = _after_a_turn(kind[name][0], workers[name]), kind[name][1]


def _after_a_turn(figures: Measurement, worker: Worker) -> Measurement:
    if figures.failure:
        return figures
    try:
        return replace(figures, warm_seconds=min(figures.warm_seconds, worker.run(take_turn, _TURN_SECONDS)))
    except WorkerError as error:
        return Measurement(failure=str(error))


def _contenders(outcomes: dict[str, Outcome]) -> list[str]:
    times = {name: figures.warm_seconds for name, (figures, _) in outcomes.items() if figures.warm_seconds}
    return [name for name, seconds in times.items() if seconds <= _CONTENDING * min(times.values())]


def _checked(figures: Measurement, results: list[np.ndarray], references: list[np.ndarray]) -> Measurement:
    if figures.failure or not (results and references):
        return figures
    try:
        return replace(figures, error=error_against(results, references))
    except MismatchError as mismatch:
        return Measurement(failure=str(mismatch))


def _fastest(systems: dict[str, Measurement]) -> str | None:
    timed = [name for name, figures in systems.items() if figures.warm_seconds]
    return min(timed, key=lambda name: systems[name].warm_seconds, default=None)
