"""The charts of a run: what its evaluations found, and how its steps went."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

from anabranch.evaluation.scores import Score, with_average
from anabranch.report.charts import SHARE, SHARE_FROM_ZERO, WHOLE_SHARE, Chart, StepChart, colour, named_axis, titled
from anabranch.report.curves import StageLog, curves

_FEWEST_IN_A_BUCKET = 5
_MOST_REWARD_PARTS = 12
CURVES = {
    "reward": ("Reward", "The mean over a step. Stages may use different rewards."),
    "accuracy": ("Training accuracy", "The share of a step's responses that are correct."),
    "parallel_ratio": ("Parallel ratio", "The share of a step's responses that have a block."),
    "width": ("Paths in a block", "The mean over a step's blocks."),
    "cut_paths": ("Cut paths", "Paths in a response that ran out of room."),
    "block_position": ("Block position", "How far into a response its blocks open."),
    "total_tokens": ("Length", "Mean tokens in a response."),
    "logprob_gap": ("Log-probability gap", "Sampler against trainer. Only rounding should show."),
    "g_positive": ("Likelihood of the samples", "Per token, of correct responses."),
    "loss": ("Loss", "Each kind of stage has a loss of its own."),
    "entropy": ("Entropy", "The mean surprise of a sampled token, in nats."),
    "no_signal": ("Groups without a signal", "Their rewards are all equal, so they teach nothing."),
    "kl": ("KL divergence", "From the stage's first weights."),
    "teacher_kl": ("KL from the teacher", "Per sampled token. Distillation lowers it."),
    "grad_norm": ("Gradient norm", "Before clipping."),
    "time_step": ("Time of a step", "In seconds."),
}
_DOTTED = {
    "total_tokens": ("critical_tokens", "on the critical path"),
    "g_positive": ("g_negative", "of wrong ones"),
    "time_step": ("time_sample", "spent on sampling"),
}
_FROM_ZERO = {"rangemode": "tozero", "exponentformat": "e"}
_AXES = dict.fromkeys(("accuracy", "parallel_ratio", "no_signal"), SHARE) | {"block_position": WHOLE_SHARE}
_AXES |= dict.fromkeys(
    ("total_tokens", "logprob_gap", "kl", "teacher_kl", "width", "cut_paths", "grad_norm", "time_step"), _FROM_ZERO
)


def evaluation_charts(results: Mapping[str, Sequence[Score]], colours: Mapping[str, str]) -> list[Chart]:
    charts = [_by_stage(results, colours), _by_usage(results, colours), _by_length(results, colours)]
    return [chart for chart in charts if chart.data]


def training_charts(logs: dict[str, StageLog], colours: Mapping[str, str]) -> list[StepChart]:
    charts = [_metric(logs, metric, colours) for metric in CURVES]
    charts.insert(list(CURVES).index("total_tokens"), _accuracy_and_usage(logs))
    charts[1:1] = [_metric(logs, part, colours) for part in reward_parts(logs.values())]
    return [chart for chart in charts if chart.data]


def reward_parts(logs: Iterable[StageLog]) -> list[str]:
    """The metrics that a reward logs when it returns several named numbers."""
    parts = dict.fromkeys(metric for log in logs for metric in log.metrics if metric.startswith("reward_"))
    return list(parts)[:_MOST_REWARD_PARTS]


def curve_chart(metric: str) -> StepChart:
    """A chart with the metric's titles and axes, and no curve yet."""
    titles = CURVES.get(metric) or (f"Reward: {metric.removeprefix('reward_')}", "One of the parts that it sums.")
    return StepChart(*titles, y={"hoverformat": ".4~g"} | _AXES.get(metric, {}))


def _metric(logs: dict[str, StageLog], metric: str, colours: Mapping[str, str]) -> StepChart:
    chart = curve_chart(metric)
    worst = metric == "logprob_gap"  # One bad step matters there, and a mean would hide it.
    add = chart.add_curve if worst else chart.add_noisy
    for curve in curves(logs, metric, max if worst else fmean):
        add(curve.stage.name, colours[curve.stage.name], curve)
    if metric in _DOTTED:
        other, meaning = _DOTTED[metric]
        dotted = [curve for curve in curves(logs, other) if metric in curve.stage.metrics]
        chart.caption += f" Dotted: {meaning}." if dotted else ""
        for curve in dotted:
            chart.add_noisy(curve.stage.name, colours[curve.stage.name], curve, value=f"%{{y}} {meaning}", dash="dot")
    return chart


