"""A nest: stored values that are computed together, and the unstored ones that they compute tile by tile.

Given which axes are tiled, this places every step in the loop tree, before any tile size is known. An instance is a
value with a region. It lives in the innermost loop that its region depends on, and may open loops of its own there.
"""

from __future__ import annotations

import enum
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewise import ir
from tilewise.graph.files import is_load
from tilewise.graph.nodes import Contract, Opaque, Operation, Read, Value, bins
from tilewise.graph.symmetry import mirror, mirrored
from tilewise.schedule import regions
from tilewise.schedule.grain import in_whole_chunks
from tilewise.schedule.layout import Layouts, MatrixAxes
from tilewise.schedule.regions import Bounds, Region, Span

Key = int | tuple[Operation, int]
"""What a tile size belongs to: a shared axis by its number, or an axis of one value, for a loop of its own."""

_UNPLACED = Bounds((), ())


class Nest(NamedTuple):
    """`roots` and `absorbed` each list a value after its operands.

    `axes` are the axes that the roots share, outermost first, each as its position in every root.
    """

    roots: tuple[Operation, ...]
    absorbed: tuple[Operation, ...]
    axes: tuple[tuple[int, ...], ...]

    def extent(self, key: Key) -> int:
        return self.roots[0].extents[self.axes[key][0]] if isinstance(key, int) else key[0].extents[key[1]]

    def is_kept(self, axis: int) -> bool:
        """Whether its tiles write different elements of every root, and so can run at once."""
        return all(position < len(root.shape) for root, position in zip(self.roots, self.axes[axis], strict=True))

    def partial_roots(self, split: int, orbit: tuple[int, ...]) -> list[Operation]:
        """Those whose elements take terms from several ranges of a split axis, or of the orbit that it leads."""
        axes = [self.axes[axis] for axis in (orbit if split in orbit else (split,))]
        return [root for root, *places in zip(self.roots, *axes, strict=True) if max(places) >= len(root.shape)]


def twin_orbit(nest: Nest, layouts: Layouts) -> tuple[int, ...] | None:
    """The orbit in which its steps would be twins, which is empty if its roots are."""
    twins = layouts.twins.get(nest.roots[0])
    if twins is None or nest.roots != tuple(dict.fromkeys(twins[:2])):
        return None
    if twins.host is not twins.guest:
        return ()
    return None if nest.absorbed else tuple(nest.axes.index((axis,)) for axis in reversed(twins.pair))


class Structure(NamedTuple):
    """Which loops there are.

    `split` is a reduced axis with an outer loop whose iterations keep partial results. The axes of `orbit` have one
    tile size, that of the first, and all permutations of their tiles are computed together. If `sunk`, a step's own
    loops over kept axes lie inside those over its terms, so that what is packed for some terms serves many tiles.
    """

    tiled: frozenset[Key]
    split: int | None = None
    orbit: tuple[int, ...] = ()
    sunk: bool = False


class TooManyInstancesError(Exception):
    """Recomputation inside recomputation has multiplied the steps beyond use."""


@dataclass(eq=False, slots=True)
class Scope:
    """The body of one loop, or the top of the nest. `path` runs from the top to itself."""

    key: Key | None = None
    span: Span | None = None
    extent: int = 0
    shared: bool = True
    """It is a loop of the roots, and not of one instance."""
    split: bool = False
    rank_in_orbit: int = 0
    path: tuple[Scope, ...] = ()
    items: list[Scope | Work] = field(default_factory=list)
    level: int = 0
    """How many of the loops down to it could be parallel."""
    start: int = 0
    end: int = 0

    @property
    def depth(self) -> int:
        return len(self.path) - 2


@dataclass(eq=False, slots=True)
class Store:
    """Memory for an instance, or if `packed` for a contraction's columns. It is live from `start` to `end`."""

    value: Operation
    region: Region
    home: Scope
    packed: bool = False
    start: int = 2**62
    end: int = 0
    readers: list[tuple[Work, Read]] = field(default_factory=list)
    bounds: Bounds = _UNPLACED


