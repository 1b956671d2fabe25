"""Charts as the plain JSON that plotly.js draws. The page's script adds the theme, so a colour here is a name."""

import html
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from anabranch.evaluation.statistics import Estimate
from anabranch.report.curves import Curve, moving_mean
from anabranch.report.typeset import visible

SHARE = {"tickformat": ".3~%", "hoverformat": ".1%"}
WHOLE_SHARE = SHARE | {"range": [-0.04, 1.04], "dtick": 0.25}
_COLOURS = 8


@dataclass
class Chart:
    title: str
    caption: str
    x: dict[str, Any] = field(default_factory=dict)
    y: dict[str, Any] = field(default_factory=dict)
    data: list[dict[str, Any]] = field(default_factory=list)
    legend: dict[str, str] = field(default_factory=dict)
    """The colour of each name. The page draws it, so that long names wrap."""
    rules: set[float] = field(default_factory=set)
    """Where to draw vertical lines."""
    rows: int = 0
    """How many intervals stand one above another. The chart grows to give each a line."""

    @property
    def figure(self) -> dict[str, Any]:
        return {"data": self.data, "x": self.x, "y": self.y, "rules": sorted(self.rules)}

    def add_curve(self, name: str, colour: str, curve: Curve, **style: Any) -> None:
        series = {
            "name": label(name),
            "x": [round(curve.before + step * curve.scale, 4) for step in curve.steps],
            "y": _rounded(curve.values),
            "customdata": curve.steps,
            "hovertemplate": "step %{customdata}: %{y}",
            "mode": "lines+markers" if len(curve.steps) < 10 else "lines",
            "marker": {"size": 5},
            "line": {"color": colour, "width": style.pop("width", 2), "dash": style.pop("dash", "solid")},
        }
        self.data.append(series | style)
        self.legend[name] = colour

    def add_trend(self, name: str, colour: str, curve: Curve, **style: Any) -> None:
        self.add_curve(name, colour, curve._replace(values=moving_mean(curve.values)), **style)

    def add_noisy(self, name: str, colour: str, curve: Curve, **style: Any) -> None:
        """Draw the curve faintly under its moving mean, unless it is too short to have one."""
        if len(curve.steps) < 10:
            self.add_curve(name, colour, curve, **style)
        else:
            self.add_curve(name, colour, curve, width=1, opacity=0.35)
            self.add_trend(name, colour, curve, customdata=None, hovertemplate=None, hoverinfo="skip", **style)

    def add_estimates(
        self,
        name: str,
        colour: str,
        places: Sequence[Any],
        estimates: Sequence[Estimate],
        *,
        across: bool = False,
        **style: Any,
    ) -> None:
        """Draw points with their intervals. With `across` the estimates run along x, and the places down y."""
        along, other = ("x", "y") if across else ("y", "x")
        bars = {
            "array": _rounded([each.high - each.value for each in estimates]),
            "arrayminus": _rounded([each.value - each.low for each in estimates]),
            "color": colour,
            "thickness": 1.5,
            "width": 4,
        }
        series = {
            "name": label(name),
            along: _rounded([each.value for each in estimates]),
            other: list(places),
            f"error_{along}": bars,
            "mode": "markers",
            "marker": {"color": colour, "size": 9},
            "cliponaxis": False,
        }
        self.data.append(series | style)
        self.legend[name] = colour


def colour(number: int) -> str:
    return f"c{number % _COLOURS}"


def label(text: str) -> str:
    """Escape a label, since plotly reads a subset of HTML in it, links included."""
    return html.escape(visible(text), quote=False)


def named_axis(names: Sequence[str]) -> dict[str, Any]:
    """An axis on which place i has the i-th name. plotly's own category axis guesses that `2024` is a number."""
    ticks = [label(name if len(name) <= 28 else f"{name[:13]}…{name[-14:]}") for name in names]
    places = list(range(len(names)))
    return {"tickvals": places, "ticktext": ticks, "range": [-0.5, len(names) - 0.5], "showgrid": False}


def titled(title: str, **axis: Any) -> dict[str, Any]:
    return {"title": {"text": title}, **axis}


def _rounded(values: Sequence[float]) -> list[float]:
    return [float(f"{value:.5g}") for value in values]
