"""The matrix kernel: a few rows, where they lie, times one panel after another, with each block of sums in registers.

It is a routine of its own so that its loops have all the registers, and is specialised on how it finds the rows.
"""

import enum
import itertools
from typing import NamedTuple

from tilewise.ir.builder import Term
from tilewise.loops.matrix.lookahead import Rounds
from tilewise.loops.matrix.walks import Walker
from tilewise.schedule.blocking import Blocking
from tilewise.target import LINE_BYTES

DEPTH_UNROLL = 4
"""The steps of one round."""
_STEPS_AHEAD = 16


class Rows(enum.Enum):
    """How the kernel finds a row's element at some depth."""

    CONTIGUOUS = enum.auto()
    RUNS = enum.auto()
    """It looks up where each contiguous run of the depth starts."""
    TABULATED = enum.auto()
    COPIED = enum.auto()
    """It first copies them side by side, at most `Blocking.short_depth` deep."""


class Strip(NamedTuple):
    """One form of the kernel. Each round prefetches `listed` lines from a list."""

    dtype: str
    height: int
    narrow: tuple[int, ...]
    """The vectors of the narrower blocks that it has for a last panel, in rising order."""
    rows: Rows
    listed: int
    followed: int = 0
    """With each panel it prefetches so many rows of the next strip, which are distant and have long runs."""
    prefetches_panel: bool = False
    """Rows that it follows push some of the panels out of L2."""


def whole_rounds(deep: Term) -> Term:
    return deep >> (DEPTH_UNROLL.bit_length() - 1)


