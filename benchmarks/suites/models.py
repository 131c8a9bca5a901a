"""Pretrained networks under `torch.compile(backend="tilewise")`: eager PyTorch's results, at least as fast.

Each system has a process of its own, and they take turns. "torch" among the systems adds the default `torch.compile`.
The case `generate` is timed on a prompt of a new length each time, so it includes the planning that new lengths need.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from benchmarks import hub
from benchmarks.accuracy import MismatchError, checked_error
from benchmarks.report import format_seconds
from benchmarks.suites import Row, Settings, attempt, summarise_speedups
from benchmarks.turns import keep, take_turn, timed
from benchmarks.worker import Worker

# The model, the batch, and the side of an image or the length of a sequence.
CASES = {
    "resnet18 1 x 224": (hub.RESNET, 1, 224),
    "resnet18 8 x 224": (hub.RESNET, 8, 224),
    "minilm 16 x 128": (hub.MINILM, 16, 128),
    "distilgpt2 1 x 512": (hub.GPT2, 1, 512),
    "distilgpt2 generate": (hub.GPT2, 1, 32),
}
_BUDGET_BYTES = 10**9
_ROUNDS = 5
_TURN_SECONDS = 0.7
_COLUMNS = "{:>10}{:>10}{:>15}{:>12}{:>14}{:>12}{:>9}  {}"
HEADER = _COLUMNS.format("tilewise", "eager", "torch.compile", "over eager", "over compile", "first call", "error", "")


def rows(settings: Settings) -> Iterator[Row]:
    return (attempt(case, _measure, settings) for case in settings.select(CASES))


def closing(rows: list[Row]) -> str:
    return summarise_speedups(rows, "eager PyTorch")


def _measure(case: str, settings: Settings) -> Row:
    directory = hub.download(CASES[case][0])
    systems = ["tilewise", "eager", *["inductor"] * ("torch" in settings.systems)]
    with contextlib.ExitStack() as stack:
        workers = {system: stack.enter_context(Worker(settings.timeout_seconds)) for system in systems}
        first = {system: workers[system].run(prepare, case, system, directory, settings) for system in systems}
        turn_seconds = _TURN_SECONDS * min(settings.scale, 1)
        turns = [{system: workers[system].run(take_turn, turn_seconds) for system in systems} for _ in range(_ROUNDS)]
    seconds = {system: min(turn[system] for turn in turns) for system in systems}
    (result, first_seconds), (reference, _) = first["tilewise"], first["eager"]
    if reference.dtype.kind != "f" and not np.array_equal(result, reference):
        raise MismatchError("its tokens are not eager's")
    error = checked_error([result], [reference]) if reference.dtype.kind == "f" else 0.0
    speedups = {system: seconds[system] / seconds["tilewise"] for system in systems}
    cells = _COLUMNS.format(
        *(format_seconds(seconds[each]) if each in seconds else "-" for each in ("tilewise", "eager", "inductor")),
        *(f"{speedups[each]:.2f}" if each in speedups else "-" for each in ("eager", "inductor")),
        format_seconds(first_seconds),
        f"{error:.1e}",
        "SLOW" if speedups["eager"] < 1 else "",
    )
    figures = {"seconds": seconds, "speedup": speedups["eager"], "first_call_seconds": first_seconds, "error": error}
    return Row(case, cells, figures)


def prepare(case: str, system: str, directory: str, settings: Settings) -> tuple[np.ndarray, float]:
    """The result of the first call, and its time."""
    import torch

    from benchmarks import networks

    name, batch, length = CASES[case]
    length = settings.scaled(length)
    torch.set_grad_enabled(False)
    model = {hub.RESNET: networks.resnet, hub.MINILM: networks.minilm, hub.GPT2: networks.gpt2}[name](directory)
    if system != "eager":
        options = {"memory": settings.budget_bytes(_BUDGET_BYTES), "strict": True} if system == "tilewise" else None
        model.forward = torch.compile(model.forward, backend=system, options=options, fullgraph=True)
    if name == hub.RESNET:
        images = torch.randn(batch, 3, length, length, generator=torch.Generator().manual_seed(0))
        call = functools.partial(model, images)
    elif name == hub.MINILM:
        ids = networks.tokens(directory, batch, length)
        mask = (torch.arange(length) < torch.linspace(length / 2, length, batch)[:, None]).long()
        call = lambda: model(ids, attention_mask=mask).last_hidden_state  # noqa: E731
    elif case.endswith("generate"):
        call = _generating(model, networks.tokens(directory, batch, 1024), length)
    else:
        ids = networks.tokens(directory, batch, length)
        call = lambda: model(ids, use_cache=False).logits  # noqa: E731
    keep(call)
    result, seconds = timed(call)
    if case.endswith("generate"):
        call()  # Dynamo makes one more graph when it first sees a prompt of another length.
    return result.numpy(), seconds


def _generating(model: object, text: object, count: int) -> Callable:
    """Each call adds `count` tokens to a prompt that is as long as the last call's result."""
    lengths = itertools.count(count, count)

    def generate() -> object:
        prompt = text[:, : next(lengths)].clone()
        counts = {"min_new_tokens": count, "max_new_tokens": count}
        return model.generate(prompt, attention_mask=prompt * 0 + 1, do_sample=False, pad_token_id=0, **counts)

    return generate
