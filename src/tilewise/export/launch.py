"""Generate a library's entry points, which do in native code what `runtime` does in Python.

A call runs some programs in order, in one arena. It owns its threads and its arena, and has ended both when it returns.
So a library can be called from several threads at once, after a fork, and then be unloaded.
"""

import enum
import mmap
import os
import sys
from collections.abc import Sequence
from typing import NamedTuple

from tilewise.export import abi
from tilewise.export.abi import Status
from tilewise.export.checks import first_element
from tilewise.export.module import NUMBER, Module, c_call, int32, is_null, null, pass_on_failure, word
from tilewise.export.puts import Put
from tilewise.ir.builder import Builder, Term
from tilewise.llvm import data
from tilewise.runtime.abi import WORD_BYTES, Job, PhaseRow
from tilewise.runtime.image import Image, Reference, Word
from tilewise.schedule.plan import Plan

PAGE_BYTES = 4096
_MOST_HEAP_BYTES = 4 * 2**20
"""A small arena comes from `malloc`, which reuses it, since fresh pages would cost a short call more than its work."""

_CPU_SET_BYTES = 128
_WORKER_JOB, _WORKER_NUMBER, _WORKER_HANDLE, _WORKER_BYTES = 0, 8, 16, 24

assert int(Job.CANCELLED) == 0, "the ABI promises that the first word of the control block cancels"


class Place(NamedTuple):
    """Where an array starts: in the tensor at a position, in the data at a symbol, or with `None` in the arena."""

    home: int | str | None
    offset_bytes: int = 0


class Check(NamedTuple):
    """A word of the arena. Unless it is `passed`, the call fails with a message that has it between two texts."""

    offset_bytes: int
    passed: int
    status: Status
    before: str
    after: str


class Stage(NamedTuple):
    """One program. `places` are those of its inputs and then its outputs. Its scratch is the rest of the arena."""

    work: Plan | Put
    places: Sequence[Place]
    checks: Sequence[Check]
    scratch_offset: int


class Control(NamedTuple):
    """The block of memory that steers one call. The job comes first, and these are the offsets of what follows."""

    counters: int
    workers: int
    nbytes: int

    @classmethod
    def of(cls, stages: Sequence[Stage], images: Sequence[Image]) -> "Control":
        counters = (len(Job) + max(len(stage.places) for stage in stages)) * WORD_BYTES
        workers = counters + max(image.counters for image in images) * WORD_BYTES
        return cls(counters, workers, workers + max(image.threads for image in images) * _WORKER_BYTES)


class _StageRow(enum.IntEnum):
    PHASE_COUNT = 0
    PHASES = 1
    THREADS = 2
    SCRATCH_OFFSET = 3
    PLACE_COUNT = 4
    PLACES = 5
    CHECK_COUNT = 6
    CHECKS = 7


class _PlaceRow(enum.IntEnum):
    TENSOR = 0
    """Its position, or -1."""
    DATA = 1
    """Its address, or null."""
    OFFSET = 2


class _CheckRow(enum.IntEnum):
    OFFSET = 0
    PASSED = 1
    STATUS = 2
    SUBJECT = 3
    COMPLAINT = 4


def arena_bytes(stages: Sequence[Stage]) -> int:
    return max(stage.scratch_offset + stage.work.peak_bytes for stage in stages)


def write_entries(module: Module, identifier: str, stages: Sequence[Stage], images: Sequence[Image]) -> None:
    """The functions of `abi`. There is an image for each stage, and they have their code in common."""
    control = Control.of(stages, images)
    module.definitions |= {name: data.external(name) for name in images[0].units[0].names}
    _write_thread_limit(module)
    _write_threads(module, images[0].drive.name, control)
    _write_stages(module, stages, images, control)
    params = {"tensors": "ptr", "count": "int32", "context": "ptr"}

    with module.function(abi.symbol(identifier, "cancellable"), "int32", **params, job="ptr") as (b, given):
        tensors, count, context, job = given
        context = _begin(b, context)
        pass_on_failure(b, c_call(b, "int32", "check_processor", context))
        pass_on_failure(b, c_call(b, "int32", "check_tensors", tensors, count, context))
        with b.when(is_null(job)):
            module.fail(b, context, Status.NULL, "the control block is a null pointer.")
        _run_in_arena(module, b, arena_bytes(stages), job, tensors, context)

    with module.function(abi.symbol(identifier, "call"), "int32", **params) as (b, (tensors, count, context)):
        job = c_call(b, "ptr", "calloc", 1, control.nbytes)
        with b.when(is_null(job)):
            module.fail(b, _begin(b, context), Status.MEMORY, "there is no memory left.")
        status = c_call(b, "int32", abi.symbol(identifier, "cancellable"), tensors, count, context, job)
        b.call(b.address("free"), job)
        b.leave(status)


