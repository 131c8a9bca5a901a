"""Seeded random NumPy programs, as source text, and arguments for them.

A program is a few statements over the extents `n`, `m` and `k`, so that it can be run at several sizes. Each statement
has a guard, which says whether NumPy's answer for the values at hand is the only right one: a sum may be reordered, so
its terms have to be small whole numbers. So results are compared exactly, but for a last step that rounds.
"""

import math
import random
import warnings
from typing import NamedTuple

import numpy as np

DTYPES = (
    ("f8",) * 6 + ("f4",) * 4 + ("i8", "i8", "i4", "i4", "i2", "i1", "u1", "u4", "u8", "?", "f2", "c8", "c16", ">f8")
)
EXTENTS = (3, 4, 5, 6, 7, 8, 9, 12, 13, 16, 17, 19, 24, 31, 33, 37, 48, 67, 130)
SHAPES = ("n", "m", "nm", "nm", "nm", "nn", "nn", "mk", "mn", "nmk", "nnk", "")
LARGEST = 40_000


class Statement(NamedTuple):
    source: str
    guard: str = "True"


class Argument(NamedTuple):
    """`axes` are letters for its extents. With `shares`, it is a view of the first argument's memory."""

    axes: str
    dtype: str
    layout: int
    shares: bool = False


class Program(NamedTuple):
    arguments: tuple[Argument, ...]
    statements: tuple[Statement, ...]
    results: tuple[str, ...]
    """One that is named `rounded` may differ in its last bits."""
    breaks: bool
    extents: tuple[int, ...]

    @property
    def source(self):
        names = ", ".join(f"v{number}" for number in range(len(self.arguments)))
        lines = [statement.source for statement in self.statements] + [f"return [{', '.join(self.results)}]"]
        return f"def program({names}):\n" + "".join(f"    {line}\n" for line in lines)


# Guards.


def whole(*arrays, limit=100):
    """Small whole numbers, whose sums and products are exact in any order."""
    for x in map(np.asarray, arrays):
        if x.dtype.kind in "fc" and x.size:
            most = np.abs(x).max()
            if not most <= limit or (x != np.round(x)).any() or (x.dtype.char == "e" and x.size * most**2 > 2000):
                return False
        elif x.size and not -limit <= x.min() <= x.max() <= limit:
            return False
    return True


def fits(x, dtype):
    """The conversion is defined: C leaves that of a float to an integer open if it is out of range."""
    x, dtype = np.asarray(x), np.dtype(dtype)
    if x.dtype.kind == "c":
        return dtype.kind == "c"
    least = 0 if dtype.kind == "u" else -100
    return x.dtype.kind != "f" or dtype.kind not in "iu" or bool(((x >= least) & (x <= 100)).all())


def plain(*arrays):
    """Complex products may be fused, and NumPy may or may not order complex numbers with NaNs."""
    return all(np.asarray(x).dtype.kind != "c" for x in arrays) or whole(*arrays)


def apart(target, source):
    """In one dimension, NumPy's assignment may read what it has just written."""
    return (
        np.ndim(target) > 1 or not np.shares_memory(target, source) or target.strides == np.asarray(source).strides[-1:]
    )


def positions(x, extent, count=None):
    """Indices that depend on an array's values, and that repeat."""
    return (np.ravel(np.real(x))[:count].astype(np.int64) * 7 + 3) % extent


def square(x):
    """If only the first axis is empty, NumPy's einsum gives a diagonal that lies outside the array."""
    if np.shape(x)[0] != np.shape(x)[1]:
        raise ValueError("not square")
    return x


SCOPE = {"np": np} | {function.__name__: function for function in (whole, fits, plain, apart, positions, square)}


# Arguments.


def make_arguments(program, seed):
    """Fresh arrays, and the buffers that hold them with their gaps."""
    rng = np.random.default_rng(seed)
    # Extents near the program's own mostly need the same kernels, whose compilation is most of the cost.
    extents = [n if n < 6 else int(rng.integers(n, 1.4 * n)) for n in program.extents]
    if rng.random() < 0.02:
        extents[rng.integers(3)] = int(rng.integers(3))
    arrays, buffers = [], []
    for axes, dtype, layout, shares in program.arguments:
        if shares:
            first = arrays[0]
            arrays.append(first[::-1] if layout % 2 or first.shape != first.shape[::-1] else first.T)
        else:
            array, buffer = _laid_out(rng, [extents["nmk".index(axis)] for axis in axes], np.dtype(dtype), layout)
            arrays.append(array)
            buffers.append(buffer)
    return arrays, buffers


