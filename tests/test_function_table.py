"""The table of functions in the docs is true."""

import warnings

import numpy as np
import pytest

from scripts import function_table, measure_ulp
from tests.loops import test_vector_math as checks
from tests.trace.agreement import agree, layouts, sample
from tests.trace.conftest import reference  # noqa: F401

PAGE = function_table.PAGE.read_text()
FATES, ERRORS = function_table.fates_on(PAGE), function_table.errors_on(PAGE)

same_numpy = pytest.mark.skipif(f"With NumPy {function_table.VERSION}," not in PAGE, reason="it is of another NumPy")


@same_numpy
def test_the_table_is_current():
    written = PAGE.partition(function_table.MARK)[2]
    assert written == function_table.tables(function_table.fates(), ERRORS), "run python -m scripts.function_table"


@pytest.mark.parametrize(("name", "op"), function_table.MEASURED.items())
def test_a_stated_error_is_within_the_limit_and_holds_on_part_of_its_sample(name, op):
    for dtype, cell in zip(checks.LIMIT_ULP, ERRORS[name], strict=True):
        operands = next(measure_ulp.operands(op, dtype))
        operands = [x[::5] for x in operands]
        exact = checks.reference(op, *operands)
        for group, stated in zip(measure_ulp.CPUS, map(float, cell.split("/")), strict=True):
            assert stated <= checks.LIMIT_ULP[dtype]
            for cpu in group:
                assert checks.error_ulp(checks.compiled(op, dtype, cpu)(*operands), exact).max() < stated + 0.02


@same_numpy
@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize("dtype", ["float64", "float16", "int8", "complex64"])
def test_every_call_that_stays_lazy_gives_numpys_answer(dtype):
    x, m = layouts(sample((6, 6), dtype))[1], sample((4, 6, 6), dtype) + 9 * np.eye(6, dtype=dtype)
    for source, fate in FATES.items():
        unspecified = source.startswith(("np.empty", "np.argsort"))  # The contents, and the order of ties.
        if fate != "break" and not unspecified and "1000" not in source and "10**6" not in source:
            with warnings.catch_warnings(action="ignore"):
                function = function_table.as_function(source)
                agree(function, x, sample(6, dtype, seed=1), np.arange(6) % 2, m, order=False, min_work=0)
