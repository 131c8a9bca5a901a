"""The compiler, from a graph to a program that runs.

    graph ──schedule──▶ plan ──lower──▶ loops ──llvm──▶ image ──load──▶ program

Each stage takes data and returns data, which `TILEWISE_DUMP` prints. Importing this imports them all, so the front end
comes here through `programs`.
"""

import contextlib
import gc
import os
from collections.abc import Callable, Iterator, Sequence

from tilewise import dump
from tilewise.graph.fastmath import loosen
from tilewise.graph.nodes import Graph
from tilewise.images import Compiled, make_images
from tilewise.llvm import machine
from tilewise.llvm.loader import load as load
from tilewise.options import Options
from tilewise.runtime.code import CodeCache
from tilewise.runtime.image import Image
from tilewise.runtime.program import Program
from tilewise.schedule.cluster.grid import ClusterTarget
from tilewise.schedule.cluster.search import can_be_repeated, schedule_for_cluster
from tilewise.schedule.plan import Plan
from tilewise.schedule.search import schedule
from tilewise.schedule.validate import validate
from tilewise.schedule.work_warning import warn_of_recomputation
from tilewise.target import Target

_compiled: Compiled = CodeCache(capacity=2048)


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """A stage keeps nearly all that it makes until it ends, so looking for cycles would only take a seventh more."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collections()
def make_plan(graph: Graph, options: Options, target: Target | None = None) -> Plan:
    """For this host, unless there is a `target`. On a cluster, each worker has `options.memory`."""
    dump.graph(graph)
    graph = loosen(graph) if options.fastmath else graph
    if target is None or (isinstance(target, ClusterTarget) and not can_be_repeated(graph)):
        target = machine.describe(os.environ.get("TILEWISE_CPU"))

    def search(budget_bytes: int) -> Plan:
        if isinstance(target, ClusterTarget):
            return schedule_for_cluster(graph, budget_bytes, target)
        return schedule(graph, budget_bytes, options.threads, target)

    plan = search(options.memory)
    dump.plan(plan)
    if not isinstance(target, ClusterTarget):  # That search validates what one thread would run.
        validate(plan)
    warn_of_recomputation(plan, search)
    return plan


def make_program(plan: Plan) -> Program:
    return load(make_image(plan))


@_without_collections()
def make_image(plan: Plan) -> Image:
    """For this host. Functions that an earlier plan needed too are not compiled again, so it may have several units."""
    threads = 1 if dump.stages() else max((phase.threads for phase in plan.phases), default=1)
    return make_images([plan], machine.compile_objects, CodeCache(0) if dump.stages() else _compiled, threads)[0]


def make_standalone_images(plans: Sequence[Plan], compile_object: Callable[[str, Target], bytes]) -> list[Image]:
    """They share one unit with just their functions. `compile_object` makes it from LLVM text, for any machine."""
    return make_images(plans, lambda texts, target, _: [compile_object(t, target) for t in texts], CodeCache(0), 1)
