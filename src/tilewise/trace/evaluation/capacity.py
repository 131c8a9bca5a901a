"""What is too large for the compiler, and how much memory NumPy needs to run it instead."""

import itertools
import math

from tilewise.trace.cost import Cost
from tilewise.trace.primitives import VIEWS
from tilewise.trace.segment import Structure, last_uses

MOST_OPERATIONS = 20_000
"""In one program. Planning and compiling take some milliseconds for each."""

_MOST_AXES = 64
"""NumPy's limit. The parts of a complex array lie along one more axis."""


def excess(cost: Cost) -> str | None:
    """Why a segment cannot be compiled, if it cannot."""
    if cost.operations > MOST_OPERATIONS:
        return f"{cost.operations:,} operations are more than the {MOST_OPERATIONS:,} that one program may have"
    if cost.axes > _MOST_AXES:
        return f"a complex array of more than {_MOST_AXES - 1} axes is not compiled"
    return None


def numpy_bytes(structure: Structure) -> int:
    """The most that `run_in_numpy` holds at once beside the results, with as much again for an operation's own use."""
    first = len(structure.feeds) + len(structure.scalars)
    owners, ends = list(range(first + len(structure.steps))), last_uses(structure)
    for value, (name, operands, *_) in enumerate(structure.steps, first):
        if name in VIEWS:
            owners[value] = owners[operands[0]]
            ends[owners[value]] = max(ends[owners[value]], ends[value])
    changes = [0] * (len(owners) + 2)
    results = {value for value, _ in structure.results}
    for value, (name, _, _, shape, dtype) in enumerate(structure.steps, first):
        # A reshape may have to copy.
        if value not in results and (name not in VIEWS or name == "reshape"):
            changes[value] += math.prod(shape) * dtype.itemsize
            changes[ends[value] + 1] -= math.prod(shape) * dtype.itemsize
    return 2 * max(itertools.accumulate(changes))
