"""The backend that `torch.compile` finds by the name `tilewise`.

Nothing is compiled until a graph is called: only then are its shapes known, and errors reach the caller as they are.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch.fx import GraphModule

from tilewise.errors import Break, Location
from tilewise.interop.torch import decompositions, training
from tilewise.interop.torch.graphs import Graph
from tilewise.interop.torch.passes import Pass, Preview, Stop
from tilewise.options import Options, resolve, validate

previewing: ContextVar[Preview | None] = ContextVar("tilewise.previewing", default=None)
"""While it is set, the first graph that is called makes its plans and raises `Stop`."""

_Run = Callable[[Sequence[Any], Options, Preview | None], list[Any]]


def compile_graph(
    module: GraphModule, inputs: Sequence[Any], *, options: Mapping[str, object] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """`options` are those of `tw.jit`."""
    if mode is not None:
        raise ValueError(f"the tilewise backend has no mode {mode!r}. It takes options, such as {{'memory': '1GB'}}.")
    validated, ending = validate(options or {}), _dynamo_break(module)

    def entry(run: _Run) -> Callable[..., list[Any]]:
        def forward(*arguments: Any) -> list[Any]:
            settled = _settled(validated)
            if (preview := previewing.get()) is not None:
                run([_described(each) for each in arguments], settled, preview)
                if ending is not None:
                    preview.breaks.append(ending)
                    preview.stopped = f"{Location(ending.file, ending.line)}: Python goes on from here with values"
                raise Stop
            return run(arguments, settled, None)

        return forward

    def infer(module: GraphModule, inputs: Sequence[Any]) -> Any:
        graph = Graph(module)
        whole = Pass(graph, list(graph.eager), graph.outputs)

        def run(arguments: Sequence[Any], options: Options, preview: Preview | None) -> list[Any]:
            values = dict(zip(graph.arguments, arguments, strict=True)) | graph.constants
            return whole.run(values, options, training.saved_bytes(options), preview)[0]

        return make_boxed_func(entry(run))

    def partition(module: GraphModule, inputs: Any, *, num_fwd_outputs: int, **hints: object) -> Any:
        joint = training.Joint(module, num_fwd_outputs)
        return joint.modules(entry(joint.run_forward))

    compiler = aot_autograd(
        fw_compiler=lambda module, inputs: make_boxed_func(module.forward),
        inference_compiler=infer,
        partition_fn=partition,
        decompositions=decompositions.table(),
    )
    return compiler(module, inputs)


def _settled(validated: Mapping[str, object]) -> Options:
    options = resolve(validated)
    if "threads" not in options.defaults:
        return options
    return _with_threads(options, options.defaults, torch.get_num_threads())


@functools.lru_cache(maxsize=64)
def _with_threads(options: Options, defaults: frozenset[str], threads: int) -> Options:
    """Options are equal whatever their `defaults`, so those are given apart."""
    return dataclasses.replace(options, threads=threads, defaults=defaults - {"threads"})


def _described(value: Any) -> Any:
    """A tensor without contents. One with a single element keeps it, since Dynamo passes Python's floats so."""
    if not isinstance(value, torch.Tensor) or not value.ndim:
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")


def _dynamo_break(module: GraphModule) -> Break | None:
    """What ended the graph, if that was not the end of the function."""
    why = getattr(module, "compile_subgraph_reason", None)
    if why is None or not why.graph_break:
        return None
    file, line = (why.user_stack[-1].filename, why.user_stack[-1].lineno) if why.user_stack else ("<PyTorch>", 0)
    return Break(file, line or 0, dynamo_reason(why.reason))


def dynamo_reason(message: object) -> str:
    summary = str(message).strip().partition("\n")[0].rstrip(".")
    return f"Dynamo cannot trace this ({summary})"
