"""The gradients of the benchmark programs, beside JAX's."""

import numpy as np
import pytest

import tilewise as tw
from benchmarks.suites import Settings
from benchmarks.suites.gradients import CASES, gradients_under, rows, weights_for
from benchmarks.systems import weighted_sum
from benchmarks.worker import Worker
from benchmarks.workloads import WORKLOADS


def _small(case):
    scale = {"triples": 0.2, "df_mp2": 0.1, "df_ladder": 0.1, "damped_wave": 0.001}.get(case, 0.02)
    inputs = [x.astype(np.float64) for x in WORKLOADS[case].inputs(scale)]
    return len(inputs), inputs + weights_for(case, inputs)


@pytest.fixture(scope="module")
def worker():
    """JAX gets a process of its own, since its threads would make the tests that fork unsafe."""
    with Worker(timeout_seconds=600) as process:
        yield process


@pytest.mark.filterwarnings("ignore::tilewise.RecomputeWarning")
@pytest.mark.parametrize("case", CASES)
def test_gradients_match_jax_s_in_float64(case, worker):
    count, arguments = _small(case)
    gradient = tw.jit(tw.grad(weighted_sum(WORKLOADS[case].fn, count), range(count)), strict=True, memory="2MB")
    for ours, theirs in zip(gradient(*arguments), worker.run(gradients_under, "jax", case, arguments), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-12 * abs(theirs).max(), strict=True)


def test_the_suite_measures_a_gradient_and_its_scratch():
    (row,) = rows(Settings(scale=0.01, systems=("tilewise",), only=("gravity",)))
    assert row.failure is None
    assert row.figures["budget_bytes"] == 2 * WORKLOADS["gravity"].budget
    assert row.figures["systems"]["tilewise"]["warm_seconds"] > 0
