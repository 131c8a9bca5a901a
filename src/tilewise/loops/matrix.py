"""The two routines behind every contraction: pack the columns, and multiply by the rows.

Each group of axes (batch, rows, columns, depth) reaches them as a *walk*: in memory, the number of axes and the
number of elements, then each axis's extent and stride, innermost first. They turn a stretch of a walk into a table
of offsets, so one routine for each dtype serves any index order, with no transposed copy.

Panels lie in the order batch, sweep of the depth, panel, depth, column. Tables are padded by repeating their last
entry, so the kernel never needs a narrower version for an edge.
"""

from typing import NamedTuple

from tilewise import ir
from tilewise.ir import InplaceMode, PrimType
from tilewise.ir.builder import Builder, Operand, Term
from tilewise.loops.driver import leave_if_cancelled
from tilewise.loops.passes import Simplify
from tilewise.schedule.blocking import MOST_COLUMNS, Blocking, blocking
from tilewise.target import Target

SHORT_STRETCH = 8
"""Where the columns are contiguous, this many rows of them are packed side by side, each as one long stream."""

_DEPTH_PADDING = 16
_DEPTH_UNROLL = 4
_BLOCKS_AHEAD = 4
"""How far the copy of the rows prefetches. Thin products use up a block sooner than memory answers."""
_LINE_BYTES = 64
_MIRRORED_SIDE = 32


class MatrixRoutine(NamedTuple):
    """`pack(source, panels, batch, columns, depth, sweep, stretch, share, shares)` packs one share of the columns,
    `stretch` of the depth at a time.

    `multiply(source, panels, result, source batch, source rows, depth, result batch, result rows, result columns,
    sweep, cached columns, copy rows, accumulate, symmetric)` takes the depth in sweeps, and keeps some columns in
    cache. Of a symmetric result it skips the blocks below the diagonal, and then copies their mirror images there.

    Both take the job last, and return early if it is cancelled.
    """

    name: str
    dtype: str


def matrix_function(routine: MatrixRoutine, target: Target) -> ir.Function:
    writer = (_Packer if routine.name == "pack" else _Multiplier)(routine.dtype, blocking(target, routine.dtype))
    writer.write()
    return Simplify().apply(writer.b.function(routine.name), InplaceMode.ALLOW)


class _Writer:
    def __init__(self, dtype: str, block: Blocking) -> None:
        self.b, self.dtype, self.block = Builder(), dtype, block

    def params(self, names: str, dtype: str) -> list[Term]:
        return [self.b.param(name, dtype) for name in names.split()]

    def stack(self, nbytes: int) -> Term:
        return self.b.call_for("ptr", "stack", nbytes)

    def entry(self, table: Term, position: Operand) -> Term:
        return self.b.load(table, self.b.term(position) * 8, "int64")

    def count(self, walk: Term) -> Term:
        return self.entry(walk, 1)

    def round_up(self, count: Term, unit: int) -> Term:
        return (count + (unit - 1)) / unit * unit

    def offset_at(self, walk: Term, position: Term) -> Term:
        b = self.b
        rest, offset = b.declare(position, "rest"), b.declare(b.term(0), "offset")
        outermost = self.entry(walk, 0) * 2
        with b.loop(2, outermost, 2, "axis") as axis:
            extent = self.entry(walk, axis)
            b.assign(offset, offset + rest % extent * self.entry(walk, axis + 1))
            b.assign(rest, rest / extent)
        return offset + rest * self.entry(walk, outermost + 1)

    def fill(self, table: Term, walk: Term, start: Term, count: Term, padded: Operand = 0) -> None:
        """Write the offsets of `count` elements from `start`, and repeat the last up to `padded` entries."""
        b = self.b
        extent, stride = self.entry(walk, 2), self.entry(walk, 3)
        with b.loop(-(start % extent), count, extent, "run") as run:
            first = self.offset_at(walk, start + run)
            with b.loop(b.maximum(run, 0), b.minimum(run + extent, count)) as i:
                b.store(table, i * 8, first + (i - run) * stride)
        last = self.entry(table, count - 1)
        with b.loop(count, padded) as i:
            b.store(table, i * 8, last)

    def is_dense(self, table: Term, position: Operand, count: int) -> Term:
        """Whether `count` entries are the offsets of neighbouring elements."""
        b = self.b
        offsets = b.load(table, b.term(position) * 8, "int64", count)
        return ~b.any(offsets.ne(self.entry(table, position) + b.ramp(count) * self.block.itemsize))

    def write(self) -> None:
        raise NotImplementedError


