"""What a plan has to know of a cluster: its workers, their threads, their memory and their processors."""

import dataclasses
import os
import weakref
from typing import Any

from tilewise.llvm import machine
from tilewise.options import ClusterSpec, Options
from tilewise.schedule.cluster.grid import ClusterTarget
from tilewise.target import Target

_MIN_WORKS_PER_TASK = 20
"""A task costs Dask some milliseconds, where a traced call costs a fraction of one."""

_processors: "weakref.WeakKeyDictionary[Any, dict[str, Target]]" = weakref.WeakKeyDictionary()


def describe(options: Options) -> tuple[ClusterTarget, int]:
    """The target, and the budget of each worker.

    All workers use the narrowest vectors that any has, so that a task gives the same bits wherever it runs.
    """
    executor, cpu, budget_bytes = options.executor, os.environ.get("TILEWISE_CPU"), options.memory
    if isinstance(executor, ClusterSpec):
        core, count, threads = machine.describe(cpu), executor.workers, executor.threads
    else:
        workers = _workers(executor)
        cores = _cores(executor, list(workers))
        core = min(cores, key=lambda each: (each.vector_bytes, each.registers, each.l2_bytes, each.name))
        core = (machine.describe(cpu) if cpu else core).on(cores)
        count, threads = len(workers), max(each["nthreads"] for each in workers.values())
        limits = [each["memory_limit"] for each in workers.values() if each["memory_limit"]]
        if limits and "memory" in options.defaults:
            # Dask starts to spill at 60% of the limit, and the worker holds arguments and results too.
            budget_bytes = min(budget_bytes, 1 << (min(limits) // 4).bit_length() - 1)
    sizes: dict[str, Any] = {"workers": count, "threads": threads, "least_work": _MIN_WORKS_PER_TASK * options.min_work}
    return ClusterTarget(**dataclasses.asdict(core), **sizes), budget_bytes


def _workers(client: Any) -> dict[str, Any]:
    if client.status != "running":
        raise RuntimeError(f"the executor is {client.status}, so nothing can run on it.")
    workers: dict[str, Any] = client.scheduler_info(n_workers=-1)["workers"]
    if not workers:
        raise RuntimeError("the executor has no workers to plan for. Wait for them with client.wait_for_workers(n).")
    return workers


def _cores(client: Any, addresses: list[str]) -> list[Target]:
    known = _processors.setdefault(client, {})
    if new := [address for address in addresses if address not in known]:
        # One that has just died does not answer.
        known |= client.run(machine.describe, workers=new, on_error="ignore")
    if not (cores := [known[address] for address in addresses if address in known]):
        return [client.submit(machine.describe, pure=False).result()]  # Which raises what they all did.
    return cores
