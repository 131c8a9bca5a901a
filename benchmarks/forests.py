"""Make seeded forests of contractions, as NumPy functions with the shapes of their arguments.

`coupled_cluster` is wide, for timing the planner. `random_forest` is short and has large intermediates, for running.
"""

import functools
import math
import operator
import random
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

Shape = tuple[int, ...]


@dataclass(eq=False)
class Forest:
    """A straight-line program in float64. Values are numbered in the order in which they were added."""

    shapes: dict[int, Shape] = field(default_factory=dict)
    """Of the arguments."""
    steps: dict[int, tuple[Callable, tuple[int, ...]]] = field(default_factory=dict)
    results: list[int] = field(default_factory=list)

    def argument(self, shape: Shape) -> int:
        self.shapes[number := len(self.shapes) + len(self.steps)] = shape
        return number

    def apply(self, function: Callable, *operands: int) -> int:
        self.steps[number := len(self.shapes) + len(self.steps)] = function, operands
        return number

    def einsum(self, subscripts: str, *operands: int) -> int:
        return self.apply(functools.partial(np.einsum, subscripts, optimize=True), *operands)

    def fn(self, *arrays: np.ndarray) -> list[np.ndarray]:
        values = dict(zip(self.shapes, arrays, strict=True))
        last_use = {operand: number for number, (_, operands) in self.steps.items() for operand in operands}
        for number, (function, operands) in self.steps.items():
            values[number] = function(*(values[operand] for operand in operands))
            for operand in set(operands).difference(self.results):
                if last_use[operand] == number:
                    del values[operand]
        return [values[number] for number in self.results]

    def inputs(self) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        return [rng.standard_normal(shape) for shape in self.shapes.values()]


def coupled_cluster(contractions: int, occupied: int = 20, virtual: int = 100, seed: int = 0) -> Forest:
    """Two residuals, each a weighted sum of two-operand einsums, no two of which have the same subscripts.

    An operand is an argument or an intermediate: another such sum, which later terms may share. All are needed.
    """
    equations = _Equations(contractions, {"o": occupied, "v": virtual}, random.Random(seed))
    for kind, most_terms in (("ov", math.ceil(contractions / 50)), ("oovv", contractions)):
        if equations.remaining:
            equations.forest.results.append(equations.sum_of_terms(kind, most_terms, depth=0))
    return equations.forest


class _Equations:
    """A tensor's kind has a letter for each axis: `o` for occupied orbitals and `v` for virtual ones."""

    def __init__(self, contractions: int, extents: dict[str, int], rng: random.Random) -> None:
        self.remaining, self.extents, self.rng = contractions, extents, rng
        self.forest = Forest()
        self.used_subscripts: set[str] = set()
        self.arguments: dict[str, int] = {}
        self.intermediates: dict[str, list[int]] = {}

    def sum_of_terms(self, kind: str, most_terms: int, depth: int) -> int:
        total = self.term(kind, depth)
        for _ in range(most_terms - 1):
            if self.remaining:
                total = self.forest.apply(self.rng.choice([operator.add, operator.sub]), total, self.term(kind, depth))
        return total

    def term(self, kind: str, depth: int) -> int:
        self.remaining -= 1
        subscripts, left, right = self.pattern(kind)
        product = self.forest.einsum(subscripts, self.operand(left, depth), self.argument(right))
        weight = self.rng.choice([1, 1, 0.25, 0.5, 2.0])
        return product if weight == 1 else self.forest.apply(functools.partial(operator.mul, weight), product)

    def pattern(self, kind: str) -> tuple[str, str, str]:
        """New subscripts for a result of this kind, and the kinds of the operands."""
        # Free axes of the left operand, and summed axes, such that both operands have rank 2 or 4.
        splits = {2: [(1, 1), (2, 2), (1, 3), (1, 3)], 4: [(3, 1), (1, 1), (2, 2), (2, 2)]}[len(kind)]
        for _ in range(10_000):
            free_count, summed_count = self.rng.choice(splits)
            letters = {"o": iter("ijklmno"), "v": iter("abcdefg")}
            result = [next(letters[axis]) for axis in kind]
            free = self.rng.sample(result, len(result))
            slots = self.rng.sample(free[:free_count] + [""] * summed_count, free_count + summed_count)
            # Summed axes are named in order, so that different subscripts are not one contraction renamed.
            left = [slot or next(letters[self.rng.choice("ov")]) for slot in slots]
            right = free[free_count:] + [label for label in left if label not in result]
            self.rng.shuffle(right)
            subscripts = f"{''.join(left)},{''.join(right)}->{''.join(result)}"
            if subscripts not in self.used_subscripts:
                self.used_subscripts.add(subscripts)
                return subscripts, *("".join("vo"[label >= "i"] for label in each) for each in (left, right))
        raise ValueError(f"too many contractions: all the subscripts for a result of kind {kind} are used")

    def operand(self, kind: str, depth: int) -> int:
        choice, earlier = self.rng.random(), self.intermediates.setdefault(kind, [])
        if self.remaining and choice < 0.5 / 3**depth:
            earlier.append(self.sum_of_terms(kind, self.rng.randint(2, 6), depth + 1))
            return earlier[-1]
        return self.rng.choice(earlier) if earlier and choice < 0.8 / 2**depth else self.argument(kind)

    def argument(self, kind: str) -> int:
        if kind not in self.arguments:
            self.arguments[kind] = self.forest.argument(tuple(self.extents[axis] for axis in kind))
        return self.arguments[kind]


