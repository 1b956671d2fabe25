"""Chooses `papers-mini`'s learning rates: one grid for every method, on the validation split, with a further seed.

python benchmarks/tune_miniature.py [--out DIR]
"""

import argparse
import tomllib

import anabranch
from anabranch.studies.study import STUDIES

RATES = (3e-5, 1e-4, 3e-4, 1e-3)
SEED = 100
# Each method with the stages that the rate applies to. The other arms take the rate of the arm that they are like.
METHODS = {
    "grpo": ["hard"],
    "seen": ["easy", "hard"],
    "seen-exact": ["easy", "hard"],
    "unseen-s1": ["hard"],
    "offline": ["offline"],
    "rejection": ["offline"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="runs/tune-miniature")
    arms = [
        {"name": f"{method}-{round(rate * 1e6)}e-6", "like": method, "set": {f"stage.{s}.lr": rate for s in stages}}
        for method, stages in METHODS.items()
        for rate in RATES
    ]
    study = tomllib.loads(STUDIES.text("papers-mini"))
    found = anabranch.run_study(
        study | {"arm": study["arm"] + arms},
        out=parser.parse_args().out,
        changes={"eval.data": ["arithmetic:hard@validation"]},
        arms=[arm["name"] for arm in arms],
        seeds=[SEED],
    )
    for score in found.comparisons["all"].scores:
        print(f"{score.group:24}{score.accuracy.value:.1%}")


if __name__ == "__main__":
    main()
