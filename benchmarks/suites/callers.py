"""Exported functions, called from C and Rust: within 10% of their speed in Python, and within their budgets."""

import functools
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import tilewise as tw
from benchmarks import workloads
from benchmarks.accuracy import checked_error
from benchmarks.report import format_scratch, format_seconds
from benchmarks.suites import Row, Settings, attempt
from benchmarks.systems import jit_strictly
from benchmarks.turns import timed
from benchmarks.worker import Worker, WorkerError
from tilewise.export.bindings.stubgen import stubgen
from tilewise.units import format_bytes

PARTICLE = np.dtype([("position", "f8", 3), ("velocity", "f8", 3), ("mass", "f8"), ("id", "i4")], align=True)
_SOURCES = Path(__file__).parents[1] / "callers"
_LANGUAGES = ("c", "rust")
_MOST_SLOWDOWN = 1.1
_ROUNDS = 5
_TURN_SECONDS = 0.4
_COLUMNS = "{:>10}{:>10}{:>7}{:>10}{:>10}{:>7}{:>10}{:>9}  {}"
HEADER = _COLUMNS.format("python", "c", "ratio", "scratch", "rust", "ratio", "scratch", "budget", "")

# The program, and what its long axes are multiplied by. A short call shows the cost of starting threads.
CASES = {"attention": ("attention", 1), "gravity": ("gravity", 1), "gravity, short": ("gravity", 0.125)}


def gravity(particles: np.ndarray) -> np.ndarray:
    return workloads.gravity(particles["position"], particles["mass"])


def rows(settings: Settings) -> Iterator[Row]:
    return (attempt(case, _measure, settings) for case in settings.select(CASES))


def closing(rows: list[Row]) -> str:
    ratios = {f"{row.case} from {name}": row.figures[name]["ratio"] for row in rows for name in _LANGUAGES}
    worst = max(ratios, key=ratios.get)
    return f"Time over that of the Executable in Python: at most {ratios[worst]:.2f} ({worst})."


def _measure(case: str, settings: Settings) -> Row:
    name, size = CASES[case]
    budget_bytes = settings.budget_bytes(workloads.WORKLOADS[name].budget)
    job, turn_seconds = (name, size * settings.scale, budget_bytes), _TURN_SECONDS * min(settings.scale, 1)
    with tempfile.TemporaryDirectory() as temporary, Worker(settings.timeout_seconds) as python:
        folder = Path(temporary)
        files, wanted = python.run(_export, job, folder)
        programs = {"c": _build_c(name, len(files), folder), "rust": _build_rust(name, len(files), folder)}
        seconds = {system: [] for system in ("python", *_LANGUAGES)}
        scratch_bytes, errors = dict.fromkeys(_LANGUAGES, 0), {}
        for _ in range(_ROUNDS):
            seconds["python"].append(python.run(_turn, job, turn_seconds))
            for language, program in programs.items():
                best, rise = _run(
                    [program, turn_seconds, wanted.nbytes, *files], folder, settings.timeout_seconds
                ).split()
                seconds[language].append(float(best))
                scratch_bytes[language] = max(scratch_bytes[language], int(rise))
                got = np.fromfile(folder / "result.bin", wanted.dtype).reshape(wanted.shape)
                errors[language] = checked_error([got], [wanted])

    figures = {"python": {"warm_seconds": min(seconds["python"])}, "budget_bytes": budget_bytes}
    cells = [format_seconds(min(seconds["python"]))]
    for language in _LANGUAGES:
        best, scratch = min(seconds[language]), scratch_bytes[language] if sys.platform == "linux" else None
        ratio = best / min(seconds["python"])
        figures[language] = {"warm_seconds": best, "ratio": ratio, "scratch_bytes": scratch, "error": errors[language]}
        cells += [format_seconds(best), f"{ratio:.2f}", format_scratch(scratch)]
    slow = any(figures[language]["ratio"] > _MOST_SLOWDOWN for language in _LANGUAGES)
    line = _COLUMNS.format(*cells, format_bytes(budget_bytes), "SLOW" if slow else "")
    return Row(case, line, figures, "over budget" if max(scratch_bytes.values()) > budget_bytes else None)


@functools.cache
def _compiled(name: str, scale: float, budget_bytes: int) -> tuple[tw.Executable, list[np.ndarray]]:
    function, inputs = workloads.WORKLOADS[name].fn, workloads.WORKLOADS[name].inputs(scale)
    if name == "gravity":
        particles = np.zeros(len(inputs[0]), PARTICLE)
        particles["position"], particles["mass"] = inputs
        function, inputs = gravity, [particles]
    return jit_strictly(function, budget_bytes).compile(*inputs), inputs


def _export(job: tuple, folder: Path) -> tuple[list[Path], np.ndarray]:
    """A file for each input, and the result in Python."""
    executable, inputs = _compiled(*job)
    executable.export(folder / "export")
    files = [folder / f"input{position}.bin" for position in range(len(inputs))]
    for array, file in zip(inputs, files, strict=True):
        array.tofile(file)
    return files, executable(*inputs)


def _turn(job: tuple, seconds: float) -> float:
    executable, inputs = _compiled(*job)
    runs, start = [], time.perf_counter()
    while len(runs) < 2 or time.perf_counter() - start < seconds:
        runs.append(timed(lambda: executable(*inputs))[1])
    return min(runs)


def _build_c(name: str, count: int, folder: Path) -> Path:
    stubgen([folder / "export"], "c", out := folder / "c", "tilewise", None)
    call = f"-DCALL=tw_{name}({''.join(f'inputs[{n}], ' for n in range(count))}result, &context)"
    flags = ["-O2", "-Wall", "-Wextra", "-Werror", "-I.", "-L.", f"-l{name}", f"-Wl,-rpath,{out}"]
    _run(["cc", call, _SOURCES / "caller.c", "-o", "caller", *flags], out)
    return out / "caller"


def _build_rust(name: str, count: int, folder: Path) -> Path:
    stubgen([folder / "export"], "rust", out := folder / "rust", "tilewise", None)
    call = f"bindings::{name}({''.join(f'&inputs[{n}], ' for n in range(count))}&mut result)"
    (out / "src/main.rs").write_text((_SOURCES / "caller.rs").read_text().replace("CALL", call))
    flags = ["--target-dir", "target", "--", "-C", f"link-arg=-Wl,-rpath,{out}"]
    _run(["cargo", "rustc", "--offline", "--release", "--bin", "bindings", *flags], out)
    return out / "target/release/bindings"


def _run(command: list, folder: Path, timeout_seconds: float | None = None) -> str:
    if shutil.which(command[0]) is None:
        raise WorkerError(f"{command[0]} is not installed")
    try:
        done = subprocess.run(
            [*map(str, command)], cwd=folder, capture_output=True, text=True, timeout=timeout_seconds, check=False
        )
    except subprocess.TimeoutExpired:
        raise WorkerError(f"timed out after {timeout_seconds:g} s") from None
    if done.returncode:
        raise WorkerError(f"{Path(command[0]).name} ended with status {done.returncode}: {done.stderr.strip()}")
    return done.stdout
