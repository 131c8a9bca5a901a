"""Write the tables of docs/functions.md, by tracing a call of each of NumPy's functions.

usage: python -m scripts.function_table [--measure]          (from the root of the checkout)

The errors on the page are kept, unless `--measure` is given. That takes some minutes.
"""

import argparse
import contextlib
import io
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import scipy.special

import tilewise as tw
from scripts import measure_ulp
from tilewise.graph import nodes
from tilewise.trace.graphs import traced_graph
from tilewise.trace.reach import creation

PAGE = Path(__file__).resolve().parents[1] / "docs/functions.md"
MARK = "<!-- Written by scripts/function_table.py from here on. -->\n"
VERSION = ".".join(np.__version__.split(".")[:2])

Errors = Mapping[str, tuple[str, str]]
"""By a ufunc's name, the cells for float32 and float64."""

MEASURED = {measure_ulp.checks.ufunc(op).__name__: op for op in measure_ulp.checks.FUNCTIONS if op != "fmod"}

_USUAL = ("x", "v", "i", "x, x", "v, v", "i, i", "[x, x]", "x, 1", "x, 0, 1", "m")
"""The first of these that NumPy accepts is traced, unless `_CALLS` has another."""

_CALLS = {
    **dict.fromkeys(["zeros", "ones", "empty", "eye", "identity", "tri"], "1000"),
    **dict.fromkeys(["concatenate", "stack", "hstack", "vstack", "dstack", "column_stack", "block"], "[x, x]"),
    "multi_dot": "[x, x, x]",
    **dict.fromkeys(["split", "array_split", "hsplit", "vsplit", "tile", "repeat", "roll", "pad"], "x, 2"),
    **dict.fromkeys(["partition", "argpartition", "matrix_power"], "x, 2"),
    **dict.fromkeys(["median", "nanmedian", "cumulative_sum", "cumulative_prod", "unstack"], "x, axis=1"),
    **dict.fromkeys(["quantile", "nanquantile", "percentile", "nanpercentile"], "x, 0.5, axis=1"),
    **dict.fromkeys(["fftn", "ifftn", "rfftn", "irfftn"], "m, axes=(1, 2)"),
    **dict.fromkeys(["fft2", "ifft2", "rfft2", "irfft2", "det", "slogdet", "inv", "pinv", "cholesky", "qr"], "m"),
    **dict.fromkeys(["eig", "eigvals", "eigh", "eigvalsh", "svd", "svdvals", "cond", "matrix_rank"], "m"),
    **dict.fromkeys(["save", "savez", "savez_compressed", "savetxt"], "io.BytesIO(), x"),
    **dict.fromkeys(["putmask", "place"], "x, x > 0, 1"),
    **dict.fromkeys(["reshape", "resize"], "x, (9, 4)"),
    **dict.fromkeys(["take", "matvec", "tensorsolve", "ldexp"], "x, i"),
    **dict.fromkeys(["astype", "can_cast"], "x, np.float32"),
    **dict.fromkeys(["einsum", "einsum_path"], "'ij,jk', x, x"),
    **dict.fromkeys(["fill_diagonal", "full_like", "expand_dims"], "x, 1"),
    "cross": "x[:, :3], v[:3]",
    **dict.fromkeys(["diag", "diagflat", "vander"], "v"),
    **dict.fromkeys(["polyval", "meshgrid"], "v, v"),
    "apply_along_axis": "np.sum, 1, x",
    "apply_over_axes": "np.sum, x, 1",
    "arange": "10**6",
    "bincount": "x.argmin(1), v, minlength=6",
    "broadcast_to": "v, (6, 6)",
    "choose": "i, [x, x]",
    "clip": "x, 0, 1",
    "compress": "[True, False], x, 0",
    "delete": "x, 1, 0",
    "digitize": "x, [0, 1]",
    "dsplit": "m, 2",
    "fromfunction": "np.add, (1000, 1000)",
    "full": "10**6, 2",
    "histogram": "x, 10, (0, 2)",
    "isin": "x, [1, 2]",
    "indices": "(1000, 1000)",
    "insert": "x, 1, v, 0",
    "interp": "x, np.cumsum(v), v",
    "ix_": "i, i",
    "linspace": "0, 1, 10**6",
    "piecewise": "x, [x > 0], [1, 0]",
    "polyfit": "v, v, 1",
    "put": "x, [0, 1], 1",
    "put_along_axis": "x, i[:, None], 1, 1",
    "ravel_multi_index": "(i, i), (6, 6)",
    "searchsorted": "v, x",
    "select": "[x > 0], [x]",
    "sliding_window_view": "v, 3",
    "solve": "m, v",
    "take_along_axis": "x, i[:, None], 1",
    "tensorinv": "x, 1",
    "unpackbits": "i.astype(np.uint8)",
    "unravel_index": "i, (6, 6)",
    "where": "x > 0, x, 1",
}

