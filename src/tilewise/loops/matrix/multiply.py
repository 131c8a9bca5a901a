"""Multiply rows, where they lie, by packed panels, with a block of the result in registers."""

from typing import Generic, NamedTuple, TypeVar

from tilewise.ir.builder import Term
from tilewise.loops.driver import leave_if_cancelled
from tilewise.loops.matrix.lookahead import BLOCKS_AHEAD, Lookahead
from tilewise.loops.matrix.walks import Walker
from tilewise.schedule.blocking import MOST_COLUMNS
from tilewise.target import LINE_BYTES

_DEPTH_UNROLL = 4
_TABULATED_BLOCKS = 32

T = TypeVar("T")


class Settings(NamedTuple, Generic[T]):
    """A record of numbers, of which all but the first two are 0 or 1."""

    sweep: T
    """The depth of one sweep."""
    cached_columns: T
    copy_rows: T
    prefetch_rows: T
    prefetch_panels: T
    accumulate: T
    symmetric: T
    """The blocks below the diagonal are left to `mirror`."""


class Multiplier(Walker):
    """`multiply` takes these, in order.

    - The rows' operand, with the walks of its batch, rows and depth.
    - The panels.
    - The result, with the walks of its batch, rows and columns.
    - What the next packing reads, as `Lookahead` takes it.
    - Its `Settings`.
    """

    def write(self) -> None:
        b, block = self.b, self.block
        source, source_batch, self.rows_walk, depth, panels = self.params("source batch rows depth panels", "ptr")
        result, result_batch, self.result_rows_walk, columns = self.params("result batch rows columns", "ptr")
        upcoming = (b.param("upcoming", "ptr"), b.param("upcoming_walk", "ptr"), b.param("upcoming_count", "int64"))
        record, self.job = self.params("settings job", "ptr")
        self.settings = settings = Settings(*(self.entry(record, n) for n in range(len(Settings._fields))))
        sweep, cached = settings.sweep, settings.cached_columns
        most_rows = (_TABULATED_BLOCKS + BLOCKS_AHEAD) * block.rows
        self.depths, self.copied_depths = self.stack(8 * block.most_depth), self.stack(8 * block.most_depth)
        self.source_rows, self.result_rows = self.stack(8 * most_rows), self.stack(8 * most_rows)
        self.columns, self.gaps = self.stack(8 * MOST_COLUMNS), self.stack(MOST_COLUMNS)
        self.copy = self.stack(block.most_depth * block.rows * block.itemsize)
        self.spilled = self.stack(block.rows * block.columns * block.itemsize)
        self.lookahead = Lookahead(self, most_rows, block.most_depth // _DEPTH_UNROLL, upcoming)
        total_rows, total_columns, total_depth = map(self.count, (self.rows_walk, columns, depth))
        width = self.round_up(total_columns, block.columns)
        passes = ((total_columns + cached - 1) / cached) * ((total_depth + sweep - 1) / sweep)
        self.lookahead.share_among(self.count(source_batch) * passes * (total_rows / block.rows) >> settings.symmetric)

        def packed(item: Term, j0: Term, k0: Term) -> tuple[Term, Term]:
            """Where the panels of one pass lie, and their size."""
            deep, wide = b.minimum(total_depth - k0, sweep), b.minimum(width - j0, cached)
            start = (item * total_depth + k0) * width + j0 * deep
            return b.offset(panels, start * block.itemsize), deep * wide * block.itemsize

        with b.loop(0, sweep * settings.copy_rows) as k:
            b.store(self.copied_depths, k * 8, k * (block.rows * block.itemsize))
        with b.loop(0, self.count(source_batch), name="batch") as item:
            self.batch_source = b.offset(source, self.offset_at(source_batch, item))
            self.result = b.offset(result, self.offset_at(result_batch, item))
            with b.loop(0, total_columns, cached, "columns") as j0:
                self.wide = b.minimum(total_columns - j0, cached)
                self.tabulate_columns(columns, j0)
                with b.loop(0, total_depth, sweep, "sweep") as k0:
                    self.deep = b.minimum(total_depth - k0, sweep)
                    self.tabulate_depths(depth, k0)
                    self.adding = (settings.accumulate + k0) > 0
                    rows = b.select(settings.symmetric > 0, j0 + self.wide, total_rows)
                    # The next pass is over the next sweep, or else the next columns, or else the next of the batch.
                    k1 = b.select(k0 + sweep < total_depth, k0 + sweep, 0)
                    j1 = b.select(k1 > 0, j0, b.select(j0 + cached < total_columns, j0 + cached, 0))
                    following = item + (k1 + j1).eq(0).cast("int64")
                    start, nbytes = packed(following, j1, k1)
                    wanted = b.select(following < self.count(source_batch), nbytes * settings.prefetch_panels, 0)
                    self.lookahead.set_panels(start, wanted, rows / block.rows)
                    self.all_rows(packed(item, j0, k0)[0], j0, rows)

    def tabulate_columns(self, columns: Term, first: Term) -> None:
        """For each panel, `gaps` gets a bit for each vector whose elements are not neighbours in the result."""
        b, block = self.b, self.block
        self.fill(self.columns, columns, first, self.wide, self.round_up(self.wide, block.columns))
        with b.loop(0, self.wide, block.columns) as j:
            gaps = (~self.is_dense(self.columns, j + v * block.lanes, block.lanes) for v in range(block.vectors))
            bits = sum((gap.cast("uint8") << v for v, gap in enumerate(gaps)), b.term(0, "uint8"))
            b.store(self.gaps, j, bits)

    def tabulate_depths(self, depth: Term, first: Term) -> None:
        """The offsets count from the first, so that the kernel needs none if they are contiguous."""
        b, start = self.b, self.offset_at(depth, first)
        self.source = b.offset(self.batch_source, start)
        self.fill(self.depths, depth, first, self.deep, base=-start)
        extent, stride = self.entry(depth, 2), self.entry(depth, 3)
        self.contiguous = (
            stride.eq(self.block.itemsize) & (first % extent + self.deep <= extent) & self.settings.copy_rows.eq(0)
        )
        self.rounds = self.deep >> (_DEPTH_UNROLL.bit_length() - 1)

    def all_rows(self, packed: Term, first_column: Term, count: Term) -> None:
        """One sweep of the depth, for the columns that are in cache."""
        b, block, lookahead = self.b, self.block, self.lookahead
        at_once, ahead = _TABULATED_BLOCKS * block.rows, BLOCKS_AHEAD * block.rows
        rounds = self.rounds
        lookahead.set_depths(self.depths, self.deep * self.settings.prefetch_rows)
        with b.loop(0, count, at_once, "rows") as i0:
            leave_if_cancelled(b, self.job)
            high, known = b.minimum(count - i0, at_once), b.minimum(count - i0, at_once + ahead)
            self.fill(self.source_rows, self.rows_walk, i0, known, self.round_up(high, block.rows) + block.rows)
            self.fill(self.result_rows, self.result_rows_walk, i0, high, self.round_up(high, block.rows))
            lookahead.set_rows(self.source_rows, fetched := known * self.settings.prefetch_rows)
            with b.loop(0, high, block.rows) as i:
                diagonal = b.maximum(i0 + i - first_column, 0) * self.settings.symmetric / block.columns * block.columns
                room = (self.wide - diagonal + (block.columns - 1)) / block.columns * rounds
                later = b.select((i0 + i).eq(0), block.rows, i + ahead)
                lookahead.start_block(self.source, later, b.minimum(i + ahead + block.rows, fetched), rounds, room)
                rows, depths = self.rows(i)
                # Long rows need no list: each panel's kernel prefetches one row of the next block.
                turn = b.declare(i + block.rows, "turn")
                with b.loop(diagonal, self.wide, block.columns, "j") as j:
                    self.prefetch_result(i, j)
                    panel = b.offset(packed, j * self.deep * block.itemsize)
                    later_row = b.offset(self.source, self.entry(self.source_rows, turn))
                    b.assign(turn, b.minimum(turn + 1, i + (2 * block.rows - 1)))
                    self.write_back(self.kernel(rows, depths, panel, later_row), i, j)

    def rows(self, first: Term) -> tuple[list[Term], Term]:
        """Where the kernel finds one block of rows, and their table of depths. Scattered rows are copied first."""
        b, block, copying = self.b, self.block, self.settings.copy_rows > 0
        rows = [b.offset(self.source, self.entry(self.source_rows, first + row)) for row in range(block.rows)]
        pitch = block.rows * block.itemsize
        with b.when(copying):
            with b.when(self.is_dense(self.source_rows, first, block.rows)), b.loop(0, self.deep, name="k") as k:
                b.store(self.copy, k * pitch, b.load(rows[0], self.entry(self.depths, k), self.dtype, block.rows))
            with b.otherwise(), b.loop(0, self.deep, name="k") as k:
                depth = self.entry(self.depths, k)
                for number, row in enumerate(rows):
                    b.store(self.copy, k * pitch + number * block.itemsize, b.load(row, depth, self.dtype))
        rows = [b.select(copying, b.offset(self.copy, n * block.itemsize), row) for n, row in enumerate(rows)]
        return rows, b.select(copying, self.copied_depths, self.depths)

    def prefetch_result(self, i: Term, j: Term) -> None:
        b, block = self.b, self.block
        step = LINE_BYTES // block.itemsize
        for column in (*range(step - 1, block.columns - 1, step), block.columns - 1):
            first = b.offset(self.result, self.entry(self.columns, j + column))
            for row in range(block.rows):
                b.call("prefetch", b.offset(first, self.entry(self.result_rows, i + row)))

    def kernel(self, rows: list[Term], depths: Term, panel: Term, later_row: Term) -> list[list[Term]]:
        """The sums, for each vector of columns and in it for each row."""
        b, block, dtype = self.b, self.block, self.dtype
        zero = b.term(0, dtype).broadcast(block.lanes)
        sums = [[b.declare(zero, "acc") for _ in rows] for _ in range(block.vectors)]

        def step(k: Term, depth: Term) -> None:
            start = k * (block.columns * block.itemsize)
            vectors = [
                b.load(panel, start + v * block.lanes * block.itemsize, dtype, block.lanes)
                for v in range(block.vectors)
            ]
            for number, row in enumerate(rows):
                element = b.load(row, depth, dtype)
                for strip, vector in zip(sums, vectors, strict=True):
                    b.assign(strip[number], b.muladd(element, vector, strip[number]))

        lines = self.lookahead.take(self.rounds)
        with b.when(self.contiguous), b.loop(0, self.rounds, name="round") as number:
            self.lookahead.prefetch(lines, number)
            b.call("prefetch", b.offset(later_row, number * (_DEPTH_UNROLL * block.itemsize)))
            for k in (number * _DEPTH_UNROLL + within for within in range(_DEPTH_UNROLL)):
                step(k, k * block.itemsize)
        with b.otherwise(), b.loop(0, self.rounds, name="round") as number:
            self.lookahead.prefetch(lines, number)
            for k in (number * _DEPTH_UNROLL + within for within in range(_DEPTH_UNROLL)):
                step(k, self.entry(depths, k))
        with b.loop(self.rounds * _DEPTH_UNROLL, self.deep, name="k") as k:
            step(k, self.entry(depths, k))
        return sums

    def write_back(self, sums: list[list[Term]], i: Term, j: Term) -> None:
        b, block, dtype = self.b, self.block, self.dtype
        vector_bytes = block.lanes * block.itemsize

        def write(strips: list[list[Term]], column: Term) -> None:
            starts = [
                b.offset(self.result, self.entry(self.columns, column + n * block.lanes)) for n in range(len(strips))
            ]
            offsets = [self.entry(self.result_rows, i + row) for row in range(block.rows)]
            places = [
                (strip[row], start, offset)
                for row, offset in enumerate(offsets)
                for strip, start in zip(strips, starts, strict=True)
            ]
            # All loads come before any store, so a row that pads the block writes what its twin does.
            with b.when(self.adding):
                for value, start, offset in places:
                    b.assign(value, value + b.load(start, offset, dtype, value.lanes))
            for value, start, offset in places:
                b.store(start, offset, value)

        gaps = b.load(self.gaps, j, "uint8")
        with b.when(gaps.eq(0)):
            write(sums, j)
        with b.otherwise():
            for number, total in enumerate(total for strip in sums for total in strip):
                b.store(self.spilled, number * vector_bytes, total)
            with b.loop(0, block.vectors, name="vector") as vector:
                column, strip = j + vector * block.lanes, b.offset(self.spilled, vector * (block.rows * vector_bytes))

                def spilled(offset: Term | int, lanes: int) -> list[list[Term]]:
                    rows = range(block.rows)
                    return [[b.declare(b.load(strip, offset + row * vector_bytes, dtype, lanes)) for row in rows]]

                with b.when((gaps.cast("int64") >> vector & 1).eq(0)):
                    write(spilled(0, block.lanes), column)
                with b.otherwise(), b.loop(0, b.minimum(self.wide - column, block.lanes), name="lane") as lane:
                    write(spilled(lane * block.itemsize, 1), column + lane)
