"""`Executable.export` and `tw.load`: what can be exported, what is refused, and what is checked on the way back."""

import collections
import dataclasses
import json
import multiprocessing
import pickle
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewise as tw
from native_tools import run, tool
from support import integers
from tilewise import pipeline
from tilewise.cli import main
from tilewise.errors import OverwriteError
from tilewise.export import manifest
from tilewise.trace import trees

Pair = collections.namedtuple("Pair", "low high")
WEIGHTS = integers(6, 40)
RECORD = np.dtype([("x", "f8", 2), ("tag", "u1"), ("v", "f8", 2)])


@dataclasses.dataclass
class State:
    x: np.ndarray
    step: float


@pytest.fixture(autouse=True)
def _needs_a_linker():
    tool("cc")


def exported(function, folder, *args, **options):
    tw.jit(function, strict=True, **options).compile(*args).export(folder)
    return tw.load(folder)


def assert_round_trip(function, folder, *args, **options):
    """The loaded function has NumPy's results, and leaves the arguments as NumPy does."""
    loaded = exported(function, folder, *args, **options)
    ours, theirs = (pickle.loads(pickle.dumps(args)) for _ in range(2))
    got, wanted = (loaded(*ours), ours), (function(*theirs), theirs)
    for a, b in zip(trees.leaves(got), trees.leaves(wanted), strict=True):
        assert type(a) is type(b)
        np.testing.assert_array_equal(a, b, strict=True)
    return got[0]


def records(count):
    made = np.zeros(count, RECORD)
    made["x"], made["v"], made["tag"] = integers(count, 2), integers(count, 2, seed=1), np.arange(count) % 200
    return made


def doubled(x):
    return 2 * x


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    tool("cc")
    folder = tmp_path_factory.mktemp("doubled")
    tw.jit(doubled, memory="3MB").compile(tw.spec(5)).export(folder)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def test_an_export_is_a_library_a_header_and_a_manifest(original):
    library = f"libdoubled.{'dylib' if sys.platform == 'darwin' else 'so'}"
    assert sorted(path.name for path in original.iterdir()) == ["doubled.h", "doubled.manifest.json", library]


def test_loading_compiles_nothing_and_needs_no_linker(original):
    script = """import sys; sys.modules["llvmlite"] = None
import numpy as np, tilewise as tw
f = tw.load(sys.argv[1]); print(isinstance(f, tw.Executable), f(np.ones(5)).sum(), f.explain().result_bytes, f)"""
    assert run(sys.executable, "-c", script, original) == "True 10.0 40 <Executable doubled(x: float64[5])>\n"


def test_results_may_be_views_repeats_scalars_and_captured_arrays(tmp_path):
    def function(x):
        y, z = x + 1, x.T * 2
        return x, x[::-2, 1], y, y, y.T, y.reshape(-1), z, z[:, ::-1], x.sum(), x[1, 2], WEIGHTS, np.float32(2), x[:0]

    assert all(np.asarray(each).flags.c_contiguous for each in assert_round_trip(function, tmp_path, integers(5, 6)))


@pytest.mark.parametrize("function", [lambda x: x, lambda x: (None, x.shape, "text"), lambda x: x[:0] + 1])
def test_a_function_may_compute_nothing(function, tmp_path):
    assert_round_trip(function, tmp_path, integers(4))


def test_a_result_in_another_order_is_not_held_twice(tmp_path):
    loaded = exported(lambda x: x.T + 1, tmp_path, tw.spec((1000, 2000)), memory="1MB")
    assert loaded.explain().peak_bytes <= 10**6
    assert loaded(x := integers(1000, 2000)).tobytes() == (x.T + 1).tobytes()


def test_complex_half_and_bool_arrays_keep_their_dtypes(tmp_path):
    def function(z, h, mask):
        return z * z.conj(), z.imag, (z @ z.T).real, h + h, ~mask, np.argmax(z.real, axis=1)

    z = (integers(3, 4) + 1j * integers(3, 4, seed=1)).astype("complex64")
    assert_round_trip(function, tmp_path, z, integers(7, dtype="float16"), integers(7) > 0)


def test_records_may_be_read_and_returned(tmp_path):
    assert_round_trip(lambda p: (p["x"] + p["tag"][:, None], p[::2], p["v"]), tmp_path, records(9))


