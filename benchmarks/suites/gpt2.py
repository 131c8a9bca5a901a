"""GPT-2 in plain NumPy, on its published weights: the same tokens, at least 1.5 times as fast on 512 of them."""

import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import tilewise as tw
from benchmarks.accuracy import MismatchError
from benchmarks.report import format_seconds
from benchmarks.suites import Row, Settings, attempt, summarise_speedups
from benchmarks.turns import timed
from benchmarks.worker import run_fresh
from examples import gpt2

_LEAST_SPEEDUP = 1.5
_TOKENS = 512
_ROUNDS = 4
_REST_SECONDS = 0.2
"""After a product, OpenBLAS's threads spin for a while."""
_TEXT = Path(__file__).parent.parent.parent / "LICENSE"

CASES = {"logits": gpt2.forward, "likeliest tokens": gpt2.predict}
_COLUMNS = "{:>10}{:>10}{:>8}{:>12}{:>14}  {}"
HEADER = _COLUMNS.format("numpy", "tilewise", "speed", "first call", "same tokens", "")


def rows(settings: Settings) -> Iterator[Row]:
    return (attempt(case, _measure, settings) for case in settings.select(CASES))


def closing(rows: list[Row]) -> str:
    return summarise_speedups(rows, "NumPy")


def _measure(case: str, settings: Settings) -> Row:
    try:
        files = gpt2.download()  # Here, since a worker's caches are empty.
    except (ImportError, OSError) as error:
        return Row(case, "", failure=f"{gpt2.MODEL} could not be downloaded: {error}".partition("\n")[0])
    count = settings.scaled(_TOKENS)
    figures = run_fresh(settings.timeout_seconds, _run, case, files, min(count, _TOKENS))
    if figures["same_tokens"] < figures["tokens"]:
        raise MismatchError(f"only {figures['same_tokens']} of {figures['tokens']} tokens are NumPy's")
    speedup = figures["numpy_seconds"] / figures["warm_seconds"]
    cells = _COLUMNS.format(
        format_seconds(figures["numpy_seconds"]),
        format_seconds(figures["warm_seconds"]),
        f"{speedup:.2f}x",
        format_seconds(figures["first_call_seconds"]),
        f"{figures['same_tokens']} of {figures['tokens']}",
        "SLOW" if speedup < _LEAST_SPEEDUP else "",
    )
    return Row(case, cells, figures | {"speedup": speedup})


def _run(case: str, files: dict[str, str], count: int) -> dict[str, float]:
    """The two take turns, and each has its best time."""
    tokenizer, weights, heads = gpt2.load(files)
    tokens = np.array(tokenizer.encode(" ".join(_TEXT.read_text().split())).ids[:count])
    systems = CASES[case], tw.jit(CASES[case], strict=True)
    runs: tuple[list[float], ...] = ([], [])
    chosen = []
    for _ in range(_ROUNDS):
        for function, seconds in zip(systems, runs, strict=True):
            time.sleep(_REST_SECONDS)
            result, elapsed = timed(lambda function=function: function(tokens, weights, heads))
            seconds.append(elapsed)
            chosen.append(result if result.ndim == 1 else result.argmax(axis=-1))
            del result
    return {
        "tokens": len(tokens),
        "same_tokens": int(np.all(np.equal(chosen, chosen[0]), axis=0).sum()),
        "numpy_seconds": min(runs[0]),
        "warm_seconds": min(runs[1][1:]),
        "first_call_seconds": runs[1][0],
    }
