"""Write a task's calls of the matrix routines: the walks of each step, and what is worth copying or prefetching."""

import functools
import math
import operator
from collections.abc import Sequence

from tilewise.graph import index as ix
from tilewise.ir.builder import Operand, Term
from tilewise.loops.frame import Frame
from tilewise.loops.kernel import coalesce
from tilewise.loops.matrix import MatrixRoutine
from tilewise.loops.matrix.lookahead import MOST_LINES_A_ROUND
from tilewise.loops.matrix.masked import UNEXAMINED
from tilewise.loops.matrix.multiply import Settings
from tilewise.loops.matrix.pack import SHORT_STRETCH
from tilewise.loops.matrix.strip import DEPTH_UNROLL, Rows, Strip
from tilewise.loops.operands import Place, place
from tilewise.schedule.blocking import LONG_RUN_BYTES, MOST_COLUMNS, blocking
from tilewise.schedule.layout import ALIASING_BYTES
from tilewise.schedule.plan import Buffer, Multiply, Pack, Space, Storage
from tilewise.schedule.regions import lengths
from tilewise.schedule.sizing import product
from tilewise.schedule.triangle import computed_share
from tilewise.target import LINE_BYTES

_LEAST_POINTS_FOR_EDGES = 2**26
"""A smaller product would never repay compiling the kernels that suit its lengths."""
_SHORT_SWEEP = 64
"""So many lines stay in L1, unless they alias."""
_SHORTEST_RUN = 24
"""Looking up each depth costs less than starting shorter runs."""
_MANY_ROWS = 96
"""Beside so many, the wait for each column hardly shows."""

_Run = tuple[Term | int, int]
"""The extent and the stride of one loop of a walk."""


