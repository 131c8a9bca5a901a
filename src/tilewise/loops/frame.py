"""What the code of a task has at hand: the job, its table of numbers, and the tiles of the loops that are open."""

import contextlib
import functools
import math
import operator
from collections.abc import Iterator, Sequence

from tilewise.graph import index as ix
from tilewise.graph.index import Index
from tilewise.ir.builder import Builder, Term
from tilewise.loops.indices import evaluate_index
from tilewise.loops.kernel import Kernel
from tilewise.loops.matrix import MatrixRoutine
from tilewise.loops.matrix.strip import Strip
from tilewise.loops.operands import Base
from tilewise.runtime.abi import WORD_BYTES, Job
from tilewise.schedule.plan import Plan, Space, Storage

Routine = Kernel | MatrixRoutine | Strip


class Frame:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.b = plan, Builder()
        self.job, self.table, self.scratch = (self.b.param(name, "ptr") for name in ("job", "numbers", "scratch"))
        self.numbers: list[int | Routine] = []
        self.variables: list[Term] = []
        self.unfinished: list[Term] = []
        """For each open loop, whether another tile follows."""
        self.sizes: list[Term] = []

    def number(self, value: int | Routine) -> Term:
        self.numbers.append(value)
        return self.b.load(
            self.table, (len(self.numbers) - 1) * WORD_BYTES, "int64" if isinstance(value, int) else "ptr"
        )

    def evaluate(self, index: Index) -> Term:
        return evaluate_index(self.b, index, self.variables, self.number)

    @contextlib.contextmanager
    def tile(self, first: Term, size: Term, last: Term) -> Iterator[None]:
        self.variables += [first, self.b.minimum(first + size - 1, last)]
        self.unfinished.append(first + size <= last)
        self.sizes.append(size)
        yield
        del self.variables[-2:], self.unfinished[-1], self.sizes[-1]

    def advance(self, offset: Index, loop: int) -> Term:
        """How an offset changes from one tile of a loop to the next."""
        return self.sizes[loop] * self.number(offset.coefficient(2 * loop))

    def pointer(self, storage: Storage, offset: Index = ix.constant(0)) -> Term:  # noqa: B008
        if storage.space is Space.THREAD:
            return self.b.offset(self.scratch, self.evaluate(offset + storage.position))
        word: int = Job.ARENA
        if storage.space is Space.SHARED:
            offset += storage.position
        else:
            word += 1 + storage.position + len(self.plan.graph.inputs) * (storage.space is Space.RESULT)
        return self.b.offset(self.b.load(self.job, self.number(word * WORD_BYTES), "ptr"), self.evaluate(offset))

    def base(self, base: Base) -> Term:
        return self.evaluate(base.offset) if base.buffer is None else self.pointer(base.buffer, base.offset)

    def extent(self, factors: Sequence[Index]) -> Term:
        fixed = math.prod(factor.offset for factor in factors if not factor.terms)
        varying = (self.evaluate(factor) for factor in factors if factor.terms)
        return functools.reduce(operator.mul, varying, self.number(fixed))

    def record(self, words: Sequence[Term]) -> Term:
        memory = self.b.call_for("ptr", "stack", len(words) * WORD_BYTES)
        for position, word in enumerate(words):
            self.b.store(memory, position * WORD_BYTES, word)
        return memory

    def constant_record(self, words: Sequence[int]) -> Term:
        self.numbers += words
        return self.b.offset(self.table, (len(self.numbers) - len(words)) * WORD_BYTES)
