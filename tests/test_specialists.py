"""The specialists' versions of the benchmark programs compute what NumPy does.

KeOps takes ten seconds to compile each of its versions, so only the benchmark checks those.
"""

import numpy as np
import pytest

from benchmarks.accuracy import error_against
from benchmarks.programs import PROGRAMS
from benchmarks.specialists import SPECIALISTS, Specialist

VERSIONS = [(name, program) for name, each in SPECIALISTS.items() if name != "KeOps" for program in each.programs]


def arrays(result):
    return list(result) if isinstance(result, tuple) else [result]


@pytest.mark.parametrize(("name", "program"), VERSIONS)
def test_each_version_matches_numpy_in_many_blocks(name, program):
    workload = PROGRAMS[program]
    inputs = workload.inputs({"triples": 0.4, "df_ladder": 0.21}.get(program, 0.07))
    result = SPECIALISTS[name].set_up(workload.fn, inputs, 6_300_000)()()
    assert error_against(arrays(result), arrays(workload.fn(*inputs))) < 50 * np.finfo(workload.dtype).eps


def test_a_specialist_that_cannot_run_says_why(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert Specialist("loops", "no_such_package", ()).why_absent() == "no_such_package is not installed"
    assert "needs a C++ compiler" in Specialist("loops", "numpy", (), needs_compiler=True).why_absent()
    assert Specialist("loops", "numpy", ()).why_absent() is None
