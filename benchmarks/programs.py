"""The programs of the main table, the groups that they are averaged in, and each group's target."""

from dataclasses import dataclass

from benchmarks.varied import VARIED
from benchmarks.workloads import WORKLOADS

PROGRAMS = WORKLOADS | VARIED


@dataclass(frozen=True)
class Group:
    programs: tuple[str, ...]
    target: float
    """The least geometric mean of the speed-ups over each program's fastest peer."""


def _of_kind(kind: str) -> tuple[str, ...]:
    return tuple(name for name, workload in WORKLOADS.items() if workload.group == kind)


GROUPS = {
    "pairs": Group(_of_kind("pairs"), 5.0),
    "network": Group(_of_kind("network"), 1.7),
    "forest": Group(_of_kind("forest"), 2.2),
    "stream": Group(_of_kind("stream"), 1.5),
    "core": Group(tuple(WORKLOADS), 2.7),
    "varied": Group(tuple(VARIED), 2.2),
}
