"""Write the chosen nests out as phases, and give every buffer its place in the arena."""

import math
from collections.abc import Sequence

import numpy as np

from tilewise.graph import index as ix
from tilewise.graph.nodes import Contract, Fold, Input, Map, Opaque, Operation, Read, Reduce, Scan, Value
from tilewise.graph.view import dense_strides
from tilewise.schedule import arena, regions
from tilewise.schedule.arena import Lifetime
from tilewise.schedule.cost import CYCLES_PER_SECOND, CostModel
from tilewise.schedule.layout import LoopOrder, MatrixAxes, vector_lanes
from tilewise.schedule.nest import Kind, Scope, Store, Work
from tilewise.schedule.plan import (
    Buffer,
    Clear,
    Compute,
    Loop,
    Multiply,
    Pack,
    Panels,
    Partials,
    Phase,
    Space,
    Step,
    Storage,
)
from tilewise.schedule.sizing import Sizing
from tilewise.schedule.tiles import Choice

_PARALLEL_BYTES = 2**18
"""Clearing, merging or packing less than this is not worth sharing among threads."""


class Assembler:
    """`repeated` has the values that must have the same bits in several steps."""

    def __init__(self, model: CostModel, names: dict[Value, str], repeated: set[Operation]) -> None:
        self.model, self.layouts, self.names, self.repeated = model, model.layouts, names, repeated
        self.phases: list[Phase] = []
        self.spare_bytes = 0
        self._whole: dict[tuple[Value, int], Buffer] = {}
        self._live: dict[Storage, tuple[int, int]] = {}
        self._result_numbers: dict[tuple[Value | None, int], int] = {
            (o.value, o.part): number for number, o in enumerate(self.layouts.graph.outputs)
        }

    def finish(self) -> tuple[tuple[Phase, ...], int]:
        """The phases, and the most memory that they take."""
        areas = [Lifetime(phase.threads * phase.thread_bytes, n, n) for n, phase in enumerate(self.phases)]
        shared = [Lifetime(storage.nbytes, *live) for storage, live in self._live.items()]
        offsets, peak_bytes = arena.place(areas + shared)
        for phase, offset in zip(self.phases, offsets, strict=False):
            phase.scratch_offset = offset
        for storage, offset in zip(self._live, offsets[len(areas) :], strict=True):
            storage.position = offset
        # What opaque functions allocate is not in the arena, so it cannot share the bytes that others have touched.
        return tuple(self.phases), peak_bytes + self.spare_bytes

    def add(self, choice: Choice) -> None:
        # A value that is computed again gets new memory, since the old was given up.
        for root in choice.skeleton.nest.roots:
            for part in range(len(root.dtypes)):
                self._whole.pop((root, part), None)
        _NestWriter(self, choice).write()

    def use(self, *storages: Storage) -> None:
        """Note that the phase being written touches these."""
        for storage in storages:
            if storage.space is Space.SHARED:
                now = len(self.phases)
                self._live[storage] = (self._live.get(storage, (now, now))[0], now)

    def name(self, value: Value, part: int) -> str:
        return f"{self.names[value]}.{part}" if part else self.names[value]

    def whole(self, value: Value, part: int) -> Buffer:
        if (value, part) not in self._whole:
            space, position = Space.SHARED, 0
            if isinstance(value, Input):
                space, position = Space.ARGUMENT, value.position
            elif (value, part) in self._result_numbers:
                space, position = Space.RESULT, self._result_numbers[value, part]
            itemsize = np.dtype(value.dtypes[part]).itemsize
            if isinstance(value, Partials):
                order = [0, *(axis + 1 for axis in self.layouts.memory_order(value.of))]
                strides = dense_strides(value.shape, order, itemsize)
            else:
                strides = self.layouts.strides(value, part)
            nbytes = self.layouts.whole_bytes(value, part) if isinstance(value, Operation) else value.size * itemsize
            region, name = tuple(map(regions.whole, value.shape)), self.name(value, part)
            self._whole[value, part] = Buffer(name, space, position, nbytes, value, part, region, value.shape, strides)
        return self._whole[value, part]

    def all_parts(self, value: Value) -> tuple[Buffer, ...]:
        return tuple(self.whole(value, part) for part in range(len(value.dtypes)))

    def sweep(self, step: Clear | Compute, axis: int | None, threads: int) -> None:
        """A phase of one step over whole buffers, which threads share along `axis` if they are large."""
        self.use(*step.results, *(step.sources if isinstance(step, Compute) else ()))
        nbytes = math.prod(step.extents) * step.value.element_bytes
        seconds = nbytes * self.model.caches.byte_cycles(nbytes) / CYCLES_PER_SECOND
        if axis is None or threads == 1 or nbytes < _PARALLEL_BYTES or step.extents[axis] == 1:
            self.phases.append(Phase(step, seconds=seconds))
            return
        extent = step.extents[axis]
        size = -(-extent // (2 * threads))
        step.region = (*step.region[:axis], regions.tile(0, extent), *step.region[axis + 1 :])
        step.extents = (*step.extents[:axis], size, *step.extents[axis + 1 :])
        self.phases.append(
            Phase(Loop("share", regions.whole(extent), size, extent, (step,)), 1, threads, seconds=seconds)
        )


class _NestWriter:
    def __init__(self, assembler: Assembler, choice: Choice) -> None:
        self.assembler, self.layouts = assembler, assembler.layouts
        self.skeleton, self.tiling, self.estimate = choice
        self.sizing = Sizing(self.skeleton, self.tiling)
        self.storages = {store: self._storages(store) for store in self.skeleton.stores}
        self.slot: tuple[ix.Index, ...] = ()
        self.partials: dict[Operation, Partials] = {}
        for scope in self.skeleton.scopes:
            if scope.split and isinstance(scope.key, int):
                self.slot = (regions.tile(scope.depth, scope.extent).first // self.sizing.sizes[scope][-1],)
                for root in self.skeleton.nest.partial_roots(scope.key, self.tiling.orbit):
                    assert isinstance(root, Reduce | Contract)
                    partials = self.partials[root] = Partials((self.sizing.slots, *root.shape), root)
                    assembler.names[partials] = f"{assembler.names[root]}'"

    def write(self) -> None:
        assembler, top, threads = self.assembler, self.skeleton.top, self.estimate.threads
        for root in dict.fromkeys(
            work.value for work in self.skeleton.works if work.result is None and work.accumulate
        ):
            buffers = assembler.all_parts(self.partials.get(root, root))
            step = Clear(root, buffers[0].region, buffers[0].extents, buffers)
            assembler.sweep(
                step, max(range(len(step.extents)), key=buffers[0].strides.__getitem__, default=None), threads
            )
        for item in top.items:
            body = self._item(item)
            if isinstance(body, Pack) and threads > 1 and body.destination.nbytes >= _PARALLEL_BYTES:
                body.shares = shares = 4 * threads
                assembler.phases.append(Phase(Loop("share", regions.whole(shares), 1, shares, (body,)), 1, threads))
            elif isinstance(item, Scope) and item.shared:
                assembler.phases.append(Phase(body, self.estimate.parallel, threads, self._place_tiles(item)))
            else:
                assembler.phases.append(Phase(body, thread_bytes=self._place_tiles(item)))
        assembler.phases[-1].seconds += self.estimate.cycles / CYCLES_PER_SECOND
        for root, partials in self.partials.items():
            self._merge(root, partials)

    def _merge(self, root: Operation, partials: Partials) -> None:
        """Fold the partial results in the order of their ranges, so that the bits do not depend on the threads."""
        assembler, kept = self.assembler, len(root.shape)
        *variables, slot = ix.axes((*root.shape, partials.shape[0]))
        reads = (Read(partials, (slot, *variables), part) for part in range(len(root.dtypes)))
        folds = root.folds if isinstance(root, Reduce) else (Fold("sum", (root.elements[0],)),)
        merged = tuple(Fold(fold.reducer, tuple(next(reads) for _ in fold.terms)) for fold in folds)
        value = Reduce(root.shape, partials.shape[:1], merged, root.locations)
        assembler.names[value] = assembler.names[root]
        order = (*self.layouts.memory_order(root), kept)
        lanes = vector_lanes(assembler.model.target, root.dtypes)
        loops = LoopOrder(order, order[-2], lanes) if kept else LoopOrder(order, None, 1)
        region = tuple(map(regions.whole, value.extents))
        step = Compute(value, region, value.extents, loops, assembler.all_parts(partials), assembler.all_parts(root))
        assembler.sweep(step, order[0] if kept else None, self.estimate.threads)

    def _storages(self, store: Store) -> list[Storage]:
        value, name = store.value, self.assembler.name
        space = Space.SHARED if store.home is self.skeleton.top else Space.THREAD
        tiles, extents = self.assembler.model.tiles, self.sizing.extents(store.bounds, store.home)
        if store.packed:
            return [Panels(f"{name(value, 0)}.panels", space, 0, tiles.total_bytes(store, extents))]
        layouts = (tiles.tile(value, part, extents) for part in range(len(value.dtypes)))
        return [
            Buffer(name(value, part), space, 0, nbytes, value, part, store.region, extents, strides)
            for part, (strides, nbytes) in enumerate(layouts)
        ]

    def _place_tiles(self, item: Scope | Work) -> int:
        """Give the tiles inside one loop their offsets, and return what each thread needs."""
        tiles = [(store, s) for store, storages in self.storages.items() if item in store.home.path for s in storages]
        offsets, total = arena.place([Lifetime(storage.nbytes, store.start, store.end) for store, storage in tiles])
        for (_, storage), offset in zip(tiles, offsets, strict=True):
            storage.position = offset
        return total

    def _item(self, item: Scope | Work) -> Loop | Step:
        if isinstance(item, Work):
            return self._step(item)
        assert item.span is not None
        assert item.key is not None
        nest = self.skeleton.nest
        key = self.tiling.orbit[item.rank_in_orbit] if item.rank_in_orbit else item.key
        value, axis = (nest.roots[-1], nest.axes[key][-1]) if isinstance(key, int) else key
        name = f"{self.assembler.names[value]}.i{axis}"
        return Loop(name, item.span, self.sizing.sizes[item][-1], item.extent, tuple(map(self._item, item.items)))

    def _buffers(self, store: Store | None, value: Value) -> Sequence[Buffer]:
        found = self.assembler.all_parts(value) if store is None else self.storages[store]
        return [storage for storage in found if isinstance(storage, Buffer)]

    def _source(self, store: Store | None, read: Read) -> Buffer:
        buffer = self._buffers(store, read.source)[read.part]
        self.assembler.use(buffer)
        return buffer

    def _panels(self, store: Store | None) -> Panels:
        assert store is not None
        (panels,) = self.storages[store]
        assert isinstance(panels, Panels)
        self.assembler.use(panels)
        return panels

    def _step(self, work: Work) -> Step:
        assembler, value, region = self.assembler, work.value, work.region
        extents = self.sizing.extents(work.bounds, work.scope)
        strategy = self.layouts.strategies[value]
        if work.kind is Kind.PACK:
            assert isinstance(value, Contract)
            assert isinstance(strategy, MatrixAxes)
            source = self._source(work.sources[0], strategy.column_operand(value))
            return Pack(value, region, extents, strategy, source, self._panels(work.result), mirrored=work.mirrored)
        slot = self.slot if work.result is None and value in self.partials else ()
        results = tuple(self._buffers(work.result, self.partials[value] if slot else value))
        assembler.use(*results)
        if work.kind is Kind.CLEAR:
            return Clear(value, region, extents, results)
        if isinstance(strategy, MatrixAxes):
            assert isinstance(value, Contract)
            rows, columns = self._source(work.sources[0], strategy.row_operand(value)), self._panels(work.sources[1])
            return Multiply(
                value, region, extents, strategy, rows, columns, (results[0],), slot, work.accumulate, work.mirrored
            )
        assert isinstance(value, Map | Reduce | Scan | Opaque)
        sources = tuple(map(self._source, work.sources, assembler.model.reads[value]))
        repeated = value in assembler.repeated
        if isinstance(value, Opaque):
            assembler.spare_bytes = max(assembler.spare_bytes, self.estimate.threads * value.spare_bytes(extents))
        twins = self.layouts.twins[value] if work in self.skeleton.twins[1:] else None
        return Compute(
            value, region, extents, strategy, sources, results, slot, work.accumulate, repeated, work.mirrored, twins
        )
