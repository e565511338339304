"""The HTML of report.html, which holds all that it needs. Any text of a user's passes through `escape` or JSON."""

from collections.abc import Sequence
from html import escape
from importlib.util import find_spec
from pathlib import Path

from framework.core.files import to_json
from framework.report import tables
from framework.report.plots import COLOURS, Figure, Plots, colour
from framework.report.ranking import Comparison, Configuration, setting_text
from framework.terminal.console import number

# Under this policy the browser itself refuses any request to the network.
_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"


def render_page(comparison: Comparison, title: str) -> str:
    """Return the whole page."""
    plots = Plots(comparison)
    title = escape(tables.clipped(title, 120))
    curves = _legend(comparison) + _figure_grid(plots.curves) if plots.curves else ""
    sections = [
        _ranking_sections(comparison, plots),
        _section("Curves and learning rate", curves + "".join(map(_note, plots.notes))),
        _section("The objective against each setting", _figure_grid(plots.effects)),
        _section("Settings that differ", _settings_table(comparison, plots)),
        _section("Layers", _heatmaps(plots)),
    ]
    style = Path(__file__).with_suffix(".css").read_text(encoding="utf-8")
    script = Path(__file__).with_suffix(".js").read_text(encoding="utf-8")
    return f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title><style>{style}</style></head>
<body><h1>{title}</h1>{_note(f"{tables.status_counts(comparison)}. Click a row to single it out in the plots.")}
{"".join(sections)}<script>{_read_plotly()}</script>
<script>{script}</script></body></html>
"""


def _ranking_sections(comparison: Comparison, plots: Plots) -> str:
    sections = []
    for ranking in comparison.rankings:
        places = [plots.places[configuration.best_run] for configuration in ranking.configurations]
        content = _table(tables.ranking_table(comparison, ranking), places)
        for label, run in tables.winners(ranking).items():
            content += f"<p>{label}: <code>{escape(str(run.directory))}</code></p>"
        sections.append(_section(tables.heading(ranking), content))
    if comparison.unranked:
        places = [plots.places[run] for run in comparison.unranked]
        sections.append(_section("Not ranked", _table(tables.unranked_table(comparison), places, css_class="reasons")))
    return "".join(sections)


def _legend(comparison: Comparison) -> str:
    entries = [
        f'<span data-place="{place}">{_swatch(place)}{escape(_legend_label(comparison, configuration))}</span>'
        for place, configuration in enumerate(comparison.configurations[: len(COLOURS)])
    ]
    if grey := comparison.configurations[len(COLOURS) :]:
        entries.append(f"<span>{_swatch(len(COLOURS))}{len(grey):,} more</span>")
    return f'<p class="legend">{"".join(entries)}</p>'


def _legend_label(comparison: Comparison, configuration: Configuration) -> str:
    run = configuration.best_run
    keys = comparison.naming_keys
    if len(keys) > 3:
        keys = [key for key in keys if key in run.swept]
    return " ".join(f"{key}={tables.setting_cell(run, key)}" for key in keys) if keys and run.settings else run.name


def _settings_table(comparison: Comparison, plots: Plots) -> str:
    if not comparison.differing:
        return ""
    table = [["run", "status", "objective", *comparison.differing]]
    for run in plots.places:
        values = [setting_text(run.setting(key)) if run.settings else "-" for key in comparison.differing]
        table.append([run.name, run.status, number(run.value) if run.ranked else "-", *values])
    return _table(table, list(plots.places.values()))


def _heatmaps(plots: Plots) -> str:
    """Return a part that can be folded for each run. Only the first is open."""
    parts: list[str] = []
    for run, figures in plots.heatmaps.items():
        start = "<details>" if parts else "<details open>"
        parts.append(f"{start}<summary>{escape(run.name)}</summary>{_figure_grid(figures)}</details>")
    return "".join(parts)


def _section(title: str, content: str) -> str:
    return f"<section><h2>{escape(title)}</h2>{content}</section>\n" if content else ""


def _note(text: str) -> str:
    return f'<p class="note">{escape(text)}</p>'


def _swatch(place: int) -> str:
    return f'<i style="background:{colour(place)}"></i>'


def _table(table: tables.Table, places: Sequence[int], css_class: str = "") -> str:
    """Return a table whose rows carry their configuration's place, by which page.js singles one out."""
    header, *rows = table
    head = "".join(f"<th>{escape(cell)}</th>" for cell in header)
    body = "".join(
        f'<tr data-place="{place}"><td>{_swatch(place)}{"</td><td>".join(map(escape, row))}</td></tr>\n'
        for place, row in zip(places, rows)
    )
    return f'<div class="table {css_class}"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'


def _figure_grid(figures: Sequence[Figure]) -> str:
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


def _read_plotly() -> str:
    """Read the file behind `plotly.offline.get_plotlyjs`, without the time that importing plotly takes."""
    package = find_spec("plotly")
    assert package and package.origin
    return (Path(package.origin).parent / "package_data" / "plotly.min.js").read_text(encoding="utf-8")
