"""Copy the operand that has the columns into panels, from any strides."""

from tilewise.ir import PrimType
from tilewise.ir.builder import Term
from tilewise.loops.driver import leave_if_cancelled
from tilewise.loops.matrix.walks import Walker
from tilewise.loops.turning import transposed
from tilewise.schedule.blocking import MOST_COLUMNS
from tilewise.target import LINE_BYTES

SHORT_STRETCH = 8
"""Where the columns are contiguous, this many rows of them are packed side by side, each as one long stream."""

_DEPTH_PADDING = 16


class Packer(Walker):
    """`pack(source, panels, batch, columns, depth, sweep, stretch, group, share, shares)` packs a share of the columns.

    It takes a `group` of them through all the sweeps, `stretch` of the depth at a time. Where it has to gather single
    elements, a small group comes back to each cache line while that is still near.
    """

    def write(self) -> None:
        b, block = self.b, self.block
        self.source, panels, batch, columns, depth = self.params("source panels batch columns depth", "ptr")
        sweep, stretch, group, share, shares = self.params("sweep stretch group share shares", "int64")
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
            with b.loop(start, stop, group, "columns") as j0:
                padded = b.minimum(stop - j0, group)
                self.wide = b.minimum(self.count(columns) - j0, padded)
                self.fill(self.columns, columns, j0, self.wide, padded + block.lanes)
                with b.loop(0, total_depth, sweep, "sweep") as k0:
                    leave_if_cancelled(b, job)
                    deep = b.minimum(total_depth - k0, sweep)
                    self.fill(self.depths, depth, k0, deep, deep + _DEPTH_PADDING)
                    target = b.offset(panels, ((item * total_depth + k0) * width + j0 * deep) * block.itemsize)
                    with b.loop(0, deep, stretch, "stretch") as k, b.loop(0, padded, block.columns, "panel") as j:
                        panel = b.offset(target, j * deep * block.itemsize)
                        self.panel(source, panel, j, k, b.minimum(k + stretch, deep))

    def panel(self, source: Term, target: Term, column: Term, start: Term, stop: Term) -> None:
        """Copy one panel, from depth `start` to `stop`."""
        b, block = self.b, self.block
        with b.when(self.is_dense(self.columns, column, block.columns)):
            self.run(source, target, column, start, stop, block.vectors)
        with b.otherwise(), b.loop(0, block.columns, block.lanes, "strip") as j:
            self.strip(source, b.offset(target, j * block.itemsize), column + j, start, stop)

    def run(self, source: Term, target: Term, column: Term, start: Term, stop: Term, vectors: int) -> None:
        """Copy so many vectors of neighbouring columns."""
        b, block = self.b, self.block
        first, vector_bytes = b.offset(source, self.entry(self.columns, column)), block.lanes * block.itemsize
        with b.loop(start, stop, name="k") as k:
            row, later = (b.offset(first, self.entry(self.depths, n)) for n in (k, k + SHORT_STRETCH))
            for offset in range(0, vectors * vector_bytes, vector_bytes):
                if offset % LINE_BYTES == 0:
                    b.call("prefetch", b.offset(later, offset))
                vector = b.load(row, offset, self.dtype, block.lanes)
                b.store(target, k * (block.columns * block.itemsize) + offset, vector)

    def strip(self, source: Term, target: Term, column: Term, start: Term, stop: Term) -> None:
        """Copy one vector's worth of columns, from depth `start` to `stop`."""
        b = self.b
        with b.when(self.is_dense(self.columns, column, self.block.lanes)):
            self.run(source, target, column, start, stop, 1)
        with b.otherwise():
            with b.when(self.ends_densely(column)):
                self.edge(source, target, column, start, stop)
            with b.otherwise():
                with b.when(self.alternates(column)):
                    self.interleave(source, target, column, start, stop)
                with b.otherwise():
                    self.gather(source, target, column, start, stop)

    def ends_densely(self, column: Term) -> Term:
        """Whether those of a vector's columns that exist, if any, are neighbours."""
        b, lanes = self.b, self.block.lanes
        wanted = self.entry(self.columns, column) + b.ramp(lanes) * self.block.itemsize
        return ~b.any(b.load(self.columns, column * 8, "int64", lanes).ne(wanted) & self.existing(column))

    def existing(self, column: Term) -> Term:
        return self.b.ramp(self.block.lanes, "int32") < (self.wide - column).cast("int32")

    def edge(self, source: Term, target: Term, column: Term, start: Term, stop: Term) -> None:
        b, block = self.b, self.block
        first, mask = b.offset(source, self.entry(self.columns, column)), self.existing(column)
        with b.loop(start, stop, name="k") as k:
            vector = b.load(first, self.entry(self.depths, k), self.dtype, block.lanes, mask)
            b.store(target, k * (block.columns * block.itemsize), vector)

    def alternates(self, column: Term) -> Term:
        """Whether a vector's columns come in turns from two dense runs, as the parts of complex numbers do."""
        b, lanes = self.b, self.block.lanes
        offsets = b.load(self.columns, column * 8, "int64", lanes)
        firsts = b.shuffle(offsets, offsets, [lane % 2 for lane in range(lanes)])
        return ~b.any(offsets.ne(firsts + (b.ramp(lanes) >> 1) * self.block.itemsize))

    def interleave(self, source: Term, target: Term, column: Term, start: Term, stop: Term) -> None:
        b, block, half = self.b, self.block, self.block.lanes // 2
        runs = [b.offset(source, self.entry(self.columns, column + n)) for n in (0, 1)]
        with b.loop(start, stop, name="k") as k:
            even, odd = (b.load(run, self.entry(self.depths, k), self.dtype, half) for run in runs)
            picks = [lane // 2 + lane % 2 * half for lane in range(block.lanes)]
            vector = b.shuffle(even, odd, picks) if half > 1 else b.op("vector", even, odd, ty=PrimType(self.dtype, 2))
            b.store(target, k * (block.columns * block.itemsize), vector)

    def gather(self, source: Term, target: Term, column: Term, start: Term, stop: Term) -> None:
        b, lanes, dtype = self.b, self.block.lanes, self.dtype
        pitch = self.block.columns * self.block.itemsize
        columns = [b.offset(source, self.entry(self.columns, column + lane)) for lane in range(lanes)]
        with b.loop(start, stop, lanes, "k") as k0:
            later = b.offset(source, self.entry(self.depths, k0))
            for lane in range(lanes, 2 * lanes):
                b.call("prefetch", b.offset(later, self.entry(self.columns, column + lane)))
            with b.when((k0 + lanes <= stop) & self.is_dense(self.depths, k0, lanes)):
                depth = self.entry(self.depths, k0)
                for n, vector in enumerate(transposed(b, [b.load(c, depth, dtype, lanes) for c in columns])):
                    b.store(target, (k0 + n) * pitch, vector)
            with b.otherwise(), b.loop(k0, b.minimum(k0 + lanes, stop), name="k") as row:
                depth = self.entry(self.depths, row)
                elements = [b.load(c, depth, dtype) for c in columns]
                b.store(target, row * pitch, b.op("vector", *elements, ty=PrimType(dtype, lanes)))
