"""The plan that one task compiles: a stage with its loops narrowed to a shard, or a merge of partial results.

Such a plan takes pieces and gives pieces. Its graph lists only their layouts, since its steps keep the values of the
whole program. Shards of one stage differ in their numbers alone, so they share their machine code.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tilewise import ir
from tilewise.graph import index as ix
from tilewise.graph.nodes import Fold, Graph, Input, Opaque, Operation, Output, Read, Reduce, Value
from tilewise.schedule import arena, regions
from tilewise.schedule.arena import Lifetime
from tilewise.schedule.cluster.stages import Box, Stage, Stored, outer_loops
from tilewise.schedule.layout import LoopOrder, vector_lanes
from tilewise.schedule.plan import Buffer, Clear, Compute, Loop, Multiply, Pack, Phase, Plan, Space, Step, Storage
from tilewise.schedule.regions import Span
from tilewise.schedule.validate.iterations import followed_depth, placed_steps
from tilewise.target import Target


class Shard(NamedTuple):
    """Plain numbers that say what one task runs, and on which pieces."""

    stage: int
    ranges: Box
    given: tuple[Box, ...]
    """The box of each piece that it is given."""
    reads: tuple[int, ...]
    """For each of its body's reads, the piece that has it."""
    made: tuple[Box, ...]
    """The box that it writes of each value that its stage keeps."""


def shard_plan(stage: Stage, shard: Shard, files: int, target: Target) -> Plan:
    """Its first `files` arguments are the program's own, of which it touches those in files. Then come the pieces."""
    body = stage.body(shard.ranges)
    owners = {piece: use.stored for piece, use in zip(shard.reads, body.reads, strict=True)}
    arguments: list[Buffer] = []
    pieces = [_placed(owners[n], box, Space.ARGUMENT, arguments, files) for n, box in enumerate(shard.given)]
    results: list[Buffer] = []
    moved, offsets, scratch_bytes = _scratch(stage, body.phases)
    for stored, box in zip(stage.kept, shard.made, strict=True):
        moved |= _placed(stored, box, Space.RESULT, results, 0)
    spans = dict(zip(outer_loops(body.phases[-1]), _spans(stage.loops, shard.ranges), strict=False))

    def narrowed(item: Loop | Step) -> Loop | Step:
        if isinstance(item, Loop):
            return ir.replace(item, span=spans.get(item, item.span), body=tuple(map(narrowed, item.body)))
        outs = tuple(moved.get(each, each) for each in item.written)
        ins = tuple(
            pieces[shard.reads[body.numbers[item, n]]][each] if (item, n) in body.numbers else moved.get(each, each)
            for n, each in enumerate(item.operands)
        )
        match item:
            case Clear() if isinstance(first := outs[0], Buffer) and first.space is Space.RESULT:
                return ir.replace(item, region=first.region, extents=first.extents, results=outs)
            case Pack():
                return ir.replace(item, source=ins[0], destination=outs[0])
            case Multiply():
                return ir.replace(item, rows=ins[0], columns=ins[1], results=outs)
            case Compute():
                return ir.replace(item, sources=ins, results=outs)
        return ir.replace(item, results=outs)

    phases = [
        Phase(narrowed(phase.body), thread_bytes=phase.thread_bytes, scratch_offset=offset)
        for phase, offset in zip(body.phases, offsets, strict=True)
    ]
    return _plan(phases, files, arguments, results, scratch_bytes, target)


def scratch_bytes(stage: Stage) -> int:
    """The most that one shard allocates beside the pieces that it makes."""
    return _scratch(stage, stage.phases)[2] + stage.spare_bytes


def merge_plan(root: Value, size: int, target: Target) -> Plan:
    """It merges `size` states of a reduction, with an argument for each part, into those that its results hold."""
    assert isinstance(root, Operation)
    inputs = [Input((size,), dtype, (np.dtype(dtype).itemsize,), n) for n, dtype in enumerate(root.dtypes)]
    reads = (Read(each, ix.axes((size,))) for each in inputs)
    folds = root.folds if isinstance(root, Reduce) else (Fold("sum", root.elements[:1]),)
    value = Reduce((size,), (1,), tuple(Fold(f.reducer, tuple(next(reads) for _ in f.terms)) for f in folds))
    region = (regions.whole(size),)

    def buffer(space: Space, owner: Value, part: int, like: Input) -> Buffer:
        return Buffer("state", space, like.position, size * like.strides[0], owner, part, region, (size,), like.strides)

    sources = tuple(buffer(Space.ARGUMENT, each, 0, each) for each in inputs)
    results = tuple(buffer(Space.RESULT, value, each.position, each) for each in inputs)
    order = LoopOrder((0, 1), 0, vector_lanes(target, root.dtypes))
    step = Compute(value, (*region, regions.whole(1)), value.extents, order, sources, results, accumulate=True)
    return _plan([Phase(step)], 0, sources, results, 0, target)


def _spans(loops: Sequence[Loop], ranges: Box) -> Iterable[Span]:
    for loop, positions in zip(loops, ranges, strict=True):
        followed = followed_depth(loop.span)
        continues = followed is not None and ranges[followed] == positions
        yield ir.replace(loop.span, last=ix.constant(positions[-1])) if continues else regions.fixed(positions)


def _placed(stored: Stored, box: Box, space: Space, taken: list[Buffer], skipped: int) -> dict[Storage, Buffer]:
    """A value's buffers as the next arguments or results, which hold only a box."""
    region, extents, start = tuple(map(regions.fixed, box)), tuple(map(len, box)), len(taken)
    for part, buffer in enumerate(stored.buffers):
        layout = {"region": region, "extents": extents, "strides": stored.strides(box, part)}
        taken.append(ir.replace(buffer, space=space, position=skipped + start + part, **layout))
    return dict(zip(stored.buffers, taken[start:], strict=True))


def _scratch(stage: Stage, phases: Sequence[Phase]) -> tuple[dict[Storage, Storage], list[int], int]:
    """An arena for just these phases: their panels and passing values in it, where their tiles start, and its size."""
    live: dict[Storage, tuple[int, int]] = {}
    travelling = {*stage.given, *stage.kept}
    for number, phase in enumerate(phases):
        for each in (each for step, _ in placed_steps(phase.body) for each in step.operands + step.written):
            if each.space is Space.SHARED and stage.stored.get(each) not in travelling:
                live[each] = live.get(each, (number,))[0], number
    areas = [Lifetime(phase.thread_bytes, number, number) for number, phase in enumerate(phases)]
    offsets, total = arena.place(areas + [Lifetime(each.nbytes, *life) for each, life in live.items()])
    moved = {each: ir.replace(each, position=offset) for each, offset in zip(live, offsets[len(areas) :], strict=True)}
    return moved, offsets[: len(areas)], total


def _plan(
    phases: Sequence[Phase],
    files: int,
    arguments: Sequence[Buffer],
    results: Sequence[Buffer],
    peak_bytes: int,
    target: Target,
) -> Plan:
    inputs = [Input((), "bool", (), position) for position in range(files)]
    inputs += [Input(b.extents, b.value.dtypes[b.part], b.strides, b.position) for b in arguments]
    outputs = (Output(b.extents, b.value.dtypes[b.part], b.strides, None, ()) for b in results)
    graph = Graph(tuple(inputs), tuple(outputs))
    values = (step.value for phase in phases for step, _ in placed_steps(phase.body))
    names: dict[Value, str] = {value: "opaque" for value in values if isinstance(value, Opaque)}
    return Plan(graph, graph, tuple(phases), peak_bytes, peak_bytes, target, names, {})
