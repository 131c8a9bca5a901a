"""Find the products that a mask lets the matrix kernel cut short, as the causal mask of attention does.

A product that is read only on one side of a diagonal is not computed on the other, where its memory may hold anything.
A product whose rows may end in zeros, as masked weights do, looks for them as it runs.
"""

from tilewise import ir
from tilewise.graph import conditions, nodes
from tilewise.graph import index as ix
from tilewise.graph.index import Index
from tilewise.graph.nodes import Apply, Contract, Graph, Iota, Map, Operation, Read, Reduce, Value
from tilewise.graph.symmetry import mirror

_LEAST_POINTS = 2**22
"""A smaller product would never repay the further code."""
_DEEPEST_LOOK = 4


def needed_halves(graph: Graph) -> dict[Value, frozenset[Index]]:
    """For each large contraction, indices in its own axes that are not negative wherever it is read."""
    found: dict[Value, frozenset[Index]] = {}
    for step in nodes.operations(graph):
        large = [r for r in nodes.reads(step) if isinstance(r.source, Contract) and r.source.points >= _LEAST_POINTS]
        known = _guarantees(step) if large else {}
        for read in large:
            own = frozenset(filter(None, (_in_axes_of(read, position) for position in known.get(read, ()))))
            found[read.source] = found.get(read.source, own) & own
    results = {output.value for output in graph.outputs}
    return {value: halves for value, halves in found.items() if value not in results and mirror(value) is None}


def _guarantees(step: Operation) -> dict[ir.Node, frozenset[Index]]:
    """For each node of its formulas, the indices that are not negative wherever that is chosen."""
    found: dict[ir.Node, frozenset[Index]] = dict.fromkeys(step.elements, frozenset())
    for node in reversed(list(nodes.formula(step.elements))):
        if isinstance(node, Apply):
            arms: list[set[Index]] = [set() for _ in node.args]
            if node.op == "where" and (test := conditions.as_within(node.args[0])):
                position, extent = test
                arms[1] = {position, ix.constant(extent - 1) - position}
                arms[2] = {ix.constant(-1) - position} if ix.bounds(position)[1] < extent else set()
            for arg, more in zip(node.args, arms, strict=True):
                here = found[node] | more
                found[arg] = found.get(arg, here) & here
    return found


def _in_axes_of(read: Read, position: Index) -> Index | None:
    """A position in the reader's variables as one in those of the source, if the element that is read determines it."""
    terms = []
    for variable, index in zip(ix.axes(read.source.shape), read.index, strict=True):
        if index.terms and index.is_affine:
            axis = min(ix.positions(index))
            terms.append((variable, position.coefficient(axis) // index.coefficient(axis)))
    own = ix.combine(terms)
    rest = position - ix.substitute(own, read.index)
    return None if rest.terms else own + rest.offset


def may_end_in_zeros(product: Contract, rows: Read) -> bool:
    return product.points >= _LEAST_POINTS and _has_zeros(rows.source, _DEEPEST_LOOK)


def _has_zeros(value: Value, depth: int) -> bool:
    """Whether it is a map that comes from a choice by position, or from an exponential that may be masked."""
    if not isinstance(value, Map) or not depth:
        return False
    formula = list(nodes.formula(value.elements))
    if any(isinstance(node, Iota) for node in formula):
        return True
    if any(isinstance(node, Apply) and node.op == "exp_nonpositive" for node in formula):
        return not _is_of_products(value, value.size, depth)
    sources = (read.source for read in nodes.reads(value))
    return any(_has_zeros(source, depth - 1) for source in sources if source.size >= value.size)


def _is_of_products(value: Value, size: int, depth: int) -> bool:
    """Whether only products and reductions to less than `size` go into it, as into a softmax without a mask."""
    if not isinstance(value, Map):
        return isinstance(value, Contract) or (isinstance(value, Reduce) and value.size < size)
    if not depth or any(isinstance(node, Iota) for node in nodes.formula(value.elements)):
        return False
    return all(_is_of_products(read.source, size, depth - 1) for read in nodes.reads(value))
