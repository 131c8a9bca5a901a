"""The gradient of each program within twice its budget, beside `jax.jit(jax.grad(...))` and PyTorch's autograd."""

import functools
from collections.abc import Iterator
from dataclasses import asdict

import numpy as np

import tilewise as tw
from benchmarks.accuracy import MismatchError, error_against
from benchmarks.measure import Measurement, take_figures
from benchmarks.report import format_scratch, format_seconds
from benchmarks.suites import Row, Settings, attempt, summarise_speedups
from benchmarks.systems import gradient_under_jax, gradient_under_torch, weighted_sum
from benchmarks.worker import WorkerError, run_fresh
from benchmarks.workloads import WORKLOADS
from tilewise.units import format_bytes

_PEERS = {"jax": gradient_under_jax, "torch": gradient_under_torch}
_LEAST_WARM_RUNS = 1
"""A peer's run can take many seconds."""
_COLUMNS = "{:>10}{:>10}{:>10}{:>8}{:>10}{:>10}{:>9}{:>15}{:>11}{:>9}  {}"
HEADER = _COLUMNS.format(
    "tilewise", *_PEERS, "ratio", "compile", "scratch", "budget", "peers' scratch", "recompute", "error", ""
)

CASES = [name for name in WORKLOADS if name != "nearest_centre"]  # Its result is integers.


def rows(settings: Settings) -> Iterator[Row]:
    return (attempt(case, _measure, settings) for case in settings.select(CASES))


def closing(rows: list[Row]) -> str:
    compared = [row for row in rows if row.figures["speedup"]]
    return summarise_speedups(compared, "the faster of JAX and PyTorch") if compared else "No peer was measured."


def weights_for(case: str, inputs: list[np.ndarray]) -> list[np.ndarray]:
    """Random ones. With all weights equal, much of a linear program's gradient would sum away."""
    rng, results = np.random.default_rng(1), tw.trace.forest(WORKLOADS[case].fn, *inputs).outputs
    return [rng.standard_normal(result.shape, result.dtype) for result in results]


def gradients_under(peer: str, case: str, arguments: list[np.ndarray]) -> list[np.ndarray]:
    """The arguments are the program's, and then the weights."""
    call = _PEERS[peer](len(WORKLOADS[case].shapes(int)), WORKLOADS[case].fn, arguments, None)()
    return [np.asarray(gradient) for gradient in call()]


def _measure(case: str, settings: Settings) -> Row:
    budget_bytes = settings.budget_bytes(2 * WORKLOADS[case].budget)
    run = functools.partial(run_fresh, settings.timeout_seconds, _under, case, settings.scale, budget_bytes)
    ours, gradients = run("tilewise")
    peers, errors = {}, []
    for system in (system for system in _PEERS if system in settings.systems):
        try:
            peers[system], references = run(system)
        except WorkerError as error:
            peers[system] = Measurement(failure=str(error))
        else:
            errors.append(_checked_error(system, gradients, references))
    finished = [figures for figures in peers.values() if figures.failure is None]
    speedup = min((figures.warm_seconds / ours.warm_seconds for figures in finished), default=None)
    cells = _COLUMNS.format(
        format_seconds(ours.warm_seconds),
        *(format_seconds(peers.get(system, Measurement()).warm_seconds) for system in _PEERS),
        f"{speedup:.2f}" if speedup else "-",
        format_seconds(ours.compile_seconds),
        format_scratch(ours.scratch_bytes),
        format_bytes(budget_bytes),
        format_scratch(min((each.scratch_bytes for each in finished if each.scratch_bytes is not None), default=None)),
        f"{ours.recompute:.2f}",
        f"{max(errors):.1e}" if errors else "-",
        "".join(f"{system}: {each.failure} " for system, each in peers.items() if each.failure),
    )
    systems = {system: asdict(figures) for system, figures in {"tilewise": ours, **peers}.items()}
    figures = {"speedup": speedup, "budget_bytes": budget_bytes, "error": max(errors, default=None), "systems": systems}
    return Row(case, cells, figures, "over budget" if (ours.scratch_bytes or 0) > budget_bytes else None)


def _checked_error(peer: str, gradients: list[np.ndarray], references: list[np.ndarray]) -> float:
    """Half of the digits must agree. In float32 the peers' own gradient of the entropy has only four right."""
    error = error_against(gradients, references)
    if error > np.finfo(references[0].dtype).eps ** 0.5:
        raise MismatchError(f"differs from {peer} by {error:.1e} of the largest magnitude")
    return error


def _under(case: str, scale: float, budget_bytes: int, system: str) -> tuple[Measurement, list[np.ndarray]]:
    fn, inputs = WORKLOADS[case].fn, WORKLOADS[case].inputs(scale)
    count, arguments = len(inputs), inputs + weights_for(case, inputs)
    if system == "tilewise":
        gradient = tw.grad(weighted_sum(fn, count), range(count))
        return take_figures(system, gradient, arguments, budget_bytes, _LEAST_WARM_RUNS)
    return take_figures(system, fn, arguments, budget_bytes, _LEAST_WARM_RUNS, functools.partial(_PEERS[system], count))