def random_forest(seed: int, scale: float = 1.0) -> Forest:
    """Contractions, maps, transposes and reductions, with intermediates of 10 to 500 MB times `scale`.

    Values stay near 1 in magnitude, so that a wrong tile stands out from rounding.
    """
    rng = random.Random(seed)
    grower = _Grower(rng, element_count=scale * 12e6 * 35 ** rng.random() / 8)
    grower.product()
    moves = [grower.product, grower.map, grower.combine, grower.symmetrise, grower.transform, grower.centre]
    for move in rng.choices(moves, weights=[2, 1, 2, 1, 2, 1], k=rng.randint(3, 7)):
        move()
    used = {operand for _, operands in grower.forest.steps.values() for operand in operands}
    grower.forest.results += [grower.finish(value) for value in grower.labels if value not in used]
    return grower.forest


class _Grower:
    """Every large value has the same axes, each in its own order. The axes `a` and `b` are equally long."""

    def __init__(self, rng: random.Random, element_count: float) -> None:
        self.rng, self.forest = rng, Forest()
        self.axes = "abcde"[: rng.randint(2, 5)]
        shares = [1.0, 1.0, *(rng.uniform(0.6, 1.3) for _ in self.axes[2:])]
        self.extents = {
            axis: max(2, round(element_count ** (share / sum(shares))))
            for axis, share in zip(self.axes, shares, strict=True)
        }
        self.labels: dict[int, str] = {}

    def shuffled(self, labels: str) -> str:
        return "".join(self.rng.sample(labels, len(labels)))

    def pick(self) -> tuple[int, str]:
        """Recent values more often, which makes chains."""
        value = max(self.rng.choices(list(self.labels), k=2))
        return value, self.labels[value]

    def argument(self, labels: str) -> int:
        return self.forest.argument(tuple(self.extents[label] for label in labels))

    def contract(self, left: int, left_labels: str, right_labels: str, labels: str) -> int:
        """With a new argument."""
        terms = math.prod(self.extents[label] for label in set(left_labels) - set(labels))
        product = self.forest.einsum(f"{left_labels},{right_labels}->{labels}", left, self.argument(right_labels))
        return self.forest.apply(lambda x: x / math.sqrt(terms), product)

    def product(self) -> None:
        self.extents["k"] = self.rng.choice([3, 8, 21, 64])
        axes, labels = self.shuffled(self.axes), self.shuffled(self.axes)
        half = len(axes) // 2
        left, right = self.shuffled(axes[:half] + "k"), self.shuffled(axes[half:] + "k")
        self.labels[self.contract(self.argument(left), left, right, labels)] = labels

    def map(self) -> None:
        value, labels = self.pick()
        function = self.rng.choice([np.tanh, np.sin, lambda x: np.exp(-x * x), lambda x: x / np.sqrt(1 + x * x)])
        self.labels[self.forest.apply(function, value)] = labels

    def combine(self) -> None:
        (first, labels), (second, other) = self.pick(), self.rng.choice(list(self.labels.items()))
        function = self.rng.choice([np.add, np.multiply, np.maximum])
        aligned = self.forest.einsum(f"{other}->{labels}", second)
        self.labels[self.forest.apply(function, first, aligned)] = labels

    def symmetrise(self) -> None:
        value, labels = self.pick()
        swap = labels.index("a"), labels.index("b")
        self.labels[self.forest.apply(lambda x: x - 0.5 * np.swapaxes(x, *swap), value)] = labels

    def transform(self) -> None:
        """Change the basis of one axis, through a narrow one where a square matrix would take too long."""
        value, labels = self.pick()
        axis, result = self.rng.choice(labels), self.shuffled(labels)
        self.extents["k"] = min(self.extents[axis], 96)
        narrow = labels.replace(axis, "k")
        self.labels[self.contract(self.contract(value, labels, axis + "k", narrow), narrow, axis + "k", result)] = (
            result
        )

    def centre(self) -> None:
        value, labels = self.pick()
        axis, reduce = self.rng.randrange(len(labels)), self.rng.choice([np.max, np.mean])
        self.labels[self.forest.apply(lambda x: x - reduce(x, axis=axis, keepdims=True), value)] = labels

    def finish(self, value: int) -> int:
        """A result that needs all of `value`."""
        labels, choice = self.labels[value], self.rng.random()
        summed = self.shuffled(labels)[: self.rng.randint(1, len(labels) - 1)]
        if choice < 0.15:
            return value
        if choice < 0.5:
            self.extents["k"] = self.rng.choice([1, 5, 16])
            return self.contract(value, labels, summed + "k", "".join(a for a in labels + "k" if a not in summed))
        # Of squares, because a centred value sums to nothing but rounding.
        reduce = self.rng.choice([np.sum, np.max])
        return self.forest.apply(lambda x: reduce(x * x, axis=tuple(map(labels.index, summed))), value)
