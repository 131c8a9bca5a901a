"""Code for other processors: older x86 on this host, and AArch64 under an emulator."""

import platform
import shutil
import struct
import subprocess

import llvmlite.binding as llvm
import numpy as np
import pytest

from support import assert_as_accurate, assert_exact, integers, normal
from tilewise import pipeline, target
from tilewise.llvm import machine
from tilewise.options import resolve
from tilewise.runtime import arrays
from tilewise.runtime.abi import Job
from tilewise.trace.graphs import traced_graph


def exact_work(a, b, k):
    scores = a @ b.T
    return (
        np.maximum(scores, 0) @ b,
        scores.argmax(axis=1),
        np.floor(a / 3)[::-1, ::2].T,
        np.where(a > b, a, -b).sum(axis=0),
        (k // 3 + k % 5 * k).max(axis=1),
        (k @ k.T > 0).any(axis=0),
        np.sort(a, axis=1)[:, :2],
    )


def rounded_work(x):
    weights = np.exp(x - x.max(axis=1, keepdims=True))
    return (weights / weights.sum(axis=1, keepdims=True)) @ x.T, np.sin(x) + np.tanh(x), np.log(np.sqrt(x * x + 1))


def exact_arguments(dtype):
    return integers(67, 45, dtype=dtype), integers(67, 45, dtype=dtype, seed=1), integers(21, 35, dtype="int32")


@pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="needs x86")
@pytest.mark.parametrize(("cpu", "absent"), [("x86-64", "%ymm"), ("haswell", "%zmm")])
def test_an_older_processor_gets_only_its_own_registers_and_the_right_answers(monkeypatch, capsys, cpu, absent):
    monkeypatch.setenv("TILEWISE_CPU", cpu)
    assert_as_accurate(rounded_work, normal(50, 70, dtype="float32"))
    monkeypatch.setenv("TILEWISE_DUMP", "asm")
    assert_exact(exact_work, *exact_arguments("float64"), memory="60kB", threads=2)
    listing = capsys.readouterr().err
    assert "%xmm" in listing
    assert absent not in listing


# It reads the arrays from standard input, runs the driver on each thread, and writes the arrays back.
HARNESS = """
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
{declarations}
{tables}
long phases[] = {{{phases}}}, counters[{counters}], sizes[] = {{{sizes}}}, job[{arena} + 1 + {arrays}];

void *work(void *thread) {{ ((void (*)(long *, long)){drive})(job, (long)thread); return 0; }}

int main(void) {{
    {fields}
    job[{arena}] = (long)aligned_alloc(4096, {arena_bytes} / 4096 * 4096 + 4096);
    for (int n = 0; n < {arrays}; n++)
        if (fread((void *)(job[{arena} + 1 + n] = (long)malloc(sizes[n])), sizes[n], 1, stdin) != 1) return 1;
    pthread_t threads[{threads}];
    for (long n = 0; n < {threads}; n++) pthread_create(&threads[n], 0, work, (void *)n);
    for (long n = 0; n < {threads}; n++) pthread_join(threads[n], 0);
    for (int n = 0; n < {arrays}; n++) fwrite((void *)job[{arena} + 1 + n], sizes[n], 1, stdout);
}}
"""


def harness(image, sizes):
    def words(values):
        return ", ".join(f"(long){getattr(value, 'name', value)}" for value in values) or "0"

    names = [f"numbers{n}" for n in range(len(image.phases))]
    fields = {Job.PHASE_COUNT: len(names), Job.PHASES: "phases", Job.COUNTERS: "counters", Job.YIELD: "sched_yield"}
    return HARNESS.format(
        declarations="".join(f"void {name}(void);" for name in image.units[0].names),
        tables="".join(f"long {n}[] = {{{words(p.numbers)}}};" for n, p in zip(names, image.phases, strict=True)),
        phases=words(word for row in image.rows(names) for word in row.values()),
        fields="".join(f"job[{int(field)}] = (long){value};" for field, value in fields.items()),
        counters=image.counters,
        sizes=words(sizes),
        arrays=len(sizes),
        arena=int(Job.ARENA),
        arena_bytes=image.arena_bytes,
        drive=image.drive.name,
        threads=image.threads,
    )


