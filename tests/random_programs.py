"""Seeded random NumPy programs, with awkward extents, strides and budgets.

Values are small integers in every dtype, so that reordered sums can be compared exactly. Only the last operation of
a result may round.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np

import tilewise as tw
from tilewise import ir
from tilewise.schedule.plan import Loop

EXTENTS = (1, 2, 3, 4, 5, 7, 8, 12, 13, 17, 24, 31, 37, 48, 61, 64, 97, 131, 211, 307)
DTYPES = ("float32", "float64") * 4 + ("int8", "int16", "int32", "int64", "uint8", "uint32", "uint64", "bool")
LARGEST = 300_000
CPUS = ("x86-64", "haswell", "skylake-avx512")


@dataclass
class Program:
    """Each step takes the list of all arrays so far, and returns the next one."""

    inputs: list
    steps: list
    results: list
    rounded: set
    memory: int
    threads: int

    def __call__(self, *arrays):
        arrays = list(arrays)
        for step in self.steps:
            arrays.append(step(arrays))
        return [arrays[number] for number in self.results]


def strided(rng, shape, dtype):
    """Small integers in a random layout: permuted, stepped, reversed, broadcast or unaligned."""
    steps = [int(rng.choice([1, 1, 1, 1, 2, -1])) for _ in shape]
    order = rng.permutation(len(shape)) if rng.random() < 0.4 else np.arange(len(shape))
    outer = [shape[axis] * abs(steps[axis]) for axis in order]
    memory = np.empty(math.prod(outer) * np.dtype(dtype).itemsize + 1, np.uint8)
    base = np.ndarray(outer, dtype, memory, offset=int(rng.random() < 0.1))
    base[...] = rng.integers(0 if np.dtype(dtype).kind in "ub" else -4, 2 if dtype == "bool" else 5, outer)
    array = base.transpose(np.argsort(order))[(*(slice(None, None, step) for step in steps), ...)]
    return np.broadcast_to(array[:1], shape) if shape and shape[0] and rng.random() < 0.05 else array


def small(x):
    """Wrap to a few values, so that later sums stay exact."""
    if x.dtype.kind == "f":
        return x - 16 * np.floor(x / 16) - 8
    return x if x.dtype.kind == "b" else x & 7


class Generator:
    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.extents = [int(n) for n in (*rng.choice(EXTENTS, 2), *rng.choice(EXTENTS[9:], 2))]
        if rng.random() < 0.25:
            self.extents[0] = 0
        main = self.pick(DTYPES[:8])
        self.arrays = [
            strided(rng, self.shape(), main if rng.random() < 0.7 else self.pick(DTYPES))
            for _ in range(rng.integers(2, 5))
        ]
        self.inputs, self.steps = list(self.arrays), []

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def shape(self):
        while True:
            shape = tuple(self.pick(self.extents) for _ in range(self.pick([1, 2, 2, 2, 3, 3, 4])))
            if math.prod(shape) <= LARGEST:
                return shape

    def operand(self):
        """Recent arrays more often, which makes chains."""
        return max(int(n) for n in self.rng.integers(len(self.arrays), size=self.pick([1, 3, 6])))

    def add(self, step):
        """Keep the step if NumPy accepts it and its result is of a dtype that compiles."""
        try:
            with np.errstate(all="ignore"):
                result = step(self.arrays)
        except (TypeError, ValueError):
            return False
        if result.size > LARGEST or result.dtype == np.float16:
            return False
        self.arrays.append(result)
        self.steps.append(step)
        return True

    def pairing(self, a, b, joining):
        """Labels for two shapes, in which axes of equal extent are often the same axis."""
        left, right = list(range(len(a))), []
        for axis, extent in enumerate(b):
            same = [label for label in left if a[label] == extent and label not in right]
            right.append(self.pick(same) if same and self.rng.random() < joining else len(a) + axis)
        return left, right, dict(zip(left + right, a + b, strict=True))

    def binary(self):
        i, j = self.operand(), self.operand()
        left, right, extents = self.pairing(self.arrays[i].shape, self.arrays[j].shape, 0.8)
        if math.prod(extents.values()) > LARGEST:
            return None
        labels = list(extents)

        def spread(x, own):
            order = sorted(range(len(own)), key=lambda axis: labels.index(own[axis]))
            return x.transpose(order)[(*(slice(None) if label in own else None for label in labels), ...)]

        op = self.pick(
            [np.add, np.subtract, np.add, np.maximum, np.minimum, np.less, np.not_equal, np.logical_xor]
            + [lambda x, y: small(x * y), lambda x, y: small(x * y), lambda x, y: np.where(x > y, x, y * 2)]
        )
        return lambda v: op(spread(v[i], left), spread(v[j], right))

    def contraction(self):
        i, j = self.operand(), self.operand()
        left, right, extents = self.pairing(self.arrays[i].shape, self.arrays[j].shape, 0.6)
        shared = set(left) & set(right)
        kept = [label for label in extents if self.rng.random() < (0.15 if label in shared else 0.95)]
        kept = [int(label) for label in self.rng.permutation(kept)]
        if (
            math.prod(extents.values()) > 100 * LARGEST
            or math.prod(extents[k] for k in set(extents) - set(kept)) > 9999
        ):
            return None
        if math.prod(extents[label] or 1 for label in kept) > LARGEST:
            return None
        return lambda v: small(np.einsum(small(v[i]), left, small(v[j]), right, kept))

    def unary(self):
        i, dtype = self.operand(), self.pick(DTYPES[:12])
        op = self.pick(
            [np.negative, np.abs, np.sign, lambda x: small(x**2), lambda x: x + 1, lambda x: x.astype(dtype)]
        )
        return lambda v: op(small(v[i]) if v[i].dtype.kind in "iu" else v[i])

    def reduction(self, i=None):
        i = i or self.operand()
        rank, keepdims = self.arrays[i].ndim, bool(self.rng.random() < 0.3)
        op = self.pick([np.sum, np.sum, np.sum, np.max, np.min, np.argmax, np.argmin])
        axes = tuple(axis for axis in range(rank) if self.rng.random() < 0.4) or (rank - 1,)
        axis = None if self.rng.random() < 0.1 or not rank else axes[0] if op in (np.argmax, np.argmin) else axes
        if op is np.sum:
            return lambda v: small(np.sum(small(v[i]), axis=axis, keepdims=keepdims))
        return lambda v: op(v[i], axis=axis, keepdims=keepdims)

    def centring(self, i=None):
        i = i or self.operand()
        axis, op = int(self.rng.integers(max(self.arrays[i].ndim, 1))), self.pick([np.max, np.sum])
        return lambda v: small(small(v[i]) - op(small(v[i]), axis=axis, keepdims=True))

    def slicing(self):
        i = self.operand()
        choices = [slice(None)] * 4 + [slice(1, None), slice(None, None, -1), slice(None, None, 2), slice(-2, 2, -3)]
        key = tuple(
            int(self.rng.integers(n)) if n and self.rng.random() < 0.1 else self.pick(choices)
            for n in self.arrays[i].shape
        )
        return lambda v: v[i][(*key, ...)]

    def stencil(self):
        i = self.operand()
        before, gap = (slice(None),) * int(self.rng.integers(max(self.arrays[i].ndim, 1))), self.pick([1, 2, 5, 70])
        if not self.arrays[i].ndim:
            return None
        return lambda v: small(v[i][(*before, slice(gap, None))] * 3 + v[i][(*before, slice(None, -gap))])

    def transposing(self):
        i = self.operand()
        shape = self.arrays[i].shape
        order = [int(axis) for axis in self.rng.permutation(len(shape))]
        if tuple(shape[axis] for axis in order) == shape:
            return lambda v: small(v[i] * 2 + v[i].transpose(order))
        return lambda v: v[i].transpose(order)

    def reshaping(self):
        i = self.operand()
        shape = (
            [int(n) for n in self.rng.permutation(self.arrays[i].shape)]
            if self.rng.random() < 0.4
            else list(self.arrays[i].shape)
        )
        if len(shape) > 1 and self.rng.random() < 0.6:
            axis = int(self.rng.integers(len(shape) - 1))
            shape[axis : axis + 2] = [shape[axis] * shape[axis + 1]]
        elif shape and shape[0] % 2 == 0:
            shape[:1] = [2, shape[0] // 2]
        return lambda v: v[i].reshape(shape)

    def rounding(self):
        i = len(self.arrays) - 1
        op = self.pick([np.exp, np.sin, np.cos, np.tanh, lambda x: np.log(x + 9), lambda x: np.log1p(x + 9)])
        finish = self.pick([lambda x: x, lambda x: np.mean(x + 2, axis=-1), lambda x: (x + 2) / np.sum(x + 2, axis=0)])
        return lambda v: finish(op(small(v[i] + np.float32(0))))


def chain(seed):
    g = Generator(seed)
    kinds = [g.binary] * 5 + [g.contraction] * 4 + [g.reduction, g.transposing] * 2
    kinds += [g.unary, g.centring, g.slicing, g.stencil, g.reshaping]
    length = g.rng.integers(3, 10)
    while len(g.steps) < length:
        if step := g.pick(kinds)():
            g.add(step)
    return g


def generate(seed):
    """One program in five is of any size, with empty axes in some. The rest have a large value."""
    chains = (chain([seed, attempt]) for attempt in itertools.count())
    g = next(g for g in chains if seed % 5 == 0 or max(x.size for x in g.arrays[len(g.inputs) :]) > LARGEST / 3)
    last = len(g.arrays) - 1
    largest = max(range(len(g.inputs), last + 1), key=lambda number: g.arrays[number].size)
    results = [last, g.operand()] if g.rng.random() < 0.3 else [last]
    # The large value counts whether or not the last one depends on it.
    reduced = g.rng.random() < 0.6 and g.add(g.pick([g.reduction, g.centring])(largest))
    results.append(len(g.arrays) - 1 if reduced else largest)
    last = len(g.arrays) - 1
    rounded = {last + 1} if g.arrays[last].size and g.rng.random() < 0.4 and g.add(g.rounding()) else set()
    memory = int(10 ** g.rng.uniform(3.3, 5.8))
    return Program(g.inputs, g.steps, results + list(rounded), rounded, memory, g.pick([1, 2, 2, 3, 5]))


def compiled(program):
    """The jitted program and its report, with more memory if it was refused, or would recompute for too long."""
    memory, refused = program.memory, False
    while True:
        function = tw.jit(program.__call__, memory=memory, threads=program.threads, strict=True)
        try:
            report = function.explain(*program.inputs)
        except tw.MemoryBudgetError as error:
            if refused:
                raise
            memory, refused = error.needed_bytes, True
            continue
        assert report.peak_bytes <= memory
        if sum(plan.seconds for plan in report.plans) < 0.3:
            return function, report
        memory, refused = 4 * memory, False


def check(seed):
    """Compare one program with NumPy, and return whether it ran over several tiles."""
    program = generate(seed)
    function, report = compiled(program)
    with np.errstate(all="ignore"):
        expected = program(*program.inputs)
    for number, got, wanted in zip(program.results, function(*program.inputs), expected, strict=True):
        if number in program.rounded:
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-6, strict=True, err_msg=f"seed {seed}")
        else:
            np.testing.assert_array_equal(got, wanted, strict=True, err_msg=f"seed {seed}")
    return any(isinstance(node, Loop) for plan in report.plans for node in ir.walk(plan.phases))