def _begin(b: Builder, given: Term) -> Term:
    """The caller's context, or one of our own for a caller who has none, cleared of any earlier failure."""
    own = b.call_for("ptr", "stack", abi.Context.message.offset + abi.MESSAGE_BYTES)
    b.store(own, abi.Context.threads.offset, int32(b, 0))
    context = b.select(is_null(given), own, given)
    b.store(context, abi.Context.status.offset, int32(b, Status.OK))
    b.store(context, abi.Context.message.offset, b.term(0, "uint8"))
    return context


def _run_in_arena(module: Module, b: Builder, nbytes: int, job: Term, tensors: Term, context: Term) -> None:
    mapped = nbytes > _MOST_HEAP_BYTES
    if mapped:
        protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        memory = c_call(b, "ptr", "mmap", null(b), nbytes, int32(b, protection), int32(b, flags), int32(b, -1), 0)
    else:
        memory = c_call(b, "ptr", "malloc", nbytes + PAGE_BYTES)
    with b.when(memory.cast("int64").eq(-1 if mapped else 0)):
        module.fail(b, context, Status.MEMORY, "cannot allocate # bytes of scratch.", nbytes)
    if mapped and hasattr(mmap, "MADV_HUGEPAGE"):
        c_call(b, "int32", "madvise", memory, nbytes, int32(b, mmap.MADV_HUGEPAGE))
    arena = b.offset(memory, -memory.cast("int64") & (PAGE_BYTES - 1))
    status = c_call(b, "int32", "run_stages", job, tensors, arena, context)
    if mapped:
        c_call(b, "int32", "munmap", memory, nbytes)
    else:
        b.call(b.address("free"), memory)
    b.leave(status)


def _table_of_phases(module: Module, image: Image) -> str:
    def linked(item: Word) -> int | str:
        return item.name if isinstance(item, Reference) else item

    words = []
    for phase, row in zip(image.phases, image.rows([0] * len(image.phases)), strict=True):
        numbers = module.table([*map(linked, phase.numbers)])
        words += [numbers if field is PhaseRow.NUMBERS else linked(item) for field, item in row.items()]
    return module.table(words)


def _table_of_stages(module: Module, stages: Sequence[Stage], images: Sequence[Image]) -> str:
    phases = {key: _table_of_phases(module, image) for key, image in {id(each): each for each in images}.items()}
    words: list[int | str] = []
    for stage, image in zip(stages, images, strict=True):
        places: list[int | str] = []
        for home, offset_bytes in stage.places:
            places += [home if isinstance(home, int) else -1, home if isinstance(home, str) else 0, offset_bytes]
        checks: list[int | str] = []
        for offset_bytes, passed, status, before, after in stage.checks:
            complaint = module.complaint(NUMBER + after.replace(NUMBER, "?"))
            checks += [offset_bytes, passed, int(status), module.subject(before), complaint]
        words += [len(image.phases), phases[id(image)], image.threads, stage.scratch_offset]
        words += [len(stage.places), module.table(places), len(stage.checks), module.table(checks)]
    return module.table(words)


