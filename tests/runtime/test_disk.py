"""The disk cache saves a second process its compiling, and nothing that befalls it changes a result."""

import errno
import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tilewise as tw
from support import integers, plan_of
from tilewise import cli, pipeline, version
from tilewise.llvm import machine
from tilewise.runtime import disk, keys
from tilewise.runtime.callbacks import Callback
from tilewise.runtime.image import Image
from tilewise.trace import cache

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions and limits")
X = integers(20, 30)


def body(x):
    return (x @ x.T + 2).max(axis=0)


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWISE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("TILEWISE_CACHE_SIZE")
    monkeypatch.setattr(keys, "source", lambda: keys.SOURCE_AT_IMPORT)
    return disk.configured()


@pytest.fixture
def compiles(monkeypatch):
    """Call a function as a new process would, check the result, and return whether that took a compilation."""
    plans, make_plan = [], pipeline.make_plan
    monkeypatch.setattr(pipeline, "make_plan", lambda *arguments: plans.append(1) or make_plan(*arguments))

    def call(function=body, x=X, **options):
        cache.clear()
        plans.clear()
        np.testing.assert_array_equal(tw.jit(function, strict=True, **options)(x), function(x), strict=True)
        return bool(plans)

    return call


SCRIPT = """
    x = np.arange(600.0).reshape(20, 30)
    body = lambda x: np.einsum("ij,kj,kl->il", x, x, x).max(axis=0)
    right = np.array_equal(tw.jit(body, strict=True, memory="64MB")(x), body(x))
    print(right, any(name in sys.modules for name in ("tilewise.schedule", "tilewise.loops", "opt_einsum")))
"""


def test_processes_may_race_to_write_and_a_later_one_imports_neither_scheduler_nor_code_generator(python, store):
    with ThreadPoolExecutor(2) as threads:
        assert all(output.startswith("True") for output in threads.map(python, [SCRIPT] * 2))
    assert len(store.entries()) == 1
    assert python(SCRIPT) == "True False"


def test_a_reader_among_racing_writers_sees_a_whole_entry(store):
    contents = [bytes([n]) * 100_000 for n in range(8)]

    def race(mine):
        return [store.write(b"key", mine) or store.read(b"key") for _ in range(20)]

    with ThreadPoolExecutor(8) as threads:
        assert {seen for each in threads.map(race, contents) for seen in each} <= set(contents)


def test_an_image_is_stored_as_text_and_machine_code():
    image = pipeline.make_image(plan_of(body, X))
    stored = image.to_bytes()
    assert Image.from_bytes(stored) == image
    assert stored.startswith(b"[[")
    assert stored.endswith(b"\n" + b"".join(unit.code for unit in image.units))


def test_a_program_for_other_work_or_options_is_not_used(compiles, monkeypatch):
    assert (compiles(), compiles()) == (True, False)
    assert compiles(lambda x: (x @ x.T + 3).max(axis=0))
    assert compiles(lambda x: (x @ x.T + 2).max(axis=1))
    assert all(compiles(x=x) for x in (X[:-1], X.astype("float32"), np.asfortranarray(X)))
    assert compiles(memory="77MB")
    assert compiles(threads=7)
    assert not compiles(lambda y: (y @ y.T + 2).max(axis=0), progress=False)
    monkeypatch.setenv("TILEWISE_CPU", "nehalem")
    assert compiles()


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (version, "VERSION", "99"),
        (keys, "SOURCE_AT_IMPORT", ("edited",)),
        (machine.llvm, "llvm_version_info", (99, 0, 0)),
        (machine, "_host_features", lambda: {"imaginary": True}),
    ],
)
def test_a_program_from_another_compiler_or_processor_is_not_used(compiles, monkeypatch, owner, name, value):
    compiles()
    monkeypatch.setattr(owner, name, value)
    assert compiles()


def test_an_edit_to_any_module_changes_what_stands_for_the_source(tmp_path):
    (module := tmp_path / "loops" / "fused.py").parent.mkdir()
    module.write_text("a = 1")
    before = list(keys._modules(tmp_path))
    module.write_text("a = 2")
    os.utime(module, ns=(0, before[0][2] + 10**9))
    assert list(keys._modules(tmp_path)) != before


def test_a_program_that_calls_back_into_python_is_not_stored():
    assert pipeline.make_image(plan_of(body, X))._replace(callbacks=(Callback(np.sort, 1, ()),)).to_bytes() is None


def test_a_process_whose_source_was_edited_as_it_ran_stores_nothing(compiles, store, monkeypatch):
    monkeypatch.setattr(keys, "source", lambda: ("edited",))
    assert compiles()
    assert not store.entries()


def test_values_that_are_equal_but_mean_different_things_have_different_keys():
    values = [
        1,
        True,
        1.0,
        np.float32(1),
        np.int8(1),
        "1",
        b"1",
        (1,),
        0.0,
        -0.0,
        range(0),
        range(1, 1),
        np.dot,
        np.matmul,
    ]
    assert len({keys.spell(value) for value in values}) == len(values)
    with pytest.raises(keys.UnspellableError):
        keys.spell(("opaque", body))


