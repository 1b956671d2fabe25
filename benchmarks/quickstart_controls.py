"""Spends the time that a finished quickstart's RL took on more SFT instead, from the same cold-start model.

One control goes on with the cold start's own imperfect demonstrations, and one gets perfect ones. Both take the same
number of steps, so the second, whose demonstrations are longer, gets more time.

    python benchmarks/quickstart_controls.py runs/quickstart
"""

import argparse
import tomllib
from pathlib import Path
from statistics import median

import anabranch
from anabranch.storage.files import read_lines

CONTROLS = {"same": "arithmetic:mixed-parallel-hasty", "perfect": "arithmetic:mixed-parallel"}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    folder = parser.parse_args().run
    recipe = tomllib.loads((folder / "recipe.toml").read_text())
    rows = list(read_lines(folder / "metrics.jsonl"))
    seconds = sum(row["time_step"] for row in rows if row["kind"] == "grpo")
    steps = round(seconds / median(row["time_step"] for row in rows if row["stage"] == "cold-start"))
    cold_start = next(stage for stage in recipe["stage"] if stage["name"] == "cold-start")
    for name, data in CONTROLS.items():
        control = {
            "seed": recipe["seed"],
            "model": {"name": str(folder / "stages" / "cold-start")},
            "stage": [cold_start | {"name": name, "data": data, "steps": steps}],
        }
        done = anabranch.run(control, out=f"{folder}-{name}")
        spent = sum(row["time_step"] for row in read_lines(done.folder / "metrics.jsonl"))
        settings = recipe["eval"]
        sampling = anabranch.Sampling(seed=recipe["seed"])
        score = anabranch.evaluate(
            done.model, *settings["data"], limit=settings["limit"], samples=settings["samples"], sampling=sampling
        ).average
        value, low, high, _ = score.accuracy
        print(
            f"{name} demonstrations, {steps} steps in {spent:.0f} s (RL took {seconds:.0f} s): "
            f"accuracy {value:.1%} ({low:.1%} to {high:.1%}), parallel {score.parallel_ratio:.1%}"
        )


if __name__ == "__main__":
    main()