def test_containers_and_constants_come_back(tmp_path):
    def function(state, *rest, scale=2, options=None):
        return {
            "pair": Pair(state.x.min(), rest[0]["w"] * state.step),
            3: [None, 1.5, "a"],
            "state": State(state.x, 1j),
        }

    arguments = State(integers(3), 0.5), {"w": integers(2), 1: np.float32(3)}, np.sum
    result = assert_round_trip(function, tmp_path, *arguments)
    assert (result["pair"]._fields, result[3], result["state"].step) == (("low", "high"), [None, 1.5, "a"], 1j)

    loaded = tw.load(tmp_path)
    with pytest.raises(ValueError, match=r"compiled for `state.step` as 0.5, and was given 0.25"):
        loaded(State(integers(3), 0.25), *arguments[1:])
    with pytest.raises(ValueError, match="as sum, and was given prod"):
        loaded(*arguments[:2], np.prod)
    with pytest.raises(TypeError, match=r"compiled for `rest\[0\]`"):
        loaded(arguments[0], {"v": integers(2)}, np.sum)
    with pytest.raises(TypeError, match="compiled for the arguments state, rest, and was given state, rest, scale"):
        loaded(*arguments, scale=3)


def test_captured_arrays_go_into_the_library_as_they_were_at_compilation(tmp_path):
    weights = WEIGHTS.copy()
    executable = tw.jit(lambda x: x @ weights + weights[::-1, ::2].sum() + np.broadcast_to(weights[0], (5, 40)))
    executable = executable.compile(x := integers(5, 6))
    weights[:] = 0
    executable.export(tmp_path)
    np.testing.assert_array_equal(tw.load(tmp_path)(x), x @ WEIGHTS + WEIGHTS[::-1, ::2].sum() + WEIGHTS[0])


@pytest.mark.parametrize("view", [np.asfortranarray, lambda x: x[::-1, ::2], lambda x: np.broadcast_to(x[0], x.shape)])
def test_a_library_takes_the_strides_of_its_example_and_load_copies_to_them(view, tmp_path):
    x = view(integers(4, 6))
    loaded = exported(doubled, tmp_path, x)
    assert json.loads((tmp_path / "doubled.manifest.json").read_text())["tensors"][0]["strides_bytes"] == [*x.strides]
    np.testing.assert_array_equal([loaded(x), loaded(x.copy(order="C"))], [2 * x] * 2)
    if 0 in x.strides:
        with pytest.raises(ValueError, match="repeat elements"):
            loaded(integers(4, 6))


def test_writes_to_arguments_reach_the_callers_arrays(tmp_path):
    def step(p, u):
        p["v"] -= p["x"]
        p["x"] += 2 * p["v"]
        u[1:] = u[:-1] + u[1:]
        return u.sum(), p["x"]

    assert_round_trip(step, tmp_path, records(3000), integers(5000), threads=2)
    tensors = json.loads((tmp_path / "step.manifest.json").read_text())["tensors"]
    assert [tensor["access"] for tensor in tensors] == ["update", "update", "write", "write"]

    spread = np.zeros(10000)
    spread[::2] = 1
    tw.load(tmp_path)(records(3000), spread[::2])
    assert (spread[0], spread[2::2].min(), spread[1::2].max()) == (1, 2, 0)
    with pytest.raises(ValueError, match="read-only"):
        tw.load(tmp_path)(records(3000), np.broadcast_to(1.0, 5000))


def test_a_loop_of_writes_is_exported_whole(tmp_path):
    def relax(u):
        rows = np.zeros((6, len(u)))
        for n in range(6):
            u[1:-1] = u[:-2] - u[2:] + n
            rows[n] = u
        return rows

    assert_round_trip(relax, tmp_path, integers(20000), memory="1MB")


