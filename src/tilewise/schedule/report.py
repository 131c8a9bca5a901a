"""What `explain` returns: the memory, work and time of a call, its plans, and where it fell back to NumPy.

Making a report costs nothing. Each figure is worked out when it is first asked for.
"""

import textwrap
from collections.abc import Iterator, Sequence
from functools import cached_property

from tilewise.errors import Break, Location
from tilewise.graph.files import is_in_memory, is_load
from tilewise.schedule import explain, html
from tilewise.schedule.cluster.grid import ClusterTarget
from tilewise.schedule.cluster.tasks import Distribution
from tilewise.schedule.explain import Level, Section, Table, counted
from tilewise.schedule.plan import Plan
from tilewise.schedule.work import count_work, recompute
from tilewise.units import format_bytes

_MOST_PLANS = 4
_MOST_BREAKS = 20


class Report:
    """The plans of one call, with a plan between any two `breaks`.

    `stopped` says why the report ends before the function does. `held_bytes` are kept from one plan to the next.
    `budget_bytes` is the user's budget, of which a plan is given only what is not held.
    """

    def __init__(
        self,
        plans: Sequence[Plan],
        breaks: Sequence[Break],
        stopped: str | None = None,
        held_bytes: int = 0,
        budget_bytes: int | None = None,
        result_bytes: int | None = None,
    ) -> None:
        self.plans, self.breaks, self.stopped, self.held_bytes = tuple(plans), tuple(breaks), stopped, held_bytes
        self.budget_bytes = budget_bytes or max((plan.budget_bytes for plan in self.plans), default=0)
        self._result_bytes = result_bytes

    @cached_property
    def peak_bytes(self) -> int:
        """An upper bound on scratch: all that the call allocates except its results."""
        return self.held_bytes + max((plan.peak_bytes for plan in self.plans), default=0)

    @cached_property
    def numpy_bytes(self) -> int:
        """About how much scratch NumPy would need, if each temporary were freed after its last use."""
        return max((level.nbytes for level in self._numpy_levels), default=self.held_bytes)

    @cached_property
    def result_bytes(self) -> int:
        """What the call allocates for its results."""
        if self._result_bytes is not None:
            return self._result_bytes
        outputs = (output for plan in self.plans[-1:] for output in plan.graph.outputs)
        return sum(output.nbytes for output in outputs if is_in_memory(output))

    @cached_property
    def read_bytes(self) -> int:
        """What the plans read from files, in whole chunks and before compression. Each pass counts."""
        return self._file_bytes(loads=True)

    @cached_property
    def written_bytes(self) -> int:
        return self._file_bytes(loads=False)

    def _file_bytes(self, loads: bool) -> int:
        moved = (item for plan in self.plans for item in count_work(plan).file_bytes.items())
        return sum(count for value, count in moved if is_load(value) == loads)

    @cached_property
    def tasks(self) -> int:
        """How many tasks the cluster is given. Without an executor there are none."""
        return sum(each.task_count for each in self._distributions)

    @cached_property
    def moved_bytes(self) -> int:
        """An upper bound on what is sent to, between and from the workers, other than the chunks of `dask.array`s."""
        return sum(each.moved_bytes for each in self._distributions)

    @cached_property
    def flops(self) -> int:
        """The arithmetic of the compiled code. A multiply-add is two."""
        return sum(count_work(plan).flops for plan in self.plans)

    @cached_property
    def recompute(self) -> float:
        """`flops` divided by the same count for the program as written."""
        return recompute(self.flops, sum(count_work(plan).needed_flops for plan in self.plans))

    @cached_property
    def seconds(self) -> float:
        """A model's rough estimate of the time in compiled code."""
        return sum(plan.seconds for plan in self.plans)

    def __repr__(self) -> str:
        """The same as `str`, since a report is asked for in order to be read."""
        return str(self)

    def __str__(self) -> str:
        blocks = ["\n".join(_columns(self._summary()))]
        blocks += map(_table, self._fallbacks())
        for title, loops, tables in self._sections:
            blocks += [title] if title else []
            if loops:
                blocks.append("\n".join(["Loops", *("  " * (row.depth + 1) + row.text for row in loops)]))
            blocks += map(_table, tables)
        return "\n\n".join(blocks)

    def _repr_html_(self) -> str:
        planned = [level for plan in self.plans for level in explain.planned_levels(plan)]
        levels = [Level(duration, nbytes + self.held_bytes) for duration, nbytes in planned]
        memory = html.memory(levels, self._numpy_levels, self.budget_bytes) if levels else ""
        return html.page(self._summary(), memory, self._fallbacks(), self._sections)

    @cached_property
    def _distributions(self) -> list[Distribution]:
        made = {plan: Distribution(plan) for plan in set(self.plans) if isinstance(plan.target, ClusterTarget)}
        return [made[plan] for plan in self.plans if plan in made]

    @cached_property
    def _numpy_levels(self) -> list[Level]:
        levels = (level for plan in self.plans for level in explain.numpy_levels(plan.source))
        return [Level(duration, nbytes + self.held_bytes) for duration, nbytes in levels]

    @cached_property
    def _sections(self) -> list[Section]:
        count, sections = len(self.plans), []
        for number in explain.heaviest(range(count), _MOST_PLANS, lambda n: self.plans[n].seconds):
            plan = self.plans[number]
            figures = f"{format_bytes(plan.peak_bytes)} of scratch, {_duration(plan.seconds)}"
            title = f"Plan {number + 1} of {count}: {figures}" if count > 1 else ""
            sections.append(explain.describe(title, plan, count_work(plan)))
        if count > _MOST_PLANS:
            sections.append(Section(f"... and {counted(count - _MOST_PLANS, 'quicker plan')}", [], []))
        return sections

    def _summary(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = [("Scratch", f"{format_bytes(self.peak_bytes)}. Nothing is compiled.")]
        if self.plans:
            budget = format_bytes(self.budget_bytes)
            threads = max((phase.threads for plan in self.plans for phase in plan.phases), default=1)
            runners = counted(threads, "thread")
            if self._distributions:
                cluster = self._distributions[0].target
                runners = f"{counted(cluster.workers, 'worker')} of {counted(cluster.threads, 'thread')}"
                budget += " on each worker"
            theirs = f"NumPy would need about {format_bytes(self.numpy_bytes)}"
            rows = [
                ("Scratch", f"{format_bytes(self.peak_bytes)} of the budget of {budget}. {theirs}."),
                ("Results", format_bytes(self.result_bytes)),
                ("Work", f"{_flops(self.flops)}, {self.recompute:,.2f} times that of the program as written"),
                ("Time", f"{_duration(self.seconds)} on {runners}"),
            ]
        rows += self._cluster_summary() if self._distributions else []
        if self.read_bytes or self.written_bytes:
            rows.append(("Files", f"{format_bytes(self.read_bytes)} read, {format_bytes(self.written_bytes)} written"))
        rows.append(("Breaks", f"{len(self.breaks):,}, whose work and time are not counted" if self.breaks else "none"))
        return rows + ([("Stopped", self.stopped)] if self.stopped else [])

    def _cluster_summary(self) -> list[tuple[str, ...]]:
        stages = counted(sum(len(each.stages) for each in self._distributions), "stage")
        shards = counted(sum(each.shard_count for each in self._distributions), "shard")
        local = len(self.plans) - len(self._distributions)
        here = f". This process runs {counted(local, 'plan')}, for overwriting a file that is read" if local else ""
        given = format_bytes(max(each.argument_bytes for each in self._distributions))
        return [
            ("Tasks", f"{self.tasks:,}: {shards} in {stages}, and those that send, join and merge pieces{here}"),
            ("Moved", f"at most {format_bytes(self.moved_bytes)}. A shard is given up to {given} of the arguments"),
        ]

    def _fallbacks(self) -> list[Table]:
        places = [(Location(file, line), reason) for file, line, reason in self.breaks[:_MOST_BREAKS]]
        rows: list[tuple[str, ...]] = [(str(at), reason, explain.source_line(at)) for at, reason in places]
        note = f"... and {len(self.breaks) - len(rows):,} more, in `.breaks`" if len(self.breaks) > len(rows) else ""
        return [Table("Fell back to NumPy", ("line", "reason", "source"), rows, note)] if rows else []


def _columns(rows: Sequence[tuple[str, ...]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _table(table: Table) -> str:
    lines = [*_columns([table.header, *table.rows]), *filter(None, [table.note])]
    return f"{table.title}\n" + textwrap.indent("\n".join(lines), "  ")


def _flops(count: int) -> str:
    """
    >>> _flops(999), _flops(999_999), _flops(34_400_000_000)
    ('999 flop', '1 Mflop', '34.4 Gflop')
    """
    rounded = float(f"{count:.3g}")
    power = sum(rounded >= 1000**n for n in range(1, 7))
    return f"{rounded / 1000**power:g} {' kMGTPE'[power].strip()}flop"


def _duration(seconds: float) -> str:
    """
    >>> _duration(1e-5), _duration(0.2345), _duration(4000)
    ('under 1 ms', 'about 230 ms', 'about 1.1 h')
    """
    for unit, length in (("d", 86_400), ("h", 3600), ("min", 60), ("s", 1), ("ms", 1e-3)):
        if seconds >= length:
            return f"about {float(f'{seconds / length:.2g}'):,g} {unit}"
    return "under 1 ms"
