"""Turn comparisons into a table, the means of each group beside its target, and JSON."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from statistics import geometric_mean

from benchmarks.comparison import SPECIALIST, Comparison
from benchmarks.measure import Measurement
from benchmarks.programs import GROUPS
from tilewise.units import format_bytes

_LABELS = "{:<23}{:<11}"
_COLUMNS = _LABELS + "{:>10}{:>12}{:>10}{:>9}{:>14}{:>11}  {}"
HEADER = _COLUMNS.format(
    "program", "system", "warm", "first call", "compile", "error", "scratch", "recompute", ""
).rstrip()
_ENOUGH_OF_LIMIT = 0.85
"""A group that reaches this share of its limits has met its target, whatever its speed-up."""
_FAULTS: dict[str, Callable[[Comparison], bool]] = {
    "failed": lambda each: each.tilewise.failure is not None,
    "over budget": lambda each: each.within_budget is False,
    "slower than a peer": lambda each: each.speedups.get("fastest peer", 1) < 1,
    "more than 10% slower than a specialist": lambda each: each.near_specialist is False,
    "a second or more to compile": lambda each: (each.tilewise.compile_seconds or 0) >= 1,
}
_DERIVED = (
    "within_budget",
    "fastest_peer",
    "speedups",
    "limit_seconds",
    "share_of_limit",
    "fastest_specialist",
    "time_over_specialist",
    "near_specialist",
)


def format_comparison(comparison: Comparison) -> Iterator[str]:
    for row, (system, figures) in enumerate(comparison.systems.items()):
        remark = "; ".join(_verdicts(comparison)) if system == "tilewise" else ""
        yield _format_row(comparison.program if row == 0 else "", system, figures, remark)
    label = "" if comparison.systems else comparison.program
    for name, figures in comparison.specialists.items():
        yield _format_row(label, SPECIALIST, figures, name)
    for name, reason in comparison.skipped.items():
        yield _LABELS.format(label, SPECIALIST) + f"skipped: {reason} ({name})"
    if limit := comparison.limit:
        parts = (f"{name} {format_seconds(seconds)}" for name, seconds in limit.parts.items() if seconds)
        yield _COLUMNS.format("", "limit", format_seconds(limit.seconds), *[""] * 5, ", ".join(parts)).rstrip()


def _format_row(program: str, system: str, figures: Measurement, remark: str) -> str:
    if figures.failure is not None:
        return _LABELS.format(program, system) + f"failed: {figures.failure}" + (f" ({remark})" if remark else "")
    return _COLUMNS.format(
        program,
        system,
        format_seconds(figures.warm_seconds),
        format_seconds(figures.first_call_seconds),
        format_seconds(figures.compile_seconds),
        "-" if figures.error is None else f"{figures.error:.1e}",
        format_scratch(figures.scratch_bytes),
        "-" if figures.recompute is None else f"{figures.recompute:.2f}",
        remark,
    ).rstrip()


def _verdicts(comparison: Comparison) -> Iterator[str]:
    if comparison.within_budget is not None:
        yield f"{'within' if comparison.within_budget else 'OVER'} {format_bytes(comparison.budget_bytes)}"
    if comparison.speedups:
        yield f"{comparison.speedups['fastest peer']:.2f}x {comparison.fastest_peer}"
    if comparison.near_specialist is not None:
        verdict = "within 10%" if comparison.near_specialist else "SLOW"
        yield f"{1 / comparison.time_over_specialist:.2f}x {comparison.fastest_specialist} ({verdict})"
    if comparison.share_of_limit is not None:
        yield f"{comparison.share_of_limit:.0%} of limit"


def format_scratch(scratch_bytes: int | None) -> str:
    return "not measured" if scratch_bytes is None else format_bytes(scratch_bytes)


def format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"


def summarise_groups(comparisons: list[Comparison]) -> dict[str, dict]:
    """For each group with a speed-up: its geometric means, each with the count of programs that it covers.

    `met` is `None` unless every program of the group has a speed-up.
    """
    summaries = {}
    for name, group in GROUPS.items():
        members = [each for each in comparisons if each.program in group.programs and each.speedups]
        if not members:
            continue
        peers = dict.fromkeys(peer for each in members for peer in each.speedups)
        speedups = {peer: _mean([each.speedups.get(peer) for each in members]) for peer in peers}
        shares = [each.share_of_limit for each in members]
        share = geometric_mean(shares) if all(shares) else None
        # To beat a limit shows that the host's rates were measured while it was slow.
        nears_limit = (share or 0) >= _ENOUGH_OF_LIMIT and all((each or 0) <= 1 for each in shares)
        met = speedups["fastest peer"]["mean"] >= group.target or nears_limit
        summaries[name] = {
            "programs": list(group.programs),
            "target": group.target,
            "met": met and all(each.within_budget is not False for each in members),
            "speedups": speedups,
            "share_of_limit": share,
        } | ({} if len(members) == len(group.programs) else {"met": None})
    return summaries


def _mean(ratios: list[float | None]) -> dict[str, float]:
    known = [ratio for ratio in ratios if ratio]
    return {"mean": geometric_mean(known), "covered": len(known)}


def find_faults(comparisons: list[Comparison]) -> dict[str, list[str]]:
    return {fault: [each.program for each in comparisons if has(each)] for fault, has in _FAULTS.items()}


def format_summary(comparisons: list[Comparison]) -> Iterator[str]:
    if summaries := summarise_groups(comparisons):
        yield "\nSpeed-up of tilewise in warm time, geometric mean:"
    for name, summary in summaries.items():
        cells = [_format_mean(peer, len(summary["programs"]), **mean) for peer, mean in summary["speedups"].items()]
        if summary["share_of_limit"] is not None:
            cells.append(f"{summary['share_of_limit']:.0%} of limit")
        verdict = {True: "met", False: "MISSED", None: "-"}[summary["met"]]
        yield f"{name:<10}target {summary['target']:.1f}x {verdict:<8}" + ",  ".join(cells)
    for fault, programs in find_faults(comparisons).items():
        if programs:
            yield f"{fault.capitalize()}: {', '.join(programs)}."


def _format_mean(peer: str, programs: int, mean: float, covered: int) -> str:
    return f"{mean:.2f}x {peer}" + (f" (only {covered} of {programs} programs)" if covered < programs else "")


def as_json(comparisons: list[Comparison]) -> dict[str, object]:
    return {
        "programs": [asdict(each) | {name: getattr(each, name) for name in _DERIVED} for each in comparisons],
        "groups": summarise_groups(comparisons),
        "faults": find_faults(comparisons),
    }
