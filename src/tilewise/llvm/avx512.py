"""The operations that only a target with `lookups` has, as calls of AVX-512's intrinsics on whole registers.

| Operation | Result |
| --- | --- |
| `scalb(x, n)` | `x * 2**floor(n)`, rounded once. An infinite `n` gives infinity or zero, even if `x` is NaN. |
| `logb(x)` | `floor(log2(abs(x)))`. |
| `significand(x)` | `x` scaled to [1, 2). It is 1 for zero and infinity, and NaN for what is negative. |
| `centred_significand(x)` | `abs(x)` scaled to [3/4, 3/2), or 1. |
| `look_up(word, *table)` | The entry at the lowest bits of `word`. The table is constant, and fills two registers. |
"""

from collections.abc import Iterable

from tilewise.ir import Const, Expr, Op, PrimType

OPERATIONS = ("scalb", "logb", "significand", "centred_significand", "look_up")

_INTRINSICS = {"scalb": "scalef", "logb": "getexp", "significand": "getmant", "centred_significand": "getmant"}
_MODES = {"significand": 0b1100, "centred_significand": 0b0111}
_INT32 = PrimType("int32")
_USUAL_ROUNDING = Const(4, _INT32)


def in_registers(node: Op) -> Op:
    """Fewer lanes than a register has are repeated to fill one, and more are taken in halves."""
    op, ty, full = node.op, node.ty, PrimType(node.ty.dtype, 16 if node.ty.dtype == "float32" else 8)
    given, table = (node.args[:1], node.args[1:]) if op == "look_up" else (node.args, ())

    def on(picks: list[int]) -> Op:
        return Op(op, (*(_lanes(arg, picks) for arg in given), *table), PrimType(ty.dtype, len(picks)))

    if ty.lanes > full.lanes:
        half = ty.lanes // 2
        return _shuffle(on([*range(half)]), on([*range(half, ty.lanes)]), range(ty.lanes))
    operands = [_lanes(arg, [lane % ty.lanes for lane in range(full.lanes)]) for arg in given]
    suffix = "ps.512" if ty.dtype == "float32" else "pd.512"
    if table:
        low, high = (Op("vector", table[start : start + full.lanes], full) for start in (0, full.lanes))
        call = Op(f"llvm.x86.avx512.vpermi2var.{suffix}", (low, *operands, high), full)
    else:
        mode = [Const(_MODES[op], _INT32)] if op in _MODES else []
        rest = Const(0, full), Const(-1, PrimType(f"int{full.lanes}")), _USUAL_ROUNDING
        call = Op(f"llvm.x86.avx512.mask.{_INTRINSICS[op]}.{suffix}", (*operands, *mode, *rest), full)
    if ty.lanes == 1:
        return Op("lane", (call, Const(0, _INT32)), ty)
    return call if ty is full else _shuffle(call, Const(0, full), range(ty.lanes))


def _lanes(value: Expr, picks: list[int]) -> Expr:
    if value.ty.lanes == 1:
        return Op("broadcast", (value,), PrimType(value.ty.dtype, len(picks)))
    return value if picks == [*range(value.ty.lanes)] else _shuffle(value, value, picks)


def _shuffle(first: Expr, second: Expr, picks: Iterable[int]) -> Op:
    numbers = [Const(pick, _INT32) for pick in picks]
    return Op("shuffle", (first, second, *numbers), PrimType(first.ty.dtype, len(numbers)))