class _Packer(_Writer):
    def write(self) -> None:
        b, block = self.b, self.block
        self.source, panels, batch, columns, depth = self.params("source panels batch columns depth", "ptr")
        sweep, stretch, share, shares = self.params("sweep stretch share shares", "int64")
        job = b.param("job", "ptr")
        self.columns = self.stack(8 * (MOST_COLUMNS + block.lanes))
        self.depths = self.stack(8 * (block.most_depth + _DEPTH_PADDING))
        width, total_depth = self.round_up(self.count(columns), block.columns), self.count(depth)
        # Shares are ranges of the panels of all batches together.
        each = width / block.columns
        first, last = (self.count(batch) * each * n / shares for n in (share, share + 1))
        with b.loop(first / each, (last + each - 1) / each, name="batch") as item:
            source = b.offset(self.source, self.offset_at(batch, item))
            start, stop = (b.minimum(b.maximum(n - item * each, 0), each) * block.columns for n in (first, last))
            with b.loop(start, stop, MOST_COLUMNS, "columns") as j0:
                padded = b.minimum(stop - j0, MOST_COLUMNS)
                self.fill(self.columns, columns, j0, b.minimum(self.count(columns) - j0, padded), padded + block.lanes)
                with b.loop(0, total_depth, sweep, "sweep") as k0:
                    leave_if_cancelled(b, job)
                    deep = b.minimum(total_depth - k0, sweep)
                    self.fill(self.depths, depth, k0, deep, deep + _DEPTH_PADDING)
                    target = b.offset(panels, ((item * total_depth + k0) * width + j0 * deep) * block.itemsize)
                    with b.loop(0, deep, stretch, "stretch") as k, b.loop(0, padded, block.lanes, "strip") as j:
                        within = j % block.columns
                        strip = b.offset(target, ((j - within) * deep + within) * block.itemsize)
                        self.strip(source, strip, j, k, b.minimum(k + stretch, deep))

    def strip(self, source: Term, target: Term, column: Term, start: Term, stop: Term) -> None:
        """Copy one vector's worth of columns, from depth `start` to `stop`."""
        b, lanes, dtype = self.b, self.block.lanes, self.dtype
        pitch = self.block.columns * self.block.itemsize
        with b.when(self.is_dense(self.columns, column, lanes)):
            first = b.offset(source, self.entry(self.columns, column))
            with b.loop(start, stop, name="k") as k:
                b.call("prefetch", b.offset(first, self.entry(self.depths, k + SHORT_STRETCH)))
                b.store(target, k * pitch, b.load(first, self.entry(self.depths, k), dtype, lanes))
        with b.otherwise():
            columns = [b.offset(source, self.entry(self.columns, column + lane)) for lane in range(lanes)]
            with b.loop(start, stop, lanes, "k") as k0:
                later = b.offset(source, self.entry(self.depths, k0))
                for lane in range(lanes, 2 * lanes):
                    b.call("prefetch", b.offset(later, self.entry(self.columns, column + lane)))
                with b.when((k0 + lanes <= stop) & self.is_dense(self.depths, k0, lanes)):
                    depth = self.entry(self.depths, k0)
                    for n, vector in enumerate(self.transposed([b.load(c, depth, dtype, lanes) for c in columns])):
                        b.store(target, (k0 + n) * pitch, vector)
                with b.otherwise(), b.loop(k0, b.minimum(k0 + lanes, stop), name="k") as row:
                    depth = self.entry(self.depths, row)
                    elements = [b.load(c, depth, dtype) for c in columns]
                    b.store(target, row * pitch, b.op("vector", *elements, ty=PrimType(dtype, lanes)))

    def transposed(self, vectors: list[Term]) -> list[Term]:
        """Swap the off-diagonal blocks of each size in turn."""
        lanes = size = len(vectors)
        while size := size // 2:
            upper = [lane - size + lanes if lane & size else lane for lane in range(lanes)]
            lower = [lane + lanes if lane & size else lane + size for lane in range(lanes)]
            vectors = [
                self.b.shuffle(vectors[i & ~size], vectors[i | size], lower if i & size else upper)
                for i in range(lanes)
            ]
        return vectors