@pytest.mark.parametrize("dtype", ["float32", "complex128", "uint8"])
def test_a_few_elements_may_be_written_at_positions_that_are_data(dtype, tmp_path):
    def deposit(grid, i, j, values):
        grid[i, j] = values
        np.add.at(grid, i, values[0])
        np.subtract.at(grid[::-1], (j, i), values)
        if grid.dtype.kind != "c":
            np.maximum.at(grid, (i, j), values + 3)
            np.multiply.at(grid, (j, j), values)

    i, j = np.array([3, -1, 3, 0]), np.array([5, 2, 5, -7])
    assert_round_trip(deposit, tmp_path, integers(300, 200, 3, dtype=dtype), i, j, integers(4, 3, dtype=dtype))
    with pytest.raises(IndexError, match="index 300 is out of bounds"):
        tw.load(tmp_path)(np.zeros((300, 200, 3), dtype), i + 300, j, np.zeros((4, 3), dtype))


def test_a_write_that_another_processors_plan_cannot_make_in_place_goes_through_scratch(tmp_path, monkeypatch):
    def bump(x):
        x += 1

    executable, make_plan = tw.jit(bump).compile(x := integers(50000)), pipeline.make_plan

    def never_in_place(graph, *others):
        if any(output.overlaps for output in graph.outputs):
            raise OverwriteError(frozenset())
        return make_plan(graph, *others)

    monkeypatch.setattr(pipeline, "make_plan", never_in_place)
    executable.export(tmp_path)
    tw.load(tmp_path)(x)
    np.testing.assert_array_equal(x, integers(50000) + 1)
    assert tw.load(tmp_path).explain().peak_bytes >= x.nbytes


def test_an_index_out_of_range_is_an_error_that_names_the_line(tmp_path):
    def lookup(table, index):
        return table[index + 1] * 2

    table = integers(10, 3)
    assert_round_trip(lookup, tmp_path, table, np.array([0, -4, 8]))
    line = lookup.__code__.co_firstlineno + 1
    with pytest.raises(IndexError, match=rf"lookup: index -12 is out of bounds .* size 10 \(test_export.py:{line}\)"):
        tw.load(tmp_path)(table, np.array([0, -13, 8]))


def test_a_function_with_a_break_refuses_to_export_and_names_the_line(tmp_path):
    def spectrum(x):
        y = x @ x.T
        return np.linalg.eigvals(y)

    with pytest.raises(tw.GraphBreakError, match=f"test_export.py:{spectrum.__code__.co_firstlineno + 2}: "):
        tw.jit(spectrum).compile(tw.spec((4, 4))).export(tmp_path)
    assert not any(tmp_path.iterdir())


def test_a_plan_that_calls_into_python_refuses_to_export_and_names_the_line(tmp_path):
    def sorted_rows(x):
        call = x._call
        doubled = call.read(2 * x)
        value = call.record("opaque", (doubled,), (("function", np.sort), ("batch", 1)), x.shape, x.dtype)
        return call.new(value, x.shape, x.dtype, (0, 1))

    executable = tw.jit(sorted_rows).compile(tw.spec((50, 4)))
    with pytest.raises(tw.GraphBreakError, match=r"test_export.py:\d+: this operation calls into Python"):
        executable.export(tmp_path)


def test_a_recording_that_runs_eagerly_refuses_to_export_and_names_the_line(tmp_path):
    y = np.ones(3)
    with tw.trace.Tracer() as tracer, tw.trace.op_scope("exp", "gpu", y.dtype, y.shape) as op:
        op.set_io([np.zeros(3)], y)
    with pytest.raises(tw.GraphBreakError, match=r"test_export.py:\d+: .*'exp' is on"):
        tracer.compile(y).export(tmp_path)


@pytest.mark.parametrize(
    ("function", "example", "cause"),
    [
        (lambda x: (x + 1, len), np.ones(2), "only arrays, numbers, text and None"),
        (doubled, np.ones(2, ">f8" if sys.byteorder == "little" else "<f8"), "DLPack has no"),
        (doubled, records(4)["x"], "not whole elements"),
    ],
)
def test_what_the_abi_cannot_carry_is_refused(function, example, cause, tmp_path):
    with pytest.raises(tw.ExportError, match=cause):
        tw.jit(function).compile(example).export(tmp_path)


def test_a_wrong_argument_to_a_loaded_function_is_named(original):
    loaded = tw.load(original)
    with pytest.raises(ValueError, match=r"`x` as float64\[5\], and was given float64\[6\]"):
        loaded(np.ones(6))
    for wrong in (np.ones(5, "f4"), None, [1.0] * 5):
        with pytest.raises(TypeError, match=r"`x` as float64\[5\], and was given"):
            loaded(wrong)
    with pytest.raises(TypeError, match="too many"):
        loaded(np.ones(5), 1)


