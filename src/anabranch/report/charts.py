"""Charts as the plain JSON that plotly.js draws. The page's script adds the theme, so a colour here is a name."""

import html
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from anabranch.evaluation.statistics import Estimate
from anabranch.report import tables
from anabranch.report.curves import Curve, StageLog, moving_mean
from anabranch.report.tables import Cell
from anabranch.report.typeset import shortened, visible

SHARE = {"tickformat": ".3~%", "hoverformat": ".1%"}
SHARE_FROM_ZERO = SHARE | {"rangemode": "tozero"}
WHOLE_SHARE = SHARE | {"range": [-0.04, 1.04], "dtick": 0.25}
_COLOURS = 8
_PANEL_GAP = 0.04
_FEW_STEPS = 6


@dataclass
class Chart:
    title: str
    caption: str
    x: dict[str, Any] = field(default_factory=dict)
    y: dict[str, Any] = field(default_factory=dict)
    data: list[dict[str, Any]] = field(default_factory=list)
    legend: dict[str, str] = field(default_factory=dict)
    """The colour of each name. The page draws it, so that long names wrap."""
    peaks: dict[str, str] = field(default_factory=dict)
    """The colour of each sentence that names a curve's peak."""
    rows: int = 0
    """How many intervals stand one above another. The chart grows to give each a line."""

    @property
    def figure(self) -> dict[str, Any]:
        return {"data": self.data, "x": [self.x], "y": self.y}

    def add(self, name: str, colour: str, hover: str, **series: Any) -> None:
        """Add a series whose hover label is its name over `hover`, which is one of plotly's templates."""
        template = f"<b>%{{fullData.name}}</b><br>{hover}<extra></extra>"
        self.data.append({"name": label(name), "hovertemplate": template, "cliponaxis": False, **series})
        self.legend[name] = colour

    def add_estimates(
        self,
        name: str,
        colour: str,
        places: Sequence[Any],
        estimates: Sequence[Estimate],
        *,
        across: bool = False,
        describe: Callable[[Estimate], Cell] = tables.estimate,
    ) -> None:
        """Draw points with their intervals. With `across` the estimates run along x, and the places down y."""
        along, other = ("x", "y") if across else ("y", "x")
        bars = {
            "array": rounded([each.high - each.value for each in estimates]),
            "arrayminus": rounded([each.value - each.low for each in estimates]),
            "color": colour,
            "thickness": 1.5,
            "width": 4,
        }
        points = {along: rounded([each.value for each in estimates]), other: list(places), f"error_{along}": bars}
        texts = [str(describe(each)) for each in estimates]
        marker = {"color": colour, "size": 9}
        self.add(name, colour, "%{customdata}", customdata=texts, mode="markers", marker=marker, **points)


@dataclass
class StepChart(Chart):
    """A chart along training. Each stage has a panel with its own axis, which counts steps as its logs do."""

    panels: dict[tuple[str, int], list[StageLog]] = field(default_factory=dict)

    @property
    def figure(self) -> dict[str, Any]:
        panels = list(self.panels.values())
        lengths = [max(stage.steps for stage in panel) for panel in panels]
        # Thousands of SFT steps must leave room for a few of RL.
        weights = [max(length, max(lengths) / 2) for length in lengths]
        scale = (1 - _PANEL_GAP * (len(panels) - 1)) / sum(weights)
        axes = [_step_axis(panel, length) for panel, length in zip(panels, lengths, strict=True)]
        left = 0.0
        for i in sorted(range(len(panels)), key=lambda i: max(stage.position for stage in panels[i])):
            right = min(left + scale * weights[i], 1)
            axes[i]["domain"] = [left, right]
            left = right + _PANEL_GAP
        return {"data": self.data, "x": axes, "y": self.y | {"anchor": "free", "position": 0}}

    def axis_of(self, stage: StageLog) -> str:
        """plotly's name for the axis of the stage's panel, which this adds if it is new."""
        key = (stage.kind, stage.position_in_kind)
        self.panels.setdefault(key, []).append(stage)
        index = list(self.panels).index(key)
        return f"x{index + 1}" if index else "x"

    def add_curve(self, name: str, colour: str, curve: Curve, value: str = "%{y}", **style: Any) -> None:
        series = {
            "x": curve.steps,
            "y": rounded(curve.values),
            "xaxis": self.axis_of(curve.stage),
            "meta": label(curve.stage.name),
            "mode": "lines+markers" if len(curve.steps) < 10 else "lines",
            "marker": {"size": 5},
            "line": {"color": colour, "width": style.pop("width", 2), "dash": style.pop("dash", "solid")},
        }
        where = "step %{x}" if name == curve.stage.name else "step %{x} of %{meta}"
        self.add(name, colour, f"{where}: {value}", **series | style)

    def add_trend(self, name: str, colour: str, curve: Curve, **style: Any) -> None:
        self.add_curve(name, colour, curve._replace(values=moving_mean(curve.values)), **style)

    def add_noisy(self, name: str, colour: str, curve: Curve, **style: Any) -> None:
        """Draw the curve faintly under its moving mean, unless it is too short to have one."""
        if len(curve.steps) < 10:
            self.add_curve(name, colour, curve, **style)
        else:
            self.add_curve(name, colour, curve, width=1, opacity=0.35, **style)
            self.add_trend(name, colour, curve, hovertemplate=None, hoverinfo="skip", **style)


def colour(number: int) -> str:
    return f"c{number % _COLOURS}"


def label(text: str) -> str:
    """Escape a label, since plotly reads a subset of HTML in it, links included."""
    return html.escape(visible(text), quote=False)


def named_axis(names: Sequence[str]) -> dict[str, Any]:
    """An axis on which place i has the i-th name. plotly's own category axis guesses that `2024` is a number."""
    ticks = [label(name if len(name) <= 28 else f"{name[:13]}…{name[-14:]}") for name in names]
    places = list(range(len(names)))
    extent = [-0.5, len(names) - 0.5]
    # A zoom between two names would leave the axis without any.
    return {"tickvals": places, "ticktext": ticks, "range": extent, "showgrid": False, "fixedrange": True}


def titled(title: str, **axis: Any) -> dict[str, Any]:
    return {"title": {"text": title}, **axis}


def rounded(values: Sequence[float]) -> list[float]:
    return [float(f"{value:.5g}") for value in values]


def _step_axis(stages: Sequence[StageLog], steps: int) -> dict[str, Any]:
    names = list(dict.fromkeys(stage.name for stage in stages))
    title = "<br>".join(label(shortened(name, 14)) for name in names[:3]) + (", …" if len(names) > 3 else "")
    axis = titled(title, range=[-0.03 * steps, 1.03 * steps], anchor="y", showline=True, tickangle=0)
    # Left to itself, plotly would put ticks between the steps of a short stage.
    ticks = {"dtick": 1, "fixedrange": True} if steps < _FEW_STEPS else {}
    return axis | ticks | {"hoverformat": ",d", "tickformat": ",~f"}