class MatrixCalls:
    def __init__(self, frame: Frame) -> None:
        self.frame, self.target = frame, frame.plan.target
        self.packs: dict[Storage, tuple[Pack, int]] = {}
        """The step that fills some panels, and the number of loops around it."""

    def pack(self, step: Pack) -> None:
        frame, axes, source, sweep = self.frame, step.axes, _operand(step, step.source), self.sweep(step)
        self.packs[step.destination] = step, len(frame.unfinished)
        share: Operand = frame.variables[-2] if step.shares > 1 else 0
        deep = source.access.dense_run(axes.depth, step.extents) > 1
        wide = any(source.access.dense_run([axis], step.extents) > 1 for axis in axes.columns)
        frame.b.call(
            frame.number(MatrixRoutine("pack", step.value.dtypes[0])),
            frame.base(source.base),
            frame.pointer(step.destination),
            *self.walks(step, source, axes.batch, axes.columns, axes.depth),
            frame.number(sweep),
            frame.number(sweep if deep or not wide else SHORT_STRETCH),
            frame.number(MOST_COLUMNS if deep or wide else blocking(self.target, step.value.dtypes[0]).columns),
            share,
            frame.number(step.shares),
            frame.job,
        )
        if axes.seeks_zeros:
            frame.b.store(self.verdict(step.destination), 0, frame.b.term(UNEXAMINED))

    def multiply(self, step: Multiply) -> None:
        frame, value, axes, sweep = self.frame, step.value, step.axes, self.sweep(step)
        block, source = blocking(self.target, value.dtypes[0]), _operand(step, step.rows)
        result = place(step.results[0], ix.axes(value.shape), step.region, step.slot)
        columns, rows = product(step.extents, axes.columns), self.rows(step, source)
        cached_columns = block.cached_columns(sweep, columns)
        followed = self.followed(step, source, cached_columns) if rows in (Rows.CONTIGUOUS, Rows.RUNS) else 0
        prefetch_rows = self.is_distant(step.rows) and not followed and not self.has_just_packed_rows(step)
        prefetch_panels = self.waits_for(step, step.columns)
        listed = self.listed(step, cached_columns, prefetch_rows, prefetch_panels + bool(self.next_packing(step)))
        own_panel = followed > 0 and self.target.spare_loads and step.columns.nbytes > self.target.l1_bytes
        tall = short = Strip(value.dtypes[0], block.rows, (), rows, listed, followed, own_panel)
        if value.points >= _LEAST_POINTS_FOR_EDGES:
            tall = tall._replace(narrow=self.narrow(step))
            short = tall._replace(height=block.last_height(product(step.extents, axes.rows)))
        settings = Settings[int](
            sweep=sweep,
            cached_columns=cached_columns,
            short_height=short.height,
            listed=listed,
            prefetch_rows=prefetch_rows,
            prefetch_panels=prefetch_panels,
            accumulate=step.accumulate,
            symmetric=self.share(step) < 1,
        )
        written = (frame.base(result.base), *self.walks(step, result, axes.batch, axes.rows, axes.columns))
        mask = self.mask(step, rows)
        frame.b.call(
            frame.number(MatrixRoutine("masked" if mask else "multiply", value.dtypes[0])),
            frame.base(source.base),
            *self.walks(step, source, axes.batch, axes.rows, axes.depth),
            frame.pointer(step.columns),
            *written,
            *self.upcoming(step),
            frame.number(tall),
            frame.number(short),
            frame.constant_record([*map(int, settings)]),
            frame.job,
            *mask,
        )
        if settings.symmetric:
            with frame.b.when(~self.adds_again(step)):
                frame.b.call(frame.number(MatrixRoutine("mirror", value.dtypes[0])), *written)

    def mask(self, step: Multiply, rows: Rows) -> list[Term]:
        """The further arguments of `masked`, if that might spare some work."""
        frame, needed = self.frame, step.axes.needed
        seeks_zeros = step.axes.seeks_zeros and rows is Rows.CONTIGUOUS
        if needed is None and not seeks_zeros:
            return []
        limit = place(None, [ix.constant(2**60) if needed is None else needed + 1], step.region)
        verdict = self.verdict(step.columns) if seeks_zeros else frame.b.term(0).cast("ptr")
        return [*self.walks(step, limit, step.axes.rows), frame.base(limit.base), verdict]

    def verdict(self, panels: Storage) -> Term:
        return self.frame.b.offset(self.frame.pointer(panels), self.frame.number(panels.nbytes - LINE_BYTES))

    def share(self, step: Multiply) -> float:
        block = blocking(self.target, step.value.dtypes[0])
        return computed_share(step.value, step.axes, step.region, step.extents, block)

    def narrow(self, step: Multiply) -> tuple[int, ...]:
        """The blocks for a triangle's edge, or for the last panel of every tile, or else for that of the last tile."""
        block, axes = blocking(self.target, step.value.dtypes[0]), step.axes.columns
        columns = product(step.extents, axes)
        if self.share(step) < 1 and block.fits_diagonal(columns):
            return tuple(range(1, block.vectors))
        vectors = block.last_vectors(columns if columns % block.columns else product(step.value.shape, axes))
        return (vectors,) if vectors < block.vectors else ()

    def adds_again(self, step: Multiply) -> Term:
        """Whether the innermost loop will go on to add further terms to the same elements."""
        loop, kept = len(self.frame.unfinished) - 1, len(step.value.shape)
        moved = [axis for axis, span in enumerate(step.region) if loop in span.loops]
        in_slot = any(position // 2 == loop for index in step.slot for position in ix.positions(index))
        if not moved or min(moved) < kept or in_slot:
            return self.frame.b.term(False, "bool")
        return self.frame.unfinished[loop]

    def rows(self, step: Multiply, source: Place) -> Rows:
        block = blocking(self.target, step.value.dtypes[0])
        panels = block.panels(product(step.extents, step.axes.columns)) * self.share(step)
        if source.access.dense_run(step.axes.depth, step.extents) == 1:
            # Rows that lie across the depth would thrash the cache, which a copy repays only if it is used again.
            aliased = all(source.access.strides[axis] % ALIASING_BYTES == 0 for axis in step.axes.depth[-1:])
            sweep = self.sweep(step)
            stay = sweep <= _SHORT_SWEEP and not aliased
            return Rows.COPIED if panels > (4 if stay else 2) and sweep <= block.short_depth else Rows.TABULATED
        *outer, inner = _groups(step.axes.depth, lengths(step.region, step.extents), source)
        if source.access.strides[inner[-1]] != block.itemsize:
            return Rows.TABULATED
        if not outer:
            return Rows.CONTIGUOUS
        return Rows.RUNS if product(step.extents, inner) >= _SHORTEST_RUN else Rows.TABULATED

    def followed(self, step: Multiply, source: Place, cached_columns: int) -> int:
        """How many rows to prefetch with each panel, if they are long or adjoin. That spares listing their lines."""
        block, axes = blocking(self.target, step.value.dtypes[0]), step.axes
        run = max(product(step.extents, axes.depth), source.access.dense_run(axes.rows + axes.depth, step.extents))
        long = run * block.itemsize >= LONG_RUN_BYTES
        panels = cached_columns // block.columns
        return -(-block.rows // panels) if long and panels > 1 and self.is_distant(step.rows) else 0

    def listed(self, step: Multiply, cached_columns: int, rows: bool, columns: int) -> int:
        """The lines to prefetch in each round, to keep up with the `rows`, and with so many streams of `columns`."""
        block = blocking(self.target, step.value.dtypes[0])
        strips = max(1, product(step.extents, step.axes.rows) * self.share(step) / block.rows)
        elements = rows * block.rows * block.columns / cached_columns + columns * block.columns / strips
        lines = math.ceil(elements * DEPTH_UNROLL * block.itemsize / LINE_BYTES)
        return min(lines, MOST_LINES_A_ROUND if step.value.points >= _LEAST_POINTS_FOR_EDGES else 1)

    def sweep(self, step: Pack | Multiply) -> int:
        return blocking(self.target, step.value.dtypes[0]).sweep(step.value, step.axes, step.extents)

    def is_distant(self, storage: Storage) -> bool:
        """Whether it is likely to have left the core's own caches."""
        return storage.nbytes > self.target.l2_bytes // 2

    def has_just_packed_rows(self, step: Multiply) -> bool:
        """A triangle's rows are its columns, which packing has brought near if they are few."""
        return self.share(step) < 1 and not self.is_distant(step.columns)

    def waits_for(self, step: Multiply, columns: Storage) -> bool:
        return self.is_distant(columns) and product(step.extents, step.axes.rows) * self.share(step) < _MANY_ROWS

    def next_packing(self, step: Multiply) -> tuple[Pack, int] | None:
        """The step that fills these panels again and the number of loops around it, if a prefetch would pay."""
        pack, loops = self.packs.get(step.columns, (None, 0))
        if pack is None or not loops or not self.waits_for(step, pack.source):
            return None
        # A thread's own tile is still near, unless it is as large as a file's chunk may be.
        is_near = pack.source.space is Space.THREAD and pack.source.nbytes <= self.target.l3_bytes // 8
        return None if is_near else (pack, loops)

    def upcoming(self, step: Multiply) -> tuple[Term, Term, Term]:
        """The lines that the next packing of a step's panels reads. They count as none until its last use of these."""
        frame, b = self.frame, self.frame.b
        if (packing := self.next_packing(step)) is None:
            return frame.table, frame.table, b.term(0)
        pack, loops = packing
        source, lines = _operand(pack, pack.source), _lines(pack)
        now = functools.reduce(lambda so_far, more: so_far & ~more, frame.unfinished[loops - 1 :])
        start = b.offset(frame.base(source.base), frame.advance(source.base.offset, loops - 1))
        return start, self.walk(lines), b.select(now, frame.number(math.prod(count for count, _ in lines)), 0)

    def walks(self, step: Pack | Multiply, operand: Place, *groups: Sequence[int]) -> list[Term]:
        return [self.walk(self.runs(step, axes, operand)) for axes in groups]

    def runs(self, step: Pack | Multiply, axes: Sequence[int], operand: Place) -> list[_Run]:
        """The loops that some axes need, innermost first."""
        sizes, runs = lengths(step.region, step.extents), list[_Run]()
        for group in reversed(_groups(axes, sizes, operand)):
            factors = [sizes[axis] for axis in group]
            varies = any(factor.terms for factor in factors)
            extent = self.frame.extent(factors) if varies else math.prod(factor.offset for factor in factors)
            runs.append((extent, operand.access.strides[group[-1]]))
        return runs or [(1, 0)]

    def walk(self, runs: Sequence[_Run]) -> Term:
        """One that is the same for every tile lies in the table, and takes no code."""
        words = [word for run in runs for word in run]
        if len(known := [word for word in words if isinstance(word, int)]) == len(words):
            return self.frame.constant_record([len(runs), math.prod(known[::2]), *known])
        terms = [*map(self.word, words)]
        return self.frame.record([self.frame.b.term(len(runs)), functools.reduce(operator.mul, terms[::2]), *terms])

    def word(self, word: Term | int) -> Term:
        return self.frame.number(word) if isinstance(word, int) else word


def _operand(step: Pack | Multiply, buffer: Buffer) -> Place:
    return place(buffer, step.reads[0].index, step.region)


def _groups(axes: Sequence[int], sizes: list[ix.Index], operand: Place) -> list[list[int]]:
    """The axes that move, with those together that one loop serves. Outermost first."""
    return coalesce([axis for axis in axes if sizes[axis] is not ix.constant(1)], sizes, [operand.access])


def _lines(pack: Pack) -> list[tuple[int, int]]:
    """The runs of a walk over the cache lines that packing a full tile reads."""
    source, axes = _operand(pack, pack.source), pack.axes.batch + pack.axes.columns + pack.axes.depth
    strides = source.access.strides
    groups = _groups(sorted(axes, key=lambda axis: -abs(strides[axis])), [*map(ix.constant, pack.extents)], source)
    (extent, stride), *outer = [(product(pack.extents, g), strides[g[-1]]) for g in reversed(groups)] or [(1, 0)]
    if abs(stride) < LINE_BYTES:
        extent = ((extent - 1) * abs(stride) + 2 * LINE_BYTES - 1) // LINE_BYTES
        stride = int(math.copysign(LINE_BYTES, stride))
    return [(extent, stride), *outer]
