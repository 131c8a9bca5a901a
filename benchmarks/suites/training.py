"""A training step of distilgpt2 in a quarter of eager PyTorch's activation memory, and at most 1.3 times its time.

The step is the loss and all the gradients, without dropout. Activation memory is the peak rise in resident memory
over a step, less the gradients. The budget is a quarter of what eager PyTorch was just measured to take, less a margin.
Errors are against a step in float64, because some of eager's own gradients have only two good digits.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from benchmarks import hub
from benchmarks.accuracy import MismatchError, error_against
from benchmarks.report import format_seconds
from benchmarks.suites import Row, Settings, attempt
from benchmarks.turns import timed
from benchmarks.worker import WorkerError, run_fresh
from tilewise.resident import PeakMeter
from tilewise.units import format_bytes

CASES = {"distilgpt2 4 x 1024": (4, 1024)}
_MOST_MEMORY, _BUDGET_SHARE, _MOST_TIME = 0.25, 0.24, 1.3
_MOST_ERROR_RATIO = 3
_STEPS = 2
_COLUMNS = "{:>10}{:>10}{:>7}{:>10}{:>10}{:>7}{:>12}{:>9}{:>9}  {}"
HEADER = _COLUMNS.format(
    "tilewise", "eager", "ratio", "memory", "eager's", "ratio", "first step", "error", "eager's", ""
)


class Steps(NamedTuple):
    first_seconds: float
    seconds: float
    activation_bytes: int | None
    results: list[np.ndarray]


def rows(settings: Settings) -> Iterator[Row]:
    return (attempt(case, _measure, settings) for case in settings.select(CASES))


def closing(rows: list[Row]) -> str:
    memory, time = (max(row.figures[name] for row in rows) for name in ("memory_ratio", "time_ratio"))
    return f"At most {memory:.2f} of eager's activation memory, in at most {time:.2f} times its time."


def _measure(case: str, settings: Settings) -> Row:
    batch, length = CASES[case]
    problem = hub.download(hub.GPT2), batch, settings.scaled(length)
    eager = run_fresh(settings.timeout_seconds, take_steps, *problem, None, _STEPS)
    if eager.activation_bytes is None:
        raise WorkerError("resident memory cannot be measured on this system")
    budget_bytes = settings.budget_bytes(round(_BUDGET_SHARE * eager.activation_bytes))
    ours = run_fresh(settings.timeout_seconds, take_steps, *problem, budget_bytes, _STEPS)
    exact = run_fresh(settings.timeout_seconds, exact_results, *problem)
    error, eager_error = (error_against(each.results, exact) for each in (ours, eager))
    if error > _MOST_ERROR_RATIO * eager_error:
        raise MismatchError(f"its error is {error:.1e} of the largest magnitude, and eager's {eager_error:.1e}")
    time_ratio, memory_ratio = ours.seconds / eager.seconds, ours.activation_bytes / eager.activation_bytes
    cells = _COLUMNS.format(
        format_seconds(ours.seconds),
        format_seconds(eager.seconds),
        f"{time_ratio:.2f}",
        format_bytes(ours.activation_bytes),
        format_bytes(eager.activation_bytes),
        f"{memory_ratio:.2f}",
        format_seconds(ours.first_seconds),
        f"{error:.1e}",
        f"{eager_error:.1e}",
        "SLOW" if time_ratio > _MOST_TIME else "",
    )
    figures = {"time_ratio": time_ratio, "memory_ratio": memory_ratio, "budget_bytes": budget_bytes, "error": error}
    figures["eager_error"] = eager_error
    figures |= {name: each._replace(results=None)._asdict() for name, each in (("tilewise", ours), ("eager", eager))}
    over = ours.activation_bytes > min(budget_bytes, settings.budget_bytes(_MOST_MEMORY * eager.activation_bytes))
    return Row(case, cells, figures, f"over the budget of {format_bytes(budget_bytes)}" if over else None)


def take_steps(directory: str, batch: int, length: int, budget_bytes: int | None, count: int) -> Steps:
    """A first step, and then `count` that are measured. Without a budget they are eager."""
    import torch

    from benchmarks import networks

    model, ids = networks.gpt2(directory), networks.tokens(directory, batch, length)

    def loss_of(ids: torch.Tensor) -> torch.Tensor:
        return model(ids, labels=ids, use_cache=False).loss

    if budget_bytes is not None:
        options = {"memory": budget_bytes, "strict": True}
        loss_of = torch.compile(loss_of, backend="tilewise", options=options, fullgraph=True)

    def step() -> torch.Tensor:
        model.zero_grad()
        loss = loss_of(ids)
        loss.backward()
        return loss.detach()

    first_seconds = timed(step)[1]
    model.zero_grad()
    meter = PeakMeter()
    losses, runs = zip(*(timed(step) for _ in range(count)), strict=True)
    results = [losses[-1].numpy(), *(parameter.grad.numpy() for parameter in model.parameters())]
    return Steps(first_seconds, min(runs), meter.scratch_bytes(sum(each.nbytes for each in results)), results)


def exact_results(directory: str, batch: int, length: int) -> list[np.ndarray]:
    """The loss and the gradients in float64, a sequence at a time, and then rounded."""
    import torch

    from benchmarks import networks

    model, total = networks.gpt2(directory).double(), torch.zeros((), dtype=torch.float64)
    for ids in networks.tokens(directory, batch, length):
        loss = torch.nn.functional.cross_entropy(model(ids[None], use_cache=False).logits[0, :-1], ids[1:]) / batch
        loss.backward()
        total += loss.detach()
    return [each.float().numpy() for each in (total, *(parameter.grad for parameter in model.parameters()))]
