"""report.html, which holds all that it needs. Every piece of users' text passes through `escape` or JSON."""

from collections.abc import Sequence
from html import escape
from importlib.util import find_spec
from pathlib import Path

from framework.core.files import to_json
from framework.report import tables
from framework.report.figures import COLOURS, Figure, colour
from framework.report.plots import Plots
from framework.report.ranking import Comparison, Configuration, text
from framework.report.tables import Table
from framework.terminal.console import number

# The browser itself then refuses any request to the network.
_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"


def _plotly() -> str:
    """The file behind `plotly.offline.get_plotlyjs`, without the time that it takes to import that."""
    package = find_spec("plotly")
    assert package and package.origin
    return (Path(package.origin).parent / "package_data" / "plotly.min.js").read_text(encoding="utf-8")


def _asset(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _swatch(place: int) -> str:
    return f'<i style="background:{colour(place)}"></i>'


def _table(table: Table, places: Sequence[int], kind: str = "") -> str:
    header = "".join(f"<th>{escape(each)}</th>" for each in table[0])
    rows = "".join(
        f'<tr data-place="{place}"><td>{_swatch(place)}{"</td><td>".join(map(escape, row))}</td></tr>\n'
        for place, row in zip(places, table[1:])
    )
    return f'<div class="table {kind}"><table><thead><tr>{header}</tr></thead><tbody>{rows}</tbody></table></div>'


def _grid(figures: Sequence[Figure]) -> str:
    cards = []
    for figure in figures:
        # With no "<" in it, the JSON cannot end its element or open a comment.
        content = to_json({"data": figure.data, "layout": figure.layout}).replace("<", "\\u003c")
        cards.append(
            f"<figure><figcaption><span>{escape(figure.title)}</span></figcaption>"
            f'<div style="height:{figure.layout.get("height", 260)}px"></div>'
            f'<script type="application/json">{content}</script></figure>\n'
        )
    return f'<div class="grid">{"".join(cards)}</div>' if cards else ""


def _note(line: str) -> str:
    return f'<p class="note">{escape(line)}</p>'


def _section(title: str, content: str) -> str:
    return f"<section><h2>{escape(title)}</h2>{content}</section>\n" if content else ""


def _label(comparison: Comparison, configuration: Configuration) -> str:
    run = configuration.runs[0]
    keys = comparison.keys if len(comparison.keys) <= 3 else [key for key in comparison.keys if key in run.swept]
    return " ".join(f"{key}={tables.cell(run, key)}" for key in keys) if keys and run.settings else run.name


def _legend(comparison: Comparison) -> str:
    entries = [
        f'<span data-place="{place}">{_swatch(place)}{escape(_label(comparison, configuration))}</span>'
        for place, configuration in enumerate(comparison.configurations[: len(COLOURS)])
    ]
    if others := len(comparison.configurations[len(COLOURS) :]):
        entries.append(f"<span>{_swatch(len(COLOURS))}{others:,} more</span>")
    return f'<p class="legend">{"".join(entries)}</p>'


def _rankings(comparison: Comparison, plots: Plots) -> str:
    sections = []
    for ranking in comparison.rankings:
        places = [plots.places[each.runs[0]] for each in ranking.configurations]
        content = _table(tables.ranking_table(comparison, ranking), places)
        for label, run in tables.winners(ranking).items():
            content += f"<p>{label}: <code>{escape(str(run.directory))}</code></p>"
        sections.append(_section(tables.heading(ranking), content))
    if comparison.unranked:
        places = [plots.places[run] for run in comparison.unranked]
        sections.append(_section("Not ranked", _table(tables.unranked_table(comparison), places, "reasons")))
    return "".join(sections)


def _settings(comparison: Comparison, plots: Plots) -> str:
    if not comparison.differing:
        return ""
    table = [["run", "status", "objective", *comparison.differing]]
    for run in plots.places:
        values = [text(run.setting(key)) if run.settings else "-" for key in comparison.differing]
        table.append([run.name, run.status, number(run.value) if run.ranked else "-", *values])
    return _table(table, list(plots.places.values()))


def _layers(plots: Plots) -> str:
    return "".join(
        f"<details{' open' * (position == 0)}><summary>{escape(run.name)}</summary>{_grid(figures)}</details>"
        for position, (run, figures) in enumerate(plots.layers.items())
    )


def page(comparison: Comparison, title: str) -> str:
    plots, title = Plots(comparison), escape(tables.clipped(title, 120))
    curves = _legend(comparison) + _grid(plots.curves) if plots.curves else ""
    sections = [
        _rankings(comparison, plots),
        _section("Curves and learning rate", curves + "".join(map(_note, plots.notes))),
        _section("The objective against each setting", _grid(plots.effects)),
        _section("Settings that differ", _settings(comparison, plots)),
        _section("Layers", _layers(plots)),
    ]
    return f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title><style>{_asset("page.css")}</style></head>
<body><h1>{title}</h1>{_note(f"{tables.tally(comparison)}. Click a row to single it out in the plots.")}
{"".join(sections)}<script>{_plotly()}</script>
<script>{_asset("page.js")}</script></body></html>
"""