def _laid_out(rng, shape, dtype, layout):
    """Small whole numbers: permuted, stepped, reversed, unaligned, or a field of records."""
    choose = random.Random(layout)
    steps = [choose.choice([1] * 6 + [2, -1]) for _ in shape]
    order = choose.sample(range(len(shape)), len(shape)) if choose.random() < 0.3 else range(len(shape))
    outer = [shape[axis] * abs(steps[axis]) for axis in order]
    element = np.dtype([("tag", "u1"), ("value", dtype)]) if choose.random() < 0.04 else dtype
    buffer = np.zeros(math.prod(outer) * element.itemsize + 1, np.uint8)
    base = np.ndarray(outer, element, buffer, offset=int(choose.random() < 0.05))
    base = base["value"] if element.names else base
    parts = rng.integers(0 if dtype.kind in "ub" else -4, 2 if dtype.kind == "b" else 5, (2, *outer))
    base[...] = parts[0] + 1j * parts[1] if dtype.kind == "c" else parts[0]
    return base.transpose(np.argsort(order))[(*(slice(None, None, step) for step in steps), ...)], buffer


def run_in_numpy(statements, arrays):
    """The variables after the statements, or None if NumPy refuses one or a guard fails."""
    scope = SCOPE | {f"v{number}": array for number, array in enumerate(arrays)}
    return scope if all(_execute(statement, scope) for statement in statements) else None


def _execute(statement, scope):
    with np.errstate(all="ignore"), warnings.catch_warnings(action="error"):
        try:
            if not eval(statement.guard, scope):
                return False
            exec(statement.source, scope)
        except (TypeError, ValueError, IndexError, OverflowError, ZeroDivisionError, NameError, Warning):
            return False
    return True


# Statements.


def generate(seed):
    writer = _Writer(seed)
    while not writer.write():
        pass
    return writer.program


