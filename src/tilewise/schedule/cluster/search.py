"""From a graph and the budget of one worker to a plan for a cluster, or to an error that says what would fit."""

from tilewise import budget, ir
from tilewise.errors import MemoryBudgetError
from tilewise.graph.files import is_in_memory, is_load
from tilewise.graph.nodes import Graph, Map, Opaque, Output, operations
from tilewise.graph.view import dense_strides
from tilewise.schedule.cluster.grid import ClusterTarget
from tilewise.schedule.cluster.tasks import Distribution
from tilewise.schedule.plan import Plan
from tilewise.schedule.search import schedule
from tilewise.schedule.validate import validate
from tilewise.units import format_bytes

_RESERVE_SHARE = 16
"""One part in so many of the budget is left for messages, and for the pages of stacks and code."""


def can_be_repeated(graph: Graph) -> bool:
    """Whether a lost task could run again at any time, which it cannot if the program overwrites a file it reads."""
    loaded = {value.function.position for value in operations(graph) if is_load(value)}  # type: ignore[attr-defined]
    return not any(position in loaded for output in graph.outputs for position, _ in output.overlaps)


def schedule_for_cluster(graph: Graph, budget_bytes: int, target: ClusterTarget) -> Plan:
    """A plan for one thread, whose `peak_bytes` are those of a worker. Its results are all in memory of their own."""
    graph = Graph(graph.inputs, tuple(map(_detached, graph.outputs)))
    room_bytes = budget_bytes - budget_bytes // _RESERVE_SHARE
    thread_bytes, is_least, cause = room_bytes // target.threads, False, ""
    while True:
        try:
            plan = schedule(graph, max(thread_bytes, 1), 1, target)
        except MemoryBudgetError as error:
            cause, is_least = f"{budget.cause_of(error)}\n", True
            plan = schedule(graph, error.needed_bytes, 1, target)
        peak_bytes = Distribution(plan).peak_bytes
        if peak_bytes <= (budget_bytes if is_least or not thread_bytes else room_bytes):
            validate(plan)
            return ir.replace(plan, peak_bytes=peak_bytes, budget_bytes=budget_bytes)
        if is_least or not thread_bytes:
            break
        # The search counts a stored value once, but a worker may hold its pieces and a copy that joins them.
        thread_bytes = min(thread_bytes, plan.peak_bytes) // 2
    worker = f"a worker of {target.threads} thread{'s' * (target.threads > 1)}"
    cause += f"With the pieces that it holds, {worker} needs {format_bytes(peak_bytes)}."
    raise budget.refusal(cause, budget_bytes, peak_bytes)


def _detached(output: Output) -> Output:
    """Workers make pieces, and the caller puts them in their place, in memory or in a file."""
    if is_in_memory(output):
        return ir.replace(output, overlaps=())
    assert isinstance(output.value, Opaque)
    value = Map(output.shape, output.value.operands[0], output.value.locations)
    strides = dense_strides(output.shape, None, value.element_bytes)
    return Output(output.shape, output.dtype, strides, value, strides)
