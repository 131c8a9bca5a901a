"""Arrays in files give the answers of arrays in memory, in the fewest passes."""

import pickle

import h5py
import numpy as np
import pytest
import zarr

import tilewise as tw
from stores import FORMATS, READ_ONLY_WAYS, WAYS, store
from support import integers, normal, steps_of
from tilewise.graph.files import transfer
from tilewise.runtime.image import Image
from tilewise.schedule.plan import Compute, Pack
from tilewise.trace import cache, formats

pytestmark = pytest.mark.filterwarnings("ignore::tilewise.RecomputeWarning")

X = integers(421, 130)
DATASETS = ("hdf5", "zarr")


def in_tiles(function, *arguments, writes=False):
    """Call it under a budget that leaves little room beside what the files' libraries need."""
    files = [file for file in map(formats.as_file, arguments) if file is not None]
    needs = sum(file.medium(writes).spare_bytes + file.cache_bytes(writes) for file in files)
    return tw.jit(function, strict=True, threads=1, memory=(needs + 400_000) * 16 // 14)(*arguments)


def assert_same(got, wanted):
    for ours, theirs in zip(got, wanted, strict=True) if isinstance(wanted, tuple) else [(got, wanted)]:
        assert np.shape(ours) == np.shape(theirs)
        np.testing.assert_allclose(ours, theirs, rtol=1e-12)


def tiles_of(report):
    return [step.extents for plan in report.plans for step in steps_of(plan, Compute) if transfer(step.value)]


def hollow(directory, kind, shape, chunks):
    """A large array that takes no room on the disk."""
    path = directory / f"{kind}{len([*directory.iterdir()])}"
    if kind == "memmap":
        return np.memmap(path, np.float64, "w+", shape=shape)
    if kind == "hdf5":
        return h5py.File(path, "w").create_dataset("x", shape, np.float64, chunks=chunks)
    return zarr.create_array(path, shape=shape, dtype=np.float64, chunks=chunks)


# Values


@pytest.mark.parametrize("way", WAYS | READ_ONLY_WAYS)
def test_every_way_of_storing_an_array_gives_the_same_results(tmp_path, way):
    def statistics(x):
        return x.var(axis=0), x[:, :40].T @ x[:, :40], x[400:3:-7, 5::9].sum(axis=1), x[3, 4]

    assert_same(in_tiles(statistics, store(tmp_path, way, X)), statistics(X))


@pytest.mark.parametrize("way", WAYS)
def test_an_assignment_changes_just_its_elements_of_the_file(tmp_path, way):
    def fill(x, out):
        out[5:400:2, ::-1] = x[5:400:2] * 2
        out[0] = 7

    out, wanted = store(tmp_path, way, X + 1), X + 1
    tw.jit(fill, strict=True, memory="20MB")(X, out)
    fill(X, wanted)
    assert_same(out[...], wanted)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("dtype", ["bool", "int16", "float16", ">c16"])
def test_every_kind_of_number_is_read_and_written(tmp_path, kind, dtype):
    def turn(x, out):
        out[...] = np.where(x == 0, x, x[::-1]).T

    x = (X + 1j * X[::-1] if "c" in dtype else X).astype(dtype)
    out, wanted = store(tmp_path, kind, np.zeros_like(x.T)), np.zeros_like(x.T)
    tw.jit(turn, strict=True)(store(tmp_path, kind, x), out)
    turn(x, wanted)
    np.testing.assert_array_equal(out[...], wanted)


@pytest.mark.parametrize("kind", DATASETS)
@pytest.mark.parametrize("shape", [(), (0, 3), (1,)])
def test_datasets_with_no_axis_or_no_element_work(tmp_path, kind, shape):
    def double(x):
        x[...] = x[...] * 2
        return np.sum(x) + 1

    way = "hdf5, contiguous" if kind == "hdf5" else kind
    x = store(tmp_path, way, np.full(shape, 3.0))
    assert tw.jit(double, strict=True)(x) == double(np.full(shape, 3.0))
    np.testing.assert_array_equal(x[...], np.full(shape, 6.0))


def test_the_fields_of_mapped_records_are_read_in_tiles(tmp_path):
    records = np.zeros(50_000, [("mass", ">f4"), ("place", "f8", 3)])
    records["mass"], records["place"] = integers(50_000), integers(50_000, 3)

    def moment(x):
        return (x["mass"][:, None] * x["place"]).sum(axis=0)

    assert_same(in_tiles(moment, store(tmp_path, "memmap", records)), moment(records))


@pytest.mark.parametrize("kind", DATASETS)
def test_chunks_that_were_never_written_have_the_fill_value(tmp_path, kind):
    x = hollow(tmp_path, kind, (300, 200), (100, 200))
    x[100:150] = 2
    assert tw.jit(np.sum, strict=True)(x) == 2 * 50 * 200


@pytest.mark.parametrize("codec", [None, zarr.codecs.BloscCodec(), zarr.codecs.GzipCodec()])
def test_any_of_zarrs_codecs_is_read(tmp_path, codec):
    x = zarr.create_array(tmp_path / "x", data=X, chunks=(100, 130), compressors=codec)
    assert_same(tw.jit(lambda x: x.max(axis=1), strict=True)(x), X.max(axis=1))


@pytest.mark.parametrize("way", ["memmap", "hdf5", "zarr", "zarr, sharded"])
def test_threads_that_share_chunks_lose_no_write(tmp_path, way):
    def spread(x, out):
        out[3:] = np.exp(x[:, None, :40] * x[:130, :40] / 100).sum(axis=-1)[3:]

    out, wanted = store(tmp_path, way, X), X.copy()
    jitted = tw.jit(spread, strict=True, threads=2)
    assert any(phase.threads == 2 for phase in jitted.explain(X, out).plans[0].phases)
    jitted(X, out)
    spread(X, wanted)
    assert_same(out[...], wanted)


# The order of reads and writes


@pytest.mark.parametrize("kind", FORMATS)
def test_a_file_is_updated_in_place_without_a_copy(tmp_path, kind):
    def centre(x):
        x -= x.max(axis=0)
        np.multiply(x, 2, out=x)
        return x

    x = store(tmp_path, kind, X)
    assert in_tiles(centre, x, writes=True) is x
    assert_same(x[...], centre(X.copy()))


@pytest.mark.parametrize("kind", FORMATS)
def test_a_write_that_overtakes_its_reads_is_copied_or_refused(tmp_path, kind):
    def flip(x):
        x[...] = x[::-1] + 1

    x = store(tmp_path, kind, X)
    tw.jit(flip, strict=True)(x)
    assert_same(x[...], X[::-1] + 1)
    with pytest.raises(tw.MemoryBudgetError, match="still to be read"):
        tw.jit(flip, memory="100MB")(hollow(tmp_path, kind, (10**6, 100), (1000, 100)))


@pytest.mark.parametrize("kind", FORMATS)
def test_two_objects_for_one_file_are_one_array(tmp_path, kind):
    def flip(x, out):
        before = x[0] * 1
        out[...] = x[::-1] * 2
        return before, x[0] + 0

    out = store(tmp_path, kind, X)
    reopen = {
        "memmap": lambda: np.load(out.filename, mmap_mode="r"),
        "hdf5": lambda: out.file["x"],
        "zarr": lambda: zarr.open_array(out.store.root, mode="r"),
    }
    assert_same(tw.jit(flip, strict=True, memory="20MB")(reopen[kind](), out), (X[0], 2 * X[-1]))
    assert_same(out[...], X[::-1] * 2)


@pytest.mark.parametrize("kind", DATASETS)
def test_reading_a_dataset_gives_a_copy_as_in_its_library(tmp_path, kind):
    def edit(x):
        assert isinstance(x, type(dataset))
        assert x.chunks == dataset.chunks
        rows = x[:10]
        rows += 1
        x[:5] = 0
        return rows, x[4:6]

    dataset = store(tmp_path, kind, X)
    assert_same(tw.jit(edit, strict=True)(dataset), (X[:10] + 1, X[4:6] * [[0], [1]]))
    assert_same(dataset[5:], X[5:])
    with pytest.raises(ValueError, match="read-only"):
        tw.jit(lambda x: x.T.fill(0))(dataset)


@pytest.mark.parametrize("kind", DATASETS)
def test_an_index_with_a_list_is_a_break_that_sees_earlier_writes(tmp_path, kind):
    def pick(x):
        x[...] = x * 2
        x[[1, 3], :] = 5
        return x[[0, 1], :] + 1

    x = store(tmp_path, kind, X)
    assert ["for a file" in each.reason for each in tw.jit(pick).explain(x).breaks] == [True, True]
    assert_same(x[...], X)
    assert_same(tw.jit(pick)(x), pick(X.copy()))


@pytest.mark.parametrize("kind", FORMATS)
def test_small_work_on_a_file_needs_no_compiler(tmp_path, kind, monkeypatch):
    def rows(x, out):
        for i in range(3):
            out[i] = x[i] * i
        return x[7].sum()

    monkeypatch.setattr(cache, "compiled", None)
    x, out, jitted = (
        store(tmp_path, kind, X),
        store(tmp_path, kind, X),
        tw.jit(rows, memory="2MB" if kind == "memmap" else "50MB"),
    )
    assert [jitted(x, out), jitted(x, out)] == [X[7].sum()] * 2
    assert_same(out[:4], X[:4] * [[0], [1], [2], [1]])


def test_a_copy_on_write_map_keeps_its_changes_and_its_file(tmp_path):
    path = store(tmp_path, "memmap", X).filename
    x = np.load(path, mmap_mode="c")
    x[::2] = 1

    def double(x):
        x *= 2
        return x.sum()

    assert tw.jit(double, strict=True, memory="200kB")(x) == 2 * (X[1::2].sum() + X[::2].size)
    assert x[0, 0] == 2
    assert_same(np.load(path), X)


def test_a_map_is_not_confused_with_a_later_file_of_its_name(tmp_path):
    x = store(tmp_path, "memmap", X)
    store(tmp_path, "memmap", X + 1).filename.replace(x.filename)
    assert in_tiles(np.sum, x) == X.sum()


# Datasets that objects hold


class Integrals:
    def __init__(self, block, out=None):
        self.block, self.out = block, out


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(
    "use",
    [lambda x: np.sum(x[:, 1:], axis=0), lambda x: np.asarray(x).T.max(axis=1), lambda x: np.einsum("ij,ij->j", x, x)],
)
def test_an_array_that_an_object_holds_is_read_in_one_pass(tmp_path, kind, use):
    held = Integrals(hollow(tmp_path, kind, (10**6, 100), (1000, 100)))
    report = tw.jit(lambda held: use(held.block), memory="20MB").explain(held)
    assert (report.breaks, report.read_bytes) == ((), pytest.approx(8e8, rel=0.02))


@pytest.mark.parametrize("kind", DATASETS)
def test_held_datasets_are_read_and_written_in_the_order_of_the_lines(tmp_path, kind):
    def update(held):
        first = held.block[...].sum(axis=0)
        held.block[0] = 9
        held.out[...] = held.block[...] * 2
        return first, held.out[0, 0]

    big = integers(2000, 130)
    held, plain = Integrals(store(tmp_path, kind, big), store(tmp_path, kind, big)), Integrals(big.copy(), big.copy())
    method = type(held.block).__getitem__
    assert_same(tw.jit(update, strict=True, memory="12MB")(held), update(plain))
    assert_same(held.out[...], plain.out)
    assert type(held.block).__getitem__ is method


def test_a_file_may_be_closed_before_its_readers_have_run(tmp_path):
    def total(path):
        with h5py.File(path) as file:
            sums = file["x"][...].sum(axis=0)
        return sums + 1

    x = store(tmp_path, "hdf5", X)
    path = x.file.filename
    x.file.close()
    assert tw.jit(total, memory="2MB").explain(path).read_bytes == X.nbytes
    assert_same(tw.jit(total, strict=True, memory="2MB")(path), X.sum(axis=0) + 1)


def test_h5py_may_ask_for_a_value_while_it_holds_its_lock(tmp_path):
    def save(x):
        x.file["sums"] = np.exp(x[...] / 9).sum(axis=0)

    x = store(tmp_path, "hdf5", big := integers(2000, 610))
    tw.jit(save, threads=2)(x)
    assert_same(x.file["sums"][...], np.exp(big / 9).sum(axis=0))


@pytest.mark.parametrize("kind", FORMATS)
def test_a_file_passes_through_nested_calls_gradients_and_executables(tmp_path, kind):
    x, w = store(tmp_path, kind, X), integers(130)
    inner = tw.jit(lambda x, w: ((x @ w) ** 2).sum())
    assert_same(tw.jit(lambda x, w: inner(x, w) + 1, strict=True)(x, w), ((X @ w) ** 2).sum() + 1)
    assert_same(tw.jit(tw.grad(inner, argnums=1))(x, w), 2 * X.T @ (X @ w))
    assert_same(inner.compile(x, w)(x, w), ((X @ w) ** 2).sum())


# Passes


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(
    ("function", "passes"),
    [
        (lambda x: x.var(axis=0), 1),
        (lambda x: x.T @ x, 1),
        (lambda x: (x.mean(axis=0), x.std(axis=0), x.max()), 1),
        (lambda x: x[:, 0] @ x[:, 99], 1),
        (lambda x: np.abs(x - x.mean(axis=0)).max(), 2),
        (lambda x: x[: 10**6].sum(), 0.1),
    ],
)
def test_a_file_is_read_no_more_often_than_the_formula_needs(tmp_path, kind, function, passes):
    report = tw.jit(function, memory="256MB", threads=2).explain(hollow(tmp_path, kind, (10**7, 100), (7000, 100)))
    assert report.read_bytes == pytest.approx(passes * 8e9, rel=0.02)
    assert report.peak_bytes <= 256e6


@pytest.mark.parametrize("kind", DATASETS)
@pytest.mark.parametrize("chunks", [(777, 310), (100_000, 3)])
def test_tiles_are_whole_chunks_of_the_file_that_is_read_and_of_that_written(tmp_path, kind, chunks):
    def scale(x, out):
        out[...] = x * 2

    x, out = (hollow(tmp_path, kind, (10**6, 1000), chunks) for _ in range(2))
    report = tw.jit(scale, memory="256MB", threads=2).explain(x, out)
    assert (report.read_bytes, report.written_bytes, report.result_bytes) == (8e9, 8e9, 0)
    assert "8.0 GB read, 8.0 GB written" in str(report)
    for tile in tiles_of(report):
        assert all(size % chunk == 0 or size == n for size, chunk, n in zip(tile, chunks, x.shape, strict=True))


@pytest.mark.parametrize("kind", FORMATS)
def test_a_write_and_a_reduction_share_a_pass(tmp_path, kind):
    def scale(x, out):
        out[...] = x * 2
        return x.sum(axis=0)

    x, out = (hollow(tmp_path, kind, (10**6, 100), (7000, 100)) for _ in range(2))
    assert tw.jit(scale, memory="256MB", threads=2).explain(x, out).read_bytes == pytest.approx(8e8, rel=0.02)


def test_the_bytes_reported_are_the_bytes_read(tmp_path, monkeypatch):
    x = store(tmp_path, "hdf5", integers(2100, 610))
    counts, cls = [], type(formats.as_file(x))
    read = cls._read_raw
    monkeypatch.setattr(cls, "_read_raw", lambda *arguments: counts.append(70 * 61 * 8) or read(*arguments))
    jitted = tw.jit(lambda x: np.abs(x - x.mean()).max(), memory="3MB", strict=True)
    jitted(x)
    assert sum(counts) == jitted.explain(x).read_bytes == 2 * x.nbytes


@pytest.mark.parametrize("other", [False, True])
def test_a_product_packs_a_large_chunk_in_stretches_and_reads_it_once(tmp_path, other):
    values = integers(45_011, 100, bound=1)
    with h5py.File(tmp_path / "x", "w") as file:
        x = file.create_dataset("x", data=values, chunks=(20_000, 100))
        y = values[::-1, :70] if other else None
        product = tw.jit(lambda x, y: x.T @ (x if y is None else y), memory="200MB", threads=2, strict=True)
        report = product.explain(x, y)
        assert report.read_bytes == values.nbytes
        assert all(step.extents[-1] < 20_000 for step in steps_of(report.plans[0], Pack))
        np.testing.assert_array_equal(product(x, y), values.T @ (values if y is None else y))


def test_a_thread_announces_its_next_tile_before_it_reads_this_one(tmp_path, monkeypatch):
    x = store(tmp_path, "memmap", integers(20_000, 50))
    events, cls = [], type(formats.as_file(x))
    read = cls.read
    monkeypatch.setattr(cls, "expect", lambda file, box: events.append(("expect", box)))
    monkeypatch.setattr(cls, "read", lambda file, box, tile: events.append(("read", box)) or read(file, box, tile))
    tw.jit(np.sum, memory="1MB", threads=1, strict=True)(x)
    boxes = [box for what, box in events if what == "read"]
    assert len(boxes) > 5
    assert all(events.index(("expect", boxes[n])) < events.index(("read", boxes[n - 1])) for n in range(2, len(boxes)))


# The variance in one pass


@pytest.mark.parametrize(("dtype", "mean"), [("float64", 1e12), ("float32", 1e4)])
@pytest.mark.parametrize("axis", [0, 1, None])
def test_a_variance_in_one_pass_survives_a_large_mean(tmp_path, dtype, mean, axis):
    x = (normal(3000, 70) + mean).astype(dtype)
    jitted, stored = tw.jit(lambda x: x.var(axis=axis), strict=True, memory="1MB"), store(tmp_path, "memmap", x)
    assert jitted.explain(stored).read_bytes == pytest.approx(x.nbytes, rel=0.1)
    exact = (x - mean).astype(np.longdouble).var(axis=axis)
    np.testing.assert_allclose(jitted(stored), exact, rtol=16 * np.finfo(dtype).eps)


def test_a_variance_in_one_pass_has_numpys_special_values(tmp_path):
    x = np.ones((5000, 6))
    x[0, 0], x[-1, 1], x[77, 2], x[:, 3], x[9, 4] = np.inf, -np.inf, np.nan, 2.0**600, 1e200
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(in_tiles(lambda x: x.var(axis=0), store(tmp_path, "memmap", x)), x.var(axis=0))


def test_deviations_from_anything_but_the_mean_are_not_a_variance(tmp_path):
    def squares(x):
        others = x.sum(axis=0) / 420, x[::-1, ::-1].mean(axis=0), x.mean(axis=1, keepdims=True)
        return tuple(((x - centre) ** 2).sum(axis=0) for centre in others)

    assert_same(in_tiles(squares, store(tmp_path, "memmap", X)), squares(X))


# Files as data


@pytest.mark.parametrize("kind", FORMATS)
def test_a_view_of_a_file_pickles_without_its_contents(tmp_path, kind):
    view = formats.as_file(store(tmp_path, kind, X)).select((None, range(400, 3, -7), 5))
    data = pickle.dumps(view)
    assert len(data) < X.nbytes / 50
    if kind == "hdf5":  # One process cannot have it open in two modes.
        view._whole._file.close()
    assert_same(pickle.loads(data).load(), X[None, 400:3:-7, 5])


def test_files_that_are_stored_alike_share_a_program_that_can_be_kept_on_disk(tmp_path, monkeypatch):
    found, compiled = [], cache.compiled
    monkeypatch.setattr(cache, "compiled", lambda *arguments: found.append(compiled(*arguments)) or found[-1])
    jitted = tw.jit(lambda x: x.min(axis=0), strict=True)
    for shift in (0, 1):
        assert_same(jitted(store(tmp_path, "zarr", X + shift)), X.min(axis=0) + shift)
    first, second = (each.program for each in found)
    assert first is second
    assert Image.from_bytes(first.image.to_bytes()) == first.image
