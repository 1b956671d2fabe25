"""Compare the offline losses on `quickstart-offline`, over five seeds, each loss at its own best rate.

    python benchmarks/offline_losses.py runs/offline-losses

A seed's runs share its SFT model and its samples. A loss takes the rate with the best mean on the validation split, and
is then scored on the test split. Running it again resumes.
"""

import sys
import tomllib
from pathlib import Path
from statistics import fmean

import anabranch
from anabranch.recipes.toml import RECIPES

SEEDS = range(5)
LOSSES = ("geometric", "tapered")
RATES = (1e-4, 2e-4, 4e-4, 8e-4, 1.6e-3, 3.2e-3)
RECIPE = tomllib.loads(RECIPES.text("quickstart-offline"))
*SFT, OFFLINE = RECIPE["stage"]


def start(out: Path, seed: int) -> Path:
    return anabranch.run(RECIPE | {"seed": seed, "stage": SFT, "eval": {}}, out=out / f"seed-{seed}" / "sft").model


def train(out: Path, seed: int, loss: str, lr: float) -> Path:
    recipe = {"seed": seed, "model": {"name": str(start(out, seed))}, "stage": [OFFLINE | {"loss": loss, "lr": lr}]}
    return anabranch.run(recipe, out=out / f"seed-{seed}" / f"{loss}-{lr}").model


def accuracy(model: Path, split: str) -> float:
    folder = model.parent.with_name(f"{model.parent.name}-{split}")
    return (
        100
        * anabranch.evaluate(model, f"arithmetic:hard@{split}", limit=500, samples=2, out=folder).average.accuracy.value
    )


def gains(out: Path, loss: str, lr: float, split: str) -> float:
    each = [accuracy(train(out, seed, loss, lr), split) - accuracy(start(out, seed), split) for seed in SEEDS]
    print(f"{loss:<10} {lr:.1e} {split:<10} mean {fmean(each):+5.1f} ", *(f"{gain:+5.1f}" for gain in each), flush=True)
    return fmean(each)


def main(out: Path) -> None:
    print("SFT on test", *(f"{accuracy(start(out, seed), 'test'):.1f}" for seed in SEEDS), flush=True)
    for loss in LOSSES:
        validated = {lr: gains(out, loss, lr, "validation") for lr in RATES}
        gains(out, loss, max(validated, key=validated.__getitem__), "test")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
