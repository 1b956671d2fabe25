"""Plots accuracy against the deadline, from a finished `search` study.

python benchmarks/deadlines.py runs/search-study docs/images/deadlines.png
"""

import sys
from pathlib import Path

from matplotlib import pyplot

import anabranch

LINES = {
    "planned forks, with path credit": {64: "path-credit", 84: "path-credit-84", 104: "path-credit-104"},
    "one chain": {64: "sequential", 84: "sequential-84", 104: "sequential-104"},
}


def main(study: Path, out: Path) -> None:
    figure, axes = pyplot.subplots(figsize=(6, 3.6), layout="constrained")
    for label, arms in LINES.items():
        groups = {arm: sorted(study.glob(f"seed-*/{arm}")) for arm in arms.values()}
        shares = [score.accuracy for score in anabranch.compare(groups).scores]
        errors = [
            [100 * (each.value - each.low) for each in shares],
            [100 * (each.high - each.value) for each in shares],
        ]
        axes.errorbar(list(arms), [100 * each.value for each in shares], errors, marker="o", capsize=4, label=label)
    axes.set(xlabel="Deadline, in critical tokens", ylabel="Accuracy, %", xticks=list(arms), ylim=(0, 100))
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(out, dpi=150)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
