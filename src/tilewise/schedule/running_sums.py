"""Keep the partial sums of a long sum of contractions in the memory of the result that it ends in.

Generated many-body code adds dozens of products to one array. In one nest they would all have to share a tiling, and
each partial sum that was stored would take as much of the budget as the result. So the chain is cut where it takes up
new products, and each cut is planned as one more result. `lodgers` then gives them all the same memory: each is
read only by the next, and each element only by the one that replaces it. The arithmetic is unchanged.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from tilewise import ir
from tilewise.graph import index as ix
from tilewise.graph import nodes
from tilewise.graph.nodes import Contract, Graph, Map, Operation, Output, Value

_LEAST_PRODUCTS = 5
"""A shorter sum does well in one nest."""

_LEAST_DEPTH = 96
"""A pass over the result costs a few percent of products that are this deep together."""


def cut_long_sums(graph: Graph, cache_bytes: int) -> tuple[Graph, list[int]]:
    """The graph with the cuts as further outputs, and for each of those the number of the output that it leads to."""
    large = [(n, o) for n, o in enumerate(graph.outputs) if o.nbytes > cache_bytes and not o.overlaps]
    if not large:
        return graph, []
    readers = Counter(read.source for operation in nodes.operations(graph) for read in nodes.reads(operation))
    readers.update(output.value for output in graph.outputs if output.value is not None)
    cuts: list[tuple[int, Output]] = []
    for number, output in large:
        if isinstance(output.value, Map) and readers[output.value] == 1:
            cuts += [(number, ir.replace(output, value=link)) for link in _cuts(_chain(output.value, readers))]
    return Graph(graph.inputs, (*graph.outputs, *(output for _, output in cuts))), [number for number, _ in cuts]


def _chain(last: Map, readers: Mapping[Value, int]) -> list[Map]:
    """The longest run of maps up to `last` of which each is read only by the next, element for element."""
    own = ix.axes(last.shape)

    def before(link: Map) -> Iterator[Map]:
        for read in nodes.reads(link):
            source = read.source
            alike = isinstance(source, Map) and (source.shape, source.dtypes) == (last.shape, last.dtypes)
            if alike and readers[source] == 1 and read.index == own and source not in nodes.looked_up(link):
                yield source  # type: ignore[misc]

    # They form a tree, so the last one reached breadth first is the deepest.
    following: dict[Map, Map | None] = {last: None}
    queue = [last]
    for link in queue:
        for earlier in before(link):
            following[earlier] = link
            queue.append(earlier)
    chain = [queue[-1]]
    while (later := following[chain[-1]]) is not None:
        chain.append(later)
    return chain


def _cuts(chain: Sequence[Map]) -> list[Map]:
    cuts: list[Map] = []
    seen: set[Value] = set()
    count = depth = 0
    for position, link in enumerate(chain):
        fresh = _new_products(link, seen)
        if fresh and depth >= _LEAST_DEPTH:
            cuts.append(chain[position - 1])
            depth = 0
        count, depth = count + len(fresh), depth + sum(math.prod(product.reduced) for product in fresh)
    return cuts if count >= _LEAST_PRODUCTS else []


def _new_products(link: Map, seen: set[Value]) -> list[Contract]:
    """The contractions of a map's size that it reads, also through other maps, and that are not in `seen`."""
    found: list[Contract] = []
    pending: list[Operation] = [link]
    seen.add(link)
    while pending:
        for source in (read.source for read in nodes.reads(pending.pop())):
            if source not in seen and source.size >= link.size:
                seen.add(source)
                if isinstance(source, Map):
                    pending.append(source)
                elif isinstance(source, Contract):
                    found.append(source)
    return found
