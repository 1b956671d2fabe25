"""Chooses a study's learning rates: one grid for every method, on the validation split, with a further seed.

python benchmarks/tune.py papers-mini|search|research [METHOD...] [--out DIR]
"""

import argparse
import tomllib
from typing import NamedTuple

import anabranch
from anabranch.storage.run_folder import RunFolder
from anabranch.studies.study import STUDIES

SEED = 100


class Grid(NamedTuple):
    validation: str
    rates: tuple[float, ...]
    methods: dict[str, list[str]]
    """The stages that the rate applies to. The other arms take the rate of the arm that they are like."""
    groups: tuple[dict[str, int], ...] = ({},)
    """The ways to divide a step's responses among problems."""


GRIDS = {
    "papers-mini": Grid(
        "arithmetic:hard@validation",
        (3e-5, 1e-4, 3e-4, 1e-3),
        {
            "grpo": ["hard"],
            "seen": ["easy", "hard"],
            "seen-exact": ["easy", "hard"],
            "unseen-s1": ["hard"],
            "offline": ["offline"],
            "rejection": ["offline"],
        },
    ),
    "research": Grid(
        "research@validation",
        (7.5e-4, 1.5e-3, 3e-3, 6e-3),
        {name: ["cold-start"] for name in ("sequential", "batched", "planned")},
    ),
    "search": Grid(
        "lock@validation",
        (3e-4, 6e-4),
        {name: ["rl"] for name in ("sequential", "votes", "unplanned", "planned", "path-credit")},
        ({"batch": 64, "samples": 2}, {"batch": 32, "samples": 4}),
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=GRIDS)
    parser.add_argument("methods", nargs="*")
    parser.add_argument("--out", default="runs/tune")
    arguments = parser.parse_args()
    grid = GRIDS[arguments.study]
    arms = [
        {
            "name": "-".join([method, f"{round(rate * 1e6)}e-6", *map(str, group.values())]),
            "like": method,
            "set": {f"stage.{stage}.{key}": value for stage in stages for key, value in {"lr": rate, **group}.items()},
        }
        for method, stages in grid.methods.items()
        for rate in grid.rates
        for group in grid.groups
        if method in (arguments.methods or grid.methods)
    ]
    study = tomllib.loads(STUDIES.text(arguments.study))
    found = anabranch.run_study(
        study | {"arm": study["arm"] + arms},
        out=arguments.out,
        changes={"eval.data": [grid.validation]},
        arms=[arm["name"] for arm in arms],
        seeds=[SEED],
    )
    for arm in arms:
        last = RunFolder(found.folder / f"seed-{SEED}" / arm["name"]).result_rows()[-1]
        print(f"{arm['name']:24}accuracy {last['accuracy']:.1%}  majority {last['majority']:.1%}")


if __name__ == "__main__":
    main()
