"""The benchmark harness reports what happened, failures included, and draws the right verdicts from it."""

import functools
import json
import math
import os
from collections import Counter

import numpy as np
import pytest

from benchmarks.__main__ import main
from benchmarks.accuracy import MismatchError, checked_error, error_against
from benchmarks.comparison import Comparison, take_turns
from benchmarks.forests import coupled_cluster, random_forest
from benchmarks.limits import MULTIPLICATIONS, Limit, Rates, limit_of
from benchmarks.measure import Job, Measurement, measure, needs_another_run
from benchmarks.programs import GROUPS, PROGRAMS
from benchmarks.report import as_json, format_comparison, format_summary, summarise_groups
from benchmarks.suites import Settings, contractions, memory, peak, scaling, scratch
from benchmarks.systems import jit_strictly
from benchmarks.turns import take_turn
from benchmarks.worker import Worker, WorkerError
from benchmarks.workloads import WORKLOADS
from scripts import chart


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
    with Worker(600) as worker:
        _, results = measure(Job("sinkhorn_step", "numpy", 0.001, workload.budget, least_warm_runs=0), worker)
        assert worker.run(take_turn, 0.001) > 0
    assert error_against(results, list(workload.fn(*workload.inputs(0.001)))) < 1e-6


def test_a_peer_that_runs_out_of_memory_is_reported_and_is_not_fatal(capsys):
    assert main(["damped_wave", "--systems", "numpy", "--scale", "1e10"]) == 0
    assert "MemoryError: Unable to allocate" in capsys.readouterr().out


@pytest.mark.parametrize(("cpu", "kernel"), [("", None), ("haswell", "Haswell")])
def test_openblas_chooses_its_own_kernel_unless_tilewise_is_held_to_haswell(cpu, kernel, monkeypatch):
    monkeypatch.setenv("OPENBLAS_CORETYPE", "Nehalem")
    monkeypatch.setenv("TILEWISE_CPU", cpu)
    with Worker(60) as worker:
        assert worker.run(os.getenv, "OPENBLAS_CORETYPE") == kernel


def test_a_process_that_overruns_is_stopped_and_reported():
    with Worker(timeout_seconds=0.001) as worker:
        figures, _ = measure(Job("gravity", "numpy", 1.0, 1), worker)
    assert figures.failure == "timed out after 0.001 s"


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        (["gravty"], "Did you mean 'gravity'"),
        (["--systems", "numpy,pytorch"], "Did you mean 'torch'"),
        (["--scale", "0"], "positive"),
        (["gravity", "--only", "x"], "no suite is named"),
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
    first = Comparison("damped_wave", "stream", 2000, {"tilewise": ours, "numpy": slow, "jax": fast})
    second = Comparison("diffusion", "stream", 1000, {"tilewise": ours, "numpy": slow, "jax": failed})
    assert next(format_comparison(first)).endswith("within 2.0 kB; 2.00x jax")
    assert next(format_comparison(second)).endswith("OVER 1.0 kB; 8.00x numpy")
    assert (
        "4.00x fastest peer,  8.00x numpy,  2.00x jax (only 1 of 2 programs)"
        in list(format_summary([first, second]))[1]
    )


def test_error_is_relative_to_the_largest_value_or_is_the_share_of_wrong_integers():
    assert error_against([np.array([0.5, 4.0, np.nan])], [np.array([0.0, 4.0, np.nan])]) == 0.125
    assert error_against([np.array([1, 2, 3, 9])], [np.array([1, 2, 3, 4])]) == 0.25


@pytest.mark.parametrize("result", [np.ones(2, "float32"), np.ones(1), np.array([1.0, np.nan])])
def test_another_dtype_shape_or_nan_is_a_failure_and_not_an_error_figure(result):
    with pytest.raises(MismatchError):
        error_against([result], [np.ones(2)])


def test_a_result_that_is_off_by_more_than_rounding_is_a_failure():
    assert checked_error([np.array([1 + 1e-14])], [np.ones(1)]) > 0
    with pytest.raises(MismatchError, match="differs from NumPy"):
        checked_error([np.array([1 + 1e-8])], [np.ones(1)])


def test_a_specialist_has_its_own_verdict_and_is_no_peer():
    systems = {"tilewise": Measurement(warm_seconds=1.0), "numpy": Measurement(warm_seconds=4.0)}
    specialists = {"KeOps": Measurement(warm_seconds=2.0), "Numba": Measurement(warm_seconds=0.95)}
    near = Comparison("gravity", "pairs", 1, systems, specialists)
    far = Comparison("gravity", "pairs", 1, systems, {"Numba": Measurement(warm_seconds=0.8)}, {"KeOps": "no g++"})
    assert next(format_comparison(near)).endswith("4.00x numpy; 0.95x Numba (within 10%)")
    ours, _, numba, keops = format_comparison(far)
    assert ours.endswith("4.00x numpy; 0.80x Numba (SLOW)")
    assert numba.split()[:3] == ["specialist", "800", "ms"]
    assert keops.split(maxsplit=1) == ["specialist", "skipped: no g++ (KeOps)"]
    assert list(format_summary([far]))[-1] == "More than 10% slower than a specialist: gravity."