def compile_for_aarch64(text, processor):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    arm = llvm.Target.from_triple("aarch64-unknown-linux-gnu")
    back_end = arm.create_target_machine(cpu=processor.name, opt=2, reloc="pic", codemodel="small")
    return back_end.emit_object(machine._optimised(text, back_end))


def run_on_aarch64(directory, function, *arguments):
    """The function must read all of its arguments."""
    options = resolve({"memory": 200_000, "threads": 2})
    plan = pipeline.make_plan(traced_graph(function, *arguments), options, target.named("neoverse-n1"))
    (image,) = pipeline.make_standalone_images([plan], compile_for_aarch64)
    assert struct.unpack_from("<H", image.units[0].code, 18) == (183,), "the ELF header names AArch64"
    results = [arrays.allocator(result)() for result in image.results]
    memories = [array if array.base is None else array.base for array in (*arguments, *results)]
    (directory / "code.o").write_bytes(image.units[0].code)
    (directory / "main.c").write_text(harness(image, [memory.nbytes for memory in memories]))
    subprocess.run(["aarch64-linux-gnu-gcc", "-static", "main.c", "code.o", "-lm"], cwd=directory, check=True)
    given = b"".join(memory.tobytes() for memory in memories)
    output = subprocess.check_output(["qemu-aarch64", "-cpu", "neoverse-n1", "./a.out"], cwd=directory, input=given)
    for memory in reversed(memories[len(arguments) :]):
        memory[...] = np.frombuffer(output[-memory.nbytes :], memory.dtype).reshape(memory.shape)
        output = output[: -memory.nbytes]
    return results


@pytest.mark.skipif(
    not (shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-gcc")),
    reason="needs qemu-user and gcc-aarch64-linux-gnu",
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_code_for_aarch64_gives_numpys_answers(tmp_path, dtype):
    def both(a, b, k, x):
        *exact, ends = exact_work(a, b, k)
        return *(each.copy() for each in exact), ends + 0, *rounded_work(x)

    arguments = *exact_arguments(dtype), normal(150, 70, dtype=dtype)
    got, wanted = run_on_aarch64(tmp_path, both, *arguments), both(*arguments)
    for a, b in zip(got[:-3], wanted[:-3], strict=True):
        np.testing.assert_array_equal(a, b, strict=True)
    for a, b in zip(got[-3:], wanted[-3:], strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=16 * np.finfo(dtype).eps * np.abs(b).max(), strict=True)


def test_a_call_needs_nothing_that_only_linux_has(python):
    script = """
        import builtins, io, mmap

        for module, prefixes in [(os, ("sched_", "fork", "register_at_fork")), (mmap, ("MADV_", "MAP_"))]:
            for name in [name for name in vars(module) if name.startswith(prefixes)]:
                delattr(module, name)

        def without_proc(real):
            def call(path=".", *arguments, **keywords):
                if str(path).startswith(("/proc", "/sys")):
                    raise FileNotFoundError(2, "No such file or directory", path)
                return real(path, *arguments, **keywords)
            return call

        builtins.open = io.open = without_proc(io.open)
        os.stat, os.scandir = without_proc(os.stat), without_proc(os.scandir)
        x = np.ones((1500, 200))
        print(tw.jit(lambda x: (np.maximum(x @ x.T, 0) @ x).max(), strict=True)(x))
    """
    assert python(script) == "300000.0"


def test_addresses_are_the_same_by_the_portable_way():
    x = np.arange(12.0).reshape(3, 4)
    views = [x, x[1:, ::-1], np.broadcast_to(x[2], (5, 4)), x.view(np.recarray), np.asarray(x[1, 1])]
    assert arrays.addresses(views) == arrays._addresses_from_interface(views) == [view.ctypes.data for view in views]
