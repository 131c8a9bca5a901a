"""What a specialist would write in place of a benchmark program, where there is such a thing.

A version computes the program's formula from the same NumPy arrays. It may reorder sums, and skip values that the
formula computes twice or masks out, but it uses no other algebra. It is the function of the program's name in its
specialist's module, and only a worker imports that module.
"""

import functools
import importlib
import importlib.util
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from benchmarks.programs import GROUPS, PROGRAMS
from benchmarks.systems import Call, Compile

_TINY_SCALE = 0.015


@dataclass(frozen=True)
class Specialist:
    module: str
    package: str
    programs: tuple[str, ...]
    takes_budget: bool = False
    needs_compiler: bool = False

    def why_absent(self) -> str | None:
        if importlib.util.find_spec(self.package) is None:
            return f"{self.package} is not installed"
        if self.needs_compiler and shutil.which(os.environ.get("CXX", "g++")) is None:
            return f"{self.package} needs a C++ compiler: install g++, or name one in CXX"
        return None

    def set_up(self, fn: Callable, inputs: list[np.ndarray], budget_bytes: int) -> Compile:
        """As the functions of `benchmarks.systems` do."""
        program = fn.__name__
        version = getattr(importlib.import_module(f"{__name__}.{self.module}"), program)
        if self.takes_budget:
            version = functools.partial(version, budget_bytes=budget_bytes)
        tiny_inputs = PROGRAMS[program].inputs(_TINY_SCALE)

        def compile_program() -> Call:
            # Numba and KeOps compile in a first call, for its dtypes and layouts.
            version(*tiny_inputs)
            return functools.partial(version, *inputs)

        return compile_program


def _of_kind(kind: str) -> tuple[str, ...]:
    return tuple(name for name, workload in PROGRAMS.items() if workload.group == kind)


SPECIALISTS = {
    "Numba": Specialist("loops", "numba", _of_kind("pairs") + _of_kind("stream")),
    "KeOps": Specialist("keops", "pykeops", GROUPS["pairs"].programs, needs_compiler=True),
    "fused attention": Specialist("attention", "torch", ("attention", "causal_attention")),
    "blocked BLAS": Specialist(
        "blas",
        "numba",
        ("vocabulary_entropy", "mlp_block", "df_mp2", "df_ladder", "triples", "dmrg_matvec", "df_fock"),
        takes_budget=True,
    ),
}
