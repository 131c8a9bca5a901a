"""Put a plan in a user's terms: its loops, its values, the lines that they come from, and its memory over time.

Everything here is plain text and numbers, for `report` to print and `html` to draw. However large the plan, each list
stays short: it keeps what costs most, and says how much it left out.
"""

import enum
import itertools
import linecache
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from tilewise.errors import Location
from tilewise.graph import nodes
from tilewise.graph.files import is_load, transfer
from tilewise.graph.nodes import Apply, Graph, Map, Opaque, Operation, Read, Reduce, Scan, Value
from tilewise.schedule.plan import Compute, Loop, Multiply, Partials, Phase, Plan, Space, Step
from tilewise.schedule.validate.iterations import depths, followed_depth, placed_steps, trips
from tilewise.schedule.validate.memory import shared_lifetimes
from tilewise.schedule.work import Work, operation_flops
from tilewise.units import format_bytes

T = TypeVar("T")

_MOST_NESTS = 16
_MOST_ROWS = 30
_MOST_VALUES = 16
_MOST_LINES = 20
_MOST_OPERATIONS = 5
_SPELLINGS = {"accumulate": "add", "exp_sums": "streaming softmax", "exp_sums_linear": "streaming softmax"}


class Kind(enum.Enum):
    PARALLEL_LOOP = enum.auto()
    LOOP = enum.auto()
    STEP = enum.auto()
    OMISSION = enum.auto()


class Row(NamedTuple):
    """A line of the loop tree, inside `depth` loops."""

    depth: int
    kind: Kind
    text: str


class Table(NamedTuple):
    """`note` says what was left out, if anything."""

    title: str
    header: tuple[str, ...]
    rows: list[tuple[str, ...]]
    note: str = ""


class Section(NamedTuple):
    """One plan."""

    title: str
    loops: list[Row]
    tables: list[Table]


class Level(NamedTuple):
    """`nbytes` are in use for a time in proportion to `duration`."""

    duration: float
    nbytes: int


def describe(title: str, plan: Plan, work: Work) -> Section:
    steps: dict[Value, list[Compute | Multiply]] = defaultdict(list)
    for phase in plan.phases:
        for step, _ in placed_steps(phase.body):
            if isinstance(step, Compute | Multiply):
                steps[step.results[0].value].append(step)
    operations = nodes.operations(plan.graph)
    tables = [_files(plan, work), _values(plan, work, operations, steps), _lines(plan, work, operations)]
    return Section(title, _loop_tree(plan), [table for table in tables if table.rows])


def heaviest(items: Sequence[T], count: int, weight: Callable[[T], float]) -> list[T]:
    """The `count` heaviest items, in their own order."""
    return [items[n] for n in sorted(sorted(range(len(items)), key=lambda n: -weight(items[n]))[:count])]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


# The loop tree


def _loop_tree(plan: Plan) -> list[Row]:
    nests = [(phase, rows) for phase in plan.phases if (rows := _rows(phase.body, 0, phase, plan))]
    shown = {phase for phase, _ in heaviest(nests, _MOST_NESTS, lambda nest: nest[0].seconds)}
    tree: list[Row] = []
    for phase, rows in nests:
        if phase in shown:
            tree += rows[:_MOST_ROWS]
            if rest := rows[_MOST_ROWS:]:
                more = counted(sum(row.kind is Kind.STEP for row in rest), "more step")
                tree.append(Row(min(row.depth for row in rest), Kind.OMISSION, f"... and {more}"))
    if hidden := len(nests) - len(shown):
        tree.append(Row(0, Kind.OMISSION, f"... and {counted(hidden, 'quicker part')}, not shown"))
    return tree


