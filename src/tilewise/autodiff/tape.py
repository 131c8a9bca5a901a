"""Cut a program from a call's tape, and record its backward pass there.

`pull_back` is the whole of it, for values that are on the tape. The pass is cached by the program's structure, so a
call that has been seen before only copies entries.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from tilewise.autodiff.program import INPUT, Program
from tilewise.autodiff.reverse import Backward, NoDerivativeError, reverse
from tilewise.runtime.recent import Recent
from tilewise.trace import activity
from tilewise.trace.cache import MAX_PROGRAMS
from tilewise.trace.call import Call
from tilewise.trace.primitives import SORTS, VIEWS
from tilewise.trace.segment import Step

Line = tuple[str, int]

_passes: Recent[Backward] = Recent(MAX_PROGRAMS)


class Derivation(NamedTuple):
    """A program, with the user's line for each step, and its backward pass."""

    forward: Program
    lines: Sequence[Line]
    backward: Backward


def pull_back(
    call: Call, active: activity.Activity, results: Sequence[int], cotangents: Sequence[int] | None = None
) -> list[int | None]:
    """The cotangent of each source, or None for zero. Those of the results have their shapes and dtypes, or are 1."""
    derivation, values = derive(call, active, results, seeded=cotangents is not None)
    return record_backward(call, derivation, values, cotangents or ())


def derive(
    call: Call, active: activity.Activity, results: Sequence[int], seeded: bool, complete: bool = False
) -> tuple[Derivation, list[int]]:
    """Also gives the tape's id for each forward step.

    The inputs are the sources and the inactive values that are read. If it is to be `complete`, the program goes on
    down to what is in memory, so that no large intermediate need be kept for it.
    """
    varying, ends = active.values(call), {*active.sources, *active.barriers}
    if complete:
        ends.update(value for outer in call.activities for value in (*outer.sources, *outer.barriers))

    def is_step(value: int) -> bool:
        if value in ends or value in call.external_feeds:
            return False
        name, operands, _, _, dtype, _ = call.tape[value]
        if complete:
            return bool(operands) and name != "field"
        # The rule for a gather is better off for knowing an `arange`.
        return value in varying or (dtype.kind == "i" and name != "field" and (name in VIEWS or name == "iota"))

    inner, found, stack = set(), set(results), list(results)
    while stack:
        if is_step(value := stack.pop()):
            inner.add(value)
            stack += (operand for operand in call.tape[value][1] if operand not in found)
            found.update(call.tape[value][1])
    values = sorted(found)
    number = {value: position for position, value in enumerate(values)}
    forward = tuple([_step(call, value, number if value in inner else None) for value in values])
    lines = [call.tape[value][5] if value in call.tape else call.line for value in values]
    barriers = [value for value in active.barriers if value in number]
    wanted = tuple([number.get(value, -1) for value in (*active.sources, *barriers)])
    key = forward, wanted, tuple([number[value] for value in results]), seeded
    if (backward := _passes.get(key)) is None:
        try:
            backward = reverse(*key)
        except NoDerivativeError as error:
            name = forward[error.step][0]
            reason = "this line calls a function that only its own library can compute"
            raise activity.refusal(lines[error.step], reason if name == "opaque" else f"{name} has no rule") from None
        _passes.put(key, backward)
    for barrier, cotangent in zip(barriers, backward.cotangents[len(active.sources) :], strict=True):
        if cotangent is not None:
            raise active.barriers[barrier]
    return Derivation(forward, lines, backward._replace(cotangents=backward.cotangents[: len(active.sources)])), values


def _step(call: Call, value: int, number: Mapping[int, int] | None) -> Step:
    if value in call.external_feeds:
        return INPUT, (), (), call.external_feeds[value].shape, call.external_feeds[value].dtype
    name, operands, attributes, shape, dtype, _ = call.tape[value]
    if number is None:
        return INPUT, (), (), shape, dtype
    return name, tuple([number[operand] for operand in operands]), attributes, shape, dtype


def record_forward(call: Call, derivation: Derivation, inputs: Iterable[int]) -> list[int]:
    """Put a complete program on a tape again. The graph shares what it repeats."""
    values: dict[int, int] = {}
    given = iter(inputs)
    for position, (step, line) in enumerate(zip(derivation.forward, derivation.lines, strict=True)):
        values[position] = next(given) if step[0] == INPUT else _record(call, step, values, line)
    return list(values.values())


def record_backward(
    call: Call, derivation: Derivation, forward: Sequence[int], cotangents: Collection[int]
) -> list[int | None]:
    """Each entry has the line of the one that it differentiates."""
    seeds, steps, results = derivation.backward
    values = dict(enumerate(forward)) | dict(zip(seeds, cotangents, strict=True))
    for value, step, origin in steps:
        values[value] = _record(call, step, values, derivation.lines[origin])
    return [None if value is None else values[value] for value in results]


def _record(call: Call, step: Step, values: Mapping[int, int], line: Line) -> int:
    name, operands, attributes, shape, dtype = step
    call.evaluator.has_sorts |= name in SORTS
    current, call.line = call.line, line
    value = call.record(name, tuple([values[operand] for operand in operands]), attributes, shape, dtype)
    call.line = current
    return value
