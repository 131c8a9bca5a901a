"""Find the steps and nests that differ only in which arrays they work on, as the layers of a network do.

One search then serves them all. Likeness decides only speed: a tiling that is carried over is laid out, sized and
validated for the nest that gets it.
"""

from collections.abc import Hashable

from tilewise.graph import nodes
from tilewise.graph.nodes import Input, Opaque, Operation, Reduce, Value
from tilewise.graph.scalar import formula_cost
from tilewise.schedule.cost import CostModel
from tilewise.schedule.layout import LoopOrder
from tilewise.schedule.nest import Key, Nest
from tilewise.schedule.sizing import Tiling


class Likeness:
    def __init__(self, model: CostModel) -> None:
        self._model = model
        firsts: dict[Hashable, Operation] = {}
        self.first_step = {step: firsts.setdefault(self._outline(step), step) for step in model.reads}
        """The first step that is like each."""
        self.count = len(firsts)
        self._by_outline: dict[Hashable, Nest] = {}
        self._first_nest: dict[Nest, Nest] = {}

    def first_nest(self, nest: Nest) -> Nest:
        """The first that was asked about and is like this one."""
        if nest not in self._first_nest:
            members = nest.absorbed + nest.roots
            numbers: dict[Value, int] = {member: number for number, member in enumerate(members)}
            reads = (read for member in members for read in self._model.reads[member])
            links = tuple(numbers.setdefault(read.source, len(numbers)) for read in reads)
            outline = (tuple(map(self.first_step.__getitem__, members)), len(nest.roots), links, nest.axes)
            self._first_nest[nest] = self._by_outline.setdefault(outline, nest)
        return self._first_nest[nest]

    def _outline(self, step: Operation) -> Hashable:
        if isinstance(step, Opaque) or nodes.bins(step):
            return step
        layouts = self._model.layouts
        strategy = layouts.strategies[step]
        order: Hashable
        if isinstance(strategy, LoopOrder):
            loops = (strategy.axes, strategy.vector, strategy.lanes, strategy.woven)
            order = (loops, formula_cost(step.elements), step in layouts.twins)
        else:
            groups = (strategy.batch, strategy.rows, strategy.columns, strategy.depth)
            order = (groups, strategy.left_has_columns, strategy.seeks_zeros)
        reads = tuple(
            (r.index, r.dtype, r.source.shape, layouts.strides(r.source, r.part), isinstance(r.source, Input))
            for r in self._model.reads[step]
        )
        reducers = tuple(fold.reducer for fold in step.folds) if isinstance(step, Reduce) else ()
        shape = (step.shape, step.extents, step.dtypes, layouts.strides(step), tuple(step.indivisible))
        return type(step), shape, order, reads, reducers


def carried_over(tiling: Tiling, origin: Nest, nest: Nest) -> Tiling:
    """The same tiling, for a nest that is like the one that it was made for."""
    twins = dict(zip(origin.absorbed + origin.roots, nest.absorbed + nest.roots, strict=True))

    def key(old: Key) -> Key:
        return old if isinstance(old, int) else (twins[old[0]], old[1])

    return tiling._replace(sizes={key(old): size for old, size in tiling.sizes.items()})
