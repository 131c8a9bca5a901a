"""`tw.jit` on tensors: the function goes through Dynamo to the backend, and `explain` previews what that gets."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.exc import Unsupported

from tilewise.errors import Break
from tilewise.interop.torch import backend
from tilewise.interop.torch.passes import Preview, Stop, refuse
from tilewise.options import resolve
from tilewise.schedule.report import Report
from tilewise.trace.activity import Differentiating
from tilewise.trace.location import user_line

_MOST_GRAPHS = 64
"""For one function. Past its limit Dynamo leaves the function to PyTorch, and its own limit is soon reached."""


class TensorFunction:
    """A function with the options of `tw.jit`, for calls that have a tensor among their arguments."""

    def __init__(self, function: Callable[..., Any], options: Mapping[str, object]) -> None:
        if isinstance(function, Differentiating):
            raise TypeError(
                "tw.grad and its kin take NumPy arrays, and an argument is a tensor. "
                "For tensors, call `backward()` on the result of a function under tw.jit."
            )
        self._options = options
        self._compiled = {
            strict: torch.compile(  # type: ignore[call-overload]  # Its overloads lack `recompile_limit`.
                function,
                backend=backend.compile_graph,
                options={**options, "strict": strict},
                fullgraph=strict,
                recompile_limit=_MOST_GRAPHS,
            )
            for strict in (False, True)
        }

    def __call__(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        strict = resolve(self._options).strict
        try:
            return self._compiled[strict](*arguments, **keywords)
        except Unsupported as error:
            frames = getattr(error, "real_stack", None)
            file, line = (frames[-1].filename, frames[-1].lineno) if frames else user_line()
            raise refuse(Break(file, line, backend.dynamo_reason(error))) from error

    def explain(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Report:
        """The plans of the forward pass, and then those of the backward pass if gradients are needed."""
        preview = Preview()
        token = backend.previewing.set(preview)
        try:
            self._compiled[False](*arguments, **keywords)
            preview.breaks.append(Break(*user_line(), "Dynamo made no graph, so PyTorch ran the whole call"))
        except Stop:
            pass
        finally:
            backend.previewing.reset(token)
        memory = resolve(self._options).memory
        return Report(preview.plans, preview.breaks, preview.stopped, preview.held_bytes, memory)
