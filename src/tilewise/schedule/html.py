"""A report as HTML for a notebook.

It has no scripts, no style sheet and no outside resources, and takes its text colour from the page, so it reads on
light and dark backgrounds alike. Every piece of text is escaped here or in `pictures`.
"""

from collections.abc import Sequence
from html import escape

from tilewise.schedule import pictures
from tilewise.schedule.explain import Level, Section, Table

_CELL = "text-align:left;vertical-align:top;padding:2px 14px 2px 0;background:none;border:0"
_RULED = f"{_CELL};border-top:1px solid #8884"
_TABLE = "border-collapse:collapse;margin:0;border:0;color:inherit;table-layout:auto"


def page(summary: Sequence[tuple[str, ...]], memory: str, tables: Sequence[Table], sections: Sequence[Section]) -> str:
    """`memory` is what the function of that name gives, or empty."""
    figures = "".join(_row([_cell("th", label, _CELL), _cell("td", text, _CELL)]) for label, text in summary)
    parts = [f'<table style="{_TABLE};font-size:inherit">{figures}</table>', *map(_table, tables), memory]
    for section in sections:
        if section.title:
            parts.append(_heading(section.title, "font-size:1.1em;border-top:1px solid #888;padding-top:8px"))
        if section.loops:
            parts += [_heading("Loops"), pictures.loop_tree(section.loops)]
        parts += map(_table, section.tables)
    # The classes keep Jupyter from typesetting what lies between two dollar signs of the user's text.
    opening = '<div class="tex2jax_ignore mathjax_ignore" style="font:14px/1.4 system-ui,sans-serif;overflow-x:auto">'
    return f"{opening}{''.join(parts)}</div>"


def memory(planned: Sequence[Level], numpy: Sequence[Level], budget_bytes: int) -> str:
    return _heading("Scratch over time") + pictures.memory_over_time(planned, numpy, budget_bytes)


def _heading(text: str, style: str = "") -> str:
    return _cell("div", text, f"font-weight:600;margin:14px 0 4px;{style}")


def _cell(tag: str, text: str, style: str) -> str:
    return f'<{tag} style="{style}">{escape(text)}</{tag}>'


def _row(cells: Sequence[str]) -> str:
    return f'<tr style="background:none">{"".join(cells)}</tr>'


def _table(table: Table) -> str:
    rows = [_row([_cell("th", name, f"{_CELL};font-weight:400;opacity:.7") for name in table.header])]
    for *short, last in table.rows:
        cells = [_cell("td", text, _RULED + ";white-space:nowrap" * (len(text) < 32)) for text in short]
        rows.append(_row([*cells, _cell("td", last, _RULED)]))
    note = _cell("div", table.note, "opacity:.7") if table.note else ""
    style = f"{_TABLE};font:12px/1.4 {pictures.MONOSPACE}"
    return f'{_heading(table.title)}<table style="{style}">{"".join(rows)}</table>{note}'