class Kind(enum.Enum):
    CLEAR = enum.auto()
    COMPUTE = enum.auto()
    PACK = enum.auto()
    MULTIPLY = enum.auto()


class Work(ir.Node):
    """A step without its sizes. A source or result that is None is held whole, outside the nest."""

    after: list[Work]
    kind: Kind = ir.field(ignored=True)
    value: Operation = ir.field(ignored=True)
    region: Region = ir.field(ignored=True)
    scope: Scope = ir.field(ignored=True)
    result: Store | None = ir.field(ignored=True)
    sources: list[Store | None] = ir.field(ignored=True, default_factory=list)
    accumulate: bool = ir.field(ignored=True, default=False)
    mirrored: tuple[int, ...] = ir.field(ignored=True, default=())
    position: int = ir.field(ignored=True, default=0)
    bounds: Bounds = ir.field(ignored=True, default=_UNPLACED)
    loops: Sequence[Scope] = ir.field(ignored=True, default=())
    """Those around it that its region depends on."""


class _Request(NamedTuple):
    region: Region
    reader: Work
    number: int
    read: Read
    mirrored: bool = False


class Skeleton:
    """The loop tree of a nest. `works` are in order of execution, and `scopes` list a loop before those inside it."""

    def __init__(self, nest: Nest, structure: Structure, layouts: Layouts, reads: dict[Operation, list[Read]]) -> None:
        self.nest, self.structure = nest, structure
        self._layouts, self._reads = layouts, reads
        self.top = Scope()
        self.top.path = (self.top,)
        self.scopes: list[Scope] = []
        self.parallel: list[Scope] = []
        """The outermost loops, whose iterations are independent."""
        self.reducing: list[Scope] = []
        """The loops of the roots inside those."""
        self.stores: list[Store] = []
        self.lifetimes: list[tuple[Store, int]] = []
        """Each store with 1 where it starts to live and with -1 where it ends, in order."""
        self.works: list[Work] = []
        self._requests: dict[Value, list[_Request]] = {value: [] for value in nest.absorbed}
        self._packs: dict[tuple[object, ...], Work] = {}

        roots = [
            self._step(root, *self._open_own_loops(root, region, scope), None)
            for root, region, scope in self._open_shared_loops()
        ]
        for value in reversed(nest.absorbed):
            self._serve(value)
            if len(self.stores) > 40 * len(nest.absorbed) + 100:
                raise TooManyInstancesError
        in_one_loop = all(root.scope.shared and root.scope is not self.top for root in roots)
        are_twins = in_one_loop and structure.orbit == twin_orbit(nest, layouts)
        self.twins = roots[-2:] if are_twins else []
        """Two steps that run as one loop, or none."""
        for work in self.twins:
            work.accumulate, work.after = True, [*self.twins[0].after, *self.twins[1].after]
        self._place(roots)
        self.opaque = [(work.value, work) for work in self.works if isinstance(work.value, Opaque)]

    def _open(self, parent: Scope, key: Key, span: Span, *, shared: bool = True) -> tuple[Scope, Span]:
        scope = Scope(key, span, self.nest.extent(key), shared, level=parent.level)
        scope.path = (*parent.path, scope)
        self.scopes.append(scope)
        return scope, regions.tile(scope.depth, scope.extent)

    def _open_shared_loops(self) -> Iterator[tuple[Operation, Region, Scope]]:
        nest, (tiled, split, orbit, _) = self.nest, self.structure
        spans = [regions.whole(nest.extent(axis)) for axis in range(len(nest.axes))]
        looped = [axis for axis in range(len(spans)) if axis in tiled]
        loops = [(axis, False) for axis in looped if nest.is_kept(axis)]
        loops += [] if split is None else [(split, True)]
        independent = len(loops)
        loops += [(axis, False) for axis in looped if not nest.is_kept(axis)]
        scope = self.top
        for axis, is_split in loops:
            scope, spans[axis] = self._open(scope, axis, spans[axis])
            scope.split = is_split
        self.parallel, self.reducing = self.scopes[:independent], self.scopes[independent:]
        for scope in self.scopes:
            scope.level = min(scope.depth + 1, independent)
        yield from self._occurrences(spans, scope)
        # Each further loop of an orbit runs over the tiles after the one before it, so each set of tiles comes once.
        tiles = [spans[axis] for axis in orbit[:1]]
        for rank in range(1, len(orbit)):
            scope, span = self._open(scope, orbit[0], regions.after(max(tiles[-1].loops), nest.extent(orbit[0])))
            scope.rank_in_orbit = rank
            tiles.append(span)
            yield from self._occurrences(spans, scope, tuple(tiles))

    def _occurrences(
        self, spans: list[Span], scope: Scope, tiles: Region = ()
    ) -> Iterator[tuple[Operation, Region, Scope]]:
        """The roots on every way to give the orbit's axes these tiles, each tile at least once."""
        orbit = self.structure.orbit
        tiles = tiles or tuple(spans[axis] for axis in orbit[:1])
        for choice in itertools.product(tiles, repeat=len(orbit)):
            if len(set(choice)) == len(tiles):
                chosen = dict(enumerate(spans)) | dict(zip(orbit, choice, strict=True))
                for number, root in enumerate(self.nest.roots):
                    region = [regions.whole(extent) for extent in root.extents]
                    for axis, span in chosen.items():
                        region[self.nest.axes[axis][number]] = span
                    yield root, tuple(region), scope

    def _step(self, value: Operation, region: Region, scope: Scope, result: Store | None) -> Work:
        accumulate = any(span.loops for span in region[len(value.shape) :]) or bins(value) is not None
        if not isinstance(value, Contract):
            work = Work([], Kind.COMPUTE, value, region, scope, result, accumulate=accumulate)
            self._ask(work, self._reads[value])
            return work
        axes = self._layouts.strategies[value]
        assert isinstance(axes, MatrixAxes)
        pack = self._pack(value, axes, region, scope)
        work = Work([pack], Kind.MULTIPLY, value, region, scope, result, accumulate=accumulate)
        self._ask(work, [axes.row_operand(value)])
        work.sources.append(pack.result)
        return work

    def _pack(self, value: Contract, axes: MatrixAxes, region: Region, scope: Scope) -> Work:
        region = tuple(regions.whole(1) if axis in axes.rows else span for axis, span in enumerate(region))
        home = scope.path[regions.deepest_loop(region) + 1]
        if (work := self._packs.get(key := (value, region, home))) is None:
            self.stores.append(Store(value, region, home, packed=True))
            work = self._packs[key] = Work([], Kind.PACK, value, region, home, self.stores[-1])
            self._ask(work, [axes.column_operand(value)])
        return work

    def _ask(self, work: Work, reads: list[Read]) -> None:
        work.sources = [None] * len(reads)
        for number, read in enumerate(reads):
            if (requests := self._requests.get(read.source)) is not None:
                points = self._outside_stretches(work) if is_load(read.source) else work.region
                region = in_whole_chunks(read.source, regions.needed(read, points))
                requests.append(_Request(region, work, number, read))

    def _outside_stretches(self, work: Work) -> Region:
        """A root's own loops over its terms keep panels in cache. Files are read outside them, in the shared tiles."""
        if work.value not in self.nest.roots:
            return work.region
        own = (s for s in work.scope.path if isinstance(s.key, tuple) and s.key[1] >= len(work.value.shape))
        outer = {regions.tile(scope.depth, scope.extent): scope.span for scope in own}
        return tuple(outer.get(span) or span for span in work.region)

    def _serve(self, value: Operation) -> None:
        """Make as few instances of `value` as cover what its readers asked for."""
        stores: list[Store] = []
        served: dict[Store, list[_Request]] = defaultdict(list)
        requests = self._requests[value]
        covering: dict[tuple[Region, Scope], Store | None] = {}
        # A request that is whole on more axes comes first, since it may contain the others.
        for request in sorted(requests, key=lambda r: sum(bool(span.loops) for span in r.region)):
            choices = self._with_mirror_image(request)
            for request in choices:
                key = request.region, request.reader.scope
                store = covering[key] = covering.get(key) or self._existing(stores, request)
                if store is not None:
                    break
            else:
                request = choices[0]
                home = request.reader.scope.path[regions.deepest_loop(request.region) + 1]
                stores.append(store := Store(value, request.region, home))
            served[store].append(request)
        self.stores += stores
        for store in stores:
            work = self._instance(store)
            for _, reader, number, read, is_mirrored in served[store]:
                reader.sources[number] = store
                reader.after.append(work)
                store.readers.append((reader, read))
                if is_mirrored:
                    reader.mirrored += (number,)

    def _existing(self, stores: list[Store], request: _Request) -> Store | None:
        """An instance that covers the request, or that a halo makes cover it."""
        path = request.reader.scope.path
        home = path[regions.deepest_loop(request.region) + 1]
        for store in stores:
            if store.home in path and regions.contains(store.region, request.region, store.value.shape):
                return store
            if store.home is home and (merged := regions.merge(store.region, request.region)) is not None:
                store.region = merged
                return store
        return None

    def _with_mirror_image(self, request: _Request) -> list[_Request]:
        """The request, and its equal in the other half of a symmetric value. The one that packs less often is first."""
        region, reader, number, read, _ = request
        # Only in a root, since the way that a step reads can change the order of its sums.
        order = mirror(read.source) if self.structure.orbit else None
        if order is None or reader.value not in self.nest.roots:
            return [request]
        axes = self._layouts.strategies[read.source]
        assert isinstance(axes, MatrixAxes)
        both = [request, _Request(tuple(region[axis] for axis in order), reader, number, mirrored(read), True)]
        return sorted(both, key=lambda r: regions.deepest_loop(tuple(r.region[a] for a in axes.columns)))

    def _open_own_loops(self, value: Operation, region: Region, scope: Scope) -> tuple[Region, Scope]:
        spans, kept, reduced = list(region), self._layouts.memory_order(value), range(len(value.shape), len(region))
        for axis in (*reduced, *kept) if self.structure.sunk else (*kept, *reduced):
            if (value, axis) in self.structure.tiled and axis not in value.indivisible:
                scope, spans[axis] = self._open(scope, (value, axis), spans[axis], shared=False)
        return tuple(spans), scope

    def _instance(self, store: Store) -> Work:
        value = store.value
        region = (*store.region, *map(regions.whole, value.extents[len(value.shape) :]))
        work = self._step(value, *self._open_own_loops(value, region, store.home), store)
        if work.accumulate:
            work.after.append(Work([], Kind.CLEAR, value, store.region, store.home, store))
        return work

    def _place(self, roots: list[Work]) -> None:
        """Put each step after those that it needs, depth first, which keeps few tiles live at once."""
        for work in ir.walk(roots):
            assert isinstance(work, Work)
            scope = work.scope
            scope.items.append(work)
            # An instance's own step is the last in its loops, so they are complete.
            while work.kind is not Kind.CLEAR and not scope.shared and scope is not (work.result and work.result.home):
                scope.path[-2].items.append(scope)
                scope = scope.path[-2]
        for scope in self.scopes:
            if scope.shared:
                scope.path[-2].items.append(scope)
        self._number(self.top)
        for work in self.works:
            work.bounds = regions.bounds(work.region, work.value.extents)
            work.loops = [work.scope.path[depth + 1] for depth in {d for span in work.region for d in span.loops}]
            for store in (work.result, *work.sources):
                if store is not None:
                    below = work.scope.path[len(store.home.path) :]
                    start, end = (below[0].start, below[0].end) if below else (work.position, work.position)
                    store.start, store.end = min(store.start, start), max(store.end, end)
        for store in self.stores:
            store.bounds = regions.bounds(store.region, store.value.extents)
        events = [(store, sign) for store in self.stores for sign in (1, -1)]
        self.lifetimes = sorted(events, key=lambda event: event[0].start if event[1] > 0 else event[0].end + 0.5)

    def _number(self, scope: Scope) -> None:
        scope.start = len(self.works)
        for item in scope.items:
            if isinstance(item, Scope):
                self._number(item)
            else:
                item.position = len(self.works)
                self.works.append(item)
        scope.end = len(self.works) - 1
