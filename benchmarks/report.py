"""Turn measurements into verdicts, a table and JSON.

A speed-up is a peer's warm time over tilewise's, so that more than 1 means tilewise is faster.
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from statistics import geometric_mean

from benchmarks.measure import Measurement
from benchmarks.programs import GROUPS
from tilewise.units import format_bytes

_COLUMNS = "{:<23}{:<10}{:>10}{:>12}{:>10}{:>9}{:>14}{:>11}  {}"
HEADER = _COLUMNS.format(
    "program", "system", "warm", "first call", "compile", "error", "scratch", "recompute", ""
).rstrip()


@dataclass(frozen=True)
class Comparison:
    """One program under several systems."""

    program: str
    group: str
    budget_bytes: int
    systems: dict[str, Measurement]
    peak_flops_per_second: float | None = None
    """The host's, in the program's dtype, where arithmetic is what limits the program."""

    @property
    def tilewise(self) -> Measurement:
        return self.systems.get("tilewise", Measurement())

    @property
    def within_budget(self) -> bool | None:
        scratch_bytes = self.tilewise.scratch_bytes
        return None if scratch_bytes is None else scratch_bytes <= self.budget_bytes

    @property
    def share_of_peak(self) -> float | None:
        """Neither work that is repeated nor work that is avoided counts."""
        ours = self.tilewise
        if not (self.peak_flops_per_second and ours.warm_seconds and ours.written_flops):
            return None
        return ours.written_flops * min(ours.recompute, 1) / ours.warm_seconds / self.peak_flops_per_second

    @property
    def fastest_peer(self) -> str | None:
        peers = [name for name, figures in self.systems.items() if name != "tilewise" and figures.warm_seconds]
        return min(peers, key=lambda name: self.systems[name].warm_seconds, default=None)

    @property
    def speedups(self) -> dict[str, float]:
        """Over each peer that ran, and over the fastest of them."""
        if not (self.tilewise.warm_seconds and self.fastest_peer):
            return {}
        rivals = {"fastest peer": self.systems[self.fastest_peer]} | self.systems
        return {
            name: figures.warm_seconds / self.tilewise.warm_seconds
            for name, figures in rivals.items()
            if name != "tilewise" and figures.warm_seconds
        }


def format_comparison(comparison: Comparison) -> Iterator[str]:
    for row, (system, figures) in enumerate(comparison.systems.items()):
        program = comparison.program if row == 0 else ""
        if figures.failure is not None:
            yield f"{program:<23}{system:<10}failed: {figures.failure}"
            continue
        yield _COLUMNS.format(
            program,
            system,
            format_seconds(figures.warm_seconds),
            format_seconds(figures.first_call_seconds),
            format_seconds(figures.compile_seconds),
            "-" if figures.error is None else f"{figures.error:.1e}",
            format_scratch(figures.scratch_bytes),
            "-" if figures.recompute is None else f"{figures.recompute:.2f}",
            "; ".join(_verdicts(comparison)) if system == "tilewise" else "",
        ).rstrip()


def _verdicts(comparison: Comparison) -> Iterator[str]:
    if comparison.within_budget is not None:
        yield f"{'within' if comparison.within_budget else 'OVER'} {format_bytes(comparison.budget_bytes)}"
    if comparison.speedups:
        yield f"{comparison.speedups['fastest peer']:.2f}x {comparison.fastest_peer}"
    if comparison.share_of_peak is not None:
        yield f"{comparison.share_of_peak:.0%} of peak"


def format_scratch(scratch_bytes: int | None) -> str:
    return "not measured" if scratch_bytes is None else format_bytes(scratch_bytes)


def format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"


def mean_speedups(comparisons: list[Comparison]) -> dict[str, dict[str, dict[str, float]]]:
    """By group and then by peer: the geometric mean, and how many of the group's programs it covers."""
    means = {}
    for name, group in GROUPS.items():
        members = [comparison.speedups for comparison in comparisons if comparison.program in group.programs]
        for peer in dict.fromkeys(peer for speedups in members for peer in speedups):
            ratios = [speedups[peer] for speedups in members if peer in speedups]
            mean = {"speedup": geometric_mean(ratios), "covered": len(ratios), "programs": len(group.programs)}
            means.setdefault(name, {})[peer] = mean
    return means


def format_means(comparisons: list[Comparison]) -> Iterator[str]:
    means = mean_speedups(comparisons)
    if means:
        yield "\nSpeed-up of tilewise in warm time, geometric mean:"
    for name, peers in means.items():
        cells = ",  ".join(_format_mean(peer, **mean) for peer, mean in peers.items())
        yield f"{name:<10}target {GROUPS[name].target:.1f}x  {cells}"


def _format_mean(peer: str, speedup: float, covered: int, programs: int) -> str:
    return f"{speedup:.2f}x {peer}" + (f" (only {covered} of {programs} programs)" if covered < programs else "")


def as_json(comparisons: list[Comparison]) -> dict[str, object]:
    verdicts = ("within_budget", "fastest_peer", "speedups", "share_of_peak")
    return {
        "programs": [asdict(each) | {name: getattr(each, name) for name in verdicts} for each in comparisons],
        "groups": mean_speedups(comparisons),
    }
