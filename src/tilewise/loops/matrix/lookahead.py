"""The cache lines that the matrix kernel prefetches as it works.

In each round the kernel takes a few addresses from a list, as many as its arithmetic uses up. The list is made
anew for each strip of rows. It has the lines of a later strip, each once. In the room that is left it has a share of
the panels that come next, and of what the next packing will read. So memory is busy while the arithmetic runs, however
the operands are strided.
"""

from tilewise.ir.builder import Builder, Term
from tilewise.loops.matrix.walks import Walker
from tilewise.target import LINE_BYTES

STRIPS_AHEAD = 3

MOST_LINES_A_ROUND = 4

_MOST_LINES = 1024
_LANES = 4


class Lookahead:
    """`upcoming` is a pointer, a walk from it with one element for each line, and how many of those to fetch."""

    def __init__(self, walker: Walker, most_rows: int, most_rounds: int, upcoming: tuple[Term, Term, Term]) -> None:
        self.w, self.b = walker, walker.b
        self.upcoming, self.upcoming_walk, self.upcoming_count = upcoming
        b, most_depth = self.b, walker.block.most_depth
        self.lines = walker.stack(8 * (_MOST_LINES + most_depth + MOST_LINES_A_ROUND * most_rounds + 2 * _LANES))
        self.depth_lines, self.row_lines = walker.stack(8 * (most_depth + _LANES)), walker.stack(8 * most_rows)
        self.lines_before = walker.stack(8 * max(most_depth + 1, most_rows + 1))
        self.count = b.declare(b.term(-1))
        self.fetched, self.quota, self.depth_count = (b.declare(b.term(0)) for _ in range(3))
        self.panel, self.panel_lines, self.panel_quota = (b.declare(b.term(0)) for _ in range(3))

    def share_among(self, strips: Term) -> None:
        self.b.assign(self.quota, self.upcoming_count / self.b.maximum(strips, 1) + 1)

    def set_panels(self, start: Term, nbytes: Term, strips: Term) -> None:
        """What the pass after this one reads, in which there are so many strips of rows."""
        b = self.b
        b.assign(self.panel, start.cast("int64"))
        b.assign(self.panel_lines, nbytes / LINE_BYTES)
        b.assign(self.panel_quota, self.panel_lines / b.maximum(strips, 1) + 1)

    def set_depths(self, depths: Term, count: Term) -> None:
        self.b.assign(self.depth_count, self._thin_out(depths, count, self.depth_lines))

    def set_rows(self, rows: Term, count: Term) -> None:
        self._thin_out(rows, count, self.row_lines)

    def _thin_out(self, offsets: Term, count: Term, kept: Term) -> Term:
        """Keep an offset for each line, and the last of each run. `lines_before` gets how many come before each."""
        b, entry = self.b, self.w.entry

        def apart(one: Term, other: Term) -> Term:
            return (one - other + (LINE_BYTES - 1)).cast("uint64") >= 2 * LINE_BYTES - 1

        found, last = b.declare(b.term(0), "found"), b.declare(entry(offsets, 0) + LINE_BYTES, "last")
        with b.loop(0, count) as n:
            offset = entry(offsets, n)
            keep = apart(offset, last) | apart(offset, entry(offsets, b.minimum(n + 1, count - 1))) | n.eq(count - 1)
            b.store(self.lines_before, n * 8, found)
            b.store(kept, found * 8, offset)
            b.assign(last, b.select(keep, offset, last))
            b.assign(found, found + keep.cast("int64"))
        b.store(self.lines_before, count * 8, found)
        return found + 0

    def start_strip(self, source: Term, first: Term, last: Term, each: Term, room: Term) -> None:
        """List the rows from `first` up to `last`, for panels that take `each` lines, and together `room`."""
        b = self.b
        # A list that is empty already has its padding.
        has_more = (first < last) | (self.panel_lines > 0) | (self.fetched < self.upcoming_count)
        with b.when(has_more | self.count.ne(0)):
            self._make_list(source, first, last, room)
            # Any other address might cost a walk of the page tables.
            with b.loop(self.count, self.count + each, _LANES) as n:
                b.store(self.lines, n * 8, self.lines.cast("int64").broadcast(_LANES))

    def _make_list(self, source: Term, first: Term, last: Term, room: Term) -> None:
        b, w, count = self.b, self.w, self.count
        b.assign(count, 0)
        with b.when(first < last), b.loop(w.entry(self.lines_before, first), w.entry(self.lines_before, last)) as row:
            start = source.cast("int64") + w.entry(self.row_lines, row)
            with b.loop(0, self.depth_count, _LANES) as n:
                b.store(self.lines, (count + n) * 8, b.load(self.depth_lines, n * 8, "int64", _LANES) + start)
            b.assign(count, b.minimum(count + self.depth_count, _MOST_LINES))
        # With more lines than room, memory is what the product waits for anyway.
        with b.loop(room, count) as n:
            b.call("prefetch_l2", b.load(self.lines, n * 8, "ptr"))
        room = b.minimum(room, _MOST_LINES)
        more = b.maximum(b.minimum(room - count, b.minimum(self.panel_lines, self.panel_quota)), 0)
        with b.loop(0, more, _LANES) as n:
            b.store(self.lines, (count + n) * 8, self.panel + (n + b.ramp(_LANES)) * LINE_BYTES)
        b.assign(self.panel, self.panel + more * LINE_BYTES)
        b.assign(self.panel_lines, self.panel_lines - more)
        b.assign(count, count + more)
        more = b.minimum(room - count, b.minimum(self.upcoming_count - self.fetched, self.quota))
        with b.when(more > 0):
            rest = b.offset(self.lines, count * 8)
            w.fill(rest, self.upcoming_walk, self.fetched, more, base=self.upcoming.cast("int64"))
            b.assign(self.fetched, self.fetched + more)
            b.assign(count, count + more)


class Rounds:
    """The kernel's side: it takes the lines of the list in turn, and the padding once they are used up."""

    def __init__(self, b: Builder, lines: Term, count: Term) -> None:
        self.b, self.lines, self.count = b, lines, count
        self.taken = b.declare(b.term(0), "taken")

    def take(self, count: Term) -> Term:
        lines = self.b.offset(self.lines, self.taken * 8)
        self.b.assign(self.taken, self.b.minimum(self.taken + count, self.count))
        return lines
