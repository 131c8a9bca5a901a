"""Write `ir` functions as LLVM's text, which parses ten times as fast as llvmlite builds the same module.

The text is independent of the target, but for the operations of `avx512`, and holds no user's text: values are
numbered. An operation that is not a primitive listed here calls the C library's function of that name on each lane.
"""

import struct
from collections.abc import Mapping, Sequence

from tilewise import ir
from tilewise.ir import Const, Expr, PrimType, Var
from tilewise.llvm import avx512

_SCALARS = {"bool": "i1", "float32": "float", "float64": "double", "ptr": "ptr"} | {
    f"{sign}int{bits}": f"i{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}

# For floats, for signed integers, and for unsigned integers and bool.
_BINARY = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": ("frem", "srem", "urem"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
    **{op: (f"fcmp o{op}", f"icmp s{op}", f"icmp u{op}") for op in ("lt", "le", "gt", "ge")},
}
_INTRINSICS = {"abs": "fabs", "rint": "roundeven"} | {
    op: op for op in ("sqrt", "floor", "ceil", "trunc", "copysign", "bswap", "ctpop")
}
_READ_CONSTANTS = frozenset({"add", "sub", "mul", "muladd", "select", "eq", "ne", "lt", "le", "gt", "ge"})
_WHOLE_CONSTANT_BITS = 256
"""Those operations' constants are stored whole in vectors of this width, which is AVX2's."""
_EFFECTS = {
    "fetch_add": "atomicrmw add {0}, {1} acq_rel",
    "load_acquire": "load atomic i64, {0} acquire, align 8",
}
_LOCALITIES = {"prefetch": "3", "prefetch_l2": "2"}
"""L2 can wait for far more lines at once than L1 can, so it suits whatever comes from memory."""


class Module:
    """The text of some functions. `fma` says whether `muladd` may be one instruction."""

    def __init__(self, fma: bool) -> None:
        self.functions: list[ir.Function] = []
        self.characters = 0
        self._fma, self._bodies, self._declarations = fma, list[str](), dict[str, str]()

    def add(self, function: ir.Function) -> None:
        self.functions.append(function)
        self._bodies.append(_FunctionWriter(self._declarations, self._fma).write(function))
        self.characters += len(self._bodies[-1])

    def text(self, definitions: Mapping[str, str] | None = None) -> str:
        """`definitions` has the text of further symbols, by name."""
        symbols = {**self._declarations, **(definitions or {})}
        for function in self.functions:
            symbols.pop(function.name, None)
        footer = [
            # Or LLVM spills vectors unaligned, and one that straddles two pages can halve the speed of a loop.
            'attributes #0 = { nounwind alignstack=64 "min-legal-vector-width"="512" "prefer-vector-width"="512" }',
            '!0 = !{!"branch_weights", i32 1, i32 2000}',
        ]
        return "\n".join([*self._bodies, *symbols.values(), *footer, ""])


def module_text(functions: Sequence[ir.Function], fma: bool, definitions: Mapping[str, str] | None = None) -> str:
    module = Module(fma)
    for function in functions:
        module.add(function)
    return module.text(definitions)


def _type(ty: PrimType) -> str:
    return _SCALARS[ty.dtype] if ty.lanes == 1 else f"<{ty.lanes} x {_SCALARS[ty.dtype]}>"


def _suffix(ty: PrimType) -> str:
    scalar = {"float32": "f32", "float64": "f64", "ptr": "p0"}.get(ty.dtype, _SCALARS[ty.dtype])
    return scalar if ty.lanes == 1 else f"v{ty.lanes}{scalar}"


def _bits(dtype: str) -> int:
    return 1 if dtype == "bool" else int(dtype.lstrip("floatuin"))


def _in_memory(ty: PrimType) -> PrimType:
    return PrimType("uint8", ty.lanes) if ty.dtype == "bool" else ty