@pytest.mark.parametrize(
    ("peer_seconds", "limit_seconds", "scratch_bytes", "met"),
    [(1.6, 0.1, 0, True), (1.4, 0.8, 0, False), (1.4, 0.9, 0, True), (1.6, 0.9, 2, False), (1.4, 1.6, 0, False)],
)
def test_a_group_within_budget_meets_its_target_by_speed_or_by_nearing_its_limit(
    peer_seconds, limit_seconds, scratch_bytes, met
):
    systems = {"tilewise": Measurement(1.0, scratch_bytes=scratch_bytes), "jax": Measurement(peer_seconds)}
    limit = Limit(0, 0, 0, limit_seconds, 0, 0)
    groups = summarise_groups(
        [Comparison(name, "stream", 1, systems, limit=limit) for name in GROUPS["stream"].programs]
    )
    assert {name: group["met"] for name, group in groups.items()} == {"stream": met, "core": None}


def test_an_outpaced_system_needs_one_warm_run_and_a_contender_three():
    assert needs_another_run([], 3, outpaced_seconds=1.0)
    assert not needs_another_run([10.0], 3, outpaced_seconds=1.0)
    assert needs_another_run([10.0, 10.0], 3, outpaced_seconds=11.0)
    assert needs_another_run([0.2], 3, outpaced_seconds=0.01)


def test_the_contenders_of_each_kind_take_turns_and_keep_their_best_time_or_their_failure():
    order = []

    class Scripted:
        def __init__(self, name, seconds):
            self.name, self.seconds = name, seconds

        def run(self, *request):
            order.append(self.name)
            if self.seconds is None:
                raise WorkerError("Killed")
            return self.seconds

    first = [{"Numba": 2.0}, {"tilewise": 1.0}, {"torch": 10.0, "jax": 12.0, "numpy": 50.0}]
    later = {"Numba": None, "tilewise": 3.0, "torch": 9.0, "jax": 7.0, "numpy": 1.0}
    kinds = [{name: (Measurement(seconds), []) for name, seconds in kind.items()} for kind in first]
    take_turns(kinds, {name: Scripted(name, seconds) for name, seconds in later.items()}, least_seconds=0)
    figures = {name: each.failure or each.warm_seconds for kind in kinds for name, (each, _) in kind.items()}
    assert figures == {"Numba": "Killed", "tilewise": 1.0, "torch": 9.0, "jax": 7.0, "numpy": 50.0}
    assert order[:7] == ["Numba", "tilewise", "torch", "jax", "tilewise", "torch", "jax"]


def test_a_limit_counts_only_the_inputs_that_no_cache_holds_and_the_results_that_need_fresh_pages(monkeypatch):
    monkeypatch.setattr(peak, "peak_flops_per_second", lambda *arguments: 1e11)
    monkeypatch.setattr(memory, "bytes_per_second", lambda case, _: {"reading": 1e12, "fresh pages": 1e9}[case])
    small, large = np.empty(10**6), np.empty(10**7)
    arithmetic_seconds = 4 * 8192 * 512 * 2048 / 1e11
    limit = functools.partial(limit_of, "mlp_block", Settings(), Rates(600))
    assert limit(10**5, [small]).seconds == arithmetic_seconds
    assert limit(10**10, [large]).seconds == pytest.approx(arithmetic_seconds + 0.08)
    assert 1.07 < limit(10**12, [small, large]).seconds < 1.08


def test_a_rate_that_was_measured_in_a_slow_spell_is_replaced_and_a_good_one_is_kept(monkeypatch):
    measured = iter([100.0, 200.0, 150.0, 70.0])
    monkeypatch.setattr(peak, "peak_flops_per_second", lambda *arguments: next(measured))
    rates = Rates(600)
    assert [rates.flops_per_second(dtype) for dtype in ["float32"] * 3 + ["float64"]] == [100, 200, 200, 70]


@pytest.mark.parametrize("name", MULTIPLICATIONS)
def test_a_limit_counts_no_more_multiplications_than_the_compiler_finds_operations(name):
    workload, settings = PROGRAMS[name], Settings(scale=0.3 if name != "df_fock" else 0.1)
    flops = jit_strictly(workload.fn, None).explain(*workload.inputs(settings.scale)).flops
    share = MULTIPLICATIONS[name](*workload.shapes(settings.scaled)) / flops
    assert 0.04 < share <= (1 if workload.group == "pairs" else 0.5)


