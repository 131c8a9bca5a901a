"""Run the benchmark programs under tilewise, NumPy, jax.jit and torch.compile, each in a fresh process.

warm        the best of at least three runs after the first, or of one if another peer is twice as fast
first call  compiling with all caches off, and the first execution
error       the largest difference from NumPy over the largest magnitude; for integers, the share that differ
scratch     the peak rise in resident memory from the first execution on, less the results
recompute   the flops that tilewise plans over the flops of the program as written
specialist  a version written by hand for speed, which is not counted among the peers
limit       a lower bound on the time, from this host's measured arithmetic and memory

The exit status is 1 if tilewise fails or exceeds a budget, or a case of a suite fails. In the table of programs a
peer's failure is only reported.
"""

import argparse
import compileall
import difflib
import importlib
import json
import math
import pkgutil
import sys
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import tilewise
from benchmarks import report, suites
from benchmarks.comparison import SPECIALIST, compare
from benchmarks.limits import Rates
from benchmarks.machine import describe_machine
from benchmarks.programs import GROUPS, PROGRAMS
from benchmarks.suites import Settings
from benchmarks.systems import SYSTEMS
from benchmarks.worker import shared_toolchain

SUITES = {
    module.name: importlib.import_module(f"{suites.__name__}.{module.name}")
    for module in pkgutil.iter_modules(suites.__path__)
}
_SYSTEMS = (*SYSTEMS, SPECIALIST)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse_arguments(argv)
    # pip gives the peers their bytecode. A checkout has none where Python is told not to write it.
    compileall.compile_dir(Path(tilewise.__file__).parent, quiet=2)
    machine = describe_machine()
    print(", ".join(f"{name} {value}" for name, value in machine.items()))
    saved = {"machine": machine, "scale": arguments.scale, "budget_scale": arguments.budget_scale}

    # Called after every case, so that an interrupted run keeps what it has measured.
    def save(figures: dict[str, object]) -> None:
        saved.update(figures)
        if arguments.json is not None:
            arguments.json.write_text(json.dumps(saved, indent=2) + "\n")

    settings = Settings(
        arguments.scale, arguments.budget_scale, arguments.timeout, tuple(arguments.systems), tuple(arguments.only)
    )
    passed = [_run_programs(arguments.programs, settings, save)] if arguments.programs else []
    passed += [_run_suite(name, settings, save) for name in arguments.suites]
    return int(not all(passed))


def _run_programs(programs: list[str], settings: Settings, save: Callable[[dict], None]) -> bool:
    print(f"\n{report.HEADER}", flush=True)
    comparisons, rates = [], Rates(settings.timeout_seconds)
    with shared_toolchain() as toolchain:
        for program in programs:
            comparisons.append(compare(program, settings, toolchain, rates))
            print(*report.format_comparison(comparisons[-1]), sep="\n", flush=True)
            save(report.as_json(comparisons))
    for line in report.format_summary(comparisons):
        print(line)
    return not any(each.tilewise.failure is not None or each.within_budget is False for each in comparisons)


def _run_suite(name: str, settings: Settings, save: Callable[[dict], None]) -> bool:
    suite, rows = SUITES[name], []
    width = max(map(len, [name, *suite.CASES])) + 1
    print(f"\n{name:<{width}}{suite.HEADER}".rstrip(), flush=True)
    for row in suite.rows(settings):
        rows.append(row)
        failure = f"FAILED: {row.failure}" if row.failure else ""
        print(f"{row.case:<{width}}{row.cells}{failure}".rstrip(), flush=True)
        save({name: [{"case": each.case, "failure": each.failure} | each.figures for each in rows]})
    measured = [row for row in rows if row.figures]
    if not measured:
        print("No case was measured." if rows else f"No case has any of {list(settings.only)} in its name.")
        return False
    coverage = f" Only {len(measured)} of {len(rows)} cases were measured." if len(measured) < len(rows) else ""
    print(suite.closing(measured) + coverage)
    return not any(row.failure for row in rows)


def _parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    listing = (f"{group:<10}{' '.join(_programs([group]))}" for group in GROUPS)
    claims = (f"{name:<14}{suite.__doc__.splitlines()[0]}" for name, suite in SUITES.items())
    parser = argparse.ArgumentParser(
        prog="dev bench",
        description=__doc__,
        epilog="\n  ".join(["groups and their programs:", *listing]) + "\n  ".join(["\n\nsuites:", *claims]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("programs", nargs="*", metavar="PROGRAM", help="a program, a group or a suite (default: all programs)")
    add("--only", action="append", default=[], metavar="TEXT", help="of a suite, the cases with TEXT in their names")
    add("--systems", nargs="+", default=list(_SYSTEMS), metavar="NAME", help=f"any of {', '.join(_SYSTEMS)}")
    add("--scale", type=_positive, default=1.0, metavar="X", help="multiply the long axes by X")
    add("--budget-scale", type=_positive, default=1.0, metavar="X", help="multiply the memory budgets by X")
    add("--timeout", type=_positive, default=600.0, metavar="SECONDS", help="for one measurement (default: 600)")
    add("--json", type=Path, metavar="FILE", help="also write the figures to FILE")
    arguments = parser.parse_intermixed_args(argv)

    def known(words: list[str], kind: str, choices: Collection[str]) -> list[str]:
        names = [name for word in words for name in word.replace(",", " ").split()]
        for name in names:
            if name not in choices:
                similar = difflib.get_close_matches(name, choices, n=1)
                hint = f"Did you mean {similar[0]!r}?" if similar else f"Choose from {', '.join(choices)}."
                parser.error(f"unknown {kind} {name!r}. {hint}")
        return names

    # `--systems` takes every word after it, and some of them may be programs.
    selectable = [*PROGRAMS, *GROUPS, *SUITES]
    trailing = [word for word in arguments.systems if word in selectable]
    systems = known([word for word in arguments.systems if word not in trailing], "system", _SYSTEMS)
    if not systems:
        parser.error(f"--systems needs at least one of {', '.join(_SYSTEMS)}.")
    arguments.systems = [system for system in _SYSTEMS if system in systems]
    names = known(arguments.programs + trailing, "program", selectable) or list(GROUPS)
    arguments.programs, arguments.suites = _programs(names), [name for name in SUITES if name in names]
    if arguments.only and not arguments.suites:
        parser.error("--only chooses among the cases of a suite, and no suite is named.")
    if arguments.json is not None and (arguments.json.is_dir() or not arguments.json.parent.is_dir()):
        parser.error(f"--json needs a file in a directory that exists, not {arguments.json}.")
    return arguments


def _programs(names: list[str]) -> list[str]:
    chosen = {program for name in names for program in (GROUPS[name].programs if name in GROUPS else [name])}
    return [program for program in PROGRAMS if program in chosen]


def _positive(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive number, not {text!r}")
    return number


if __name__ == "__main__":
    sys.exit(main())