def test_the_warning_of_recomputation_is_not_lost_to_the_cache(compiles):
    def layers(x):
        for _ in range(3):
            x = np.maximum(x @ x.T, 1) % 3
        return x.sum()

    for _ in range(2):
        with pytest.warns(tw.RecomputeWarning):
            compiles(layers, integers(48, 48), memory="12kB", threads=1)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:20],
        lambda data: data[:-1],
        lambda data: data + b"\0",
        lambda data: bytes(len(data)),
        lambda data: data.replace(b"[20]", b"[21]"),
        lambda data: data[:-900] + bytes([data[-900] ^ 1]) + data[-899:],
    ],
)
def test_a_truncated_or_altered_entry_is_replaced(compiles, store, damage):
    compiles()
    (entry,) = store.entries()
    entry.path.write_bytes(damage(entry.path.read_bytes()))
    assert (compiles(), compiles()) == (True, False)


def test_an_entry_under_the_name_of_another_is_not_used(compiles, store):
    compiles()
    compiles(np.negative)
    first, second = store.entries()
    first.path.write_bytes(second.path.read_bytes())
    assert compiles() + compiles(np.negative) == 1


@posix
def test_a_killed_writer_leaves_only_a_part_that_is_counted_and_cleared(store):
    script = """
import os, pathlib
from tilewise.runtime import disk
pathlib.Path.replace = lambda *paths: os.kill(os.getpid(), 9)
disk.configured().write(b"key", b"old")
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -9
    assert store.read(b"key") is None
    store.write(b"key", b"new")
    assert (store.read(b"key"), len(store.entries())) == (b"new", 2)
    store.clear()
    assert not store.entries()


@posix
def test_a_full_disk_costs_only_the_entry(compiles, store):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        assert compiles()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not store.entries()


def test_a_read_only_cache_is_still_read(compiles, monkeypatch):
    def refuse(*arguments, **keywords):
        raise OSError(errno.EROFS, "Read-only file system")

    compiles()
    for name in ("open", "mkdir", "replace", "unlink", "utime", "chmod"):  # Permissions would not stop root.
        monkeypatch.setattr(os, name, refuse)
    outcomes = compiles(), compiles(np.negative), compiles(np.negative)
    monkeypatch.undo()
    assert outcomes == (False, True, True)


def test_a_directory_that_cannot_be_made_is_no_error(compiles, tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert (compiles(), compiles()) == (True, True)


@posix
def test_the_cache_is_private_whatever_the_umask(compiles, store):
    umask = os.umask(0)
    try:
        compiles()
    finally:
        os.umask(umask)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (store.directory, *store.directory.rglob("*"))} == {
        0o700,
        0o600,
    }
    store.directory.chmod(0o777)
    assert not compiles()
    assert stat.S_IMODE(store.directory.stat().st_mode) == 0o700


@posix
def test_code_that_another_user_could_have_written_is_not_run(compiles, store, monkeypatch):
    compiles()
    store.entries()[0].path.chmod(0o666)
    assert compiles()
    store.write(b"key", b"code")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert store.read(b"key") is None


def test_the_size_is_bounded_and_what_was_used_last_stays(store):
    small = store._replace(limit_bytes=16 * 20_000)
    for number in range(300):
        small.write(b"%d" % number, bytes(4000))
        os.utime(small._path(b"%d" % number), (number, number))
        assert small.read(b"0") is not None
    assert 40 < len(small.entries()) <= 64
    small.write(b"large", bytes(100_000))
    assert sum(entry.path.stat().st_size for entry in small.entries()) <= small.limit_bytes


def test_a_size_of_zero_turns_it_off_and_a_bad_one_is_named(compiles, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWISE_CACHE_SIZE", "0")
    assert (compiles(), compiles()) == (True, True)
    assert not (tmp_path / "cache").exists()
    monkeypatch.setenv("TILEWISE_CACHE_SIZE", "lots")
    with pytest.raises(ValueError, match="TILEWISE_CACHE_SIZE='lots'"):
        compiles()


@pytest.mark.skipif(sys.platform != "linux", reason="the place depends on the system")
def test_the_default_place_is_the_users_cache_directory(monkeypatch, tmp_path):
    monkeypatch.delenv("TILEWISE_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert disk.configured().directory.parent == tmp_path / "tilewise"


def test_the_command_shows_the_cache_and_clears_only_its_own_files(compiles, store, capsys):
    def output(action):
        assert cli.main(["cache", action]) == 0
        return " ".join(capsys.readouterr().out.split())

    assert f"directory {store.directory} entries 0" in output("info")
    compiles()
    assert "entries 1" in output("info")
    (notes := Path(store.entries()[0].path.parent, "notes.txt")).write_text("mine")
    assert output("clear").startswith("Removed 1 entry")
    assert notes.exists()
    assert compiles()
