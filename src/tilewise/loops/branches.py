"""Find the parts of a kernel's formula that a branch can skip.

A `where` whose condition depends on position alone takes the same arm for long stretches, so the branch is well
predicted. That is what makes a concatenation cost no more than its pieces, and a triangle half as much as its square.
"""

from collections import defaultdict
from collections.abc import Sequence

from tilewise import ir
from tilewise.graph.nodes import Apply
from tilewise.graph.scalar import OPS
from tilewise.loops.operands import Fetch

Arm = tuple[Apply, int]
"""A `where`, and the position of one of its two choices among its arguments."""

_WORTH_A_BRANCH = 8


def by_arm(roots: Sequence[ir.Node]) -> dict[Arm | None, list[ir.Node]]:
    """The nodes that each arm alone needs, operands first. Those that are needed in any case are under None."""
    nodes = list(ir.walk(roots))
    positional: set[ir.Node] = set()
    weights: dict[ir.Node, float] = {}
    for node in nodes:
        parts, load = ir.children(node), isinstance(node, Fetch) and node.memory
        if not load and positional.issuperset(parts):
            positional.add(node)
        own = _WORTH_A_BRANCH if load else OPS[node.op].cost if isinstance(node, Apply) else 0
        weights[node] = min(own + sum(weights[part] for part in parts), _WORTH_A_BRANCH)

    paths: dict[ir.Node, tuple[Arm, ...]] = dict.fromkeys(roots, ())
    for node in reversed(nodes):
        # Equality picks single positions, as among the coordinates of a point, so it would not predict well.
        test = node.args[0] if isinstance(node, Apply) and node.op == "where" else None
        branches = test in positional and not (isinstance(test, Apply) and test.op == "equal")
        for number, part in enumerate(ir.children(node)):
            path = paths[node]
            if branches and number and isinstance(node, Apply) and weights[part] >= _WORTH_A_BRANCH:
                path = (*path, (node, number))
            paths[part] = _common(paths.get(part, path), path)
    found: dict[Arm | None, list[ir.Node]] = defaultdict(list)
    for node in nodes:
        found[paths[node][-1] if paths[node] else None].append(node)
    return dict(found)


def _common(one: tuple[Arm, ...], other: tuple[Arm, ...]) -> tuple[Arm, ...]:
    pairs = zip(one, other, strict=False)
    return one[: next((depth for depth, (a, b) in enumerate(pairs) if a != b), len(other))]
