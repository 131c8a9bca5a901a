"""Choose each step's vector axis and loop order, and with them the layout of its result.

Takes a fused graph. Returns it with copies added where a small operand is better repacked than gathered. The choices
belong to the node and not to a tile, so that a value has the same bits wherever it is computed.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from tilewise import ir
from tilewise.graph import index as ix
from tilewise.graph import nodes, substitution
from tilewise.graph.files import is_load
from tilewise.graph.nodes import (
    Contract,
    Element,
    Graph,
    Map,
    Opaque,
    Operation,
    Output,
    Read,
    Reduce,
    Scan,
    Value,
)
from tilewise.graph.pieces import shares
from tilewise.graph.reducers import REDUCERS
from tilewise.graph.scalar import formula_cost
from tilewise.graph.strands import formulas, is_stack, tiny_axis
from tilewise.schedule import masks
from tilewise.schedule.layout import Access, Layouts, LoopOrder, MatrixAxes, run_length, vector_lanes, vector_run
from tilewise.schedule.twins import Twins, find_twins
from tilewise.target import LINE_BYTES, Target

_LONG_LOOP = 512
_SHORTEST_RUN = 16
_PACKED_FOR_EACH_TURNED = 4
"""Packing so many elements costs about as much as writing or reading one across its layout."""
_TURNED_FOR_EACH_GATHERED = 2
"""A fused loop turns so many elements while packing gathers one."""
_LARGEST_WEAVE = 600
"""In instructions."""
_REPACK_REUSE = 8
"""A strided operand is repacked if each of its elements is read at least this often."""

Slivers = Mapping[Value, Mapping[int, int]]
"""For some steps, the axes that tiles are expected to cut very short, and to what length."""


def lay_out(graph: Graph, target: Target, slivers: Slivers | None = None) -> Layouts:
    chooser = _Chooser(graph, target, slivers or {})
    laid_out = chooser.apply(graph)
    # Copies of operands may have made two steps equal, of which only the first has its own strategy.
    news = {old: new for new, old in chooser.first_origins.items()}
    twins: dict[Value, Twins] = {
        news[old]: Twins(news[host], news[guest], pair)
        for old, (host, guest, pair) in chooser.twins.items()
        if host in news and guest in news
    }
    return dataclasses.replace(chooser.layouts, graph=laid_out, twins=twins)


def _outermost_first(
    axes: Sequence[int], strides: Sequence[int], innermost: int | None = None, outermost: Collection[int] = ()
) -> tuple[int, ...]:
    return tuple(sorted(axes, key=lambda axis: (axis == innermost, axis not in outermost, -abs(strides[axis]))))


def _last_column(axes: MatrixAxes, halves: Iterable[ix.Index]) -> ix.Index | None:
    """Of some indices that are not negative where a product is read, one that says where each row ends."""
    usable = (
        half
        for half in halves
        if [half.coefficient(axis) for axis in axes.columns] == [-1]
        and ix.positions(half).isdisjoint(axes.batch)
        and ix.bounds(half)[0] < 0
    )
    return min(usable, key=lambda half: (ix.bounds(half), str(half)), default=None)


def _is_better_turned_later(node: Contract, packed: Access, rows: list[int], columns: list[int], reads: int) -> bool:
    """Whether the columns should follow their operand, and leave it to so many reads of the result to turn that."""
    has_runs = any(packed.dense_run([axis], node.extents) >= _SHORTEST_RUN for axis in columns)
    turned = reads * math.prod(node.shape[axis] for axis in rows)
    return has_runs and turned <= _TURNED_FOR_EACH_GATHERED * math.prod(node.reduced)


def _wishes(graph: Graph, slivers: Slivers) -> dict[Value, int]:
    """For each value, the axis that its largest reader would like to be contiguous."""
    wishes: dict[Value, tuple[int, int]] = {}
    for output in graph.outputs:
        if output.value is not None and output.value.shape:
            innermost = _outermost_first(range(len(output.value.shape)), output.value_strides)[-1]
            wishes[output.value] = (2**200, innermost)
    for operation in reversed(nodes.operations(graph)):
        if isinstance(operation, Contract) or not operation.extents:
            continue
        own = wishes.get(operation, (0, len(operation.shape) - 1))[1]
        if isinstance(operation, Reduce) and operation.reduced and (own < 0 or operation.reduced[-1] >= 32):
            own = len(operation.extents) - 1
        if own in (cut := slivers.get(operation, {})):
            own = max(
                (axis for axis, extent in enumerate(operation.extents) if axis not in cut and extent > 1), default=own
            )
        points = operation.points
        for read in nodes.reads(operation):
            for axis, index in enumerate(read.index):
                if index.coefficient(own) == 1 and points > wishes.get(read.source, (0, 0))[0]:
                    wishes[read.source] = (points, axis)
    return {value: axis for value, (_, axis) in wishes.items()}


class _Chooser(ir.Mutator):
    """Goes from the inputs up, so that each step knows the layouts of its operands."""

    def __init__(self, graph: Graph, target: Target, slivers: Slivers) -> None:
        super().__init__()
        self.target, self.slivers = target, slivers
        self.wishes, self.halves = _wishes(graph, slivers), masks.needed_halves(graph)
        self.read_counts = Counter(read.source for step in nodes.operations(graph) for read in nodes.reads(step))
        self.outputs: dict[Value | None, list[Output]] = {}
        for output in graph.outputs:
            self.outputs.setdefault(output.value, []).append(output)
        self.layouts = Layouts(graph, graph, {}, {}, {}, set(), {})
        self.twins, self.first_origins = find_twins(graph), dict[Reduce, Operation]()

    @ir.handles(Map, Reduce, Contract, Scan, Opaque)
    def operation(self, old: Map | Reduce | Contract | Scan | Opaque, inplace: ir.InplaceMode) -> Operation:
        node = self.apply_children(old)
        outputs = self.outputs.get(old, [])
        fixed = outputs[0].value_strides if outputs else None
        cut = self.slivers.get(old, {})
        strategy: LoopOrder | MatrixAxes
        if isinstance(node, Contract):
            strategy = self._matrix_axes(node, self.wishes.get(old), fixed, self.read_counts[old], cut)
            strategy.needed = _last_column(strategy, self.halves.get(old, ()))
            strategy.seeks_zeros = masks.may_end_in_zeros(node, strategy.row_operand(node))
            self.layouts.padded.update(v for v in (node, strategy.row_operand(node).source) if not is_load(v))
        elif isinstance(node, Opaque):
            # A tile that is laid out as its file is can be read straight into place.
            natural = self.layouts.strides(nodes.reads(node)[0].source) if is_load(node) else [0] * len(node.shape)
            kept = _outermost_first(range(len(node.shape)), fixed or natural)
            strategy = LoopOrder((*kept, *range(len(kept), len(node.extents))), None, 1)
            node = ir.replace(node, operands=tuple(self._as_array(each, node) for each in node.operands))
        elif isinstance(node, Scan):
            strategy = self._sequential_order(node, node.axis, {node.axis}, fixed)
        elif binning := nodes.bins(node):
            strategy = self._sequential_order(
                node, binning.axis, {binning.axis, *ix.positions(binning.position)}, fixed
            )
        else:
            lanes_on = self.twins[old].vector_axes(old) if old in self.twins else ()
            strategy = self._loop_order(node, self.wishes.get(old), fixed, lanes_on[:1], cut)
            node = self._repacked(node, strategy, lanes_on)
        self.layouts.origins[node] = old
        if isinstance(node, Reduce):
            self.first_origins.setdefault(node, old)
        self.layouts.strategies.setdefault(node, strategy)
        self.layouts.results.update({(node, output.part): output for output in outputs})
        return node

    def _matrix_axes(
        self, node: Contract, wish: int | None, fixed: tuple[int, ...] | None, reads: int, cut: Collection[int]
    ) -> MatrixAxes:
        rank = len(node.extents)
        left, right = (self.layouts.access(read, rank) for read in (node.left, node.right))
        in_left, in_right = nodes.used_axes(node.left), nodes.used_axes(node.right)
        kept = range(len(node.shape))
        lefts, rights = ([a for a in kept if a not in other] for other in (in_right, in_left))
        lefts = [axis for axis in lefts if axis not in rights]
        if wish in lefts + rights:
            left_has_columns = wish in lefts
            wished, other, access = (lefts, rights, left) if left_has_columns else (rights, lefts, right)
            left_has_columns ^= self._is_better_unpacked(node, access, wished, other)
        else:
            # Columns are packed a vector at a time if they are contiguous.
            left_dense, right_dense = (
                a.itemsize in (a.strides[i] for i in own) for a, own in ((left, lefts), (right, rights))
            )
            left_has_columns = left_dense and not right_dense
        (rows, row_access), (columns, column_access) = [(lefts, left), (rights, right)][
            :: -1 if left_has_columns else 1
        ]
        larger = left if node.left.source.size >= node.right.source.size else right
        # The depth follows an operand that is contiguous along it, and the larger one if both are. Otherwise it
        # follows the rows, which are read many times, unless they are so few that packing is the greater work.
        depth = range(len(node.shape), rank)
        contiguous = [a for a in (row_access, column_access) if a.itemsize in a.strides[depth.start :]]
        few_rows = 4 * math.prod(node.shape[axis] for axis in rows) < math.prod(node.shape[axis] for axis in columns)
        guide = max(contiguous, key=lambda a: a is larger, default=column_access if few_rows else row_access)
        by_depth = _outermost_first(depth, guide.strides)
        if not fixed and _is_better_turned_later(node, column_access, rows, columns, reads):
            wish = None
        return MatrixAxes(
            _outermost_first([axis for axis in kept if axis not in lefts + rights], fixed or larger.strides),
            _outermost_first(rows, row_access.strides, outermost=cut),
            _outermost_first(columns, fixed or column_access.strides, wish, cut),
            by_depth,
            left_has_columns,
            row_access.dense_run(by_depth, node.extents),
        )

    def _is_better_unpacked(self, node: Contract, operand: Access, own: list[int], others: list[int]) -> bool:
        """Whether packing an operand would cost more than a result that lies the wrong way for its readers."""
        depth = _outermost_first(range(len(node.shape), len(node.extents)), operand.strides)
        wide, high, deep = (math.prod(node.extents[axis] for axis in axes) for axes in (own, others, depth))
        if operand.dense_run(depth, node.extents) * operand.itemsize < 4 * LINE_BYTES:
            return False
        return (wide - high) * deep > _PACKED_FOR_EACH_TURNED * wide * high

    def _loop_order(
        self,
        node: Map | Reduce,
        wish: int | None,
        fixed: tuple[int, ...] | None,
        vectors: Sequence[int],
        cut: Mapping[int, int],
    ) -> LoopOrder:
        """With no `vectors`, any axis may have the lanes."""
        if not node.extents:
            return LoopOrder((), None, 1)
        tiny, vectors = tiny_axis(node), vectors or range(len(node.extents))
        weavings: list[int | None] = [None]
        if tiny is not None and formula_cost(formulas(node, tiny)) <= _LARGEST_WEAVE:
            weavings = [tiny] if is_stack(node) else [None, tiny]  # Fusion has counted on it for a stack.
        forms = [_Loop(node, self.layouts, self.target, wish, fixed, woven, cut) for woven in weavings]
        options = [(form, axis) for form in forms for axis in reversed(vectors) if axis != form.woven]
        form, vector = min(options, key=lambda option: option[0].cycles_per_point(option[1]))
        return form.order(vector)

    def _sequential_order(
        self, node: Operation, own: int, serial: set[int], fixed: tuple[int, ...] | None
    ) -> LoopOrder:
        """For a scan or a scatter along the axis `own`. The `serial` axes cannot have the lanes."""
        extents, kept = node.extents, range(len(node.shape))
        accesses = [self.layouts.access(read, len(extents)) for read in nodes.reads(node)]
        dense = [a for a in kept if a not in serial and not any(each.is_gather(a) for each in accesses)]
        vector = min(reversed(dense), key=lambda axis: abs(fixed[axis]) if fixed else 0, default=None)
        order = _outermost_first(kept, fixed or (accesses[-1].strides if accesses else [0] * len(kept)), vector)
        if isinstance(node, Reduce):
            order = (
                *sorted(order, key=lambda axis: (axis != own) == (vector is not None)),
                *range(len(kept), len(extents)),
            )
        if vector is None:
            return LoopOrder(order, None, 1)
        dtypes = [element.dtype for element in nodes.formula(node.elements) if isinstance(element, Element)]
        return LoopOrder(order, vector, min(vector_lanes(self.target, dtypes), 1 << (extents[vector] - 1).bit_length()))

    def _repacked(self, node: Map | Reduce, order: LoopOrder, vectors: Sequence[int]) -> Map | Reduce:
        if order.vector is None:
            return node
        replacements, tables = {}, nodes.looked_up(node)
        for read in nodes.reads(node):
            each = self.layouts.access(read, len(node.extents))
            along = next((axis for axis in vectors or [order.vector] if each.is_gather(axis)), None)
            if along is not None and _reuse(each, node.extents) >= _REPACK_REUSE and read.source not in tables:
                axes = [axis for axis in order.axes if each.uses(axis) and axis != along] + [along]
                replacements[read] = self._copy(read, node, axes)
        return substitution.replace_leaves(node, replacements) if replacements else node

    def _as_array(self, element: Element, node: Operation) -> Read:
        """An operand that strides alone describe."""
        if isinstance(element, Read) and all(index.is_affine for index in element.index):
            return element
        return self._copy(element, node, sorted(nodes.used_axes(element)))

    def _copy(self, element: Element, node: Operation, axes: list[int]) -> Read:
        copy = substitution.tabulate(element, node.extents, axes, node.locations)
        vector, lanes = (len(axes) - 1, vector_lanes(self.target, [element.dtype])) if axes else (None, 1)
        self.layouts.strategies.setdefault(copy.source, LoopOrder(tuple(range(len(axes))), vector, lanes))
        return copy


class _Loop:
    """A fused loop, which may have its vector on any axis but the `woven` one."""

    def __init__(
        self,
        node: Map | Reduce,
        layouts: Layouts,
        target: Target,
        wish: int | None,
        fixed: tuple[int, ...] | None,
        woven: int | None,
        cut: Mapping[int, int],
    ) -> None:
        self.node, self.wish, self.fixed, self.woven = node, wish, fixed, woven
        self.elements = formulas(node, woven)
        self.strands = 1 if woven is None else node.shape[woven]
        self.kept = [axis for axis in range(len(node.shape)) if axis != woven]
        self.reduced = list(range(len(node.shape), len(node.extents)))
        self.extents = [1 if axis == woven else extent for axis, extent in enumerate(node.extents)]
        self.tile = [cut.get(axis, extent) for axis, extent in enumerate(self.extents)]
        self.reads = nodes.reads_in(self.elements)
        self.accesses = [layouts.access(read, len(self.extents)) for read in self.reads]
        self.result = [Access(fixed + (0,) * len(self.reduced), frozenset(), 0)] if fixed else []
        self.lanes = vector_lanes(
            target, [each.dtype for each in nodes.formula(self.elements) if isinstance(each, Element)]
        )
        self.cost, self.has_pieces = formula_cost(self.elements), bool(shares(self.elements))
        self.merges = sum(REDUCERS[fold.reducer].cost for fold in node.folds) if isinstance(node, Reduce) else 0

    def run(self, axis: int) -> list[int]:
        same_kind = self.kept if axis in self.kept else self.reduced
        reads = dict(zip(self.reads, self.accesses, strict=True))
        return vector_run(axis, same_kind, self.extents, self.elements, reads, self.result)

    def length(self, axes: Sequence[int]) -> int:
        return math.prod(self.extents[axis] for axis in axes)

    def cycles_per_point(self, axis: int) -> float:
        length, lanes = run_length(self.run(axis), self.tile, self.extents), self.lanes
        needed = shares(self.elements, axis, lanes) if self.has_pieces else {}
        per_vector = ((formula_cost(self.elements, needed) if needed else self.cost) + self.merges) / 2.5
        for each, read in zip(self.accesses, self.reads, strict=True):
            cycles, reuse = each.load_cycles(axis, lanes), _reuse(each, self.extents)
            repacked = each.is_gather(axis) and reuse >= _REPACK_REUSE
            per_vector += (0.5 + cycles / reuse if repacked else cycles) * needed.get(read, 1)
        looping = per_vector * (-(-length // lanes) + 0.5) / (length * self.strands)
        return looping + self.finish_cycles(axis) / self.length(self.reduced)

    def finish_cycles(self, axis: int) -> float:
        """For each element of the result: to store it, and for its readers to load it."""
        if axis in self.reduced:
            return 10.0 + 6 * self.merges
        if self.wish in (None, axis):
            return 1 / self.lanes
        if self.wish == self.woven and (not self.fixed or self.fixed[axis] == self.fixed[-1] * self.strands):
            return 2 / self.lanes
        return 1.5 if self.fixed else 0.8

    def order(self, vector: int) -> LoopOrder:
        extents, accesses, kept, innermost = self.extents, self.accesses, self.kept, self.run(vector)
        # A short run fills a narrower vector, where a full one would be masked every time.
        lanes = min(self.lanes, max(2, 1 << (self.length(innermost) - 1).bit_length()))
        gathers = [each for each in accesses if abs(each.strides[vector]) >= LINE_BYTES and _reuse(each, extents) == 1]
        across = {axis for each in gathers for axis, stride in enumerate(each.strides) if stride == each.itemsize}

        def ordered(axes: list[int], innermost: list[int]) -> tuple[int, ...]:
            guide = next((each.strides for each in self.result + accesses if all(map(each.uses, axes))), None)
            rest = [axis for axis in axes if axis not in innermost]
            # The next rows of a gather use the rest of its cache lines, if they come soon enough.
            rest = sorted(_outermost_first(rest, guide) if guide else rest, key=across.__contains__)
            return (*rest, *reversed(innermost))

        if vector not in kept:
            wished = [] if self.wish is None else [self.wish]
            return LoopOrder(ordered(kept, wished) + ordered(self.reduced, innermost), vector, lanes)
        # Along an axis that no read uses, as in a stack, the same operands serve again while they are in cache.
        if not self.fixed and any(extents[a] > 1 and not any(each.uses(a) for each in accesses) for a in kept):
            while self.length(innermost[:-1]) >= _LONG_LOOP:
                innermost.pop()
        axes = ordered(kept, innermost) + ordered(self.reduced, [])
        if self.woven is not None:
            axes = (*axes, self.woven) if self.wish == self.woven else (self.woven, *axes)
        return LoopOrder(axes, vector, lanes, self.woven)


def _reuse(each: Access, extents: Sequence[int]) -> int:
    return math.prod(extent for axis, extent in enumerate(extents) if not each.uses(axis))