def _write_stages(module: Module, stages: Sequence[Stage], images: Sequence[Image], control: Control) -> None:
    """`run_stages(job, tensors, arena, context)`."""
    rows = _table_of_stages(module, stages, images)
    with module.function("run_stages", "int32", job="ptr", tensors="ptr", arena="ptr", context="ptr") as (b, given):
        job, tensors, arena, context = given

        def row_at(table: Term, number: Term, fields: type[enum.IntEnum]) -> Term:
            return b.offset(table, number * (len(fields) * WORD_BYTES))

        def put(field: Job, value: Term) -> None:
            b.store(job, field * WORD_BYTES, value)

        limit = b.load(context, abi.Context.threads.offset, "int32").cast("int64")
        threads = c_call(b, "int64", "thread_limit", limit) if any(image.threads > 1 for image in images) else b.term(1)
        counters = b.offset(job, control.counters)
        put(Job.COUNTERS, counters)
        put(Job.YIELD, b.address("sched_yield"))
        put(Job.SLEEP, b.address("usleep"))
        put(Job.MILLISECOND, b.term(1000))
        with b.loop(0, len(stages)) as number:
            stage = row_at(b.address(rows), number, _StageRow)
            put(Job.PHASE_COUNT, word(b, stage, _StageRow.PHASE_COUNT))
            put(Job.PHASES, word(b, stage, _StageRow.PHASES))
            put(Job.ARENA, b.offset(arena, word(b, stage, _StageRow.SCRATCH_OFFSET)))
            with b.loop(0, word(b, stage, _StageRow.PLACE_COUNT)) as position:
                place = row_at(word(b, stage, _StageRow.PLACES, "ptr"), position, _PlaceRow)
                tensor, constant = word(b, place, _PlaceRow.TENSOR), word(b, place, _PlaceRow.DATA, "ptr")
                home = b.declare(b.select(is_null(constant), arena, constant))
                with b.when(tensor >= 0):
                    b.assign(home, first_element(b, b.load(tensors, tensor * WORD_BYTES, "ptr")))
                b.store(job, (Job.ARENA + 1 + position) * WORD_BYTES, b.offset(home, word(b, place, _PlaceRow.OFFSET)))
            c_call(b, "ptr", "memset", counters, int32(b, 0), control.workers - control.counters)
            b.call(b.address("run_threads"), job, b.minimum(threads, word(b, stage, _StageRow.THREADS)))

            with b.when(b.call_for("int64", "load_acquire", job).ne(0)):
                module.fail(b, context, Status.CANCELLED, "the call was cancelled.")
            with b.loop(0, word(b, stage, _StageRow.CHECK_COUNT)) as position:
                check = row_at(word(b, stage, _StageRow.CHECKS, "ptr"), position, _CheckRow)
                found = b.load(arena, word(b, check, _CheckRow.OFFSET), "int64")
                with b.when(found.ne(word(b, check, _CheckRow.PASSED))):
                    subject, complaint = (
                        word(b, check, field, "ptr") for field in (_CheckRow.SUBJECT, _CheckRow.COMPLAINT)
                    )
                    module.fail(
                        b, context, word(b, check, _CheckRow.STATUS).cast("int32"), complaint, found, subject=subject
                    )
        b.leave(int32(b, Status.OK))


def _write_threads(module: Module, drive: str, control: Control) -> None:
    """`run_threads(job, threads)`. Those that run take over the tasks of those that do not, with the same results."""
    with module.function("work", "ptr", worker="ptr") as (b, (worker,)):
        b.call(b.address(drive), b.load(worker, _WORKER_JOB, "ptr"), b.load(worker, _WORKER_NUMBER, "int64"))
        b.leave(null(b))

    with module.function("run_threads", None, job="ptr", threads="int64") as (b, (job, threads)):

        def worker_at(number: Term) -> Term:
            return b.offset(job, number * _WORKER_BYTES + control.workers)

        started = b.declare(b.term(1))
        with b.loop(1, threads):
            worker = worker_at(started)
            b.store(worker, _WORKER_JOB, job)
            b.store(worker, _WORKER_NUMBER, started)
            handle = b.offset(worker, _WORKER_HANDLE)
            error = c_call(b, "int32", "pthread_create", handle, null(b), b.address("work"), worker)
            b.assign(started, started + error.eq(0).cast("int64"))
        b.call(b.address(drive), job, 0)
        with b.loop(1, started) as number:
            c_call(b, "int32", "pthread_join", b.load(worker_at(number), _WORKER_HANDLE, "ptr"), null(b))


def _write_thread_limit(module: Module) -> None:
    """`thread_limit(limit)`: the caller's limit if there is one, and otherwise what the machine allows."""
    with module.function("thread_limit", "int64", limit="int64") as (b, (limit,)):
        with b.when(limit > 0):
            b.leave(limit)
        cpus = b.declare(b.term(0))
        if sys.platform == "linux":
            allowed = b.call_for("ptr", "stack", _CPU_SET_BYTES)
            known = c_call(b, "int32", "sched_getaffinity", int32(b, 0), _CPU_SET_BYTES, allowed).eq(0)
            with b.when(known), b.loop(0, 8 * _CPU_SET_BYTES) as cpu:
                b.assign(cpus, cpus + (b.load(allowed, cpu >> 3, "uint8").cast("int64") >> (cpu & 7) & 1))
        with b.when(cpus.eq(0)):
            b.assign(cpus, c_call(b, "int64", "sysconf", int32(b, os.sysconf_names["SC_NPROCESSORS_ONLN"])))
        setting = c_call(b, "ptr", "getenv", b.address(module.text("OMP_NUM_THREADS")))
        with b.when(~is_null(setting)):
            wanted = c_call(b, "int64", "strtol", setting, null(b), int32(b, 10))
            b.assign(cpus, b.select(wanted > 0, b.minimum(wanted, cpus), cpus))
        b.leave(cpus)
