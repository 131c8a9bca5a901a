"""The routines behind every contraction: pack the columns, multiply by the rows, and mirror a symmetric result.

Each group of axes (batch, rows, columns, depth) reaches them as a walk, so one routine for each dtype serves any index
order, with no transposed copy. Panels lie in the order batch, sweep of the depth, panel, depth, column. Packing and
multiplying take the job, and return early if it is cancelled.
"""

from typing import NamedTuple

from tilewise import ir
from tilewise.loops.matrix.masked import MaskedMultiplier
from tilewise.loops.matrix.mirror import Mirror
from tilewise.loops.matrix.multiply import Multiplier
from tilewise.loops.matrix.pack import Packer
from tilewise.loops.matrix.strip import Strip, StripWriter
from tilewise.loops.matrix.walks import Walker
from tilewise.loops.passes import Simplify
from tilewise.schedule.blocking import blocking
from tilewise.target import Target

_WRITERS = {"pack": Packer, "multiply": Multiplier, "masked": MaskedMultiplier, "mirror": Mirror}


class MatrixRoutine(NamedTuple):
    """One of them, by name, for one dtype. `multiply` and `masked` call the kernel, whose forms are `Strip`s."""

    name: str
    dtype: str


def matrix_function(routine: MatrixRoutine | Strip, target: Target) -> ir.Function:
    block = blocking(target, routine.dtype)
    writer: Walker
    if isinstance(routine, Strip):
        name, writer = "strip", StripWriter(routine, block)
    else:
        name, writer = routine.name, _WRITERS[routine.name](routine.dtype, block)
    writer.write()
    return Simplify().apply(writer.b.function(name), ir.InplaceMode.ALLOW)