def _accuracy_and_usage(logs: dict[str, StageLog]) -> StepChart:
    caption = "Whether accuracy follows the use of blocks, or outlasts it."
    chart = StepChart("Accuracy and usage", caption, y=WHOLE_SHARE)
    graded = {stage: log for stage, log in logs.items() if {"accuracy", "parallel_ratio"} <= log.metrics.keys()}
    for metric, name, shade in (("accuracy", "accuracy", "ink"), ("parallel_ratio", "parallel ratio", "accent")):
        for curve in curves(graded, metric):
            chart.add_noisy(name, shade, curve)
    return chart


def _by_stage(results: Mapping[str, Sequence[Score]], colours: Mapping[str, str]) -> Chart:
    """With one benchmark each stage has its colour. With several, the colours tell the benchmarks apart."""
    caption = "On the evaluation's problems, with 95% intervals."
    chart = Chart("Accuracy", caption, named_axis(list(results)), SHARE_FROM_ZERO)
    names = list(dict.fromkeys(score.data for scores in results.values() for score in scores if score.accuracy))
    for number, name in enumerate(names):
        found = {
            place: score.accuracy
            for place, scores in enumerate(results.values())
            for score in scores
            if score.data == name and score.accuracy
        }
        if len(names) > 1:
            places = [place + 0.4 * (number / (len(names) - 1) - 0.5) for place in found]
            chart.add_estimates(name, colour(number), places, list(found.values()))
            continue
        path = {"x": list(found), "y": [each.value for each in found.values()], "line": {"color": "rule", "width": 2}}
        chart.data.append(path | {"mode": "lines", "hoverinfo": "skip"})
        for place, accuracy in found.items():
            stage = list(results)[place]
            chart.add_estimates(stage, colours[stage], [place], [accuracy])
    return chart


def _by_usage(results: Mapping[str, Sequence[Score]], colours: Mapping[str, str]) -> Chart:
    caption = "Each evaluation, by how often its responses branch."
    chart = Chart("Accuracy against usage", caption, titled("parallel ratio", **WHOLE_SHARE), SHARE_FROM_ZERO)
    scores = {stage: with_average(scores)[-1] for stage, scores in results.items()}
    if any(score.parallel_ratio for score in scores.values()):
        for stage, score in scores.items():
            if score.accuracy:
                chart.add_estimates(stage, colours[stage], [score.parallel_ratio], [score.accuracy])
    return chart


def _by_length(results: Mapping[str, Sequence[Score]], colours: Mapping[str, str]) -> Chart:
    responses: Counter[tuple[str, int]] = Counter()
    correct: Counter[tuple[str, int]] = Counter()
    for stage, scores in results.items():
        for bucket in (bucket for score in scores for bucket in score.by_length):
            responses[stage, bucket["from"]] += bucket["responses"]
            correct[stage, bucket["from"]] += round(bucket["responses"] * bucket["accuracy"])
    shown = {key: count for key, count in responses.items() if count >= _FEWEST_IN_A_BUCKET}
    lows = sorted({low for _, low in shown})
    chart = Chart(
        "Accuracy by length",
        f"Larger points hold more responses, and at least {_FEWEST_IN_A_BUCKET}.",
        titled("tokens, from each number up to its double", **named_axis([f"{low:,}" for low in lows])),
        SHARE_FROM_ZERO,
    )
    for stage in results:
        counts = {low: shown[stage, low] for low in lows if (stage, low) in shown}
        if counts:
            sizes = [round(4 + 9 * (count / sum(counts.values())) ** 0.5) for count in counts.values()]
            chart.add(
                stage,
                colours[stage],
                "%{y} of %{customdata} responses",
                x=[lows.index(low) for low in counts],
                y=[correct[stage, low] / count for low, count in counts.items()],
                customdata=list(counts.values()),
                mode="lines+markers",
                line={"color": colours[stage], "width": 1.5},
                marker={"size": sizes, "opacity": 1, "line": {"width": 0}},
            )
    return chart
