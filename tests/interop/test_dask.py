"""Calls on a Dask cluster of two processes, and the plans for larger ones."""

import gc
import os
import signal
import time

import dask.array as da
import numpy as np
import pytest
from distributed import SchedulerPlugin

import random_programs
import stores
import tilewise as tw
from benchmarks.suites.cluster import two_workers, wait_until_forgotten
from benchmarks.workloads import WORKLOADS, attention, df_mp2, gravity
from tilewise.schedule.cluster.tasks import Distribution, Kind

pytestmark = pytest.mark.filterwarnings("ignore::tilewise.RecomputeWarning")


@pytest.fixture(scope="module")
def client():
    with two_workers() as client:
        yield client


def spread(function, executor, memory="1MB"):
    """With no least size for a task, small arrays are cut as large ones would be."""
    return tw.jit(function, executor=executor, memory=memory, min_work=0, strict=True)


def whole_numbers(*shape, dtype="float64"):
    return np.random.default_rng(sum(shape)).integers(-9, 10, shape).astype(dtype)


def tasks_of(report, kind):
    stages = (tasks for plan in report.plans for tasks in Distribution(plan).tasks)
    return [task for tasks in stages for task in tasks if task.kind is kind]


def parts(result):
    return result if isinstance(result, tuple) else (result,)


@pytest.mark.parametrize("name", WORKLOADS)
def test_each_program_gives_its_local_result_in_several_shards(name, client):
    workload = WORKLOADS[name]
    inputs, memory = workload.inputs(0.25 if name in ("triples", "df_ladder") else 0.1), workload.budget // 16
    function = spread(workload.fn, client, memory)
    report = function.explain(*inputs)
    assert report.peak_bytes <= memory
    assert len(tasks_of(report, Kind.RUN)) >= 2
    for got, wanted in zip(parts(function(*inputs)), parts(workload.fn(*inputs)), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        assert np.max(np.abs(got - wanted)) <= (1e-4 if workload.dtype == "float32" else 1e-12) * np.max(np.abs(wanted))


@pytest.mark.parametrize("name", WORKLOADS)
def test_each_program_fits_each_workers_budget_at_full_size_without_more_work(name):
    workload = WORKLOADS[name]
    specs = [tw.spec(shape, workload.dtype) for shape in workload.shapes(lambda n: n)]
    report = tw.jit(workload.fn, memory=workload.budget, executor=tw.cluster_spec(2)).explain(*specs)
    assert report.peak_bytes <= workload.budget
    allowed = 2.1 if name == "sinkhorn_step" else 1.2
    if name == "diffusion":  # One machine, too, repeats a cheap stencil in its readers' registers.
        allowed = 1.01 * tw.jit(workload.fn, memory=workload.budget, threads=1).explain(*specs).recompute
    assert report.recompute <= allowed


def check_random_program(seed, client):
    program = random_programs.generate(seed)
    try:
        got = spread(program.__call__, client, 8 * program.memory)(*program.inputs)
    except tw.MemoryBudgetError as error:
        got = spread(program.__call__, client, error.needed_bytes)(*program.inputs)
    with np.errstate(all="ignore"):
        expected = program(*program.inputs)
    for number, a, b in zip(program.results, got, expected, strict=True):
        if number in program.rounded:
            np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6, strict=True, err_msg=f"seed {seed}")
        else:
            np.testing.assert_array_equal(a, b, strict=True, err_msg=f"seed {seed}")


def test_random_programs_match_numpy(client, monkeypatch):
    for seed in range(20):
        monkeypatch.setattr("tilewise.interop.dask.program._BATCH_BYTES", 2**24 if seed % 2 else 1)
        check_random_program(seed, client)


@pytest.mark.parametrize(
    ("function", "memory"),
    [
        (np.argmax, "1MB"),
        (np.var, "1MB"),
        (lambda x: np.log(np.sum(np.exp(x - x.max()))) + x.max(), "20kB"),  # Too little for a state for each block.
        (lambda x: np.sort(x.ravel())[:5], "1MB"),
        (lambda x: x.T @ x, "1MB"),
    ],
    ids=["first of ties", "moments", "streaming softmax", "top k", "contraction"],
)
def test_partial_states_merge_as_a_tree_with_the_same_bits_each_time(function, memory, client):
    x = whole_numbers(80_000, 12)
    compiled = spread(function, client, memory)
    assert tasks_of(compiled.explain(x), Kind.MERGE)
    first = compiled(x)
    np.testing.assert_allclose(first, function(x), rtol=1e-12)
    assert compiled(x).tobytes() == first.tobytes()


