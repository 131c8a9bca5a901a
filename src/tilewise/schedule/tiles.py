"""Choose the loops and tile sizes of one nest.

From no tiling at all, a descent repeatedly shrinks the axis that costs least time for the memory that it saves. Its
path runs from the fastest large tiles down to the least memory, so one descent serves every allowance. The best
point that fits is then polished by trying the neighbouring sizes.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tilewise.graph import index as ix
from tilewise.graph import nodes
from tilewise.graph.files import is_load
from tilewise.graph.nodes import Contract, Opaque, Operation
from tilewise.graph.symmetry import mirror
from tilewise.schedule import grain
from tilewise.schedule.cost import CostModel, Estimate
from tilewise.schedule.layout import MatrixAxes
from tilewise.schedule.nest import Key, Nest, Skeleton, Store, Structure, TooManyInstancesError, twin_orbit
from tilewise.schedule.sizing import Sizing, Tiling, product

_NEGLIGIBLE_CYCLES = 50_000
_LONG_CYCLES = 3e8
_LARGEST_ORBIT = 3
_MANY_INSTANCES = 10
_MANY_ROUNDS = 16
_PROMISING = 1.05
_REFRESH_PERIOD = 4
_STRETCH = 192
_INNER_ROWS = 192
_TASKS_PER_THREAD = 6

_Move = frozenset[Key] | None
"""The axes whose tiles shrink together, or None to halve the threads."""


class Choice(NamedTuple):
    """A way to run a nest."""

    skeleton: Skeleton
    tiling: Tiling
    estimate: Estimate

    @property
    def cycles(self) -> float:
        return self.estimate.cycles

    @property
    def nbytes(self) -> int:
        return self.estimate.nbytes


def _cycles(choice: Choice) -> float:
    return choice.estimate.cycles


class _Descent:
    """The points of a descent, made as they are first asked for."""

    def __init__(self, points: Iterator[Choice]) -> None:
        self._rest = points
        self._seen: list[Choice] = []

    def __iter__(self) -> Iterator[Choice]:
        yield from self._seen
        # Not `yield from`, which would close the descent when this reader stops.
        for point in self._rest:
            self._seen.append(point)
            yield point


class TileSearch:
    """The search for one nest. It remembers what it has seen, so asking again is cheap.

    Unless it is `thorough`, it settles for an obvious tiling if one is good enough.
    """

    def __init__(self, nest: Nest, model: CostModel, threads: int, thorough: bool) -> None:
        self.nest, self.model, self.threads, self.thorough = nest, model, threads, thorough
        self._skeletons: dict[Structure, Skeleton] = {}
        self._too_many: list[Structure] = []
        self._choices: dict[object, Choice | None] = {}
        self._best: dict[int, Choice | None] = {}
        self._final: dict[int, Choice] = {}
        self._descents: list[_Descent] = []

    @functools.cached_property
    def untiled(self) -> Choice:
        whole = self.evaluate(Tiling({}, self.threads))
        assert whole is not None
        return whole

    def best(self, allowance_bytes: int) -> Choice | None:
        """The fastest choice found that takes at most the allowance."""
        for limit, choice in self._best.items():
            if limit == allowance_bytes or (choice is not None and choice.nbytes <= allowance_bytes <= limit):
                return choice
        self._best[allowance_bytes] = choice = self._search(allowance_bytes)
        return choice

    def final(self, allowance_bytes: int) -> Choice | None:
        """The best, with refinements that gain too little to decide which nests there are."""
        if (best := self.best(allowance_bytes)) is None or not self.thorough or best.cycles < _NEGLIGIBLE_CYCLES:
            return best
        if allowance_bytes not in self._final:
            if sunk := self._best_on(self._sunk_descent, allowance_bytes):
                sunk = self._polish(sunk, allowance_bytes)
                best = sunk if sunk.cycles < 0.995 * best.cycles else best
            best = min([best, *self._with_a_loop_fewer(best, allowance_bytes)], key=_cycles)
            best = min([best, *self._in_stretches(best, allowance_bytes)], key=_cycles)
            best = min([best, *self._rows_innermost(best, allowance_bytes)], key=_cycles)
            best = min([best, *self._rows_in_ranges(best, allowance_bytes)], key=_cycles)
            self._final[allowance_bytes] = self._evened(best, allowance_bytes)
        return self._final[allowance_bytes]

    def _with_a_loop_fewer(self, best: Choice, allowance_bytes: int) -> Iterator[Choice]:
        """A descent may cut an axis that is better whole, with only worse sizes on the way back."""
        tiling = best.tiling
        needed = (*tiling.orbit, tiling.split)
        fewer = ({k: n for k, n in tiling.sizes.items() if k != key} for key in tiling.sizes if key not in needed)
        options = filter(None, (self.evaluate(tiling._replace(sizes=sizes)) for sizes in fewer))
        option = min((each for each in options if each.nbytes <= allowance_bytes), key=_cycles, default=None)
        if option is not None and option.cycles < _PROMISING * best.cycles:
            yield self._polish(option, allowance_bytes)

    def _in_stretches(self, best: Choice, allowance_bytes: int) -> Iterator[Choice]:
        """A tile of a file may be far larger than the cache, so a product packs a stretch of its depth at a time."""
        for root in self.nest.roots:
            axes = self.model.layouts.strategies[root]
            if not isinstance(axes, MatrixAxes) or root.extents[axes.depth[0]] <= _STRETCH:
                continue
            if any(is_load(read.source) for read in self.model.reads[root]):
                sizes = {**best.tiling.sizes, (root, axes.depth[0]): _STRETCH}
                option = self.evaluate(best.tiling._replace(sizes=sizes))
                if option is not None and option.nbytes <= allowance_bytes:
                    yield self._polish(option, allowance_bytes)

    def _product_in_depth_tiles(self, best: Choice) -> tuple[Operation, MatrixAxes, dict[int, int]] | None:
        """The only root, if it is a product whose depth has a shared loop, with the key of each axis that has one."""
        root, *others = self.nest.roots
        axes = self.model.layouts.strategies[root]
        if others or not isinstance(axes, MatrixAxes) or best.tiling.orbit:
            return None
        tiled = {self.nest.axes[key][0]: key for key in best.tiling.sizes if isinstance(key, int)}
        return None if tiled.keys().isdisjoint(axes.depth) else (root, axes, tiled)

    def _rows_innermost(self, best: Choice, allowance_bytes: int) -> Iterator[Choice]:
        """Tiles of rows that lie outside those of the depth each pack the columns again. A root's own loop does not."""
        if (found := self._product_in_depth_tiles(best)) is None:
            return
        (root, axes, tiled), sizes = found, best.tiling.sizes
        moved: dict[Key, Key] = {key: (root, axis) for axis, key in tiled.items() if axis in axes.rows}
        inward = {moved.get(key, key): size for key, size in sizes.items()}
        if not moved and (parts := product(root.extents, axes.rows) // _INNER_ROWS) > 1:
            inward[root, axes.rows[0]] = _shrunk(root.extents[axes.rows[0]], 1, None, parts)
        if inward == sizes:
            return
        option = self.evaluate(best.tiling._replace(sizes=inward, split=None, parts=1))
        if option is not None and option.nbytes <= allowance_bytes:
            yield self._polish(option, allowance_bytes)

    def _rows_in_ranges(self, best: Choice, allowance_bytes: int) -> Iterator[Choice]:
        """Where the threads need the rows, a few long ranges of them pack seldom, and have short tiles inside."""
        if best.cycles < _LONG_CYCLES or (found := self._product_in_depth_tiles(best)) is None:
            return
        (root, axes, tiled), sizes = found, best.tiling.sizes
        rows = [key for axis, key in tiled.items() if axis in axes.rows]
        if len(rows) != 1 or not self.nest.absorbed:
            return
        inward: dict[Key, int] = {
            (root, axis): _shrunk(root.extents[axis], 1, sizes[key], 2) for axis, key in tiled.items()
        }
        lengths = (-(-self.nest.extent(rows[0]) // (rounds * self.threads)) for rounds in (2, 3))
        tilings = (Tiling({rows[0]: length, **inward}, self.threads, sunk=True) for length in lengths)
        options = [each for each in map(self.evaluate, tilings) if each and each.nbytes <= allowance_bytes]
        if options and (option := min(options, key=_cycles)).cycles < _PROMISING * best.cycles:
            yield self._polish(option, allowance_bytes)

    def _search(self, allowance_bytes: int) -> Choice | None:
        points = sum(step.points for step in self.nest.roots + self.nest.absorbed)
        negligible = points < 16 * _NEGLIGIBLE_CYCLES and self.untiled.cycles < _NEGLIGIBLE_CYCLES
        if negligible and self.untiled.nbytes <= allowance_bytes:
            return self.untiled
        guesses = filter(None, map(self.evaluate, self._guesses()))
        found = [self._with_split(guess, allowance_bytes) for guess in guesses if guess.nbytes <= allowance_bytes]
        guess = min(found, key=_cycles, default=None)
        if (
            guess
            and not self.thorough
            and (not self.nest.absorbed or guess.cycles < 1.3 * self.untiled.cycles / self.threads)
        ):
            return guess
        plain, in_orbit = self._started_descents()[0], self.in_orbits(allowance_bytes)
        # Without the orbit, such a nest is slow both to run and to search.
        if not (in_orbit and len(self._all_tiled) > _MANY_INSTANCES * len(self.nest.absorbed)):
            found += filter(None, [self._best_on(plain, allowance_bytes)])
        found += in_orbit
        if self.nest.absorbed and min(map(_cycles, found), default=math.inf) > 2 * self.untiled.cycles:
            found += filter(None, [self._best_on(self._uniform(), allowance_bytes)])
        return self._polish(min(found, key=_cycles), allowance_bytes) if found else None

    def in_orbits(self, allowance_bytes: int) -> list[Choice]:
        """The best choice in each orbit that can fit the allowance."""
        return list(filter(None, (self._best_on(each, allowance_bytes) for each in self._started_descents()[1:])))

    def _guesses(self) -> Iterator[Tiling]:
        """Just enough tiles for the threads, from the outermost axes: of a contraction's rows, columns or depth."""
        nest = self.nest
        strategy = self.model.layouts.strategies[nest.roots[-1]]
        shared = {positions[-1]: axis for axis, positions in enumerate(nest.axes)}
        if isinstance(strategy, MatrixAxes):
            sides = [side for side in (strategy.rows, strategy.columns) if product(nest.roots[-1].extents, side) >= 64]
            is_deep = product(nest.roots[-1].extents, strategy.depth) > nest.roots[-1].size
            orders = [strategy.batch + side for side in sides + [strategy.depth] * (is_deep or not sides)]
        else:
            orders = [strategy.axes]
        for order in orders:
            sizes: dict[Key, int] = {}
            wanted = _TASKS_PER_THREAD * self.threads * self.model.copies
            for axis in (shared[position] for position in order if position in shared):
                if wanted > 1:
                    sizes[axis] = _shrunk(nest.extent(axis), self._grain(axis), None, wanted)
                    wanted //= -(-nest.extent(axis) // sizes[axis])
            yield Tiling(sizes, self.threads)

    def least(self) -> Choice:
        """The choice found that takes the least memory."""
        return min([*self._started_descents()[0], *self._uniform()], key=lambda choice: (choice.nbytes, choice.cycles))

    def evaluate(self, tiling: Tiling) -> Choice | None:
        key = (frozenset(tiling.sizes.items()), *tiling[1:])
        if key not in self._choices:
            skeleton = self._skeleton(tiling.structure)
            self._choices[key] = Choice(skeleton, tiling, self.model.estimate(skeleton, tiling)) if skeleton else None
        return self._choices[key]

    def _skeleton(self, structure: Structure) -> Skeleton | None:
        if structure not in self._skeletons:
            # Finding that out takes long, and further loops seldom make for fewer instances.
            if any(structure[1:] == other[1:] and structure.tiled >= other.tiled for other in self._too_many):
                return None
            try:
                self._skeletons[structure] = Skeleton(self.nest, structure, self.model.layouts, self.model.reads)
            except TooManyInstancesError:
                self._too_many.append(structure)
                return None
        return self._skeletons[structure]

    def _started_descents(self) -> "list[_Descent]":
        if not self._descents:
            halved = (Tiling({o[0]: -(-self.nest.extent(o[0]) // 2)}, self.threads, o) for o in self._orbits())
            starts = [self.untiled, *filter(None, map(self.evaluate, halved))]
            self._descents = [_Descent(self._descend(start)) for start in starts]
        return self._descents

    @functools.cached_property
    def _sunk_descent(self) -> Iterable[Choice]:
        """Where products feed a sum: large tiles for the threads, and small ones of the same axis among the terms."""
        nest = self.nest
        fed = [value for value in nest.absorbed + nest.roots if value.shape and self._fed_terms(value)]
        if not (fed and len(nest.roots) == 1 and any(isinstance(value, Contract) for value in nest.absorbed)):
            return ()
        # Threads can share the terms of a root, but of any other sum only the results.
        if (shared := self.untiled if fed[-1] in nest.roots else self.evaluate(next(self._guesses()))) is None:
            return ()
        work = next(work for work in reversed(shared.skeleton.works) if work.value is fed[-1])
        extents = Sizing(shared.skeleton, shared.tiling).extents(work.bounds, work.scope)
        axis = max(range(len(work.value.shape)), key=extents.__getitem__)
        size = _shrunk(work.value.extents[axis], self._grain((work.value, axis)), extents[axis], 2)
        start = self.evaluate(
            shared.tiling._replace(sizes={**shared.tiling.sizes, (work.value, axis): size}, sunk=True)
        )
        return _Descent(self._descend(start)) if start else ()

    @functools.cached_property
    def _all_tiled(self) -> list[Store]:
        """The instances that there are if every shared axis has a loop."""
        probe = self._skeleton(Structure(frozenset(range(len(self.nest.axes)))))
        return [store for store in probe.stores if not store.packed] if probe else []

    def _orbits(self) -> list[tuple[int, ...]]:
        """Sets of shared axes whose tiles some value is read at in more than one order, or is symmetric in."""
        nest = self.nest
        if twins := twin_orbit(nest, self.model.layouts):
            return [twins]
        extents = [nest.extent(axis) for axis in range(len(nest.axes))]
        reads = (read for member in nest.absorbed + nest.roots for read in self.model.reads[member])
        if not nest.absorbed or len(set(extents)) == len(extents) or any(read.source in nest.roots for read in reads):
            return []
        groups = {axis: frozenset([axis]) for axis in range(len(extents))}
        pairs: set[tuple[Key | None, Key | None]] = set()
        seen: dict[Operation, list[Key | None]] = {}
        for store in self._all_tiled:
            keys = [store.home.path[max(span.loops) + 1].key if span.loops else None for span in store.region]
            if set(earlier := seen.setdefault(store.value, keys)) == set(keys):
                pairs.update(zip(earlier, keys, strict=True))
            if order := mirror(store.value):
                pairs.update((key, keys[axis]) for key, axis in zip(keys, order, strict=True))
        for a, b in pairs:
            if isinstance(a, int) and isinstance(b, int) and extents[a] == extents[b]:
                union = groups[a] | groups[b]
                groups |= dict.fromkeys(union, union)
        orbits = sorted({tuple(sorted(group)) for group in groups.values() if 1 < len(group) <= _LARGEST_ORBIT})
        # The first axis has the loop, whose iterations are independent only if all the axes are kept.
        return [tuple(sorted(orbit, key=nest.is_kept)) for orbit in orbits]

    def _best_on(self, descent: Iterable[Choice], allowance_bytes: int) -> Choice | None:
        fitting: list[Choice] = []
        least_cycles = math.inf
        for point in descent:
            if point.nbytes <= allowance_bytes:
                fitting.append(point)
                least_cycles = min(least_cycles, point.estimate.split_cycles)
                in_cache = point.estimate.footprint < self.threads * self.model.target.l2_bytes
                if point.estimate.split_cycles > least_cycles * (1.01 if in_cache else 1.3):
                    break
        promising = sorted(fitting, key=lambda point: point.estimate.split_cycles)[:2]
        return min([*(self._with_split(p, allowance_bytes) for p in promising), *fitting], key=_cycles, default=None)

    def _uniform(self) -> Iterator[Choice]:
        """Ever smaller tiles on all axes at once. A descent stalls where no one axis saves memory by itself."""
        nest = self.nest
        keys: list[Key] = [*range(len(nest.axes))]
        keys += [(value, axis) for value in nest.absorbed for axis in range(len(value.shape), len(value.extents))]
        for size, threads in [*((size, self.threads) for size in (768, 192, 48, 12, 3, 1)), (1, 1)]:
            if choice := self.evaluate(Tiling({key: size for key in keys if size < nest.extent(key)}, threads)):
                yield choice

    def _descend(self, current: Choice) -> Iterator[Choice]:
        """A move's price changes slowly, so only the cheapest is checked again, until it no longer beats the next."""
        prices: dict[_Move, float] = {}
        for count in itertools.count():
            yield current
            if count % _REFRESH_PERIOD == 0:
                prices.clear()
            # Far from the cache's size, longer strides lose nothing.
            factor = 4 if current.estimate.footprint > 64 * self.threads * self.model.target.l2_bytes else 2
            moves = self._moves(current)
            fresh: dict[_Move, Choice | None] = {}
            while moves:
                move = min(moves, key=lambda move: (prices.get(move, -math.inf), move in fresh))
                if move in fresh:
                    break
                fresh[move] = option = self.evaluate(self._moved(current.tiling, move, factor))
                prices[move] = math.inf if option is None else _price(current.estimate, option.estimate)
            if not moves or (chosen := fresh[move]) is None or prices[move] == math.inf:
                return
            current = chosen

    def _moves(self, current: Choice) -> list[_Move]:
        tiling, nest = current.tiling, self.nest
        # Outside a root's own loop on the same axis, each tile would only pack the same panels again.
        shared = [axis for axis, (own, *_) in enumerate(nest.axes) if (nest.roots[0], own) not in tiling.sizes]
        moves: list[_Move] = [frozenset([axis]) for axis in shared if axis not in tiling.orbit[1:]]
        moves += [frozenset([key]) for key in tiling.sizes]
        moves += self._streaming_moves
        for store in current.estimate.largest:
            if store.packed and store.value not in nest.roots:
                moves += [frozenset([(store.value, axis)]) for axis, span in enumerate(store.region) if span.slack]
            # A tile that is whole along an axis shrinks only if all its readers get a loop of their own on that axis.
            for axis in () if store.packed else range(len(store.region)):
                inner = [(work, read) for work, read in store.readers if work.value not in nest.roots]
                moves.append(frozenset((w.value, p) for w, read in inner for p in ix.positions(read.index[axis])))
        moves = [
            move for move in dict.fromkeys(moves) if any(tiling.sizes.get(k, nest.extent(k)) > 1 for k in move or ())
        ]
        tiny = current.estimate.footprint < tiling.threads * self.model.target.l1_bytes
        return (
            [*moves, None]
            if tiling.threads > 1 and (tiny or len(moves) <= 2 or current.estimate.threads > 8)
            else moves
        )

    @functools.cached_property
    def _streaming_moves(self) -> list[_Move]:
        """A loop over the terms of an unstored reduction shrinks the tiles of all that feeds it, however far back.

        One over an opaque value shrinks its work space.
        """
        moves: list[_Move] = []
        for value in self.nest.absorbed:
            own = range(len(value.shape)) if isinstance(value, Opaque) else self._fed_terms(value)
            moves += [frozenset([(value, axis)]) for axis in own if axis not in value.indivisible]
        return moves

    def _fed_terms(self, value: Operation) -> list[int]:
        """Its reduced axes that run through unstored values."""
        fed = nodes.used_axes(*(read for read in self.model.reads[value] if read.source in self.nest.absorbed))
        return sorted(axis for axis in fed if axis >= len(value.shape) and axis not in value.indivisible)

    def _moved(self, tiling: Tiling, move: _Move, factor: int) -> Tiling:
        if move is None:
            return tiling._replace(threads=tiling.threads // 2)
        sizes = {key: _shrunk(self.nest.extent(key), self._grain(key), tiling.sizes.get(key), factor) for key in move}
        return tiling._replace(sizes={**tiling.sizes, **{k: n for k, n in sizes.items() if n < self.nest.extent(k)}})

    def _grain(self, key: Key) -> int:
        if not (known := self.model.grains):
            return 1
        axes = zip(self.nest.roots, self.nest.axes[key], strict=True) if isinstance(key, int) else [key]
        return functools.reduce(grain.common, (known.get(value, {}).get(axis, 1) for value, axis in axes))

    def _with_split(self, choice: Choice, allowance_bytes: int) -> Choice:
        """The same tiles, with a reduction split among threads if the kept axes give them too little to do."""
        tiling, nest = choice.tiling, self.nest
        if choice.estimate.split_cycles > 0.99 * choice.cycles:
            return choice
        trips = {
            axis: -(-nest.extent(axis) // tiling.sizes[axis]) for axis in range(len(nest.axes)) if axis in tiling.sizes
        }
        tasks = math.prod(count for axis, count in trips.items() if nest.is_kept(axis))
        reduced = [axis for axis in trips if not nest.is_kept(axis)]
        # The outermost loop that has tiles enough keeps the order of the loops, and so what is hoisted.
        enough = [axis for axis in reduced if trips[axis] * tasks >= 4 * tiling.threads]
        others = sorted((axis for axis in reduced if axis not in enough), key=trips.__getitem__, reverse=True)
        large = any(root.size * root.element_bytes > self.model.target.l1_bytes for root in nest.roots)
        each = ((1, 4) if large else (2, 16)) + (8, 32) * (choice.cycles > _LONG_CYCLES)
        each += (8, 16) * bool(tiling.orbit)  # Its tasks are unequal.
        even = tiling.threads // math.gcd(tasks, tiling.threads)
        counts = sorted({even, *(-(-tiling.threads * many // tasks) for many in each)} - {1})
        # With several roots, another axis may have smaller partial results.
        for axis in (enough + others)[: len(nest.roots)]:
            options = (self.evaluate(tiling._replace(split=axis, parts=parts)) for parts in counts)
            if fitting := [option for option in options if option and option.nbytes <= allowance_bytes]:
                return min([choice, *fitting], key=_cycles)
        return choice

    def _polish(self, best: Choice, allowance_bytes: int) -> Choice:
        has_matrices = any(isinstance(value, Contract) for value in self.nest.roots + self.nest.absorbed)
        for _ in range(3):
            start = best
            for key in best.tiling.sizes:
                for direction in (1, -1):
                    while key in best.tiling.sizes:
                        better = self._neighbour(best, key, direction, allowance_bytes, reach=1 + has_matrices)
                        if better is None:
                            break
                        best = better
            if best.cycles > 0.99 * start.cycles:
                break
        return best

    def _evened(self, best: Choice, allowance_bytes: int) -> Choice:
        """With few tasks, it may pay to leave the round sizes for one that gives each thread as many."""
        tiling, loops = best.tiling, best.skeleton.parallel[: best.estimate.parallel]
        if not loops or tiling.orbit or tiling.split is not None or (key := loops[-1].key) is None:
            return best
        extent, threads = self.nest.extent(key), best.estimate.threads
        rounds = extent // (tiling.sizes[key] * threads)
        if not 0 < rounds < _MANY_ROUNDS or self._grain(key) > 1:
            return best
        sizes = {-(-extent // (n * threads * unit)) * unit for n in (rounds, rounds + 1) for unit in (1, 6, 16)}
        options = (self.evaluate(tiling._replace(sizes={**tiling.sizes, key: n})) for n in sorted(sizes) if n < extent)
        return min([best, *(each for each in options if each and each.nbytes <= allowance_bytes)], key=_cycles)

    def _neighbour(self, best: Choice, key: Key, direction: int, allowance_bytes: int, reach: int) -> Choice | None:
        ladder = _ladder(self.nest.extent(key), self._grain(key))
        position = ladder.index(min(ladder, key=lambda size: abs(size - best.tiling.sizes[key])))
        for rung in range(position + direction, position + direction * (reach + 1), direction):
            if not 0 <= rung < len(ladder) - (key in best.tiling.orbit):
                break
            sizes = {k: n for k, n in {**best.tiling.sizes, key: ladder[rung]}.items() if n < self.nest.extent(k)}
            option = self.evaluate(best.tiling._replace(sizes=sizes, split=None, parts=1))
            if option is not None and option.nbytes <= allowance_bytes and option.estimate.split_cycles < best.cycles:
                option = self._with_split(option, allowance_bytes)
                if option.cycles < 0.999 * best.cycles:
                    return option
        return None


def _price(current: Estimate, option: Estimate) -> float:
    """The time that a move costs for the memory that it saves. If it also saves time, just by how much."""
    if option.footprint > 0.995 * current.footprint:
        return math.inf
    slower = math.log(option.split_cycles / current.split_cycles)
    saved = math.log(current.footprint / max(option.footprint, 1))
    return (slower + 0.002) / max(saved, 1e-9) if slower > 0 else slower - 0.002 * saved


@functools.lru_cache(maxsize=1024)
def _ladder(extent: int, chunk: int = 1) -> list[int]:
    """The tile sizes worth trying: those that fill vectors and matrix panels, and those that cut the axis evenly.

    From the length of a file's chunk upward, they are its multiples.
    """
    if 1 < chunk < extent:
        return [*_ladder(chunk)[:-1], *(min(count * chunk, extent) for count in _ladder(-(-extent // chunk)))]
    round_sizes = {base << shift for base in (1, 3) for shift in range(extent.bit_length())}
    even = {-(-extent // parts) for parts in (1, 2, 4)}
    # Rounded up to whole panels, so that the last of a few tiles is nearly full.
    even |= {-(-extent // (48 * parts)) * 48 for parts in (6, 8, 12, 16) if extent > 96 * parts}
    return sorted({size for size in round_sizes if size < extent / 2} | even)


@functools.lru_cache(maxsize=4096)
def _shrunk(extent: int, chunk: int, size: int | None, factor: int) -> int:
    wanted = -(-(size or extent) // factor)
    # A step does not go past one chunk, which may be the best size by far.
    wanted = max(wanted, chunk) if chunk < (size or extent) else wanted
    return max(rung for rung in _ladder(extent, chunk) if rung <= wanted)
