"""Charts, each drawn by `plotly.express` from one tidy table. Colours are the page's CSS variables."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from anabranch.evaluation.statistics import Estimate
from anabranch.report.typeset import shortened, visible

# Without its bounds, plotly would centre a flat line at 100% on an axis that runs to 200%.
SHARE = {"tickformat": ".3~%", "hoverformat": ".1%", "minallowed": -0.04, "maxallowed": 1.04}
FROM_ZERO = {"rangemode": "tozero", "exponentformat": "e"}
UNSMOOTHED, MOVING_MEAN = "before smoothing", "moving mean"
_COLOURS = 8
_FEW_STEPS = 6
_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


class Point(NamedTuple):
    """A row of a chart's table."""

    series: str
    place: float | str
    """A step, a cost, or the name of a category."""
    value: float | Estimate
    note: str = ""
    """What its hover label says in place of the value."""
    symbol: str = "circle"
    panel: str = ""
    line: str = ""
    """Which of its series' lines it is on. All but the first and its moving mean are dotted."""
    run: int = 0


@dataclass
class Chart:
    """Values with their intervals. `values` and `places` are options of plotly's axes, and names need none."""

    title: str
    caption: str
    points: list[Point] = field(default_factory=list)
    values: Mapping[str, Any] = field(default_factory=dict)
    places: Mapping[str, Any] | None = None
    across: bool = False
    """The values run along x, and the places down y."""
    joined: bool = False
    peaks: dict[str, str] = field(default_factory=dict)
    """For some series, a sentence that names the highest point."""

    def __hash__(self) -> int:
        return hash(self.title)

    def legend(self, colours: Mapping[str, str]) -> dict[str, str]:
        """The colour of each series. The page draws the legend, so that long names wrap."""
        series = dict.fromkeys(point.series for point in self.points)
        return {name: colours.get(name, colour(number)) for number, name in enumerate(series)}

    def to_json(self, colours: Mapping[str, str]) -> str:
        return _drawn(self, tuple(self.legend(colours).items()))

    def figure(self, colours: Mapping[str, str]) -> Any:
        along, other = "xy" if self.across else "yx"
        columns = {along: "value", other: "place", f"error_{along}": "above", f"error_{along}_minus": "below"}
        figure = self._lines(colours, **columns, hover_name="note", symbol="symbol", symbol_map="identity")
        hover = "<b>%{fullData.name}</b><br>%{hovertext}<extra></extra>"
        figure.update_traces(hovertemplate=hover, mode="lines+markers" if self.joined else "markers", marker_size=9)
        figure.layout[f"{along}axis"].update(title=None, **self.values)
        figure.layout[f"{other}axis"].update({"title": None, **(self.places or self._named_axis())})
        if not self.places and any(point.series != point.place for point in self.points):
            figure.update_layout(scattermode="group", scattergap=0.4)
        return figure

    def _named_axis(self) -> dict[str, Any]:
        names = list(dict.fromkeys(str(point.place) for point in self.points))
        ticks = [_label(name if len(name) <= 28 else f"{name[:13]}…{name[-14:]}") for name in names]
        places, ends = list(map(_label, names)), [-0.5, len(names) - 0.5]
        axis = {"type": "category", "categoryarray": places, "tickvals": places, "ticktext": ticks, "showgrid": False}
        # A zoom between two names would leave the axis without any.
        return axis | {"range": ends[::-1] if self.across else ends, "fixedrange": True}

    def _lines(self, colours: Mapping[str, str], **options: Any) -> Any:
        import plotly.express as px  # These are slow to import, and a table in a terminal needs neither.
        import pyarrow as pa

        table = pa.Table.from_pylist(list(map(_row, self.points)))
        legend = {_label(name): f"var(--{own})" for name, own in colours.items()}
        return px.line(table, color="series", color_discrete_map=legend, render_mode="svg", template={}, **options)


class StepChart(Chart):
    """A chart along training. Each panel has its own axis, which counts steps as a stage's log does."""

    def figure(self, colours: Mapping[str, str]) -> Any:
        if self.points[0].note:
            options: dict[str, Any] = {"error_y": "above", "error_y_minus": "below", "hover_name": "note"}
        else:
            solid = dict.fromkeys(("", UNSMOOTHED, MOVING_MEAN), "solid")
            options = {"line_dash": "line", "line_dash_map": solid, "line_dash_sequence": ["dot"], "line_group": "run"}
        panels = dict.fromkeys(point.panel for point in self.points)
        gap = min(0.04, 0.3 / len(panels))
        figure = self._lines(colours, x="place", y="value", facet_col="panel", facet_col_spacing=gap, **options)
        value = "%{hovertext}" if self.points[0].note else "%{y}"
        for trace in figure.data:
            trace.hovertemplate = f"<b>%{{fullData.name}}</b><br>step %{{x:,d}}: {value}<extra></extra>"
            trace.name = trace.name.removesuffix(", ")
            trace.mode = "lines+markers" if len(trace.x) < 10 else "lines"
            trace.opacity = 0.3 if trace.name.endswith(UNSMOOTHED) else 1
        for number, panel in enumerate(panels, 1):
            steps = max(int(point.place) for point in self.points if point.panel == panel) or 1
            # Left to itself, plotly would put ticks between the steps of a short stage.
            ticks = {"dtick": 1, "fixedrange": True} if steps < _FEW_STEPS else {"tickformat": ",~f"}
            axis = {"title": _label(shortened(panel, 14)), "range": [-0.03 * steps, 1.03 * steps], "matches": None}
            figure.layout[f"xaxis{number}"].update(axis | ticks, showline=True, tickangle=0)
        figure.update_yaxes({"title": None, "hoverformat": ".4~g", **self.values})
        figure.layout.annotations = []
        return figure


def colour(number: int) -> str:
    return f"c{number % _COLOURS}"


@lru_cache(maxsize=64)
def _drawn(chart: Chart, legend: tuple[tuple[str, str], ...]) -> str:
    """plotly is slow, and most charts have not changed when a run writes its report again."""
    return chart.figure(dict(legend)).to_json()


def _row(point: Point) -> dict[str, Any]:
    value, low, high, _ = point.value if isinstance(point.value, Estimate) else (point.value,) * 4
    row = {column: _label(cell) if isinstance(cell, str) else cell for column, cell in point._asdict().items()}
    return row | {"value": float(value), "below": float(value - low), "above": float(high - value)}


def _label(text: str) -> str:
    """Escape a label, since plotly reads a subset of HTML in it, links included."""
    return visible(text).translate(_ESCAPES)