class _Writer:
    """Each kind of statement is a method. It may well make one that NumPy refuses, which is dropped."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.pick = self.rng.choice

    def write(self):
        rng, main = self.rng, self.pick(DTYPES)
        arguments = [
            Argument(self.pick(SHAPES), main if rng.random() < 0.7 else self.pick(DTYPES), rng.getrandbits(30))
            for _ in range(self.pick([1, 2, 2, 3]))
        ]
        if arguments[0].axes and rng.random() < 0.06:
            arguments.append(arguments[0]._replace(layout=rng.getrandbits(30), shares=True))
        while math.prod(extents := rng.sample(EXTENTS, 3)) > LARGEST // 8:
            pass
        self.program = Program(tuple(arguments), (), (), rng.random() < 0.1, tuple(extents))
        self.scope = run_in_numpy([], make_arguments(self.program, rng.getrandbits(30))[0])
        self.names, self.statements = [f"v{number}" for number in range(len(arguments))], []
        values = [self.unary, self.cast, self.view, self.view, self.gather, self.scan, self.join, self.pattern]
        values += (
            [self.binary, self.reduction] * 3 + [self.contraction] * 2 + [self.interruption] * 4 * self.program.breaks
        )
        writes = [self.assignment, self.update] * 2 + [self.masked, self.scatter, self.special_write, self.loop]
        length = self.pick([2, 3, 3, 4, 4, 5, 7])
        for _ in range(60):
            if len(self.statements) < length:
                self.attempt(self.pick(writes if rng.random() < 0.35 else values))
        if len(self.statements) < length or len(self.names) == len(arguments):
            return False
        results = dict.fromkeys([self.names[-1], self.operand(), self.operand()][: self.pick([1, 1, 2, 3])])
        if rng.random() < 0.1 and self.attempt(self.rounding, "rounded"):
            results["rounded"] = None
        self.program = self.program._replace(statements=tuple(self.statements), results=tuple(results))
        return True

    def attempt(self, kind, name=None):
        """A kind gives source and a guard. If the source starts with `=`, it is assigned to a new variable."""
        try:
            source, guard = kind()
        except (IndexError, ValueError, TypeError):  # An operand has too few axes for it.
            return False
        name = name or f"v{len(self.names)}"
        statement = Statement(f"{name} {source}" if source[0] == "=" else source, guard)
        if not _execute(statement, self.scope) or (source[0] == "=" and np.size(self.scope[name]) > LARGEST):
            return False
        self.statements.append(statement)
        self.names += [name] * (source[0] == "=")
        return True

    def value(self, source):
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            return eval(source, self.scope)

    def operand(self):
        """Recent arrays more often, which makes chains."""
        return self.names[max(self.rng.randrange(len(self.names)) for _ in range(self.pick([1, 2, 4])))]

    def axis(self, source):
        return self.rng.randrange(np.ndim(self.value(source)))

    def key(self, source):
        items = [":"] * 5 + ["1:", ":-1", "1:-1", "::-1", "::2", "1::3", "-2:0:-2", "1", "-1", "2:3"]
        return ", ".join([*(self.pick(items) for _ in np.shape(self.value(source))), "..."])

    def viewed(self, x):
        """Source for a view of `x`, or for a copy where NumPy makes one."""
        for _ in range(self.pick([1, 1, 2])):
            rank = np.ndim(self.value(x))
            x = self.pick(
                [f"{x}[{self.key(x)}]"] * 6
                + [f"{x}.T", f"{x}.transpose({self.rng.sample(range(rank), rank)})", f"{x}[..., None]"]
                + [f"{x}.reshape(-1)", f"{x}.reshape({x}.shape[::-1])", f"np.einsum('ii...->i...', square({x}))"]
                + [f"{x}.real", f"{x}.imag"] * (2 * np.iscomplexobj(self.value(x)))
            )
        return x

    def fitting(self, target):
        """Source for something that broadcasts to the shape of `target`."""
        shape = np.shape(self.value(target))
        for _ in range(12 if self.rng.random() < 0.85 else 0):
            x = self.operand()
            try:
                x = self.pick([x, x, f"{x}.T", f"{x}[..., None]", self.viewed(x), self.viewed(x)])
                other = np.shape(self.value(x))
                if np.broadcast_shapes(other, shape) == shape and (other or self.rng.random() < 0.2):
                    return x
            except (ValueError, IndexError):
                continue
        return self.pick(["2", "-1", "3", "0.5", "True", f"{target}[::-1]" if shape else "1", f"({target} * 2)"])

    def unary(self):
        x = self.operand()
        forms = ["-{}", "abs({})", "~{}", "np.sign({})", "{} ** 2", "{} + 1", "{} / 3", "np.floor({} / 2)", "{} > 1"]
        forms += [
            "np.sqrt(abs({}))",
            "np.conj({})",
            "np.clip({}, 1, 3)",
            "{} * 1j",
            "np.isnan({})",
            "{} << 3",
            "1 / {}",
        ]
        form = self.pick(forms)
        complex_ = np.iscomplexobj(self.value(x))
        if complex_ and any(part in form for part in ("abs", "/", "sign", "clip")):
            raise TypeError
        # The sign of a zero that a sum or a maximum gives is open.
        return f"= {form.format(x)}", f"np.all({x} != 0)" if form == "1 / {}" else f"plain({x})"

    def cast(self):
        x, dtype = self.operand(), self.pick(DTYPES)
        return f"= {x}.astype({dtype!r}, order={self.pick('KKCF')!r})", f"fits({x}, {dtype!r})"

    def view(self):
        return f"= {self.viewed(self.operand())}", "True"

    def binary(self):
        x = self.pick([self.operand()] * 3 + [f"{self.operand()}[..., None]", self.viewed(self.operand())])
        y = self.operand() if x.endswith("None]") else self.fitting(x)
        forms = ["{} + {}", "{} - {}", "{} * {}"] * 3 + [
            "np.maximum({}, {})",
            "np.minimum({}, {})",
            "{} < {}",
            "{} == {}",
        ]
        forms += ["{} & {}", "{} ^ {}", "np.where({0} != 0, {1}, {0})", "{} // (abs({}) + 1)", "{} % (abs({}) + 2)"]
        return f"= {self.pick(forms).format(x, y)}", f"plain({x}, {y}) and np.size({x}) * np.size({y}) < 4e7"

    def reduction(self):
        x = self.pick([self.operand(), self.operand(), self.viewed(self.operand())])
        name = self.pick(["sum"] * 4 + ["max", "min", "argmax", "argmin", "any", "all", "count_nonzero", "nansum"])
        axis = self.pick([None, self.axis(x), self.axis(x), -1] + [(0, -1)] * ("arg" not in name))
        call = f"np.{name}({x}, axis={axis}, keepdims={self.rng.random() < 0.3})"
        if self.rng.random() < 0.2 and name in ("sum", "max"):
            call = f"{x} - np.{name}({x}, axis={axis}, keepdims=True)"
        return f"= {call}", f"whole({x})" if "sum" in name else f"plain({x})"

    def contraction(self):
        """A product's memory order is free, so it is copied into one that is not."""
        x, y = self.operand(), self.operand()
        shapes, letters = [np.shape(self.value(each)) for each in (x, y)], iter("abcdefghijklmnop")
        left, right = [next(letters) for _ in shapes[0]], []
        for extent in shapes[1]:
            same = [letter for letter, n in zip(left, shapes[0], strict=True) if n == extent and letter not in right]
            right.append(self.pick(same) if same and self.rng.random() < 0.7 else next(letters))
        kept = [
            c for c in dict.fromkeys(left + right) if self.rng.random() < (0.2 if c in left and c in right else 0.9)
        ]
        self.rng.shuffle(kept)
        einsum = f"np.einsum('{''.join(left)},{''.join(right)}->{''.join(kept)}', {x}, {y})"
        form = self.pick([einsum, einsum, f"({x} @ {y})", f"({x} @ {y}.T)", f"({x}.T @ {y})"])
        return f"= {form}.copy()", f"whole({x}, {y}, limit=20) and np.size({x}) * np.size({y}) < 2e6"

    def index(self, x):
        """Source for an advanced key of `x`, and its guard."""
        rank, axis, y = np.ndim(self.value(x)), self.axis(x), self.operand()
        count = self.pick([None, None, 3, 11])
        lazy = f"positions({y}, {x}.shape[{axis}], {count})"
        index = self.pick(
            [lazy] * 4 + [f"{lazy} - {x}.shape[{axis}]", "[2, 0, 2, -1]", f"np.arange({x}.shape[{axis}])[::-1]"]
        )
        items = [":"] * axis + [index]
        if axis + 1 < rank and self.rng.random() < 0.3:
            other = self.pick([axis + 1, rank - 1])
            items += [":"] * (other - axis - 1) + [self.pick([f"positions({y} * 3, {x}.shape[{other}], {count})", "1"])]
        return ", ".join(items), f"whole({y}) and np.size({y}) * np.size({x}) < 2e6"

    def gather(self):
        x = self.operand()
        key, guard = self.index(x)
        others = [f"np.take_along_axis({x}, np.argmax({x}, -1, keepdims=True), -1)", f"np.take({x}, [1, 1, 0], -1)"]
        others += [f"np.bincount(positions({x}, 5), minlength=5)", f"np.sort({x}, -1)[..., :2]", f"np.sort({x}, 0)"]
        return f"= {self.pick([f'{x}[{key}]'] * 8 + others)}.copy()", f"{guard} and whole({x})"

    def scan(self):
        x = self.operand()
        form = self.pick(["np.cumsum({}, {})"] * 3 + ["np.maximum.accumulate({}, {})", "np.diff({}, axis={})"])
        return f"= {form.format(x, self.axis(x))}", f"whole({x})"

    def join(self):
        x = self.operand()
        y, axis = self.pick([self.fitting(x), self.viewed(x), f"{x} * 2"]), self.axis(x)
        parts = self.pick([f"{x}, {y}", f"{y}, {x}", f"{x}, {y}, {x}"])
        return f"= np.{self.pick(['concatenate', 'concatenate', 'stack'])}([{parts}], {axis})", "True"

    def pattern(self):
        x = self.operand()
        mode = self.pick(["constant", "constant", "edge", "wrap", "reflect", "symmetric"])
        forms = [
            f"np.pad({x}, {self.pick([1, (2, 0), (1, 3)])}, {mode!r})",
            f"np.roll({x}, {self.pick([1, -2])}, -1)",
        ] * 2
        forms += [f"np.tile({x}, 2)", f"np.repeat({x}, 2, {self.axis(x)})", f"np.triu({x}, 1)", f"np.diag({x})"]
        forms += [f"np.lib.stride_tricks.sliding_window_view({x}, 3, -1)", f"np.zeros({x}.shape, {x}.dtype)"]
        return f"= {self.pick(forms)}", "True"

    def interruption(self):
        x = self.operand()
        forms = [f"{x} + int({x}.real.max() > 2)", f"{x}[{x}.real > 0]", f"np.unique({x})", f"{x}.view({x}.dtype)"]
        return f"= {self.pick([*forms, f'np.array({x}.tolist(), {x}.dtype)'])}", f"whole({x})"

    def rounding(self):
        x = self.operand()
        forms = ["np.exp({} / 9)", "np.tanh({})", "np.log(abs({}) + 2)", "np.mean(np.cos({}) + 2, -1)", "np.var({}, 0)"]
        forms += ["np.exp({0} - {0}.max(-1, keepdims=True)).sum(-1)", "np.linalg.norm({})"]
        return f"= {self.pick(forms).format(f'({x} * np.float32(1))')}", f"whole({x}, limit=20)"

    def target(self):
        x = self.pick([self.operand(), self.pick(self.names)])
        if not isinstance(self.value(x), np.ndarray):
            raise TypeError
        return self.viewed(x) if self.rng.random() < 0.7 else x

    def assignment(self):
        target = self.target()
        y = self.fitting(target)
        return f"{target}[...] = {y}", f"fits({y}, {target}.dtype) and apart({target}, {y})"

    def update(self):
        target = self.target()
        y, op = self.fitting(target), self.pick(["+", "+", "-", "*"])
        forms = [f"{target}[...] {op}= {y}"] * 3 + [f"np.maximum({y}, {target}, out={target})"]
        forms += [f"np.add({target}, {y}, out={target}, where={target} != 1)"]
        return self.pick(forms), f"plain({target}, {y})"

    def masked(self):
        target = self.target()
        y = self.fitting(target)
        mask = f"{self.pick([target, f'({target} - {y})'])}.real > {self.pick([0, 1])}"
        forms = [f"{target}[{mask}] = 3", f"{target}[{mask}] += 2", f"{target}[{mask}] = -{target}[{mask}] * 2"]
        forms += [f"{target}[({mask})[:, 0]] *= 2", f"np.putmask({target}, {mask}, 1)"]
        forms += [f"np.copyto({target}, {y} + 0, 'unsafe', {mask})"]
        return self.pick(forms), f"plain({target}, {y}) and fits({y}, {target}.dtype)"

    def scatter(self):
        target = self.target()
        key, guard = self.index(target)
        y = self.pick([self.fitting(f"{target}[{key}]"), "2"])
        forms = [f"{target}[{key}] = {y} + 0", f"{target}[{key}] += {y}", f"np.add.at({target}, np.s_[{key}], {y} + 0)"]
        form = self.pick([*forms, *forms, f"np.maximum.at({target}, np.s_[{key}], {y} + 0)"])
        guard += f" and {target}.flags.writeable"  # NumPy's `at` ignores the flag, and ours raises.
        return form, f"{guard} and whole({target}, {y}) and fits({y}, {target}.dtype)"

    def special_write(self):
        target, x = self.target(), self.operand()
        forms = [f"np.fill_diagonal({target}, 5)", f"{target}.fill(1)", f"np.sum({x}, 0, out={target})"]
        forms += [f"{target}[1:] += {target}[:-1]", f"{target}[...] -= {target}[0]", f"{target}[...] += {target}.T"]
        forms += [f"np.cumsum({target}, -1, out={target})", f"{target}[...] = {target} @ {x}"]
        guard = f"whole({target}, {x}, limit=20) and {x}.dtype == {target}.dtype"
        form = self.pick(forms)
        return form, guard + f" and not np.shares_memory({x}, {target})" * ("np.sum" in form)

    def loop(self):
        """Of enough small writes that they go straight to memory, or of enough rounds to be cut."""
        x = self.pick(self.names)
        if self.rng.random() < 0.1:
            return f"for i in range(230): {x}[1:] = {x}[:-1] - {x}[0]; {x}[0] = i % 3", f"whole({x})"
        body = self.pick([f"{x}[i] = {x}[i - 1] + 1", f"{x}[i] += {self.fitting(f'{x}[0]')}", f"{x}[i] *= -1"])
        return f"for i in range({self.pick([2, 3, f'len({x})'])}): {body}", f"whole({x}) and {x}.dtype.kind != 'c'"
