"""The function that every thread runs: it hands out the tasks of each phase, and waits for the phase to end.

A phase ends when its tasks are done, whoever did them, so no thread waits for one that has not started.
"""

from tilewise import ir
from tilewise.ir.builder import Builder, Term
from tilewise.runtime.abi import WORD_BYTES, Counter, Job, PhaseRow

_SPINS_BEFORE_YIELD = 2000


def is_running(b: Builder, job: Term) -> Term:
    return b.call_for("int64", "load_acquire", b.offset(job, Job.CANCELLED * WORD_BYTES)).eq(0)


def driver_function() -> ir.Function:
    b = Builder()
    job, thread = b.param("job", "ptr"), b.param("thread", "int64")

    def word(record: Term, field: int, dtype: str = "int64") -> Term:
        return b.load(record, field * WORD_BYTES, dtype)

    with b.loop(0, word(job, Job.PHASE_COUNT), name="phase") as phase:
        row = b.offset(word(job, Job.PHASES, "ptr"), phase * (len(PhaseRow) * WORD_BYTES))
        taken, done = (
            b.offset(word(job, Job.COUNTERS, "ptr"), (phase * len(Counter) + c) * WORD_BYTES) for c in Counter
        )
        tasks = word(row, PhaseRow.TASKS)
        offset = word(row, PhaseRow.SCRATCH_OFFSET) + thread * word(row, PhaseRow.THREAD_BYTES)
        scratch = b.offset(word(job, Job.ARENA, "ptr"), offset)
        previous = b.declare(b.term(-1), "previous")
        working = b.declare((thread < word(row, PhaseRow.THREADS)) & is_running(b, job), "working")
        with b.repeat(working):
            index = b.call_for("int64", "fetch_add", taken, 1)
            with b.when(index < tasks):
                b.call(
                    word(row, PhaseRow.TASK, "ptr"), job, word(row, PhaseRow.NUMBERS, "ptr"), scratch, index, previous
                )
                b.call_for("int64", "fetch_add", done, 1)
                b.assign(previous, index)
            b.assign(working, (index < tasks) & is_running(b, job))
        spins = b.declare(b.term(0), "spins")
        waiting = b.declare(b.term(True, "bool"), "waiting")
        with b.repeat(waiting):
            b.assign(spins, spins + 1)
            with b.when(spins > _SPINS_BEFORE_YIELD):
                b.call(word(job, Job.YIELD, "ptr"))
            b.assign(waiting, (b.call_for("int64", "load_acquire", done) < tasks) & is_running(b, job))
    return b.function("drive")