def _rows(item: Loop | Step, depth: int, phase: Phase, plan: Plan) -> tuple[Row, ...]:
    """Clearing and packing are left out, and so are loops that do nothing else."""
    if isinstance(item, Compute | Multiply):
        return (Row(depth, Kind.STEP, _step(item, plan)),)
    if not isinstance(item, Loop):
        return ()
    # An orbit has a step for each arrangement of its tiles, and they all read alike.
    alike = Counter(filter(None, (_rows(child, depth + 1, phase, plan) for child in item.body)))
    if not alike:
        return ()
    parallel = phase.threads > 1 and item in phase.parallel_loops
    text = _loop(item) + (f", on {phase.threads} threads" if parallel and not depth else "")
    rows = [Row(depth, Kind.PARALLEL_LOOP if parallel else Kind.LOOP, text)]
    for (first, *rest), count in alike.items():
        rows += [first._replace(text=f"{first.text}, for {count} tiles") if count > 1 else first, *rest]
    return tuple(rows)


def _loop(loop: Loop) -> str:
    if followed_depth(loop.span) is not None:
        return f"for {loop.name} in the later tiles of {loop.size:,}"
    tiles = "tiles" if depths(loop.span) else counted(trips(loop, {}), "tile")
    return f"for {loop.name} in {tiles} of {loop.size:,}"


def _step(step: Compute | Multiply, plan: Plan) -> str:
    value, kept = step.value, len(step.value.shape)
    head = f"{plan.names[value]}{list(step.extents[:kept])} {'+=' if step.accumulate else '='}"
    over = f" over {list(step.extents[kept:])}" if step.extents[kept:] else ""
    sources = list(dict.fromkeys(read.source for read in nodes.reads(value)))
    if sources and isinstance(sources[0], Partials):
        return f"{head} merge of {counted(sources[0].shape[0], 'partial result')}"
    operands = f" ({_brief([plan.names[source] for source in sources])})" if sources else ""
    if isinstance(step, Multiply):
        return f"{head} matrix product{over}{operands}"
    if transfer(value):
        return f"{head} {'read from a file' if is_load(value) else 'written to a file'}{operands}"
    if isinstance(value, Opaque):
        return f"{head} {value.function}, not compiled but run by its library on the tile{operands}"
    applied = [node.op for node in nodes.formula(value.elements) if isinstance(node, Apply)]
    formula = _brief([_SPELLINGS.get(op, op) for op in applied])
    if isinstance(value, Reduce):
        reducers = _brief([_SPELLINGS.get(fold.reducer, fold.reducer) for fold in value.folds])
        if isinstance(step, Compute) and step.twins:
            return f"{head} {reducers}{over} the other way round, in the loop above{operands}"
        return f"{head} {reducers}{over}{f' of {formula}' if formula else ''}{operands}"
    if isinstance(value, Scan):
        return f"{head} running {value.fold.reducer}{f' of {formula}' if formula else ''}{operands}"
    return f"{head} {formula or 'copy'}{operands}"


def _brief(words: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(words))
    return ", ".join(distinct if len(distinct) <= _MOST_OPERATIONS else [*distinct[: _MOST_OPERATIONS - 1], "..."])


# The tables


def _files(plan: Plan, work: Work) -> Table:
    rows: list[tuple[str, ...]] = [
        (
            plan.names[nodes.reads(value)[0].source if is_load(value) else value],
            f"{value.dtypes[0]}{list(value.shape)}",
            "none" if moved.medium.flat else str(list(moved.medium.chunks)),
            f"{format_bytes(work.file_bytes[value])} {'written' if moved.writes else 'read'}",
            f"{work.file_bytes[value] / moved.medium.pass_bytes:,.2f}",
        )
        for value in heaviest(list(work.file_bytes), _MOST_VALUES, work.file_bytes.__getitem__)
        if (moved := transfer(value))
    ]
    hidden = len(work.file_bytes) - len(rows)
    note = f"... and {counted(hidden, 'smaller one')}" if hidden else ""
    return Table("Files", ("name", "array", "chunks", "bytes", "passes"), rows, note)


