"""The two routines behind every contraction: pack the columns, and multiply by the rows.

Each group of axes (batch, rows, columns, depth) reaches them as a walk, so one routine for each dtype serves any index
order, with no transposed copy. Panels lie in the order batch, sweep of the depth, panel, depth, column. Both routines
take the job last, and return early if it is cancelled.
"""

from typing import NamedTuple

from tilewise import ir
from tilewise.loops.matrix.multiply import Multiplier
from tilewise.loops.matrix.pack import Packer
from tilewise.loops.passes import Simplify
from tilewise.schedule.blocking import blocking
from tilewise.target import Target


class MatrixRoutine(NamedTuple):
    """`name` is "pack" or "multiply"."""

    name: str
    dtype: str


def matrix_function(routine: MatrixRoutine, target: Target) -> ir.Function:
    writer = (Packer if routine.name == "pack" else Multiplier)(routine.dtype, blocking(target, routine.dtype))
    writer.write()
    return Simplify().apply(writer.b.function(routine.name), ir.InplaceMode.ALLOW)
