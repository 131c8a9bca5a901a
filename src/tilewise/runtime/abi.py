"""What generated code and the runtime agree on. Every record is an array of 64-bit words.

`drive(job, thread)` runs the phases in order. For each it takes task indices from shared counters and calls
`task(job, numbers, scratch, index, previous)`, where `previous` is the index that this thread ran last, or -1.
"""

import enum

WORD_BYTES = 8


class Job(enum.IntEnum):
    """One call. The addresses of the arguments and then the results follow `ARENA`."""

    CANCELLED = 0
    PHASE_COUNT = 1
    PHASES = 2
    COUNTERS = 3
    YIELD = 4
    """A C function that lets other threads run."""
    SLEEP = 5
    """A C function that sleeps, for a thread that has waited long. If it is null, the thread goes on yielding."""
    MILLISECOND = 6
    """The argument that makes it sleep for that long."""
    PROGRESS = 7
    """The work done by tasks that have not ended, in milliseconds of the time that they should take."""
    CALLBACK = 8
    """A C function that computes a tile in Python: see `callbacks`. It is null if the program has no such step."""
    ARENA = 9


class PhaseRow(enum.IntEnum):
    """One row of the table of phases."""

    TASK = 0
    NUMBERS = 1
    TASKS = 2
    THREADS = 3
    SCRATCH_OFFSET = 4
    THREAD_BYTES = 5
    RANGES = 6
    """Into how many its tasks are divided: one for each thread, or one for all."""
    FIRST_COUNTER = 7
    """Where its counters start: of the tasks done, and then of those taken from each range."""