def test_an_orbit_is_shared_among_more_workers_than_its_axis_has_tiles_and_is_computed_once(client):
    shapes = [(300, 40, 250), (40,), (250,)]
    report = tw.jit(df_mp2, memory="64MB", executor=tw.cluster_spec(100)).explain(*map(tw.spec, shapes))
    assert len(tasks_of(report, Kind.RUN)) >= 200
    assert report.recompute < 0.6
    inputs = [whole_numbers(20, 12, 30), whole_numbers(12), whole_numbers(30)]
    np.testing.assert_allclose(spread(df_mp2, client, "100kB")(*inputs), df_mp2(*inputs), rtol=1e-12)


@pytest.mark.parametrize("is_one_set", [True, False])
def test_twins_stay_together_in_shards(is_one_set, client):
    def sums(x, y):
        terms = np.abs(x[:, None] - (x if is_one_set else y)) ** 3 // 2
        return terms @ y if is_one_set else np.stack([terms.sum(axis=0), terms.max(axis=1)])

    x, y = whole_numbers(2, 3001)
    function = spread(sums, client, "8MB")
    assert "the other way round" in str(function.explain(x, y))
    np.testing.assert_array_equal(function(x, y), sums(x, y))


def test_the_task_count_follows_the_workers_and_not_the_tiles():
    def tasks(points, workers):
        function = tw.jit(attention, memory="64MB", executor=tw.cluster_spec(workers))
        return len(tasks_of(function.explain(*[tw.spec((8, points, 64), "float32")] * 3), Kind.RUN))

    assert tasks(2**16, 2) == tasks(2**18, 2) == 32
    assert tasks(2**10, 2) <= 8
    assert 3 * 100 <= tasks(2**18, 100) <= 16 * 100  # The tiles, which bound it, follow the caches.


def test_a_shared_operand_is_sent_once_and_a_shard_gets_only_its_rows():
    x, w = tw.spec((80_000, 500)), tw.spec((500, 400))
    report = tw.jit(lambda x, w: np.tanh(x @ w).max(axis=1), memory="32MB", executor=tw.cluster_spec(4)).explain(x, w)
    sent = [task.stored.nbytes(task.box) for task in tasks_of(report, Kind.SEND)]
    assert sum(sent) == x.nbytes + w.nbytes
    assert max(sent) < x.nbytes / 10
    for row in ("Tasks", "Moved", "on each worker", "on 4 workers of 1 thread"):
        assert row in str(report)
    assert report.tasks > 16
    assert x.nbytes < report.moved_bytes < 2.1 * x.nbytes


def test_the_threads_of_a_worker_share_its_budget_and_a_refusal_says_what_fits():
    x = tw.spec((64, 100_000))
    with tw.options(executor=tw.cluster_spec(2, threads=8)):
        with pytest.raises(tw.MemoryBudgetError, match="a worker of 8 threads") as refusal:
            tw.jit(lambda x: np.sort(np.sin(x)).std(axis=1), memory="1MB").explain(x)
        needed_bytes = refusal.value.needed_bytes
        assert needed_bytes > 8 * 800_000
        assert (
            tw.jit(lambda x: np.sort(np.sin(x)).std(axis=1), memory=needed_bytes).explain(x).peak_bytes <= needed_bytes
        )


def test_writes_reach_strided_and_overlapping_arguments(client):
    def step(u, out):
        u[1:] += u[:-1]
        out[::-2] = u.T * 2

    got, wanted = ([whole_numbers(300, 200), np.zeros((400, 300))] for _ in range(2))
    spread(step, client, "4MB")(*got)
    step(*wanted)
    np.testing.assert_equal(got, wanted)


@pytest.mark.parametrize("way", ["memmap, Fortran", "hdf5, gzip", "zarr"])
def test_workers_read_their_own_tiles_of_a_file_and_results_reach_one(way, client, tmp_path):
    def centre(x, out):
        out[...] = x[...] - x[...].sum(axis=0)

    x = whole_numbers(1000, 300)
    source, out = stores.store(tmp_path, way, x), stores.store(tmp_path, way, np.zeros_like(x))
    function = spread(centre, client, "16MB")
    assert not tasks_of(function.explain(source, out), Kind.SEND)
    function(source, out)
    np.testing.assert_array_equal(out[...], x - x.sum(axis=0))
    source[:700] = x[:700] = 1  # No worker may have kept the file open, with its old contents.
    function(source, out)
    np.testing.assert_array_equal(out[...], x - x.sum(axis=0))


