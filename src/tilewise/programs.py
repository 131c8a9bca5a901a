"""The front end's way to a program: from the disk cache if it is there, and otherwise through the pipeline.

The pipeline, with every stage, is imported only when something has to be compiled.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewise import version
from tilewise.host import environment
from tilewise.options import ClusterSpec, Options
from tilewise.runtime import arena, disk, keys, locks
from tilewise.runtime.image import Image
from tilewise.runtime.program import Program

if TYPE_CHECKING:
    from tilewise.graph.nodes import Graph
    from tilewise.schedule.plan import Plan

_LLVM_ADDRESS_BYTES = 256 * 2**20


def settings() -> Hashable:
    """What the environment adds to the key of a compiled program."""
    return environment("TILEWISE_CPU"), environment("TILEWISE_DUMP")


def dumping() -> bool:
    if not environment("TILEWISE_DUMP"):
        return False
    locks.require("tilewise.dump")
    from tilewise import dump

    return bool(dump.stages())


def make_plan(graph: Callable[[], Graph], options: Options) -> Plan:
    with locks.importing():
        _import_llvm()
        from tilewise import pipeline

        if options.executor is None:
            return pipeline.make_plan(graph(), options)
        target, budget_bytes = _dask("cluster").describe(options)
        return pipeline.make_plan(graph(), dataclasses.replace(options, memory=budget_bytes), target)


def obtain(identity: Hashable, graph: Callable[[], Graph], options: Options) -> Program:
    """The program for a graph. `identity` is plain data that is equal only for equal graphs."""
    with locks.compiler:
        if options.executor is not None:
            return _for_cluster(graph(), options)
        cache = disk.configured()
        key = _key(identity, options) if cache.limit_bytes and not dumping() else None
        if key is not None and (stored := cache.read(key)) is not None:
            from tilewise.llvm.loader import load

            return load(Image.from_bytes(stored))

        plan = make_plan(graph, options)
        from tilewise import pipeline
        from tilewise.schedule.work_warning import recomputes_much

        program = pipeline.make_program(plan)
        # An entry would silence the warning. And after an edit, this process may be running some of each version.
        if key is None or recomputes_much(plan) or keys.source() != keys.SOURCE_AT_IMPORT:
            return program
        if (contents := program.image.to_bytes()) is not None:
            cache.write(key, contents)
        return program


def _for_cluster(graph: Graph, options: Options) -> Program:
    """Not a `Program`, but called as one is."""
    if isinstance(options.executor, ClusterSpec):
        raise TypeError(f"{options.executor} has no workers, so it can be given only to `explain`.")
    program: Program = _dask("program").for_plan(graph, make_plan(lambda: graph, options), options)
    return program


def _dask(name: str) -> Any:
    """By name, since it lies above this module and is needed only with an executor."""
    return locks.require(f"tilewise.interop.dask.{name}")


def _key(identity: Hashable, options: Options) -> bytes | None:
    _import_llvm()
    from tilewise.llvm import machine

    target = dataclasses.astuple(machine.describe(os.environ.get("TILEWISE_CPU")))
    compiler = version.VERSION, keys.SOURCE_AT_IMPORT, np.__version__, machine.identity()
    try:
        return keys.spell((compiler, target, options.for_planning, identity)).encode()
    except keys.UnspellableError:
        return None


def _import_llvm() -> None:
    try:
        locks.require("tilewise.llvm.machine")
    except OSError:
        # llvmlite says that its library cannot be found also when there is no room to map it.
        arena.check_room(_LLVM_ADDRESS_BYTES, "LLVM")
        raise
