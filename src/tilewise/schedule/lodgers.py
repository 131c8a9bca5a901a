"""Move values that were planned as further results into the memory of real ones.

`running_sums` and `borrowing` choose such values. The validator checks that each has left before the next moves in.
"""

from collections.abc import Sequence

from tilewise import ir
from tilewise.graph import index as ix
from tilewise.graph.nodes import Graph, Read, Value
from tilewise.schedule.plan import Buffer, Plan, Space


def merge_results(plan: Plan, ends: Sequence[int]) -> Plan:
    """A plan for the graph without its last outputs, which lie in the results that `ends` name."""
    if not ends:
        return plan
    count = len(plan.graph.outputs) - len(ends)
    for node in ir.walk(plan.phases, enter=lambda node: not isinstance(node, Value | Read | ix.Index)):
        if isinstance(node, Buffer) and node.space is Space.RESULT and node.position >= count:
            node.position = ends[node.position - count]
    return ir.replace(plan, graph=Graph(plan.graph.inputs, plan.graph.outputs[:count]))