def test_a_loaded_function_may_be_called_from_a_jitted_one(tmp_path):
    def bump(x):
        x += 1
        return x.sum()

    loaded = exported(bump, tmp_path, tw.spec(5))

    @tw.jit(min_work=0)
    def outer(x):
        y = x * 2
        before = y + 0
        return loaded(y), y - before, loaded(x)

    total, change, _ = outer(x := np.ones(5))
    assert (total, change.tolist(), x.tolist()) == (15, [1] * 5, [2] * 5)


def test_a_loaded_function_pickles_and_exports_a_copy_of_itself(original, tmp_path):
    loaded = pickle.loads(pickle.dumps(tw.load(original)))
    loaded.export(tmp_path)
    assert tw.load(tmp_path)(x=np.ones(5))[0] == 2
    assert "of the budget of 3" in str(loaded.explain())
    with pytest.raises(tw.ExportError, match="compile it again"):
        loaded.export(tmp_path, name="other")


def test_exporting_again_to_one_directory_gives_the_new_code_and_leaves_the_old_working(tmp_path):
    first, second = (exported(lambda x, n=n: x + n, tmp_path, np.zeros(3)) for n in (1, 2))
    assert (first(np.zeros(3))[0], second(np.zeros(3))[0]) == (1, 2)


def test_several_exports_share_a_directory_and_are_chosen_by_name(folder):
    tw.jit(np.negative).compile(tw.spec(5)).export(folder)
    assert [tw.load(folder, name)(np.ones(5))[0] for name in ("doubled", "negative")] == [2, -1]
    with pytest.raises(tw.ExportError, match=r"'doubled' .* has the same file names"):
        tw.jit(np.negative).compile(tw.spec(5)).export(folder, name="_doubled")
    with pytest.raises(tw.ExportError, match=r"are: doubled, negative\. Choose one"):
        tw.load(folder)


def all_pairs(x):
    return np.abs(x[:, None] - x).sum(axis=1)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning", "ignore:.*fork.*:RuntimeWarning")
def test_a_library_can_be_called_from_many_threads_and_after_a_fork(tmp_path):
    loaded, inputs = exported(all_pairs, tmp_path, tw.spec(2000), threads=3), [integers(2000, seed=n) for n in range(8)]
    with tw.options(threads=3), ThreadPoolExecutor(8) as pool:
        np.testing.assert_array_equal([*pool.map(loaded, inputs)], [*map(all_pairs, inputs)])
    with multiprocessing.get_context("fork").Pool(1) as pool:
        np.testing.assert_array_equal(pool.apply(loaded, inputs[:1]), all_pairs(inputs[0]))


def test_ctrl_c_stops_a_loaded_function_that_would_run_for_hours(tmp_path):
    loaded = exported(all_pairs, tmp_path, tw.spec(10**7, "f4"), threads=2)
    x, timer = np.zeros(10**7, "f4"), threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGINT])
    with pytest.raises(KeyboardInterrupt):
        timer.start() or loaded(x)


def edit(folder, change, sign=False):
    path = folder / "doubled.manifest.json"
    data = json.loads(path.read_text())
    change(data)
    if sign:
        del data["checksum"]
        data["checksum"] = manifest._checksum(data)
    path.write_text(json.dumps(data))


def test_a_newer_version_is_refused_as_newer_whatever_else_has_changed(folder):
    edit(folder, lambda data: data.update(version=manifest.VERSION + 1, tensors=None))
    with pytest.raises(tw.ExportError, match=r"version 2, which is newer .* Upgrade tilewise"):
        tw.load(folder)


def test_keys_that_a_later_release_adds_are_ignored(folder):
    edit(folder, lambda data: data.update(comment="new"), sign=True)
    assert tw.load(folder)(np.ones(5))[0] == 2


