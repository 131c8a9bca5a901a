"""Inline transcendental functions as polynomials.

Takes flat code and returns flat code. Results are within 4 ULP in float32 and 2 ULP in float64, special values are
NumPy's, and a lane's bits depend on that lane alone.
"""

from collections.abc import Callable

from tilewise import ir
from tilewise.ir.builder import Builder, Term
from tilewise.loops.passes import StatementPass
from tilewise.loops.vector_math import exponential, logarithm, power, special, tabled, trigonometric
from tilewise.loops.vector_math.floats import Floats
from tilewise.target import Target

EXPANSIONS: dict[str, Callable[..., Term]] = {
    "exp": exponential.exp,
    "exp_nonpositive": exponential.exp_nonpositive,
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
    "sinh": exponential.sinh,
    "cosh": exponential.cosh,
    "tanh": exponential.tanh,
    "log": logarithm.log,
    "log2": logarithm.log2,
    "log10": logarithm.log10,
    "log1p": logarithm.log1p,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "atan": trigonometric.atan,
    "tan": trigonometric.tan,
    "asin": trigonometric.asin,
    "acos": trigonometric.acos,
    "atan2": trigonometric.atan2,
    "asinh": logarithm.asinh,
    "acosh": logarithm.acosh,
    "atanh": logarithm.atanh,
    "pow": power.power,
    "cbrt": power.cbrt,
    "hypot": power.hypot,
    "fmod": power.fmod,
    "erf": special.erf,
    "erfc": special.erfc,
    "expit": special.expit,
}

WITH_LOOKUPS: dict[tuple[str, str], Callable[..., Term]] = {
    **{(op, dtype): tabled.exp for op in ("exp", "exp_nonpositive") for dtype in ("float32", "float64")},
    **{("exp2", dtype): tabled.exp2 for dtype in ("float32", "float64")},
    ("pow", "float32"): tabled.power,
}
REPAIRS: dict[str, Callable[..., Term]] = {
    "any_power": power.any_power,
    "any_scaled_power": power.any_scaled_power,
    "any_tabled_power": tabled.any_power,
}
"""What expansions leave to a branch that is rarely taken."""


class ExpandMath(StatementPass):
    """Replace each `Let` of a function in `EXPANSIONS`."""

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target = target
        self.builder = Builder()

    def floats(self, dtype: str) -> Floats:
        return Floats(self.builder, dtype, self.target.fma, self.target.lookups)

    @ir.handles(ir.Let)
    def let(self, node: ir.Let, inplace: ir.InplaceMode) -> ir.Stmt:
        value, b = node.value, self.builder
        b.statements = []
        match value:
            case ir.Op("multiplied_power", (base, ir.Const(exponent))):
                result = power.multiplied_power(self.floats(value.ty.dtype), Term(b, base), exponent)
            case ir.Op(op, args) if op in EXPANSIONS:
                # Operands that are the same in every lane need the work only once.
                lanes = max(arg.ty.lanes for arg in args)
                operands = [Term(b, arg).broadcast(lanes) for arg in args]
                expand = (self.target.lookups and WITH_LOOKUPS.get((op, value.ty.dtype))) or EXPANSIONS[op]
                result = expand(self.floats(value.ty.dtype), *operands)
            case _:
                return node
        return ir.Seq([*b.statements, ir.Let(node.var, result.broadcast(value.ty.lanes).expr)])
