"""Turn a script into the stages of a native library, which has neither NumPy to copy with nor an allocator to call.

A copy becomes a program, memory that the script allocates becomes a part of the arena, and arrays that it holds
become the library's own data. Each program is planned anew, in what the others leave of the budget.
"""

import dataclasses
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from tilewise import budget, pipeline
from tilewise.errors import GraphBreakError, MemoryBudgetError, OverwriteError
from tilewise.export import puts
from tilewise.export.abi import Status
from tilewise.export.launch import Check, Place, Stage
from tilewise.graph.nodes import Graph
from tilewise.loops.tasks import opaque_values
from tilewise.options import Options
from tilewise.runtime.abi import WORD_BYTES
from tilewise.schedule import arena
from tilewise.schedule.plan import Plan
from tilewise.target import Target
from tilewise.trace import encoding, feeds, layout, limits, segment
from tilewise.trace.evaluation import script, windows
from tilewise.trace.evaluation.script import Copy, Put, Run, Script
from tilewise.trace.primitives import view_dtype
from tilewise.trace.segment import Segment, Structure
from tilewise.trace.spec import Array, Memory, Spec, whole_of
from tilewise.trace.storage import Access
from tilewise.units import format_bytes

_Step = Run | Put


@dataclasses.dataclass(frozen=True)
class Delivery:
    """A result, as a view of some memory, and the row-major tensor that is to receive it."""

    source: Memory
    access: Access
    tensor: Spec


def stage(
    actions: Script, deliveries: Sequence[Delivery], tensors: Sequence[Spec], options: Options, target: Target
) -> tuple[list[Stage], dict[str, Array]]:
    """The stages, and the library's data by symbol. `tensors` are the script's arguments and those of `deliveries`."""
    homes = {id(tensor): position for position, tensor in enumerate(tensors)}
    steps = _delivered([_as_run(each) if isinstance(each, Copy) else each for each in actions], deliveries, homes)
    stager = _Stager(homes, options, target)
    while True:
        try:
            return stager.stages([*filter(_has_effect, steps)]), stager.constants
        except _InPlaceError as error:
            steps = [part for step in steps for part in _through_scratch(step, error.args[0])]


class _InPlaceError(Exception):
    """A plan for the structure that is its argument would write what it has yet to read."""


def _as_run(copy: Copy) -> Run:
    source, destination = map(_as_numbers, copy)
    order = layout.order_of(destination)
    step = "copy", (0,), (("order", order),), source.shape, source.dtype
    piece = Segment(Structure((), (), (step,), ((1, order),)), [], [], [("<copy>", 0)]).fed([source])
    return Run(piece.into([destination]), None, [destination])


def _as_numbers(memory: Memory) -> Memory:
    """Records, and whatever else has no arithmetic, are copied as their bytes."""
    if memory.dtype in encoding.COMPILED_DTYPES:
        return memory
    if not isinstance(memory, Spec):
        return memory[..., None].view(np.uint8)
    viewed = Spec((*memory.shape, memory.dtype.itemsize), np.dtype(np.uint8), (*memory.strides, 1))
    viewed.base, viewed.offset_bytes = memory.base or memory, memory.offset_bytes
    return viewed


def _has_effect(step: _Step) -> bool:
    return (
        isinstance(step, Put)
        or any(each.size for each in step.destinations)
        or bool(segment.checks(step.piece.structure))
    )


def _through_scratch(run: _Step, structure: Structure) -> list[_Step]:
    """A run of that structure as one that writes nothing in place, and then the copies."""
    if isinstance(run, Put) or run.piece.structure != structure:
        return [run]
    drafts = [*map(script.fresh_like, run.destinations)]
    return [Run(run.piece.into(drafts), None, drafts), *map(_as_run, map(Copy, drafts, run.destinations))]


