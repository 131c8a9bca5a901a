"""Check the bytes of a plan: that each buffer fits its storage, and that storages in use together never overlap."""

import bisect
import heapq
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tilewise.graph.nodes import Output
from tilewise.schedule.plan import Buffer, Loop, Phase, Plan, Space, Step, Storage
from tilewise.schedule.validate.faults import InvalidPlanError
from tilewise.schedule.validate.iterations import Path, common_depth, is_whole, placed_steps


class Claim(NamedTuple):
    """The bytes from `low` up to `high` are in use from `start` to `end`, both included."""

    start: int
    end: int
    low: int
    high: int
    name: str


def storages(step: Step) -> tuple[Storage, ...]:
    return step.operands + step.written


def check_layout(buffer: Buffer, plan: Plan) -> None:
    """Its elements have bytes of their own inside its storage, and an argument or result is the caller's array."""
    value, name = buffer.value, buffer.name
    if not len(buffer.region) == len(buffer.extents) == len(buffer.strides) == len(value.shape):
        raise InvalidPlanError(f"{name} does not have the {len(value.shape)} axes of its value")
    whole = buffer.extents == value.shape and all(map(is_whole, buffer.region, value.shape))
    if buffer.space is Space.ARGUMENT:
        given = [(each, each.strides) for each in plan.graph.inputs[buffer.position : buffer.position + 1]]
        if not whole or (value, buffer.strides) not in given:
            raise InvalidPlanError(f"{name} is not laid out as argument {buffer.position}")
        return
    needed_bytes = buffer.itemsize
    for stride, extent in sorted(zip(map(abs, buffer.strides), buffer.extents, strict=True)):
        if extent > 1 and stride < needed_bytes:
            raise InvalidPlanError(f"strides {buffer.strides} make elements of {name}{list(buffer.extents)} overlap")
        needed_bytes += stride * (extent - 1)
    if buffer.space is not Space.RESULT and (needed_bytes > buffer.nbytes or min(buffer.strides, default=0) < 0):
        raise InvalidPlanError(f"{name}{list(buffer.extents)} spans {needed_bytes} bytes, but has {buffer.nbytes}")
    outputs = plan.graph.outputs[buffer.position : buffer.position + 1]
    if buffer.space is Space.RESULT and not (whole and any(_lies_in(buffer, output) for output in outputs)):
        raise InvalidPlanError(f"{name} is not laid out as result {buffer.position}")


def _lies_in(buffer: Buffer, output: Output) -> bool:
    """The result's own value has exactly its layout. Another, which lies there before it, has axes along its axes."""
    if output.value is None or np.dtype(output.dtype).itemsize != buffer.itemsize:
        return False
    if buffer.value is output.value:
        exact_bytes = math.prod(buffer.extents) * buffer.itemsize
        return buffer.strides == output.value_strides and output.nbytes == buffer.nbytes == exact_bytes
    room = [*zip(output.value_strides, output.value.shape, strict=True)]
    axes = zip(buffer.strides, buffer.extents, strict=True)
    return all(extent == 1 or any(stride == s and extent <= n for s, n in room) for stride, extent in axes)


def check_arena(plan: Plan) -> None:
    if plan.peak_bytes > plan.budget_bytes:
        raise InvalidPlanError(f"the arena has {plan.peak_bytes} bytes, but the budget is {plan.budget_bytes}")
    claims = [_claim(storage, start, end) for storage, (start, end) in shared_lifetimes(plan).items()]
    for number, phase in enumerate(plan.phases):
        stop = phase.scratch_offset + phase.threads * phase.thread_bytes
        claims.append(Claim(number, number, phase.scratch_offset, stop, f"the threads' area of phase {number}"))
        _check_claims(list(_thread_claims(phase)), phase.thread_bytes, f"a thread's area in phase {number}")
    _check_claims(claims, plan.peak_bytes, "the arena")


def shared_lifetimes(plan: Plan) -> dict[Storage, tuple[int, int]]:
    """The first and the last phase that uses each shared storage. Threads drift apart within a phase."""
    found: dict[Storage, tuple[int, int]] = {}
    for number, phase in enumerate(plan.phases):
        for step, _ in placed_steps(phase.body):
            for storage in storages(step):
                if storage.space is Space.SHARED:
                    found[storage] = found.get(storage, (number,))[0], number
    return found


def _claim(storage: Storage, start: int, end: int) -> Claim:
    return Claim(start, end, storage.position, storage.position + storage.nbytes, storage.name)


def _thread_claims(phase: Phase) -> Iterator[Claim]:
    """A tile is live from its first use to its last, and throughout any loop that has some of its uses but not all."""
    uses: dict[Storage, tuple[tuple[int, Path], tuple[int, Path]]] = {}
    starts: dict[Loop, int] = {}
    stops: dict[Loop, int] = {}
    for time, (step, path) in enumerate(placed_steps(phase.body)):
        for loop in path:
            starts.setdefault(loop, time)
            stops[loop] = time
        for storage in storages(step):
            if storage.space is Space.THREAD:
                uses[storage] = uses.get(storage, ((time, path),))[0], (time, path)
    for storage, ((start, first), (end, last)) in uses.items():
        depth = common_depth(first, last)
        yield _claim(
            storage, starts[first[depth]] if first[depth:] else start, stops[last[depth]] if last[depth:] else end
        )


def _check_claims(claims: Sequence[Claim], size_bytes: int, where: str) -> None:
    live: list[tuple[int, int, str]] = []
    expiring: list[tuple[int, tuple[int, int, str]]] = []
    for start, end, low, high, name in sorted(claim for claim in claims if claim.high > claim.low):
        if low < 0 or high > size_bytes:
            raise InvalidPlanError(f"{name} has bytes {low} to {high}, outside the {size_bytes} of {where}")
        while expiring and expiring[0][0] < start:
            del live[bisect.bisect_left(live, heapq.heappop(expiring)[1])]
        position = bisect.bisect_left(live, entry := (low, high, name))
        for other_low, other_high, other in live[max(position - 1, 0) : position + 1]:
            if other_low < high and low < other_high:
                raise InvalidPlanError(
                    f"{name} (bytes {low} to {high}) overlaps {other} ({other_low} to {other_high}) in {where}, "
                    "while both are live"
                )
        live.insert(position, entry)
        heapq.heappush(expiring, (end, entry))
