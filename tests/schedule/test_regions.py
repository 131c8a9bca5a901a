"""The span that a tile needs covers exactly what it reads."""

import functools
import itertools

from tilewise.graph import index as ix
from tilewise.graph.nodes import Input, Read
from tilewise.schedule import regions


def test_a_chain_of_shifted_pieces_needs_a_span_with_one_clamp():
    for shifts in itertools.product((-4, -1, 0, 3), repeat=3):
        extents, span = (12, 9, 11), regions.tile(0, 10)
        for shift, before, extent in zip(shifts, (10, *extents), extents, strict=False):
            source = Input((extent,), "float64", (8,), 0)
            (span,) = regions.needed(Read(source, (ix.clamp(ix.axis(0, before) + shift, extent),)), (span,))
        assert sum(isinstance(atom, ix.Clamp) for atom in ix.atoms([span.first])) <= 1
        for start in range(10):
            wanted = start
            for shift, extent in zip(shifts, extents, strict=True):
                wanted = min(max(wanted + shift, 0), extent - 1)
            tile = (ix.constant(start), ix.constant(start))
            assert ix.substitute(span.first, tile) is ix.substitute(span.last, tile) is ix.constant(wanted)


def test_a_halo_covers_shifted_pieces_and_is_no_wider_than_it_says():
    source, i = Input((20,), "float64", (8,), 0), ix.axis(0, 20)
    pieces = [i, *(ix.clamp(i + shift - low, 17) + low for shift in (-2, 1) for low in (0, 3))]
    for indices in itertools.permutations(pieces, 3):
        spans = [regions.needed(Read(source, (index,)), (regions.tile(0, 20),)) for index in indices]
        (merged,) = functools.reduce(regions.merge, spans)
        for first, last in itertools.combinations_with_replacement(range(20), 2):
            low, high = (
                ix.substitute(end, (ix.constant(first), ix.constant(last))).offset
                for end in (merged.first, merged.last)
            )
            read = [ix.substitute(index, (ix.constant(n),)).offset for index in indices for n in (first, last)]
            assert 0 <= low <= min(read) <= max(read) <= high < 20
            assert high - low < merged.extent([last - first + 1], 20) <= last - first + 7
