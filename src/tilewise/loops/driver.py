"""The function that every thread runs: it hands out the tasks of each phase, and waits for the phase to end.

Each thread starts on a range of its own, and then helps with the others'. So threads seldom touch the same fresh page,
which the system would clear once for each of them. Tasks that get ever shorter make one range, so that the threads end
together. A phase ends when its tasks are done, whoever did them, so no thread waits for one that has not started.
"""

from tilewise import ir
from tilewise.ir.builder import Builder, Term
from tilewise.runtime.abi import WORD_BYTES, Job, PhaseRow

_SPINS_BEFORE_YIELD = 2000
_SPINS_BEFORE_SLEEP = 50_000
"""Some tens of milliseconds, beside which waking one late costs little."""


def is_running(b: Builder, job: Term) -> Term:
    return b.call_for("int64", "load_acquire", b.offset(job, Job.CANCELLED * WORD_BYTES)).eq(0)


def leave_if_cancelled(b: Builder, job: Term) -> None:
    with b.when(~is_running(b, job), rare=True):
        b.leave()


def driver_function() -> ir.Function:
    b = Builder()
    job, thread = b.param("job", "ptr"), b.param("thread", "int64")

    def word(record: Term, field: int, dtype: str = "int64") -> Term:
        return b.load(record, field * WORD_BYTES, dtype)

    with b.loop(0, word(job, Job.PHASE_COUNT), name="phase") as phase:
        row = b.offset(word(job, Job.PHASES, "ptr"), phase * (len(PhaseRow) * WORD_BYTES))
        done = b.offset(word(job, Job.COUNTERS, "ptr"), word(row, PhaseRow.FIRST_COUNTER) * WORD_BYTES)
        tasks, threads, ranges = (word(row, field) for field in (PhaseRow.TASKS, PhaseRow.THREADS, PhaseRow.RANGES))
        offset = word(row, PhaseRow.SCRATCH_OFFSET) + thread * word(row, PhaseRow.THREAD_BYTES)
        scratch = b.offset(word(job, Job.ARENA, "ptr"), offset)
        previous = b.declare(b.term(-1), "previous")
        with b.loop(thread, b.select(thread < threads, thread + ranges, 0), name="turn") as turn:
            owner = turn % ranges
            start, stop = (tasks / ranges * n + b.minimum(tasks % ranges, n) for n in (owner, owner + 1))
            working = b.declare(is_running(b, job), "working")
            with b.repeat(working):
                index = start + b.call_for("int64", "fetch_add", b.offset(done, (owner + 1) * WORD_BYTES), 1)
                with b.when(index < stop):
                    task, numbers = word(row, PhaseRow.TASK, "ptr"), word(row, PhaseRow.NUMBERS, "ptr")
                    b.call(task, job, numbers, scratch, index, previous)
                    b.call_for("int64", "fetch_add", done, 1)
                    b.assign(previous, index)
                b.assign(working, (index < stop) & is_running(b, job))
        spins = b.declare(b.term(0), "spins")
        waiting = b.declare(b.term(True, "bool"), "waiting")
        with b.repeat(waiting):
            b.assign(spins, spins + 1)
            with b.when(spins > _SPINS_BEFORE_YIELD):
                with b.when((spins > _SPINS_BEFORE_SLEEP) & word(job, Job.SLEEP).ne(0)):
                    b.call(word(job, Job.SLEEP, "ptr"), word(job, Job.MILLISECOND))
                with b.otherwise():
                    b.call(word(job, Job.YIELD, "ptr"))
            b.assign(waiting, (b.call_for("int64", "load_acquire", done) < tasks) & is_running(b, job))
    return b.function("drive")