class StripWriter(Walker):
    """`strip` takes these, in order.

    - The rows' operand, with the tables of its rows and depths.
    - The number of depths, and how many more the panels have.
    - The length of the first run of depths, and of the others.
    - The first panel.
    - The result, with the tables of its rows, its columns and their gaps, and the number of columns.
    - Whether to add to the result.
    - A list of lines to prefetch, and its length.

    `gaps` has a byte at each panel's first column, with a bit for each vector that is not contiguous in the result.
    """

    def __init__(self, strip: Strip, block: Blocking) -> None:
        super().__init__(strip.dtype, block._replace(rows=strip.height))
        self.strip = strip

    def write(self) -> None:
        b, block = self.b, self.block
        source, source_rows, self.depths = self.params("source rows depths", "ptr")
        self.deep, unused = self.params("deep unused", "int64")
        self.first_run, self.run = self.params("first_run run", "int64")
        panels, result, result_rows, self.columns, self.gaps = self.params("panels result rows columns gaps", "ptr")
        self.wide, self.adding = self.params("wide adding", "int64")
        self.lines = Rounds(b, b.param("lines", "ptr"), b.param("count", "int64"))
        self.spilled = self.stack(block.rows * block.columns * block.itemsize)
        self.results = [b.offset(result, self.entry(result_rows, row)) for row in range(block.rows)]
        self.prefetch_results(b.term(0))  # A panel fetches only the lines in which its vectors end.
        rows = [b.offset(source, self.entry(source_rows, row)) for row in range(block.rows)]
        if self.strip.rows is Rows.COPIED:
            rows = self.copied(rows, source_rows)
        turn, panel = b.declare(b.term(block.rows), "turn"), b.declare(panels, "panel")

        def multiply(j: Term, vectors: int) -> None:
            step, last = LINE_BYTES // block.itemsize, vectors * block.lanes - 1
            for column in (*range(step - 1, last, step), last):
                self.prefetch_results(j + column)
            later_rows = [b.offset(source, self.entry(source_rows, turn + n)) for n in range(self.strip.followed)]
            b.assign(turn, b.minimum(turn + len(later_rows), 2 * block.rows - len(later_rows)))
            self.write_back(self.sums(rows, panel, vectors, later_rows), j)
            b.assign(panel, b.offset(panel, unused * (block.columns * block.itemsize)))

        widths = (0, *self.strip.narrow)
        with b.loop(0, self.wide - widths[-1] * block.lanes, block.columns, "j") as j:
            multiply(j, block.vectors)
        last = (self.wide - 1) / block.columns * block.columns
        for fewer, vectors in itertools.pairwise(widths):
            with b.when((self.wide - last > fewer * block.lanes) & (self.wide - last <= vectors * block.lanes)):
                multiply(last, vectors)

    def copied(self, rows: list[Term], table: Term) -> list[Term]:
        b, block = self.b, self.block
        pitch = block.rows * block.itemsize
        copy = self.stack(block.short_depth * pitch)
        with b.when(self.is_dense(table, 0, block.rows)), b.loop(0, self.deep, name="k") as k:
            b.store(copy, k * pitch, b.load(rows[0], self.entry(self.depths, k), self.dtype, block.rows))
        with b.otherwise(), b.loop(0, self.deep, name="k") as k:
            depth = self.entry(self.depths, k)
            for number, row in enumerate(rows):
                b.store(copy, k * pitch + number * block.itemsize, b.load(row, depth, self.dtype))
        return [b.offset(copy, number * block.itemsize) for number in range(block.rows)]

    def prefetch_results(self, column: Term) -> None:
        offset = self.entry(self.columns, column)
        for row in self.results:
            self.b.call("prefetch", self.b.offset(row, offset))

    def sums(self, rows: list[Term], panel: Term, vectors: int, later_rows: list[Term]) -> list[list[Term]]:
        """For each vector of columns, and in it for each row. `panel` moves on to the next."""
        b = self.b
        zero = b.term(0, self.dtype).broadcast(self.block.lanes)
        sums = [[b.declare(zero, "acc") for _ in rows] for _ in range(vectors)]
        if self.strip.rows is not Rows.RUNS:
            self.add(sums, rows, panel, later_rows, b.term(0), self.deep)
            return sums
        done, length = b.declare(b.term(0), "done"), b.declare(b.minimum(self.first_run, self.deep), "length")
        with b.repeat(more := b.declare(length > 0, "more")):
            self.add(sums, rows, panel, later_rows, self.entry(self.depths, done), length)
            b.assign(done, done + length)
            b.assign(length, b.minimum(self.run, self.deep - done))
            b.assign(more, length > 0)
        return sums

    def add(
        self, sums: list[list[Term]], rows: list[Term], panel: Term, later_rows: list[Term], start: Term, deep: Term
    ) -> None:
        """Add so many depths to the sums, from `start` bytes into the rows or their table."""
        b, block, dtype, kind, vectors = self.b, self.block, self.dtype, self.strip.rows, len(sums)
        pitch = 8 if kind is Rows.TABULATED else block.itemsize * (block.rows if kind is Rows.COPIED else 1)
        step_bytes = block.columns * block.itemsize
        rounds = whole_rounds(deep)
        position, more = b.declare(start, "position"), b.declare(rounds > 0, "more")

        def advance(count: int) -> None:
            for k in range(count):
                depth = position + k * pitch
                depth = b.load(self.depths, depth, "int64") if kind is Rows.TABULATED else depth
                starts = ((k * block.vectors + v) * block.lanes * block.itemsize for v in range(vectors))
                loaded = [b.load(panel, start, dtype, block.lanes) for start in starts]
                for number, row in enumerate(rows):
                    element = b.load(row, depth, dtype)
                    for own, vector in zip(sums, loaded, strict=True):
                        b.assign(own[number], b.muladd(element, vector, own[number]))
            b.assign(panel, b.offset(panel, count * step_bytes))
            b.assign(position, position + count * pitch)

        end = start + rounds * (DEPTH_UNROLL * pitch)
        line = b.declare(self.lines.take(rounds * self.strip.listed), "line") if self.strip.listed else None
        with b.repeat(more):
            if line is not None:
                for number in range(self.strip.listed):
                    b.call("prefetch_l2", b.load(line, number * 8, "ptr"))
                b.assign(line, b.offset(line, self.strip.listed * 8))
            for offset in range(0, DEPTH_UNROLL * step_bytes, LINE_BYTES) if self.strip.prefetches_panel else ():
                b.call("prefetch", b.offset(panel, _STEPS_AHEAD * step_bytes + offset))
            for row in later_rows:
                b.call("prefetch", b.offset(row, position))
            advance(DEPTH_UNROLL)
            b.assign(more, position < end)
        # For a loop over the rest, LLVM would keep a pointer to each row on the stack.
        for count in (1 << bit for bit in range(DEPTH_UNROLL.bit_length() - 1)):
            with b.when((deep & count).ne(0)):
                advance(count)
        for row in later_rows:
            b.call("prefetch", b.offset(row, position - 1))

    def write_back(self, sums: list[list[Term]], j: Term) -> None:
        b, block = self.b, self.block
        vector_bytes = block.lanes * block.itemsize
        gaps = b.load(self.gaps, j, "uint8") & (2 ** len(sums) - 1)
        with b.when(gaps.ne(0), rare=True):
            for number, total in enumerate(total for own in sums for total in own):
                b.store(self.spilled, number * vector_bytes, total)
            with b.loop(0, len(sums), name="vector") as vector:
                column, own = j + vector * block.lanes, b.offset(self.spilled, vector * (block.rows * vector_bytes))

                def spilled(offset: Term | int, lanes: int) -> list[list[Term]]:
                    places = (offset + row * vector_bytes for row in range(block.rows))
                    return [[b.declare(b.load(own, place, self.dtype, lanes)) for place in places]]

                with b.when((gaps.cast("int64") >> vector & 1).eq(0)):
                    self.store(spilled(0, block.lanes), column)
                with b.otherwise(), b.loop(0, b.minimum(self.wide - column, block.lanes), name="lane") as lane:
                    self.store(spilled(lane * block.itemsize, 1), column + lane)
        with b.otherwise():
            self.store(sums, j)

    def store(self, sums: list[list[Term]], column: Term) -> None:
        b = self.b
        offsets = [self.entry(self.columns, column + n * self.block.lanes) for n in range(len(sums))]
        places = [
            (own[number], row, offset)
            for number, row in enumerate(self.results)
            for own, offset in zip(sums, offsets, strict=True)
        ]
        # All loads come before any store, so a row that pads the strip writes what its twin does.
        with b.when(self.adding.ne(0)):
            for value, row, offset in places:
                b.assign(value, value + b.load(row, offset, self.dtype, value.lanes))
        for value, row, offset in places:
            b.store(row, offset, value)