def test_a_file_that_is_overwritten_in_place_is_not_left_to_tasks_that_may_run_twice(client, tmp_path):
    def double(x):
        x *= 2

    x = whole_numbers(1000, 300)
    file, function = stores.store(tmp_path, "memmap", x), spread(double, client, "4MB")
    assert function.explain(file).tasks == 0
    function(file)
    np.testing.assert_array_equal(file, 2 * x)


def test_a_file_that_a_worker_cannot_open_is_named(client, tmp_path):
    file = stores.store(tmp_path, "memmap, removed", whole_numbers(1000, 300))
    with pytest.raises(OSError, match=tmp_path.name):
        spread(np.sum, client, "16MB")(file)
    wait_until_forgotten(client)


@pytest.mark.parametrize("dtype", ["float64", "complex64", "float16"])
def test_dask_arrays_give_dask_arrays_whose_chunks_stay_on_the_workers(dtype, client):
    def function(x, w):
        return {"scaled": (x * w).T, "total": x[5:].real.max(), "same": x, "count": 3}

    x, w = whole_numbers(600, 250, dtype=dtype), whole_numbers(250, dtype=dtype)
    chunked = da.from_array(x, chunks=(170, 99))
    compiled = spread(function, client, "4MB")
    got, wanted = compiled(chunked, w), function(x, w)
    assert compiled.explain(chunked, w).tasks
    assert got["same"] is chunked
    assert got["count"] == 3
    assert got["scaled"].npartitions > 1
    for name in ("scaled", "total"):
        assert isinstance(got[name], da.Array)
        np.testing.assert_array_equal(got[name].compute(), wanted[name], strict=True)
    np.testing.assert_array_equal(spread(np.negative, client)(got["scaled"]).compute(), -wanted["scaled"])


def test_a_dask_array_survives_a_break_and_a_call_too_small_to_compile(client):
    x = whole_numbers(6, 6) + 40 * np.eye(6)
    got = tw.jit(lambda x: np.linalg.inv(x) * float(x.sum()), executor=client)(da.from_array(x, chunks=4))
    np.testing.assert_allclose(got.compute(), np.linalg.inv(x) * x.sum())


def test_a_slow_call_leaves_nothing_on_the_cluster_for_the_garbage_collector(client):
    x = whole_numbers(2000, 100)
    compiled = spread(np.negative, client)
    gc.collect()
    gc.disable()
    try:
        delays = client.map(time.sleep, [1, 1], pure=False)
        np.testing.assert_array_equal(compiled(x), -x)
        del delays
        wait_until_forgotten(client)
    finally:
        gc.enable()
    assert not client.cluster.scheduler.tasks


def test_what_cannot_work_is_refused_with_its_cause(client):
    x = da.arange(10.0, chunks=3)
    with pytest.raises(ValueError, match="unknown size"):
        spread(np.sum, client)(x[x > 2])
    with pytest.raises(ValueError, match="read-only"):
        spread(lambda x: np.add(x, 1, out=x), client)(x)
    with pytest.raises(TypeError, match=r"executor=4: expected a distributed\.Client"):
        tw.jit(np.sum, executor=4)
    with pytest.raises(TypeError, match="only to `explain`"):
        spread(np.sum, tw.cluster_spec(2))(np.ones(3))
    with pytest.raises(ValueError, match="workers=0"):
        tw.cluster_spec(0)


def test_killing_a_worker_in_mid_run_gives_the_same_bits(client):
    inputs = WORKLOADS["gravity"].inputs(2)
    function = tw.jit(gravity, executor=client, memory="16MB", strict=True)
    wanted = function(*inputs)
    pids, killed = client.run(os.getpid), []

    class Killer(SchedulerPlugin):
        """Ends the worker that first finishes a shard, which takes that shard's result and arguments with it."""

        def transition(self, key, start, finish, *args, worker=None, **kwargs):
            if finish == "memory" and key[0].startswith(("tilewise-run", "tilewise-result")) and worker and not killed:
                killed.append(worker)
                os.kill(pids[worker], signal.SIGKILL)

    plugins = client.cluster.scheduler.plugins
    plugins["killer"] = Killer()
    try:
        got = function(*inputs)
    finally:
        del plugins["killer"]
    assert killed
    assert got.tobytes() == wanted.tobytes()
    client.wait_for_workers(2)
    assert killed[0] not in client.scheduler_info()["workers"]
