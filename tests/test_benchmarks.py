"""The benchmark harness reports what happened, failures included, and draws the right verdicts from it."""

import json

import numpy as np
import pytest

from benchmarks.__main__ import main
from benchmarks.accuracy import MismatchError, error_against
from benchmarks.measure import Job, Measurement, measure
from benchmarks.report import Comparison, format_comparison, format_means
from benchmarks.workloads import WORKLOADS


def test_a_run_prints_and_saves_the_figures_of_a_fresh_process(tmp_path, capsys):
    path = tmp_path / "figures.json"
    assert main(["--systems", "numpy", "gravity", "--scale", "0.1", "--budget-scale", "2", "--json", str(path)]) == 0
    assert "gravity" in capsys.readouterr().out
    [program] = json.loads(path.read_text())["programs"]
    assert program["budget_bytes"] == 2 * WORKLOADS["gravity"].budget
    figures = program["systems"]["numpy"]
    assert figures["failure"] is None
    assert figures["warm_seconds"] > 0
    offset_bytes = 800 * 800 * 3 * 8
    assert figures["scratch_bytes"] is None or offset_bytes < figures["scratch_bytes"] < 5 * offset_bytes


def test_all_results_of_a_program_come_back():
    workload = WORKLOADS["sinkhorn_step"]
    _, results = measure(Job("sinkhorn_step", "numpy", 0.001, workload.budget, timed=False), 600)
    assert error_against(results, list(workload.fn(*workload.inputs(0.001)))) < 1e-6


def test_a_peer_that_runs_out_of_memory_is_reported_and_is_not_fatal(capsys):
    assert main(["damped_wave", "--systems", "numpy", "--scale", "1e10"]) == 0
    assert "MemoryError: Unable to allocate" in capsys.readouterr().out


def test_a_process_that_overruns_is_stopped_and_reported():
    figures, _ = measure(Job("gravity", "numpy", 1.0, 1), timeout_seconds=0.001)
    assert figures.failure == "timed out after 0.001 s"


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        (["gravty"], "Did you mean 'gravity'"),
        (["--systems", "numpy,pytorch"], "Did you mean 'torch'"),
        (["--scale", "0"], "positive"),
        (["--json", "no/such/directory/figures.json"], "directory that exists"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_runs(argv, cause, capsys):
    with pytest.raises(SystemExit):
        main(argv)
    assert cause in capsys.readouterr().err


def test_verdicts_use_the_fastest_peer_that_ran_and_means_admit_what_they_leave_out():
    ours = Measurement(warm_seconds=1.0, scratch_bytes=2000)
    slow, fast, failed = Measurement(warm_seconds=8.0), Measurement(warm_seconds=2.0), Measurement(failure="Killed")
    first = Comparison("first", "pairs", 2000, {"tilewise": ours, "numpy": slow, "jax": fast})
    second = Comparison("second", "pairs", 1000, {"tilewise": ours, "numpy": slow, "jax": failed})
    assert next(format_comparison(first)).endswith("within 2.0 kB; 2.00x jax")
    assert next(format_comparison(second)).endswith("OVER 1.0 kB; 8.00x numpy")
    assert (
        "4.00x fastest peer,  8.00x numpy,  2.00x jax (only 1 of 2 programs)" in list(format_means([first, second]))[1]
    )


def test_error_is_relative_to_the_largest_value_or_is_the_share_of_wrong_integers():
    assert error_against([np.array([0.5, 4.0, np.nan])], [np.array([0.0, 4.0, np.nan])]) == 0.125
    assert error_against([np.array([1, 2, 3, 9])], [np.array([1, 2, 3, 4])]) == 0.25


@pytest.mark.parametrize("result", [np.ones(2, "float32"), np.ones(1), np.array([1.0, np.nan])])
def test_another_dtype_shape_or_nan_is_a_failure_and_not_an_error_figure(result):
    with pytest.raises(MismatchError):
        error_against([result], [np.ones(2)])
