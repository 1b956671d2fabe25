"""The charts of what a run's evaluations found."""

from collections import Counter
from collections.abc import Mapping, Sequence

from anabranch.evaluation.scores import Score, with_average
from anabranch.report import tables
from anabranch.report.charts import FROM_ZERO, SHARE, Chart, Point

_FEWEST_IN_A_BUCKET = 5
_ACCURACY = SHARE | FROM_ZERO


def evaluation_charts(results: Mapping[str, Sequence[Score]]) -> list[Chart]:
    by_stage = Chart("Accuracy", "On the evaluation's problems, with 95% intervals.", values=_ACCURACY)
    usage = SHARE | {"title": "parallel ratio", "range": [-0.04, 1.04]}
    by_usage = Chart("Accuracy against usage", "By how often responses branch.", values=_ACCURACY, places=usage)
    branches = any(score.parallel_ratio for scores in results.values() for score in scores)
    for stage, scores in results.items():
        for score in scores:
            if score.accuracy:  # With several benchmarks, the colours tell those apart, and not the stages.
                series = score.data if len(scores) > 1 else stage
                by_stage.points.append(Point(series, stage, score.accuracy, str(tables.estimate(score.accuracy))))
        overall = with_average(scores)[-1]
        if branches and overall.accuracy:
            note = str(tables.estimate(overall.accuracy))
            by_usage.points.append(Point(stage, overall.parallel_ratio or 0.0, overall.accuracy, note))
    return [chart for chart in (by_stage, by_usage, _by_length(results)) if chart.points]


def _by_length(results: Mapping[str, Sequence[Score]]) -> Chart:
    responses: Counter[tuple[int, str]] = Counter()
    correct: Counter[tuple[int, str]] = Counter()
    for stage, scores in results.items():
        for bucket in (bucket for score in scores for bucket in score.by_length):
            responses[bucket["from"], stage] += bucket["responses"]
            correct[bucket["from"], stage] += round(bucket["responses"] * bucket["accuracy"])
    points = [
        Point(stage, low, correct[low, stage] / count, f"{correct[low, stage]:,} of {count:,} responses")
        for name in results
        for (low, stage), count in sorted(responses.items())
        if stage == name and count >= _FEWEST_IN_A_BUCKET
    ]
    lows = sorted({point.place for point in points})
    tokens = {"title": "tokens, from each number up to its double", "type": "log", "tickvals": lows, "fixedrange": True}
    caption = f"Each point holds at least {_FEWEST_IN_A_BUCKET} responses."
    return Chart("Accuracy by length", caption, points, _ACCURACY, tokens, joined=True)