def test_a_run_with_a_specialist_saves_all_that_the_chart_needs(tmp_path):
    figures, svg = tmp_path / "figures.json", tmp_path / "speed.svg"
    assert main(["df_ladder", "--systems", "tilewise,numpy,specialist", "--scale=0.2", f"--json={figures}"]) == 0
    [program] = json.loads(figures.read_text())["programs"]
    assert list(program["systems"]) == ["tilewise", "numpy"]
    assert program["specialists"]["blocked BLAS"]["error"] < 1e-14
    assert program["limit_seconds"] > 0
    chart.main([str(figures), f"--output={svg}"])
    assert "df_ladder" in svg.read_text()


def test_the_chart_refuses_figures_without_times(tmp_path, capsys):
    figures = tmp_path / "figures.json"
    figures.write_text(json.dumps(as_json([Comparison("gravity", "pairs", 1, {"tilewise": Measurement(1.0)})])))
    with pytest.raises(SystemExit):
        chart.main([str(figures), f"--output={tmp_path / 'speed.svg'}"])
    assert "no time of gravity under numpy" in capsys.readouterr().err


def test_the_speed_of_memory_is_measured():
    assert [row.figures["gigabytes_per_second"] > 0 for row in memory.rows(Settings())] == [True, True]


def test_a_worker_outlives_an_exception_and_is_replaced_after_a_crash():
    with Worker(600) as worker:
        first = worker.run(os.getpid)
        worker.run(print, "not a reply")
        with pytest.raises(WorkerError, match="ValueError: invalid literal"):
            worker.run(int, "x")
        assert worker.run(os.getpid) == first
        with pytest.raises(WorkerError):
            worker.run(os._exit, 3)
        assert worker.run(os.getpid) != first


def test_every_suite_of_products_plans_or_forests_runs_and_saves_its_cases(tmp_path):
    cases = {
        "squares": "x @ x.T float64",
        "contractions": "ccsd li,klj->kji",
        "scratch": "forest 03 in 1 MB",
        "planning": "compile 300 contractions",
        "overhead": "10,000 stencils, 2-D",
        "threads": "gravity",
    }
    path = tmp_path / "figures.json"
    only = [f"--only={case}" for case in cases.values()]
    assert main([*cases, *only, "--systems", "numpy", "--scale", "0.02", "--json", str(path)]) == 0
    saved = json.loads(path.read_text())
    assert {suite: row["case"] for suite in cases for row in saved[suite]} == cases
    assert list(saved["contractions"][0]["systems"]) == ["numpy", "tilewise"]
    assert "programs" not in saved


def test_a_suite_fails_if_a_case_fails_or_none_is_chosen(capsys):
    assert main(["planning", "--only", "triples", "--timeout", "0.001"]) == 1
    assert "FAILED: timed out" in capsys.readouterr().out
    assert main(["planning", "--only", "quadruples"]) == 1


@pytest.mark.parametrize(("scratch_bytes", "failure"), [(1_500_000, None), (1_600_000, "1.1 MB more than planned")])
def test_scratch_may_exceed_the_plan_by_one_megabyte(scratch_bytes, failure, monkeypatch):
    figures = Measurement(None, 2.0, 1.0, scratch_bytes, peak_bytes=500_000, numpy_bytes=10**8, recompute=1.0)
    answers = iter([(10**6, figures, [np.ones(1)]), [np.ones(1)]])
    monkeypatch.setattr(scratch, "run_fresh", lambda *arguments: next(answers))
    [row] = scratch.rows(Settings(only=("forest 00 in 1 MB",)))
    assert row.failure == failure


def test_all_48_contractions_have_an_extent_for_each_index():
    assert len(contractions.CASES) == 48
    for case, extents in contractions.CASES.items():
        assert set(filter(str.isalpha, case.split()[1])) == set(extents)


def test_an_all_pairs_program_needs_ten_times_the_memory_at_the_root_of_ten_times_the_points():
    scale, _ = scaling.tenfold_scale("gravity", Settings())
    assert scale == pytest.approx(math.sqrt(10), rel=0.02)


@pytest.mark.parametrize("count", [300, 1000])
def test_a_coupled_cluster_forest_has_exactly_so_many_different_contractions_and_needs_them_all(count):
    forest = coupled_cluster(count, occupied=2, virtual=3)
    einsums = [function.args[0] for function, _ in forest.steps.values() if getattr(function, "func", 0) is np.einsum]
    assert len(einsums) == len(set(einsums)) == count
    uses = Counter(operand for _, operands in forest.steps.values() for operand in operands)
    assert {number for number in forest.steps if not uses[number]} == set(forest.results)
    assert any(uses[number] > 1 for number in forest.steps)
    assert [result.shape for result in forest.fn(*forest.inputs())] == [(2, 3), (2, 2, 3, 3)]


def test_a_random_forest_depends_only_on_its_seed():
    for seed in range(40):
        first, second = (forest.fn(*forest.inputs()) for forest in (random_forest(seed, 1e-4) for _ in range(2)))
        assert checked_error(first, second) == 0