def _values(plan: Plan, work: Work, operations: list[Operation], steps: dict[Value, list[Compute | Multiply]]) -> Table:
    shown = heaviest(operations, _MOST_VALUES, work.flops_of.__getitem__)
    flops = work.flops or 1
    one_file = len({location.file for value in operations for location in value.locations}) == 1
    rows: list[tuple[str, ...]] = [
        (
            plan.names[value],
            f"{value.dtypes[0]}{list(value.shape)}" + (f" x{len(value.dtypes)}" if value.dtypes[1:] else ""),
            _brief(str(at.line if one_file else at) for at in value.locations),
            _held(steps[value]),
            _times(work.times_computed(value)),
            f"{work.flops_of[value] / flops:.0%}",
            _roles(plan.roles.get(value, ())),
        )
        for value in shown
    ]
    hidden = len(operations) - len(shown)
    note = f"... and {counted(hidden, 'cheaper value')}" if hidden else ""
    return Table("Values", ("name", "array", "lines", "held", "computed", "work", "roles"), rows, note)


def _held(steps: Sequence[Compute | Multiply]) -> str:
    if any(buffer.space is Space.RESULT for step in steps for buffer in step.results):
        return "file" if (moved := transfer(steps[0].value)) and moved.writes else "result"
    if not steps:
        return "nowhere"
    largest = max((step.results for step in steps), key=lambda buffers: buffers[0].nbytes)
    amount = format_bytes(sum(buffer.nbytes for buffer in largest))
    return f"whole, {amount}" if largest[0].extents == largest[0].value.shape else f"tiles of {amount}"


def _times(times: float) -> str:
    return "once" if times == 1 else f"{times:,.{2 if times < 10 else 0}f} times"


def _roles(roles: Sequence[str]) -> str:
    axes: dict[str, list[str]] = defaultdict(list)
    for role, _, axis in (text.partition(" on ") for text in dict.fromkeys(roles)):
        axes[role].append(axis)
    return "; ".join(f"{role} on {_brief(names)}" for role, names in axes.items())


def _lines(plan: Plan, work: Work, operations: list[Operation]) -> Table:
    """Lines that share a value were fused into one loop."""
    values: dict[Location, list[Operation]] = defaultdict(list)
    for value in operations:
        for location in value.locations:
            values[location].append(value)
    shown = heaviest(sorted(values), _MOST_LINES, lambda at: sum(work.flops_of[value] for value in values[at]))
    rows: list[tuple[str, ...]] = [
        (str(at), _brief(plan.names[value] for value in values[at]), source_line(at)) for at in shown
    ]
    hidden = len(values) - len(shown)
    note = f"... and {counted(hidden, 'cheaper line')}" if hidden else ""
    return Table("Lines", ("line", "fused into", "source"), rows, note)


def source_line(location: Location) -> str:
    text = linecache.getline(*location).strip()
    return text if len(text) <= 80 else f"{text[:77]}..."


# Memory over time


def planned_levels(plan: Plan) -> list[Level]:
    """The scratch in use during each phase. Gaps between buffers can make the arena a little larger."""
    changes = [0] * (len(plan.phases) + 1)
    for storage, (start, end) in shared_lifetimes(plan).items():
        changes[start] += storage.nbytes
        changes[end + 1] -= storage.nbytes
    return [
        Level(phase.seconds, live_bytes + phase.threads * phase.thread_bytes)
        for phase, live_bytes in zip(plan.phases, itertools.accumulate(changes), strict=False)
    ]


def numpy_levels(graph: Graph) -> Iterator[Level]:
    """The temporaries in use during each operation, if each is freed after its last use. Results do not count."""
    operations = nodes.operations(graph)
    results: set[Value | None] = {output.value for output in graph.outputs}
    # The graph copies each result to its place, where NumPy returns the array that it has just made.
    copies = {value: value.body for value in results if isinstance(value, Map) and isinstance(value.body, Read)}
    results |= {read.source for value, read in copies.items() if read.source.size == value.size}
    sizes: dict[Value, int] = {value: value.size * value.element_bytes for value in operations if value not in results}
    last_reader = {read.source: operation for operation in operations for read in nodes.reads(operation)}
    freed: Counter[Value] = Counter()
    for value, nbytes in sizes.items():
        freed[last_reader[value]] += nbytes
    live_bytes = 0
    for operation in operations:
        live_bytes += sizes.get(operation, 0)
        yield Level(max(operation_flops(operation), operation.size), live_bytes)
        live_bytes -= freed[operation]
