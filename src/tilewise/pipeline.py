"""The compiler, from a graph to a program that runs.

    graph ──schedule──▶ plan ──lower──▶ loops ──llvm──▶ image ──load──▶ program

Each stage takes data and returns data, which `TILEWISE_DUMP` prints. Importing this imports them all, so the front end
comes here through `programs`.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence

from tilewise import dump, ir
from tilewise.graph.fastmath import loosen
from tilewise.graph.nodes import Graph
from tilewise.llvm import machine
from tilewise.llvm.loader import load as load
from tilewise.llvm.text import module_text
from tilewise.loops.driver import driver_function
from tilewise.loops.fused import fused_function
from tilewise.loops.kernel import Kernel
from tilewise.loops.matrix import matrix_function
from tilewise.loops.tasks import Routine, Task, lower_phase, opaque_values
from tilewise.options import Options
from tilewise.runtime.callbacks import Callback
from tilewise.runtime.code import CodeCache
from tilewise.runtime.image import Image, Phase, Reference, Result, Unit
from tilewise.runtime.program import Program
from tilewise.schedule.cluster.grid import ClusterTarget
from tilewise.schedule.cluster.search import can_be_repeated, schedule_for_cluster
from tilewise.schedule.plan import Plan
from tilewise.schedule.search import schedule
from tilewise.schedule.validate import validate
from tilewise.schedule.work_warning import warn_of_recomputation
from tilewise.target import Target

_Compiled = CodeCache[tuple[Target, Routine | str], tuple[Unit, str]]
_compiled: _Compiled = CodeCache(capacity=2048)


def make_plan(graph: Graph, options: Options, target: Target | None = None) -> Plan:
    dump.graph(graph)
    graph = loosen(graph) if options.fastmath else graph
    target = target or machine.describe(os.environ.get("TILEWISE_CPU"))
    plan = schedule(graph, options.memory, options.threads, target)
    dump.plan(plan)
    validate(plan)
    warn_of_recomputation(plan, lambda memory: schedule(graph, memory, options.threads, target))
    return plan


def make_cluster_plan(graph: Graph, options: Options, target: ClusterTarget) -> Plan:
    """A plan for the workers, each of which has `options.memory`; or for this process, if it has to run here."""
    if not can_be_repeated(graph):
        return make_plan(graph, options)
    dump.graph(graph)
    graph = loosen(graph) if options.fastmath else graph
    plan = schedule_for_cluster(graph, options.memory, target)
    dump.plan(plan)
    warn_of_recomputation(plan, lambda memory: schedule_for_cluster(graph, memory, target))
    return plan


def make_program(plan: Plan) -> Program:
    return load(make_image(plan))


def make_image(plan: Plan) -> Image:
    """For this host. Functions that an earlier plan needed too are not compiled again, so it may have several units."""
    return _images([plan], machine.compile_object, CodeCache(0) if dump.stages() else _compiled)[0]


def make_standalone_images(plans: Sequence[Plan], compile_object: Callable[[str, Target], bytes]) -> list[Image]:
    """They share one unit with just their functions. `compile_object` makes it from LLVM text, for any machine."""
    return _images(plans, compile_object, CodeCache(0))


def _images(plans: Sequence[Plan], compile_object: Callable[[str, Target], bytes], cache: _Compiled) -> list[Image]:
    target = plans[0].target
    lowered = [[lower_phase(phase, plan) for phase in plan.phases] for plan in plans]
    tasks = [task for each in lowered for task in each]
    routines = [number for task in tasks for number in task.numbers if not isinstance(number, int)]
    # A routine's description is its key. The other functions have none, so their text is.
    written = [driver_function(), *(task.function for task in tasks)]
    texts = [module_text([function], target.fma) for function in written]
    by_text = dict(zip(texts, written, strict=True))

    def function(key: Routine | str, number: int) -> ir.Function:
        if isinstance(key, str):
            made = by_text[key]
        else:
            made = fused_function(key, target) if isinstance(key, Kernel) else matrix_function(key, target)
        return ir.replace(made, name=f"{made.name}{number}")

    def compile_unit(missing: list[tuple[Target, Routine | str]]) -> list[tuple[Unit, str]]:
        functions = [function(key, number) for number, (_, key) in enumerate(missing)]
        text = module_text(functions, target.fma)
        dump.code(functions, text, lambda: machine.assembly(text, target))
        unit = Unit(compile_object(text, target), tuple(each.name for each in functions))
        return [(unit, name) for name in unit.names]

    found = cache.get([(target, key) for key in (*texts, *routines)], compile_unit)
    units = {unit: position for position, unit in enumerate(dict.fromkeys(unit for unit, _ in found.values()))}
    references = {key: Reference(units[unit], name) for (_, key), (unit, name) in found.items()}
    entries = iter([references[text] for text in texts])
    drive = next(entries)
    return [_image(*each, tuple(units), drive, entries, references) for each in zip(plans, lowered, strict=True)]


def _image(
    plan: Plan,
    tasks: Sequence[Task],
    units: tuple[Unit, ...],
    drive: Reference,
    entries: Iterator[Reference],
    references: Mapping[Routine | str, Reference],
) -> Image:
    """It takes the function of each task from `entries`."""
    phases = [
        Phase(
            next(entries),
            tuple(number if isinstance(number, int) else references[number] for number in task.numbers),
            task.tasks,
            phase.threads,
            phase.scratch_offset,
            phase.thread_bytes,
            phase.seconds,
        )
        for phase, task in zip(plan.phases, tasks, strict=True)
    ]
    results = [Result(output.shape, output.dtype, output.strides) for output in plan.graph.outputs]
    callbacks = tuple(
        Callback(value.function, len(value.extents), (*(each.dtype for each in value.operands), value.dtype))
        for value in opaque_values(plan)
    )
    return Image(units, drive, tuple(phases), tuple(results), plan.peak_bytes, plan.seconds, callbacks)