@pytest.mark.parametrize(
    ("change", "sign", "cause"),
    [
        (lambda data: data["tensors"][0].update(shape=[6]), False, "checksum"),
        (lambda data: data.update(version="1"), False, "its version is '1'"),
        (dict.clear, False, "its format"),
        (lambda data: data.pop("tensors"), True, "lacks the key 'tensors'"),
        (lambda data: data["tensors"][0].update(dtype="nonsense"), True, "nonsense"),
        (lambda data: data["library"].update(file="../libdoubled.so"), True, "its library is"),
        (lambda data: data.update(parameters=[{"name": "x"}]), True, "lacks the key"),
        (lambda data: data.update(result={"tensor": 7, "scalar": False}), True, "tensor"),
    ],
)
def test_a_damaged_manifest_is_refused_with_the_cause(folder, change, sign, cause):
    edit(folder, change, sign)
    with pytest.raises(tw.ExportError, match=rf"doubled\.manifest\.json is damaged: .*{cause}"):
        tw.load(folder)


@pytest.mark.parametrize("pattern", ["*.json", "lib*"])
@pytest.mark.parametrize("damage", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:99] + b"\xff" + b[100:]])
def test_a_truncated_or_altered_file_is_refused_before_it_is_loaded(folder, pattern, damage, capsys):
    (path,) = folder.glob(pattern)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(tw.ExportError, match=f"{path.name} is damaged"):
        tw.load(folder)
    assert main(["stubgen", str(folder), "--lang", "c", "--out", str(folder / "out")]) == 1
    assert f"{path.name} is damaged" in capsys.readouterr().err


def test_a_missing_file_or_another_machine_is_named(folder, tmp_path):
    edit(folder, lambda data: data["library"].update(machine="sparc"), sign=True)
    with pytest.raises(tw.ExportError, match="on sparc, not"):
        tw.load(folder)
    next(folder.glob("lib*")).unlink()
    for path, cause in (
        (folder, "cannot read .*libdoubled"),
        (tmp_path, "holds no export"),
        (tmp_path / "no", "No such"),
    ):
        with pytest.raises(tw.ExportError, match=cause):
            tw.load(path)


def test_a_missing_or_failing_linker_is_a_clear_error_and_the_earlier_export_stays(folder, monkeypatch):
    executable = tw.jit(lambda x: 3 * x).compile(tw.spec(5))
    monkeypatch.setenv("CC", tool("false"))
    with pytest.raises(tw.ExportError, match="the linker failed with status 1"):
        executable.export(folder, name="doubled")
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(folder))
    with pytest.raises(tw.ExportError, match="needs a linker, and none of cc, gcc"):
        executable.export(folder, name="doubled")
    assert tw.load(folder)(np.ones(5))[0] == 2


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux links without a compiler's driver")
def test_a_linker_without_a_compiler_is_enough(tmp_path, monkeypatch):
    (tmp_path / "ld").symlink_to(tool("ld"))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("TILEWISE_CPU", "x86-64")  # Its floor is the C library's.
    assert_round_trip(lambda x: np.floor(x / 3), tmp_path / "out", integers(9))


def test_a_bad_processor_or_directory_is_refused_and_a_users_file_is_kept(tmp_path):
    executable = tw.jit(doubled).compile(tw.spec(5))
    with pytest.raises(ValueError, match=r"cpu='haswel'.*Did you mean 'haswell'"):
        executable.export(tmp_path, cpu="haswel")
    (tmp_path / "doubled.h").write_text("mine")
    with pytest.raises(tw.ExportError, match="was not made by tilewise"):
        executable.export(tmp_path)
    with pytest.raises(tw.ExportError, match="cannot write"):
        executable.export(tmp_path / "doubled.h")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_stubgen_refuses_what_it_cannot_do_and_keeps_a_users_crate(folder, original, tmp_path, capsys):
    for arguments, cause in (([], "nothing to write"), (["--lang", "c"], "go together")):
        with pytest.raises(SystemExit):
            main(["stubgen", str(folder), *arguments])
        assert cause in capsys.readouterr().err
    assert main(["stubgen", str(folder), str(original), "--lang", "c", "--out", str(tmp_path)]) == 1
    assert "two exports are named 'doubled'" in capsys.readouterr().err
    (tmp_path / "Cargo.toml").write_text("mine")
    assert main(["stubgen", str(folder), "--lang", "rust", "--out", str(tmp_path)]) == 1
    assert (tmp_path / "Cargo.toml").read_text() == "mine"
