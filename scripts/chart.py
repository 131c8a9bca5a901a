"""Draw speed and scratch memory beside the peers, from the figures of `./dev bench --json FILE`.

The chart has no background, and its colours can be read on a light and on a dark one.
"""

import argparse
import itertools
import json
from pathlib import Path

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullLocator, StrMethodFormatter

INK = "#787f89"
# The peers lie on top, so that one which ties with tilewise is seen.
MARKS = {
    "tilewise": {"label": "tilewise", "color": "#2f81f7", "marker": "o", "s": 46, "zorder": 2},
    "torch": {"label": "torch.compile", "color": "#e8702a", "marker": "D", "s": 17, "zorder": 3},
    "jax": {"label": "jax.jit", "color": "#2aa57c", "marker": "^", "s": 28, "zorder": 3},
    "numpy": {"label": "NumPy", "color": "#8b929c", "marker": "s", "s": 19, "zorder": 3},
}
KINDS = {"pairs": "All pairs", "network": "Networks", "forest": "Contractions", "stream": "Streams"}
LEAST_BYTES = 10**5
"""Less scratch is drawn here: resident memory is not counted more finely."""
STYLE = {
    "font.size": 9,
    "svg.hashsalt": "tilewise",
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color", "grid.color"), INK),
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
}


def draw(figures: dict) -> Figure:
    rows = _rows(figures["programs"])
    figure = Figure(figsize=(9, 1.2 + 0.135 * max(rows)), layout="constrained")
    speed, memory = figure.subplots(1, 2, sharey=True)
    _plot(speed, "Speed over NumPy (more is better)", {y: _speeds(program) for y, program in rows.items()})
    _plot(memory, "Scratch memory (less is better)", {y: _scratches(program) for y, program in rows.items()})
    budgets = [program["budget_bytes"] for program in rows.values()]
    memory.scatter(budgets, list(rows), marker="|", s=55, color=MARKS["tilewise"]["color"], label="tilewise's budget")

    speed.xaxis.set_major_formatter(StrMethodFormatter("{x:g}\N{MULTIPLICATION SIGN}"))
    memory.xaxis.set_major_formatter(
        lambda x, _: ("\N{LESS-THAN OR EQUAL TO} " if x == LEAST_BYTES else "") + EngFormatter("B")(x)
    )
    speed.set_yticks(list(rows), [program["program"] for program in rows.values()])
    speed.set_ylim(max(rows) + 0.8, -0.8)
    for kind, members in itertools.groupby(rows, lambda y: rows[y]["group"]):
        place = {"xycoords": ("figure fraction", "data"), "va": "center"}
        speed.annotate(KINDS[kind], (0.005, next(members)), weight="bold", annotation_clip=False, **place)
    figure.get_layout_engine().set(rect=(0.05, 0, 0.95, 1))
    figure.legend(*memory.get_legend_handles_labels(), loc="outside upper right", ncols=5, frameon=False)
    figure.supxlabel(
        f"{figures['machine']['cpu']}, {figures['machine']['threads']} threads", x=0.99, ha="right", size=8
    )
    return figure


def _rows(programs: list[dict]) -> dict[float, dict]:
    """By their heights on the chart, with a gap between kinds."""
    ordered = sorted(programs, key=lambda program: list(KINDS).index(program["group"]))
    kinds = list(dict.fromkeys(program["group"] for program in ordered))
    return {n + 0.8 * kinds.index(program["group"]): program for n, program in enumerate(ordered)}


def _speeds(program: dict) -> dict[str, float]:
    times = {name: each["warm_seconds"] for name, each in program["systems"].items() if each["warm_seconds"]}
    return {name: times["numpy"] / seconds for name, seconds in times.items()}


def _scratches(program: dict) -> dict[str, float]:
    sizes = {name: each["scratch_bytes"] for name, each in program["systems"].items()}
    return {name: max(size, LEAST_BYTES) for name, size in sizes.items() if size is not None}


def _plot(axes: Axes, title: str, rows: dict[float, dict[str, float]]) -> None:
    for y, values in rows.items():
        axes.hlines(y, min(values.values(), default=1), max(values.values(), default=1), INK, alpha=0.3, lw=1, zorder=1)
    for system, mark in MARKS.items():
        if points := [(values[system], y) for y, values in rows.items() if system in values]:
            axes.scatter(*zip(*points, strict=True), linewidths=0, **mark)
    axes.set_xscale("log")
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_title(title, size=10, weight="bold", loc="left")
    axes.grid(axis="x", alpha=0.25, linewidth=0.6)
    axes.set_axisbelow(True)
    axes.tick_params(length=0)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path, help="the JSON file")
    default = Path(__file__).parent.parent / "docs" / "speed.svg"
    parser.add_argument("--output", type=Path, default=default, metavar="FILE", help="default: docs/speed.svg")
    arguments = parser.parse_args(argv)
    try:
        figures = json.loads(arguments.figures.read_text())
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {arguments.figures}: {error}")
    if not (isinstance(figures, dict) and figures.get("programs")):
        parser.error(f"{arguments.figures} has no table of programs. Make one with `./dev bench --json FILE`.")
    for program, system in itertools.product(figures["programs"], ("tilewise", "numpy")):
        if not program["systems"].get(system, {}).get("warm_seconds"):
            parser.error(f"{arguments.figures} has no time of {program['program']} under {system}.")
    with mpl.rc_context(STYLE):
        draw(figures).savefig(arguments.output, transparent=True, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