class _Multiplier(_Writer):
    def write(self) -> None:
        b, block = self.b, self.block
        source, panels, result = self.params("source panels result", "ptr")
        source_batch, source_rows, depth = self.params("source_batch source_rows depth", "ptr")
        result_batch, result_rows, columns = self.params("result_batch result_rows columns", "ptr")
        sweep, cached, copy_rows = self.params("sweep cached copy_rows", "int64")
        accumulate, symmetric = self.params("accumulate symmetric", "int64")
        job = b.param("job", "ptr")
        most_rows, ahead = 32 * block.rows, _BLOCKS_AHEAD * block.rows
        self.depths, self.copied_depths = self.stack(8 * block.most_depth), self.stack(8 * block.most_depth)
        self.source_rows, self.result_rows = self.stack(8 * (most_rows + ahead)), self.stack(8 * most_rows)
        self.columns, self.dense = self.stack(8 * MOST_COLUMNS), self.stack(MOST_COLUMNS)
        self.copy = self.stack(block.most_depth * block.rows * block.itemsize)
        self.spilled = self.stack(block.rows * block.lanes * block.itemsize)
        total_rows, total_columns, total_depth = map(self.count, (source_rows, columns, depth))
        width = self.round_up(total_columns, block.columns)
        with b.loop(0, sweep * copy_rows) as k:
            b.store(self.copied_depths, k * 8, k * (block.rows * block.itemsize))
        with b.loop(0, self.count(source_batch), name="batch") as item:
            a, c = (
                b.offset(source, self.offset_at(source_batch, item)),
                b.offset(result, self.offset_at(result_batch, item)),
            )
            with b.loop(0, total_columns, cached, "columns") as j0:
                wide = b.minimum(total_columns - j0, cached)
                self.fill(self.columns, columns, j0, wide, self.round_up(wide, block.columns))
                with b.loop(0, self.round_up(wide, block.columns), block.lanes) as j:
                    b.store(self.dense, j / block.lanes, self.is_dense(self.columns, j, block.lanes))
                with b.loop(0, total_depth, sweep, "sweep") as k0:
                    deep = b.minimum(total_depth - k0, sweep)
                    self.fill(self.depths, depth, k0, deep)
                    packed = b.offset(panels, ((item * total_depth + k0) * width + j0 * deep) * block.itemsize)
                    adding = (accumulate + k0) > 0
                    needed_rows = b.select(symmetric > 0, j0 + wide, total_rows)
                    with b.loop(0, needed_rows, most_rows, "rows") as i0:
                        leave_if_cancelled(b, job)
                        high = b.minimum(needed_rows - i0, most_rows)
                        padded = self.round_up(high, block.rows)
                        known = b.minimum(needed_rows - i0, most_rows + ahead)
                        self.fill(self.source_rows, source_rows, i0, known, padded + ahead)
                        self.fill(self.result_rows, result_rows, i0, high, padded)
                        with b.loop(0, high, block.rows) as i:
                            rows, depths = self.rows(a, i, deep, copy_rows > 0)
                            diagonal = b.maximum(i0 + i - j0, 0) * symmetric / block.columns * block.columns
                            with b.loop(diagonal, wide, block.columns, "j") as j:
                                self.prefetch_result(c, i, j)
                                panel = b.offset(packed, j * deep * block.itemsize)
                                sums = self.kernel(rows, depths, panel, deep, self.upcoming(a, i, j / block.columns))
                                self.write_back(sums, c, i, j, wide, adding)
            self.mirror(c, result_rows, columns, total_rows * symmetric)

    def mirror(self, result: Term, rows: Term, columns: Term, count: Term) -> None:
        """Copy the upper triangle to the lower, in squares that stay in cache."""
        b, side = self.b, _MIRRORED_SIDE
        rows_i, columns_i, rows_j, columns_j = (self.stack(8 * side) for _ in range(4))
        with b.loop(0, count, side, "i0") as i0:
            high = b.minimum(count - i0, side)
            self.fill(rows_i, rows, i0, high)
            self.fill(columns_i, columns, i0, high)
            with b.loop(0, i0 + 1, side, "j0") as j0:
                wide = b.minimum(count - j0, side)
                self.fill(rows_j, rows, j0, wide)
                self.fill(columns_j, columns, j0, wide)
                with b.loop(0, high) as i:
                    row, column = b.offset(result, self.entry(rows_i, i)), b.offset(result, self.entry(columns_i, i))
                    with b.loop(0, b.minimum(i0 + i - j0, wide), name="j") as j:
                        b.store(row, self.entry(columns_j, j), b.load(column, self.entry(rows_j, j), self.dtype))

    def rows(self, source: Term, first: Term, deep: Term, copying: Term) -> tuple[list[Term], Term]:
        """Where the kernel finds one block of rows, and their table of depths. Scattered rows are copied first."""
        b, block = self.b, self.block
        rows = [b.offset(source, self.entry(self.source_rows, first + row)) for row in range(block.rows)]
        pitch = block.rows * block.itemsize
        with b.when(copying):
            later = b.offset(source, self.entry(self.source_rows, first + (_BLOCKS_AHEAD + 1) * block.rows - 1))
            with b.when(self.is_dense(self.source_rows, first, block.rows)), b.loop(0, deep, name="k") as k:
                b.call("prefetch", b.offset(later, self.entry(self.depths, k)))
                b.store(self.copy, k * pitch, b.load(rows[0], self.entry(self.depths, k), self.dtype, block.rows))
            with b.otherwise(), b.loop(0, deep, name="k") as k:
                depth = self.entry(self.depths, k)
                b.call("prefetch", b.offset(later, depth))
                for number, row in enumerate(rows):
                    b.store(self.copy, k * pitch + number * block.itemsize, b.load(row, depth, self.dtype))
        rows = [b.select(copying, b.offset(self.copy, n * block.itemsize), row) for n, row in enumerate(rows)]
        return rows, b.select(copying, self.copied_depths, self.depths)

    def prefetch_result(self, result: Term, i: Term, j: Term) -> None:
        b, block = self.b, self.block
        step = _LINE_BYTES // block.itemsize
        for column in (*range(step - 1, block.columns - 1, step), block.columns - 1):
            first = b.offset(result, self.entry(self.columns, j + column))
            for row in range(block.rows):
                b.call("prefetch", b.offset(first, self.entry(self.result_rows, i + row)))

    def upcoming(self, source: Term, i: Term, panel: Term) -> tuple[Term, Term]:
        """A row of the next block, and a table of depths, for the kernel to prefetch one element in each round.

        Successive panels take other rows and other depths, so the whole block has come when its turn does, whether
        its cache lines run along the rows or across them.
        """
        rows = self.block.rows
        row = self.b.offset(source, self.entry(self.source_rows, i + (2 * rows - 1) - panel % rows))
        return row, self.b.offset(self.depths, (panel & (_DEPTH_UNROLL - 1)) * 8)

    def kernel(
        self, rows: list[Term], depths: Term, panel: Term, deep: Term, upcoming: tuple[Term, Term]
    ) -> list[list[Term]]:
        b, block, dtype = self.b, self.block, self.dtype
        zero = b.term(0, dtype).broadcast(block.lanes)
        sums = [[b.declare(zero, "acc") for _ in range(block.vectors)] for _ in rows]

        def step(k: Term) -> None:
            depth, start = self.entry(depths, k), k * (block.columns * block.itemsize)
            vectors = [
                b.load(panel, start + v * block.lanes * block.itemsize, dtype, block.lanes)
                for v in range(block.vectors)
            ]
            for row, accumulators in zip(rows, sums, strict=True):
                element = b.load(row, depth, dtype)
                for accumulator, vector in zip(accumulators, vectors, strict=True):
                    b.assign(accumulator, b.muladd(element, vector, accumulator))

        done = deep & -_DEPTH_UNROLL
        with b.loop(0, done, _DEPTH_UNROLL, "k") as k:
            b.call("prefetch", b.offset(upcoming[0], self.entry(upcoming[1], k)))
            for ahead in range(_DEPTH_UNROLL):
                step(k + ahead)
        with b.loop(done, deep, name="k") as k:
            step(k)
        return sums

    def write_back(self, sums: list[list[Term]], result: Term, i: Term, j: Term, wide: Term, adding: Term) -> None:
        b, block, dtype = self.b, self.block, self.dtype

        def write(values: list[Term], column: Term) -> None:
            first = b.offset(result, self.entry(self.columns, column))
            offsets = [self.entry(self.result_rows, i + row) for row in range(block.rows)]
            # All loads come before any store, so a row that pads the block writes what its twin does.
            with b.when(adding):
                for value, offset in zip(values, offsets, strict=True):
                    b.assign(value, value + b.load(first, offset, dtype, value.lanes))
            for value, offset in zip(values, offsets, strict=True):
                b.store(first, offset, value)

        for vector in range(block.vectors):
            column, strip = j + vector * block.lanes, [row[vector] for row in sums]
            with b.when(b.load(self.dense, j / block.lanes + vector, "bool")):
                write(strip, column)
            with b.otherwise():
                for row, total in enumerate(strip):
                    b.store(self.spilled, row * block.lanes * block.itemsize, total)
                with b.loop(0, b.minimum(wide - column, block.lanes), name="lane") as lane:
                    places = ((row * block.lanes + lane) * block.itemsize for row in range(block.rows))
                    write([b.declare(b.load(self.spilled, place, dtype)) for place in places], column + lane)