def _number(value: float, ty: PrimType) -> str:
    if ty.dtype[0] == "f":
        if ty.dtype == "float32":
            (value,) = struct.unpack("f", struct.pack("f", value))
        text = f"0x{struct.pack('>d', value).hex()}"
    else:
        text = str(int(value) % 2 ** _bits(ty.dtype))
    return text if ty.lanes == 1 else f"splat ({_SCALARS[ty.dtype]} {text})"


class _FunctionWriter:
    def __init__(self, declarations: dict[str, str], fma: bool) -> None:
        self.declarations = declarations
        self.fma = fma
        self.entry: list[str] = []
        self.lines: list[str] = []
        self.values: dict[Expr, str] = {}
        self.slots: dict[Expr, str] = {}
        self.count = 0

    def write(self, function: ir.Function) -> str:
        self.values = {param: f"%p{number}" for number, param in enumerate(function.params)}
        params = ", ".join(f"{_type(param.ty)} {self.values[param]}" for param in function.params)
        self.statement(function.body)
        result, end = (
            ("void", "ret void") if function.return_type is None else (_type(function.return_type), "unreachable")
        )
        header = f"define {result} @{function.name}({params}) #0 {{"
        return "\n".join([header, *self.entry, *self.lines, f"  {end}", "}"])

    def name(self, prefix: str) -> str:
        self.count += 1
        return f"{prefix}{self.count}"

    def emit(self, instruction: str) -> str:
        name = self.name("%v")
        self.lines.append(f"  {name} = {instruction}")
        return name

    def allocate(self, what: str) -> str:
        name = self.name("%s")
        self.entry.append(f"  {name} = alloca {what}")
        return name

    def call(self, result: str, name: str, args: Sequence[tuple[str, str]], attributes: str = "") -> str:
        if name not in self.declarations:
            self.declarations[name] = f"declare {result} @{name}({', '.join(ty for ty, _ in args)}){attributes}"
        instruction = f"call {result} @{name}({', '.join(map(' '.join, args))})"
        if result != "void":
            return self.emit(instruction)
        self.lines.append(f"  {instruction}")
        return ""

    def statement(self, node: ir.Stmt) -> None:
        match node:
            case ir.Let(var, value):
                self.values[var] = self.value(value, var.ty.lanes)
            case ir.Seq(body):
                for child in body:
                    self.statement(child)
            case ir.Declare(var, value):
                self.slots[var] = self.allocate(_type(var.ty))
                self.assign(var, value)
            case ir.Assign(var, value):
                self.assign(var, value)
            case ir.Store():
                self.store(node)
            case ir.For(var, start, stop, body, step):
                self.statement(ir.Declare(var, start))
                advance = ir.Assign(var, ir.Op("add", (var, _as(step, var.ty)), var.ty))
                self.statement(ir.While(ir.Op("lt", (var, stop), PrimType("bool")), ir.Seq([body, advance])))
            case ir.While(condition, body):
                test, inside, after = self.name("test"), self.name("loop"), self.name("done")
                self.lines += [f"  br label %{test}", f"{test}:"]
                self.lines += [f"  br i1 {self.value(condition)}, label %{inside}, label %{after}", f"{inside}:"]
                self.statement(body)
                self.lines += [f"  br label %{test}", f"{after}:"]
            case ir.If(condition, body, orelse, rare):
                then, otherwise, after = self.name("then"), self.name("else"), self.name("join")
                weights = ", !prof !0" if rare else ""
                self.lines += [f"  br i1 {self.value(condition)}, label %{then}, label %{otherwise}{weights}"]
                for label, branch in ((then, body), (otherwise, orelse)):
                    self.lines.append(f"{label}:")
                    if branch is not None:
                        self.statement(branch)
                    self.lines.append(f"  br label %{after}")
                self.lines.append(f"{after}:")
            case ir.Return(returned):
                operand = "void" if returned is None else self.typed(returned)
                self.lines += [f"  ret {operand}", f"{self.name('dead')}:"]
            case ir.Call(Expr() as address, args, Var() as var):
                operands = ", ".join(map(self.typed, args))
                self.values[var] = self.emit(f"call {_type(var.ty)} {self.value(address)}({operands})")
            case ir.Call(callee, args, var):
                result = self.effect(callee, args)
                if var is not None:
                    self.values[var] = result
            case _:
                raise TypeError(f"no code for a {type(node).__name__}")

    def assign(self, var: Var, value: Expr) -> None:
        self.lines.append(f"  store {_type(var.ty)} {self.value(value, var.ty.lanes)}, ptr {self.slots[var]}")

    def effect(self, callee: Expr | str, args: Sequence[Expr]) -> str:
        operands = [self.typed(arg) for arg in args]
        if isinstance(callee, Expr):
            self.lines.append(f"  call void {self.value(callee)}({', '.join(operands)})")
            return ""
        if callee == "stack":
            return self.allocate(f"[{self.value(args[0])} x i8], align 64")
        if callee in _LOCALITIES:
            hints = [("i32", "0"), ("i32", _LOCALITIES[callee]), ("i32", "1")]
            return self.call("void", "llvm.prefetch.p0", [("ptr", self.value(args[0])), *hints])
        return self.emit(_EFFECTS[callee].format(*operands))

    def typed(self, node: Expr, lanes: int | None = None) -> str:
        return f"{_type(PrimType(node.ty.dtype, lanes) if lanes else node.ty)} {self.value(node, lanes)}"

    def value(self, node: Expr, lanes: int | None = None) -> str:
        """The name or literal of an expression, repeated in `lanes` lanes if it is a scalar."""
        ty = node.ty if lanes in (None, node.ty.lanes) else PrimType(node.ty.dtype, lanes or 1)
        if isinstance(node, Const):
            return _number(node.value, ty)
        if isinstance(node, ir.Op):
            name = self.operation(node)
        elif isinstance(node, ir.Load):
            name = self.load(node)
        elif isinstance(node, ir.Address):
            name = f"@{node.symbol}"
            self.declarations.setdefault(node.symbol, f"{name} = external global i8")
        elif node in self.slots:
            name = self.emit(f"load {_type(node.ty)}, ptr {self.slots[node]}")
        else:
            name = self.values[node]
        if ty is node.ty:
            return name
        first = self.emit(f"insertelement {_type(ty)} poison, {_type(node.ty)} {name}, i32 0")
        return self.emit(f"shufflevector {_type(ty)} {first}, {_type(ty)} poison, <{ty.lanes} x i32> zeroinitializer")

    def address(self, base: Expr, index: Expr) -> str:
        return self.emit(f"getelementptr i8, ptr {self.value(base)}, {self.typed(index)}")

    def mask(self, mask: Expr | None, lanes: int) -> tuple[str, str]:
        return f"<{lanes} x i1>", self.value(mask or Const(True, PrimType("bool")), lanes)

    def load(self, node: ir.Load) -> str:
        ty, address = _in_memory(node.ty), self.address(node.source, node.index)
        pointer = PrimType("ptr", node.index.ty.lanes)
        if node.mask is None and pointer.lanes == 1:
            name = self.emit(f"load {_type(ty)}, ptr {address}, align 1")
        else:
            intrinsic = f"llvm.masked.{'load' if pointer.lanes == 1 else 'gather'}.{_suffix(ty)}.{_suffix(pointer)}"
            args = [(_type(pointer), address), ("i32", "1"), self.mask(node.mask, ty.lanes)]
            name = self.call(_type(ty), intrinsic, [*args, (_type(ty), "zeroinitializer")])
        return name if ty is node.ty else self.emit(f"icmp ne {_type(ty)} {name}, zeroinitializer")

    def store(self, node: ir.Store) -> None:
        ty, address = _in_memory(node.value.ty), self.address(node.destination, node.index)
        value = self.cast(node.value, ty)
        if node.mask is None:
            self.lines.append(f"  store {_type(ty)} {value}, ptr {address}, align 1")
        else:
            args = [(_type(ty), value), ("ptr", address), ("i32", "1"), self.mask(node.mask, ty.lanes)]
            self.call("void", f"llvm.masked.store.{_suffix(ty)}.p0", args)

    def operands(self, node: ir.Op) -> list[str]:
        """Of an operation that works lane by lane."""
        names = [self.value(arg, node.ty.lanes) for arg in node.args]
        ty = PrimType(node.args[-1].ty.dtype, node.ty.lanes)
        if node.op not in _READ_CONSTANTS or ty.dtype[0] != "f" or _bits(ty.dtype) * ty.lanes != _WHOLE_CONSTANT_BITS:
            return names
        # LLVM has shorter code for these.
        left = {_number(number, ty) for number in ((0, 1, -1, 2) if node.op == "mul" else (0,))}
        return [
            self.whole(name, ty) if name.startswith(f"splat ({_SCALARS[ty.dtype]}") and name not in left else name
            for name in names
        ]

    def whole(self, literal: str, ty: PrimType) -> str:
        """A constant that is stored in all its lanes, and hidden from LLVM, which would store just one.

        AVX2 needs an instruction and a register to broadcast that one, wherever a long formula has no room to keep it.
        A whole vector can be an operand where it lies.
        """
        symbol = f"{_suffix(ty)}.{literal.split()[-1].removesuffix(')')}"
        if (load := f"  %{symbol} = load {_type(ty)}, ptr @{symbol}") not in self.entry:
            self.entry.append(load)
            self.declarations[symbol] = f"@{symbol} = private externally_initialized constant {_type(ty)} {literal}"
        return f"%{symbol}"

    def operation(self, node: ir.Op) -> str:
        op, args, ty = node.op, node.args, node.ty
        if op in _BINARY:
            instruction = _BINARY[op][{"f": 0, "i": 1}.get(args[0].ty.dtype[0], 2)]
            x, y = self.operands(node)
            return self.emit(f"{instruction} {_type(PrimType(args[0].ty.dtype, ty.lanes))} {x}, {y}")
        if op in _INTRINSICS or (op == "muladd" and self.fma and ty.dtype[0] == "f"):
            operands = [(_type(ty), operand) for operand in self.operands(node)]
            return self.call(_type(ty), f"llvm.{_INTRINSICS.get(op, 'fma')}.{_suffix(ty)}", operands)
        match op:
            case _ if op in avx512.OPERATIONS:
                return self.operation(avx512.in_registers(node))
            case _ if op.startswith("llvm."):
                return self.call(_type(ty), op, [(_type(arg.ty), self.value(arg)) for arg in args])
            case "muladd":
                return self.operation(ir.Op("add", (ir.Op("mul", args[:2], ty), args[2]), ty))
            case "neg" if ty.dtype[0] == "f":
                return self.emit(f"fneg {self.typed(args[0])}")
            case "neg":
                return self.operation(ir.Op("sub", (Const(0, ty), args[0]), ty))
            case "not":
                return self.operation(ir.Op("xor", (args[0], Const(-1, ty)), ty))
            case "select":
                test, x, y = self.operands(node)
                return self.emit(f"select {_type(PrimType('bool', ty.lanes))} {test}, {_type(ty)} {x}, {_type(ty)} {y}")
            case "cast":
                return self.cast(args[0], ty)
            case "bitcast":
                return self.emit(f"bitcast {self.typed(args[0])} to {_type(ty)}")
            case "offset":
                return self.address(*args)
        return self.across_lanes(node)

    def across_lanes(self, node: ir.Op) -> str:
        args, ty = node.args, node.ty
        match node.op:
            case "broadcast":
                return self.value(args[0], ty.lanes)
            case "ramp":
                scalar = PrimType(ty.dtype)
                return f"<{', '.join(self.typed(Const(lane, scalar)) for lane in range(ty.lanes))}>"
            case "vector" if ty.lanes > 1 and all(isinstance(arg, Const) for arg in args):
                return f"<{', '.join(map(self.typed, args))}>"
            case "vector":
                return self.vector([self.value(arg) for arg in args], ty)
            case "lane":
                return self.emit(f"extractelement {self.typed(args[0])}, {self.typed(args[1])}")
            case "shuffle":
                picks = ", ".join(f"i32 {self.value(pick)}" for pick in args[2:])
                return self.emit(
                    f"shufflevector {self.typed(args[0])}, {self.typed(args[1])}, <{ty.lanes} x i32> <{picks}>"
                )
            case "any":
                mask = args[0].ty
                return self.call("i1", f"llvm.vector.reduce.or.{_suffix(mask)}", [(_type(mask), self.value(args[0]))])
        return self.library_call(node)

    def vector(self, lanes: Sequence[str], ty: PrimType) -> str:
        if ty.lanes == 1:
            return lanes[0]
        name = "poison"
        for number, lane in enumerate(lanes):
            name = self.emit(f"insertelement {_type(ty)} {name}, {_SCALARS[ty.dtype]} {lane}, i32 {number}")
        return name

    def library_call(self, node: ir.Op) -> str:
        ty, scalar = node.ty, _SCALARS[node.ty.dtype]
        name = node.op + ("f" if ty.dtype == "float32" else "")
        operands = [self.value(arg, ty.lanes) for arg in node.args]
        results = []
        for lane in range(ty.lanes):
            args = [x if ty.lanes == 1 else self.emit(f"extractelement {_type(ty)} {x}, i32 {lane}") for x in operands]
            # Without `nobuiltin`, LLVM would turn some calls into others that round differently.
            attributes = " nobuiltin nounwind willreturn memory(none)"
            results.append(self.call(scalar, name, [(scalar, arg) for arg in args], attributes))
        return self.vector(results, ty)

    def cast(self, node: Expr, ty: PrimType) -> str:
        old, new = node.ty.dtype, ty.dtype
        if new == "bool" and old != "bool":
            return self.operation(ir.Op("ne", (node, Const(0, node.ty)), ty))
        if _SCALARS[old] == _SCALARS[new]:
            return self.value(node)
        if "ptr" in (old, new):
            return self.emit(f"{'inttoptr' if new == 'ptr' else 'ptrtoint'} {self.typed(node)} to {_type(ty)}")
        wider = _bits(new) > _bits(old)
        if old[0] == "f" and new[0] != "f":
            return self.float_to_integer(node, ty)
        if old[0] == "f":
            instruction = "fpext" if wider else "fptrunc"
        elif new[0] == "f":
            instruction = "sitofp" if old[0] == "i" else "uitofp"
        else:
            instruction = ("sext" if old[0] == "i" else "zext") if wider else "trunc"
        return self.emit(f"{instruction} {self.typed(node)} to {_type(ty)}")

    def float_to_integer(self, node: Expr, ty: PrimType) -> str:
        """Convert through a signed type that is wide enough, so that negative numbers wrap as they do in NumPy."""
        wide = PrimType("int32" if _bits(ty.dtype) < 32 or ty.dtype == "int32" else "int64", ty.lanes)
        operand = self.typed(node)
        name = self.emit(f"fptosi {operand} to {_type(wide)}")
        if ty.dtype == "uint64":
            large = self.emit(f"fcmp oge {operand}, {_number(2.0**63, node.ty)}")
            unsigned = self.emit(f"fptoui {operand} to {_type(wide)}")
            name = self.emit(
                f"select {_type(PrimType('bool', ty.lanes))} {large}, {_type(ty)} {unsigned}, {_type(ty)} {name}"
            )
        # Out of range the result is unspecified, as in NumPy, but it must be some number.
        name = self.emit(f"freeze {_type(wide)} {name}")
        return name if _type(wide) == _type(ty) else self.emit(f"trunc {_type(wide)} {name} to {_type(ty)}")


def _as(node: Expr, ty: PrimType) -> Expr:
    return node if node.ty is ty else ir.Op("cast", (node,), ty)
