"""`TILEWISE_DUMP=graph,plan,loops,llvm,asm` prints those stages to standard error whenever a call compiles."""

import functools
import os
import sys
from collections.abc import Callable, Sequence

from tilewise import ir
from tilewise.graph.listing import format_graph
from tilewise.graph.nodes import Graph
from tilewise.schedule.listing import format_plan
from tilewise.schedule.plan import Plan

STAGES = ("graph", "plan", "loops", "llvm", "asm")


def stages() -> frozenset[str]:
    return _parse(os.environ.get("TILEWISE_DUMP", ""))


@functools.lru_cache(maxsize=8)
def _parse(setting: str) -> frozenset[str]:
    names = frozenset(setting.strip("\"' ").lower().replace(",", " ").split())
    if unknown := names.difference(STAGES):
        raise ValueError(
            f"TILEWISE_DUMP={setting!r}: no stage is called {min(unknown)!r}. They are {', '.join(STAGES)}."
        )
    return names


def _show(stage: str, text: Callable[[], str]) -> None:
    if stage in stages():
        encoding = getattr(sys.stderr, "encoding", None) or "utf-8"
        print(f"== {stage} ==\n{text()}".encode(encoding, "replace").decode(encoding), file=sys.stderr)


def graph(value: Graph) -> None:
    _show("graph", lambda: format_graph(value))


def plan(value: Plan) -> None:
    _show("plan", lambda: format_plan(value))


def code(functions: Sequence[ir.Function], text: str, assembly: Callable[[], str]) -> None:
    fold = ["var", "value", "condition", "params", (ir.Call, "args"), "callee", "mask"]
    _show("loops", lambda: "\n".join(ir.format_tree(function, fold=fold) for function in functions))  # type: ignore[arg-type]
    _show("llvm", lambda: text)
    _show("asm", assembly)