_NOT_FOR_NUMBERS = {"busday_count", "busday_offset", "datetime_as_string", "is_busday", "isnat"}
_SPECIAL = ("entr", "erf", "erfc", "expit", "log_expit", "xlog1py", "xlogy", "erfinv", "gammaln", "jv")


def _operands() -> dict[str, Any]:
    x = np.eye(6) + 0.5
    return {"x": x, "v": x[0].copy(), "i": np.arange(6) % 2, "m": np.stack([x] * 100)}


def functions() -> Iterator[tuple[str, Callable[..., Any]]]:
    """Those that a lazy array can take part in, once each, with the names that users write."""
    dispatched, seen = np.ufunc | type(np.sum), set()
    for prefix, module in (("np", np), ("np.linalg", np.linalg), ("np.fft", np.fft)):
        for name, value in sorted(vars(module).items()):
            listed = isinstance(value, dispatched) or any(
                value is f for f in (*creation.CREATORS, *creation.CONVERTERS)
            )
            if listed and name == value.__name__ and name not in _NOT_FOR_NUMBERS and id(value) not in seen:
                seen.add(id(value))
                yield f"{prefix}.{name}", value
    yield "np.lib.stride_tricks.sliding_window_view", np.lib.stride_tricks.sliding_window_view
    yield from ((f"scipy.special.{name}", getattr(scipy.special, name)) for name in _SPECIAL)


def as_function(source: str) -> Callable[..., Any]:
    return eval(f"lambda x, v, i, m: {source}", {"np": np, "scipy": scipy, "io": io})  # type: ignore[no-any-return]


def example(name: str, function: Callable[..., Any]) -> str:
    short = name.rpartition(".")[2]
    for arguments in [_CALLS[short]] if short in _CALLS else _USUAL:
        if isinstance(function, np.ufunc) and arguments.count(",") != function.nin - 1:
            continue
        with contextlib.suppress(Exception):
            as_function(f"{name}({arguments})")(**_operands())
            return f"{name}({arguments})"
    raise LookupError(f"NumPy accepts none of the calls of {name}: add one to _CALLS")


def fate(source: str) -> str:
    """What becomes of a call. The budget is so small that whatever can run on tiles does."""
    try:
        with tw.options(memory="1kB"):
            graph = traced_graph(as_function(source), **_operands())
    except tw.GraphBreakError:  # Either a break, or a write that takes several programs.
        return "break" if tw.jit(as_function(source)).explain(**_operands()).breaks else "compiled"
    return "on tiles" if any(isinstance(each, nodes.Opaque) for each in nodes.operations(graph)) else "compiled"


def fates() -> dict[str, str]:
    """By the call that was traced."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        calls = [example(name, function) for name, function in functions()]
        calls += [
            f"np.{name}.{method}(i[:, None] + i)"
            for name in ("add", "fmax", "logaddexp", "subtract")
            for method in ("reduce", "accumulate")
        ]
        calls += ["np.add.outer(v, v)", "np.add.at(v, i, 1)", "np.add.reduceat(v, [0, 3])"]
        return {source: fate(source) for source in calls}


def errors_on(page: str) -> Errors:
    rows = re.findall(r"^\| `[\w.]*\.(\w+)\(.*` \| compiled \| ([\d. /]+) \| ([\d. /]+) \|$", page, re.MULTILINE)
    return {name: (single, double) for name, single, double in rows}


def fates_on(page: str) -> dict[str, str]:
    return dict(re.findall(r"^\| `(.*)` \| (compiled|on tiles|break) \|", page.partition(MARK)[2], re.MULTILINE))


def tables(found: Mapping[str, str], errors: Errors) -> str:
    names = {source: source.partition("(")[0].rpartition(".")[2] for source in found}
    measured = [source for source in found if names[source] in MEASURED]
    counts = ", ".join(f"{list(found.values()).count(kind)} {kind}" for kind in ("compiled", "on tiles"))
    lines = ["", f"With NumPy {VERSION}, of {len(found)} calls: {counts}, and the rest breaks.", ""]
    lines += [
        "## Transcendental functions",
        "",
        "| Call | Is | ULP in float32 | ULP in float64 |",
        "| --- | --- | ---: | ---: |",
    ]
    lines += ["| `{}` | {} | {} | {} |".format(source, found[source], *errors[names[source]]) for source in measured]
    lines += ["", "## All the others", "", "| Call | Is |", "| --- | --- |"]
    lines += [f"| `{source}` | {kind} |" for source, kind in found.items() if source not in measured]
    return "\n".join([*lines, ""])


def main() -> None:
    parser = argparse.ArgumentParser(description="Write the tables of docs/functions.md.")
    parser.add_argument("--measure", action="store_true", help="measure the errors again")
    page = PAGE.read_text()
    errors = errors_on(page)
    if parser.parse_args().measure:
        errors = {
            name: (measure_ulp.worst(op, "float32"), measure_ulp.worst(op, "float64")) for name, op in MEASURED.items()
        }
    PAGE.write_text(page.partition(MARK)[0] + MARK + tables(fates(), errors))


if __name__ == "__main__":
    main()
