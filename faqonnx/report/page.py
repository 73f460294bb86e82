"""One self-contained HTML page: the verdict, the facts, the tables and plots, and what the terms mean."""

import base64
import html
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from faqonnx import __version__
from faqonnx.base.text import printable
from faqonnx.report.document import Document, Fact, Table
from faqonnx.report.origin import report_facts

if TYPE_CHECKING:
    from matplotlib.figure import Figure as Plot

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1b1f24; background: #fff; max-width: 72rem;
  margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1rem; color: #57606a; margin: 0 } h2 { font-size: 1.1rem; margin: 2rem 0 .5rem }
.verdict { font-size: 1.35rem; font-weight: 600; margin: .5rem 0 1rem; padding: .7rem 1rem;
  border-left: 6px solid #57606a; background: #f6f8fa }
.good { border-color: #1a7f37; background: #e6f6ea } .bad { border-color: #cf222e; background: #ffebe9 }
.verdict.undecided { border-left: 6px dashed #9a6700 } .undecided { background: #fff8c5 }
dl { display: grid; grid-template-columns: fit-content(30%) 1fr; gap: .15rem 1.2rem } dt { color: #57606a } dd { margin: 0 }
.terms { row-gap: .4rem } summary { margin: .5rem 0; color: #0969da; cursor: pointer }
dt, dd, .verdict, .long { overflow-wrap: anywhere }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(28rem, 100%), 1fr)); gap: 1rem; align-items: start }
img { width: 100% } img.wide { grid-column: 1 / -1; max-width: 60rem } .scroll { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .8rem; border-bottom: 1px solid #d8dee4; text-align: right; vertical-align: top }
th, td { white-space: nowrap } .text { text-align: left } .long { white-space: normal; min-width: 14rem }
.failed { background: #ffebe9 } footer { margin-top: 2rem; color: #57606a }
"""
_LONG_CELL = 28  # letters; a longer cell may be broken into lines
_WIDE_PLOT = 7.5  # inches; a wider plot gets a row to itself


def page(document: Document, plots: Mapping[str, "Plot"]) -> str:
    terms = f'<h2>Terms</h2><dl class="terms">{_entries(document.terms.items())}</dl>' if document.terms else ""
    pictures = f'<h2>Plots</h2><div class="plots">{"".join(map(_picture, plots.values()))}</div>' if plots else ""
    brief = "".join(_table(table) for table in document.tables if table.brief and not table.after_plots)
    long = "".join(_table(table) for table in document.tables if table.after_plots or not table.brief)
    mood = "undecided" if document.undecided else {True: "good", False: "bad", None: ""}[document.good]
    return (
        '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">"""
        f"<title>faqonnx: {_text(document.title)}</title><style>{_STYLE}</style></head><body>"
        f'<h1>{_text(document.title)}</h1><p class="verdict {mood}">{_text(document.verdict or document.headline)}</p>'
        f"<dl>{_entries(report_facts(document))}</dl>{brief}{pictures}{long}{terms}"
        f"<footer>faqonnx {__version__}</footer></body></html>\n"
    )


def _picture(plot: "Plot") -> str:
    from faqonnx.report.plots.frame import rendered  # a page without plots needs no matplotlib

    content = base64.b64encode(rendered(plot, ".svg")).decode()
    width = "wide" if plot.get_figwidth() > _WIDE_PLOT else ""
    return (
        f'<img class="{width}" alt="{_text(plot.axes[0].get_title("left"))}" src="data:image/svg+xml;base64,{content}">'
    )


def _entries(facts: Iterable[Fact]) -> str:
    return "".join(f"<dt>{_text(name)}</dt><dd>{_text(value)}</dd>" for name, value in facts)


def _table(table: Table) -> str:
    heading, *rows = (_row(table, place) for place in range(len(table.rows)))
    shown, folded = rows[: table.rows_in_sight - 1], rows[table.rows_in_sight - 1 :]

    def framed(some: list[str]) -> str:
        return f'<div class="scroll"><table>{heading}{"".join(some)}</table></div>'

    rest = f"<details><summary>Show the other {len(folded):,}</summary>{framed(folded)}</details>" if folded else ""
    return f"<h2>{_text(table.title)}</h2>{framed(shown)}{rest}"


def _row(table: Table, place: int) -> str:
    tag, cells = "td" if place else "th", []
    for column, cell in enumerate(table.rows[place]):
        classes = ["text"] * table.is_text(column) + ["long"] * (len(cell) > _LONG_CELL)
        cells.append(f'<{tag} class="{" ".join(classes)}">{_text(cell)}</{tag}>')
    status = table.statuses[place - 1] if place and table.statuses else ""
    return f'<tr class="{status}">{"".join(cells)}</tr>'


def _text(text: str) -> str:
    return html.escape(printable(text))