def _delivered(runs: list[_Step], deliveries: Sequence[Delivery], homes: dict[int, int]) -> list[_Step]:
    """Have each result computed where it belongs, and copy only those that cannot be. `homes` gains the former."""
    views = [windows.view(each.source, each.access) for each in deliveries]
    waiting = []
    for delivery, view in zip(deliveries, views, strict=True):
        whole = whole_of(view)
        fills = view.nbytes == whole.nbytes and layout.is_contiguous(view.shape, view.strides, view.dtype.itemsize)
        if isinstance(whole, Spec) and id(whole) not in homes and fills:
            homes[id(whole)] = homes[id(delivery.tensor)]
        else:
            waiting.append((delivery, view))

    uses = Counter(id(whole_of(memory)) for run in runs for memory in run.memories)
    movable = {id(each) for run in runs for each in run.destinations if uses[id(each)] == 1} - homes.keys()
    moved = [delivery for delivery, _ in waiting if id(delivery.source) in movable]
    copies = [Copy(view, delivery.tensor) for delivery, view in waiting if id(delivery.source) not in movable]
    return [*(_redirected(run, moved) if isinstance(run, Run) else run for run in runs), *map(_as_run, copies)]


def _redirected(run: Run, deliveries: Sequence[Delivery]) -> Run:
    """The run with these views of its results, in their tensors, in place of the results themselves."""
    if not any(each.source is memory for each in deliveries for memory in run.destinations):
        return run
    structure, lines = run.piece.structure, list(run.piece.lines)
    steps, results, destinations = list(structure.steps), [], []
    first_step = len(structure.feeds) + len(structure.scalars)
    for (whole, order), memory in zip(structure.results, run.destinations, strict=True):
        views = [each for each in deliveries if each.source is memory]
        if not views:
            results.append((whole, order))
            destinations.append(memory)
        for delivery in views:
            value, dtype = whole, memory.dtype
            for name, attributes, shape in delivery.access:
                dtype = view_dtype(dtype, name, attributes)
                steps.append((name, (value,), attributes, shape, dtype))
                lines.append(lines[value - first_step] if value >= first_step else ("<view>", 0))
                value = first_step + len(steps) - 1
            results.append((value, layout.c_order(delivery.tensor.ndim)))
            destinations.append(delivery.tensor)
    structure = structure._replace(steps=tuple(steps), results=tuple(results))
    return Run(run.piece._replace(structure=structure, lines=lines).into(destinations), None, destinations)


