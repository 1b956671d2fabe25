"""Distil a quickstart's final model into its cold start, with GRPO for as many steps as the control.

    python benchmarks/distill.py runs/quickstart runs/distill

Each method takes its best learning rate on the validation split, and is then scored on the test split.
"""

import sys
from pathlib import Path
from statistics import fmean

import anabranch

RATES = (1e-4, 3e-4, 1e-3)


def train(student: Path, out: Path, **settings: object) -> anabranch.Run:
    stage = {"name": "rl", "kind": "grpo", "data": "arithmetic:hard", "steps": 20, "batch": 24, **settings}
    validation = {"data": ["arithmetic:hard@validation"], "limit": 300, "samples": 2}
    return anabranch.run({"model": {"name": str(student)}, "stage": [stage], "eval": validation}, out=out)


def describe(name: str, model: Path, teacher: Path) -> None:
    """The KL divergence is the mean, over the model's own responses, of log p(model) - log p(teacher)."""
    tested = anabranch.evaluate(model, "arithmetic:hard@test", limit=500, samples=2)
    own, teachers = anabranch.score(model, tested.traces), anabranch.score(teacher, tested.traces)
    kl = fmean((ours - theirs).sum().item() for ours, theirs in zip(own, teachers, strict=True))
    print(f"{name:<20} KL {kl:.2f}  accuracy {tested.average.accuracy}", flush=True)


def main(quickstart: Path, out: Path) -> None:
    student, teacher = quickstart / "stages" / "cold-start", quickstart / "model"
    describe("teacher", teacher, teacher)
    describe("student", student, teacher)
    for method, settings in {"distill": {"advantage": "distill", "teacher": str(teacher)}, "grpo": {}}.items():
        runs = {lr: train(student, out / f"{method}-{lr}", lr=lr, **settings) for lr in RATES}
        validated = {lr: run.results["rl"][0].accuracy.value for lr, run in runs.items()}
        best = max(validated, key=validated.__getitem__)
        describe(f"{method} at {best}", runs[best].model, teacher)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
