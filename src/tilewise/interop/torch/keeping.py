"""Choose which values to store for later work, and which that work computes again.

With a price on each stored byte, the cheapest choice is a minimum cut. The price starts at what it costs to write a
byte and read it back, and rises until the choice fits.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import networkx
from torch.fx import Node

_CYCLES_PER_BYTE = 0.4
_HIGHEST_PRICE = 2.0**24
_REFINEMENTS = 4


class Candidate(NamedTuple):
    """A value that has just been computed. `nbytes` is None if it cannot be stored, and 0 if it is stored anyway."""

    cycles: float
    nbytes: int | None


def choose(candidates: Mapping[Node, Candidate], needed: Collection[Node], room_bytes: int) -> list[Node]:
    """Some of the candidates, within `room_bytes`. Whatever they read that is no candidate is in memory."""
    if not needed:
        return []

    def size(choice: Sequence[Node]) -> int:
        return sum(candidates[node].nbytes or 0 for node in choice)

    low = high = _CYCLES_PER_BYTE
    best = _cut(candidates, needed, room_bytes, high)
    while size(best) > room_bytes:
        low, high = high, 16 * high
        best = _cut(candidates, needed, room_bytes if high < _HIGHEST_PRICE else 0, high)
    for _ in range(_REFINEMENTS if low < high else 0):
        price = (low * high) ** 0.5
        if size(choice := _cut(candidates, needed, room_bytes, price)) <= room_bytes:
            high, best = price, choice
        else:
            low = price
    return best


def _cut(candidates: Mapping[Node, Candidate], needed: Collection[Node], most_bytes: int, price: float) -> list[Node]:
    """Each value has a vertex for being needed and one for being computed. An edge without a capacity is never cut."""
    number = {node: 2 * position for position, node in enumerate(candidates)}
    network, source, sink = networkx.DiGraph(), -1, -2
    network.add_edges_from((source, number[node]) for node in needed)
    for node, (cycles, nbytes) in candidates.items():
        wanted, computed = number[node], number[node] + 1
        if nbytes is None or nbytes > most_bytes:
            network.add_edge(wanted, computed)
        else:
            # Equal layers would all give way at one price, and leave much of the room unused.
            network.add_edge(wanted, computed, capacity=int(nbytes * price * (1 + wanted / len(number) / 4)))
        network.add_edge(computed, sink, capacity=int(cycles) + 1)
        network.add_edges_from((computed, number[operand]) for operand in node.all_input_nodes if operand in number)
    _, (near, _) = networkx.minimum_cut(network, source, sink, flow_func=networkx.flow.boykov_kolmogorov)
    # The near side may hold values that nothing needs, where that costs nothing.
    chosen, seen, stack = [], set(needed), list(needed)
    while stack:
        node = stack.pop()
        if number[node] + 1 not in near:
            chosen.append(node)
            continue
        fresh = [operand for operand in node.all_input_nodes if operand in number and operand not in seen]
        seen.update(fresh)
        stack += fresh
    return sorted(chosen, key=number.__getitem__)
