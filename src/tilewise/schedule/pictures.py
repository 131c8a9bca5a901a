"""The two pictures of a report, as inline SVG: the loop tree, and scratch over time beside NumPy's.

Text and rules take the page's colour, and fills are translucent, so neither assumes a background.
"""

import itertools
import math
from collections.abc import Sequence
from html import escape

from tilewise.schedule.explain import Kind, Level, Row
from tilewise.units import format_bytes

MONOSPACE = "ui-monospace,Menlo,Consolas,monospace"

_BLUE, _ORANGE, _GREY = "#2f81e0", "#d9730d", "#888888"
_CHARACTER, _LINE, _INDENT, _PADDING = 7.3, 20, 14, 5
_LEFT, _TOP, _PANEL_WIDTH, _PANEL_HEIGHT, _GAP = 60, 26, 320, 150, 24
_NARROWEST = 0.01
"""The share of a panel that the briefest level gets, so that a short peak shows."""


def loop_tree(rows: Sequence[Row]) -> str:
    """Each loop is a box around its body. Blue boxes are shared among threads."""
    width = max(row.depth * (_INDENT + _PADDING) + len(row.text) * _CHARACTER for row in rows) + 20
    boxes: list[str] = []
    texts: list[str] = []
    opened: list[tuple[Row, float]] = []
    y = 1.0
    for row in [*rows, None]:
        while len(opened) > (row.depth if row else 0):
            loop, top = opened.pop()
            x, colour = 1 + loop.depth * _INDENT, _BLUE if loop.kind is Kind.PARALLEL_LOOP else _GREY
            boxes.append(
                f'<rect x="{x}" y="{top:g}" width="{width - x - 1 - loop.depth * _PADDING:.0f}" height="{y - top:g}" '
                f'rx="5" fill="{colour}" fill-opacity=".07" stroke="{colour}"/>'
            )
            y += _PADDING
        if row:
            is_loop = row.kind in (Kind.LOOP, Kind.PARALLEL_LOOP)
            opened += [(row, y)] * is_loop
            style = 'font-weight="600"' if is_loop else 'opacity=".7"' if row.kind is Kind.OMISSION else ""
            texts.append(_text(8 + row.depth * _INDENT, y + 14, row.text, style))
            y += _LINE
    return _svg(width, y, "The loop tree", [*reversed(boxes), *texts])


def memory_over_time(planned: Sequence[Level], numpy: Sequence[Level], budget_bytes: int) -> str:
    """Two panels on one logarithmic scale, each from the start of its own run to the end."""
    peaks = [max((level.nbytes for level in levels), default=0) for levels in (planned, numpy)]
    lowest = max(0, math.floor(math.log10(max(1, min(*peaks, budget_bytes)))) - 2)
    highest = max(lowest + 1, math.ceil(math.log10(max(*peaks, budget_bytes))))
    bottom, right = _TOP + _PANEL_HEIGHT, _LEFT + 2 * _PANEL_WIDTH + _GAP

    def height(nbytes: int) -> float:
        return bottom - _PANEL_HEIGHT * max(0, math.log10(max(nbytes, 1)) - lowest) / (highest - lowest)

    def rule(nbytes: int, style: str) -> str:
        return f'<path d="M{_LEFT} {height(nbytes):.1f}H{right}" stroke="currentColor" {style}/>'

    parts = []
    for power in range(lowest, highest + 1, -(-(highest - lowest) // 7)):
        label = _text(_LEFT - 6, height(10**power) + 4, format_bytes(10**power), 'text-anchor="end" opacity=".7"')
        parts += [rule(10**power, 'opacity=".15"'), label]
    panels = zip(("tilewise", "NumPy"), (planned, numpy), peaks, (_BLUE, _ORANGE), strict=True)
    for number, (name, levels, peak_bytes, colour) in enumerate(panels):
        left = _LEFT + number * (_PANEL_WIDTH + _GAP)
        runs = [(nbytes, len(list(run))) for nbytes, run in itertools.groupby(_columns(levels))]
        outline = "".join(f"V{height(nbytes):.1f}h{length}" for nbytes, length in runs)
        parts += [
            f'<path d="M{left} {bottom}{outline}V{bottom}" fill="{colour}" fill-opacity=".35" stroke="{colour}"/>',
            _text(left, 14, f"{name}: up to {format_bytes(peak_bytes)}", 'font-weight="600"'),
            _text(left, bottom + 16, "start", 'opacity=".7"'),
            _text(left + _PANEL_WIDTH, bottom + 16, "end", 'text-anchor="end" opacity=".7"'),
        ]
    parts += [rule(budget_bytes, 'stroke-dasharray="5 4"'), _text(right + 6, height(budget_bytes) + 4, "budget")]
    return _svg(right + 56, bottom + 22, "Scratch over time, beside NumPy's", parts)


def _columns(levels: Sequence[Level]) -> list[int]:
    """The highest level in each column of a panel."""
    total = sum(level.duration for level in levels) or 1
    least = min(_NARROWEST, 0.3 / max(len(levels), 1))
    edges = [0.0, *itertools.accumulate(max(level.duration / total, least) for level in levels)]
    columns = [0] * _PANEL_WIDTH
    for level, pair in zip(levels, itertools.pairwise(edges), strict=True):
        start, stop = (int(edge / edges[-1] * _PANEL_WIDTH) for edge in pair)
        for column in range(min(start, _PANEL_WIDTH - 1), min(max(stop, start + 1), _PANEL_WIDTH)):
            columns[column] = max(columns[column], level.nbytes)
    return columns


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" fill="currentColor" {style}>{escape(text)}</text>'


def _svg(width: float, height: float, label: str, parts: Sequence[str]) -> str:
    return (
        f'<svg role="img" aria-label="{escape(label)}" viewBox="0 0 {width:.0f} {height:.0f}" width="{width:.0f}" '
        f'style="display:block;max-width:100%;height:auto;font:12px {MONOSPACE}">{"".join(parts)}</svg>'
    )