class _Stager:
    def __init__(self, homes: Mapping[int, int], options: Options, target: Target) -> None:
        self.homes, self.options, self.target = homes, options, target
        self.constants: dict[str, Array] = {}
        self._stored: dict[Hashable, tuple[str, Array, Array]] = {}
        self._plans: dict[Hashable, Plan] = {}

    def stages(self, steps: Sequence[_Step]) -> list[Stage]:
        runs = [step for step in steps if isinstance(step, Run)]
        if not runs:
            return [Stage(pipeline.make_plan(Graph((), ()), self.options, self.target), [], [], 0)]
        # The arena has the outcomes of one program's checks, then the script's arrays, then one program's scratch.
        start = arena.aligned(WORD_BYTES * max(len(segment.checks(run.piece.structure)) for run in runs))
        offsets, tops = self._place_arrays(steps)
        varying = _varying_scalars(runs)

        def places(memories: Iterable[Memory]) -> Iterator[Place]:
            for memory in memories:
                if isinstance(memory, Spec):
                    home = self.homes.get(key := id(whole_of(memory)))
                    yield from _pieces(
                        memory, home, memory.offset_bytes + (start + offsets[key] if home is None else 0)
                    )
                else:
                    symbol, stored = self._store(memory)
                    yield from _pieces(stored, symbol, 0)

        stages = []
        for step, top in zip(steps, tops, strict=True):
            if isinstance(step, Put):
                memories = [*map(_as_numbers, step.memories)]
                stages.append(Stage(_native_put(step.ufunc, memories), [*places(memories)], [], start + top))
                continue
            piece, parameters = step.piece, varying[step.piece.structure]
            checks = [_check(each, number) for number, each in enumerate(segment.checks(piece.structure))]
            found = [*places([*piece.feeds, *(np.asarray(piece.scalars[n]) for n in parameters), *step.destinations])]
            found += [Place(None, check.offset_bytes) for check in checks]
            stored = piece.fed([each if isinstance(each, Spec) else self._store(each)[1] for each in piece.feeds])
            try:
                stages.append(Stage(self._plan(stored, parameters, top), found, checks, start + top))
            except OverwriteError:
                raise _InPlaceError(piece.structure) from None
        return stages

    def _place_arrays(self, runs: Sequence[_Step]) -> tuple[dict[int, int], list[int]]:
        """The offset of each array that the script allocates, by its `id`, and how far they reach during each run."""
        lifetimes: dict[int, arena.Lifetime] = {}
        for number, run in enumerate(runs):
            for whole in map(whole_of, run.memories):
                if isinstance(whole, Spec) and id(whole) not in self.homes:
                    first = lifetimes[id(whole)].start if id(whole) in lifetimes else number
                    lifetimes[id(whole)] = arena.Lifetime(whole.nbytes, first, number)
        offsets, _ = arena.place([*lifetimes.values()])
        tops = [0] * len(runs)
        for offset, (nbytes, first, last) in zip(offsets, lifetimes.values(), strict=True):
            tops[first : last + 1] = [max(top, offset + arena.aligned(nbytes)) for top in tops[first : last + 1]]
        return dict(zip(lifetimes, offsets, strict=True)), tops

    def _store(self, array: Array) -> tuple[str, Array]:
        """The symbol of an array's elements in the library, and the array as it lies there."""
        content = array.tobytes() if array.nbytes <= arena.ALIGNMENT else feeds.address(array)
        key = content, array.shape, array.strides, array.dtype
        if key not in self._stored:
            symbol, elements = f"constant{len(self.constants)}", feeds.distinct(array)
            gapless = elements.transpose(layout.order_of(elements)).flags.c_contiguous
            self.constants[symbol] = elements if gapless else elements.copy(order="K")
            # The array is kept, or another might get its address.
            self._stored[key] = symbol, np.broadcast_to(self.constants[symbol], array.shape), array
        return self._stored[key][:2]

    def _plan(self, piece: Segment, parameters: Sequence[int], held_bytes: int) -> Plan:
        key = (
            piece.structure,
            tuple(s.tobytes() for n, s in enumerate(piece.scalars) if n not in parameters),
            held_bytes,
        )
        if key not in self._plans:
            left = dataclasses.replace(self.options, memory=max(self.options.memory - held_bytes, 1))
            try:
                plan = pipeline.make_plan(segment.to_graph(piece, parameters), left, self.target)
            except MemoryBudgetError as error:
                raise self._refusal(error.needed_bytes, held_bytes) if held_bytes else error from None
            if held_bytes > self.options.memory:
                raise self._refusal(0, held_bytes)
            for value in opaque_values(plan)[:1]:
                where = f"{value.locations[0]}: " if value.locations else ""
                raise GraphBreakError(f"{where}this operation calls into Python, which an exported library cannot do.")
            self._plans[key] = plan
        return self._plans[key]

    def _refusal(self, plan_bytes: int, held_bytes: int) -> MemoryBudgetError:
        cause = (
            f"exported, the function holds {format_bytes(held_bytes)} between its programs, with any results that have "
            "to be copied into row-major order."
        )
        return budget.refusal(cause, self.options.memory, held_bytes + max(plan_bytes, 1))


def _pieces(memory: Memory, home: int | str | None, offset_bytes: int) -> list[Place]:
    pieces = encoding.pieces(memory.shape, memory.dtype, memory.strides, offset_bytes)
    return [Place(home, piece.offset_bytes) for piece in pieces]


def _native_put(ufunc: np.ufunc | None, memories: Sequence[Memory]) -> puts.Put:
    source, *positions, destination = (next(encoding.pieces(m.shape, m.dtype, m.strides)) for m in memories)
    steps = tuple(each.strides[0] for each in positions)
    name = None if ufunc is None else ufunc.__name__
    return puts.Put(name, source.dtype, source.shape, source.strides, steps, destination.shape, destination.strides)


def _varying_scalars(runs: Sequence[Run]) -> dict[Structure, list[int]]:
    """The positions of the scalars that differ between runs of one structure, such as the rounds of a loop."""
    seen: dict[Structure, list[set[bytes]]] = {}
    for run in runs:
        values = seen.setdefault(run.piece.structure, [set() for _ in run.piece.scalars])
        for each, scalar in zip(values, run.piece.scalars, strict=True):
            each.add(scalar.tobytes())
    return {key: [position for position, each in enumerate(values) if len(each) > 1] for key, values in seen.items()}


def _check(allowed: limits.Limits, number: int) -> Check:
    before, has_number, after = (allowed.message + allowed.place).partition("{}")
    status = Status.INDEX if allowed.error == "IndexError" else Status.VALUE
    if not has_number:
        before, after = f"{before}: found ", "."
    return Check(number * WORD_BYTES, limits.NONE, status, before, after)
