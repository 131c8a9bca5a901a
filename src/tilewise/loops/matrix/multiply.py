"""Multiply rows, where they lie, by packed panels: the loops around the kernel, which keep its operands in cache."""

from typing import Generic, NamedTuple, TypeVar

from tilewise.ir.builder import Term
from tilewise.loops.driver import leave_if_cancelled
from tilewise.loops.matrix.lookahead import STRIPS_AHEAD, Lookahead
from tilewise.loops.matrix.strip import DEPTH_UNROLL, whole_rounds
from tilewise.loops.matrix.walks import Walker
from tilewise.schedule.blocking import MOST_COLUMNS

_TABULATED_STRIPS = 32
MOST_STRIPS = _TABULATED_STRIPS + STRIPS_AHEAD + 3
"""In a table of rows, with its padding."""

T = TypeVar("T")


class Settings(NamedTuple, Generic[T]):
    """A record of numbers, of which all but the first four are 0 or 1."""

    sweep: T
    """The depth of one sweep."""
    cached_columns: T
    short_height: T
    """Of the kernel for the last rows."""
    listed: T
    """As in the kernels."""
    prefetch_rows: T
    prefetch_panels: T
    accumulate: T
    symmetric: T
    """The blocks above the diagonal are left to `mirror`."""


class Multiplier(Walker):
    """`multiply` takes these, in order.

    - The rows' operand, with the walks of its batch, rows and depth.
    - The panels.
    - The result, with the walks of its batch, rows and columns.
    - What the next packing reads, as `Lookahead` takes it.
    - The kernel, and that for the last rows.
    - Its `Settings`.
    """

    def write(self) -> None:
        b, block = self.b, self.block
        source, source_batch, self.rows_walk, depth, panels = self.params("source batch rows depth panels", "ptr")
        result, result_batch, self.result_rows_walk, columns = self.params("result batch rows columns", "ptr")
        upcoming = (b.param("upcoming", "ptr"), b.param("upcoming_walk", "ptr"), b.param("upcoming_count", "int64"))
        self.tall, self.short, record, self.job = self.params("tall short settings job", "ptr")
        self.further_params()
        self.settings = settings = Settings(*(self.entry(record, n) for n in range(len(Settings._fields))))
        sweep, cached = settings.sweep, settings.cached_columns
        most_rows = MOST_STRIPS * block.rows
        self.depths = self.stack(8 * block.most_depth)
        self.source_rows, self.result_rows = self.stack(8 * most_rows), self.stack(8 * most_rows)
        self.columns, self.gaps = self.stack(8 * MOST_COLUMNS), self.stack(MOST_COLUMNS)
        self.lookahead = Lookahead(self, most_rows, block.most_depth // DEPTH_UNROLL, upcoming)
        total_rows, total_columns, total_depth = map(self.count, (self.rows_walk, columns, depth))
        width = self.round_up(total_columns, block.columns)
        self.panels, self.packed_count = panels, self.count(source_batch) * total_depth * width
        passes = ((total_columns + cached - 1) / cached) * ((total_depth + sweep - 1) / sweep)
        self.lookahead.share_among(self.count(source_batch) * passes * (total_rows / block.rows) >> settings.symmetric)

        def packed(item: Term, j0: Term, k0: Term) -> tuple[Term, Term]:
            """Where the panels of one pass lie, and their size."""
            deep, wide = b.minimum(total_depth - k0, sweep), b.minimum(width - j0, cached)
            start = (item * total_depth + k0) * width + j0 * deep
            return b.offset(panels, start * block.itemsize), deep * wide * block.itemsize

        with b.loop(0, self.count(source_batch), name="batch") as item:
            self.batch_source = b.offset(source, self.offset_at(source_batch, item))
            self.result = b.offset(result, self.offset_at(result_batch, item))
            with b.loop(0, total_columns, cached, "columns") as j0:
                self.first_column, self.wide = j0, b.minimum(total_columns - j0, cached)
                self.tabulate_columns(columns, j0)
                with b.loop(0, total_depth, sweep, "sweep") as k0:
                    self.deep = b.minimum(total_depth - k0, sweep)
                    self.tabulate_depths(depth, k0)
                    self.adding = settings.accumulate + k0
                    first_row = j0 * settings.symmetric
                    # The next pass is over the next sweep, or else the next columns, or else the next of the batch.
                    k1 = b.select(k0 + sweep < total_depth, k0 + sweep, 0)
                    j1 = b.select(k1 > 0, j0, b.select(j0 + cached < total_columns, j0 + cached, 0))
                    following = item + (k1 + j1).eq(0).cast("int64")
                    start, nbytes = packed(following, j1, k1)
                    wanted = b.select(following < self.count(source_batch), nbytes * settings.prefetch_panels, 0)
                    self.lookahead.set_panels(start, wanted, (total_rows - first_row) / block.rows)
                    self.all_rows(packed(item, j0, k0)[0], first_row, total_rows)

    def further_params(self) -> None:
        """For a subclass."""

    def extents(self, i: Term, wide: Term) -> tuple[Term, Term]:
        """The columns and the depth to compute, of the strip from `i` of the tables."""
        return wide, self.deep

    def tabulate_rows(self, first: Term, count: Term, padded: Term) -> None:
        self.fill(self.source_rows, self.rows_walk, first, count, padded + self.block.rows)
        self.fill(self.result_rows, self.result_rows_walk, first, count, padded)

    def tabulate_columns(self, columns: Term, first: Term) -> None:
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
        run = self.entry(depth, 2)
        self.runs = run - first % run, run

    def all_rows(self, packed: Term, first_row: Term, count: Term) -> None:
        """One sweep of the depth, for the columns that are in cache."""
        b, block, lookahead = self.b, self.block, self.lookahead
        at_once, ahead = _TABULATED_STRIPS * block.rows, STRIPS_AHEAD * block.rows
        lookahead.set_depths(self.depths, self.deep * self.settings.prefetch_rows)
        first = b.declare(first_row, "first")
        more, self.is_first = b.declare(first < count, "more"), b.declare(b.term(True, "bool"), "is_first")
        with b.repeat(more):
            leave_if_cancelled(b, self.job)
            high, known = b.minimum(count - first, at_once), b.minimum(count - first, at_once + ahead + block.rows)
            self.tabulate_rows(first, known, high + block.rows)
            lookahead.set_rows(self.source_rows, fetched := known * self.settings.prefetch_rows)
            i, within = b.declare(b.term(0), "i"), b.declare(b.term(True, "bool"), "within")
            with b.repeat(within):
                b.assign(i, i + self.strip(packed, first + i - first_row, i, count - first - i, fetched))
                b.assign(within, i < high)
            b.assign(first, first + i)
            b.assign(more, first < count)

    def strip(self, packed: Term, below: Term, i: Term, left: Term, fetched: Term) -> Term:
        """Multiply the rows from `i` of the tables, which is so far `below` the pass's first. Return how many."""
        b, block, lookahead, short = self.b, self.block, self.lookahead, self.settings.short_height
        is_short = (left <= short) | ((left > block.rows) & (left <= 2 * short))
        height = b.select(is_short, short, block.rows)
        to_diagonal = b.minimum(self.round_up(below + height, block.lanes), self.wide)
        wide, deep = self.extents(i, b.select(self.settings.symmetric > 0, to_diagonal, self.wide))
        each = whole_rounds(deep) * self.settings.listed
        room = (wide + (block.columns - 1)) / block.columns * each
        later = i + STRIPS_AHEAD * block.rows
        start = b.select(self.is_first, block.rows, later)
        lookahead.start_strip(self.source, start, b.minimum(later + height, fetched), each, room)
        b.assign(self.is_first, False)
        b.call(
            b.select(is_short, self.short, self.tall),
            self.source,
            b.offset(self.source_rows, i * 8),
            self.depths,
            deep,
            self.deep - deep,
            *self.runs,
            packed,
            self.result,
            b.offset(self.result_rows, i * 8),
            self.columns,
            self.gaps,
            wide,
            self.adding,
            lookahead.lines,
            lookahead.count,
        )
        return height
