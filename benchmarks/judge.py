"""Measure a judge on labelled responses, half of them wrong.

    python benchmarks/judge.py FILE.jsonl... [--out runs/judge]    # rows of response, gold and correct

Rows are drawn in turn from each `kind` or `model` that the files have. The first 24 are the development set, on which
the judge's question was chosen, and the next 200 are the test. Running it again resumes.
"""

import argparse
import json
from collections import Counter, defaultdict
from itertools import chain, zip_longest
from pathlib import Path
from random import Random

from anabranch import offline
from anabranch.storage.files import read_lines

DEVELOPMENT, TEST = slice(0, 12), slice(12, 112)


def choose(files: list[Path], part: slice) -> list[dict]:
    rows = [
        row | {"id": f"{file.name}:{line}"}
        for file in sorted(files)
        for line, row in enumerate(map(json.loads, file.read_bytes().splitlines()), 1)
    ]
    Random(0).shuffle(rows)
    rows = [row for row in rows if not row.get("either")]  # These may fairly be given either verdict.
    groups = {True: defaultdict(list), False: defaultdict(list)}
    for row in {row["response"]: row for row in rows}.values():
        groups[row["correct"]][row.get("kind") or row.get("model")].append(row)
    in_turn = ([*filter(None, chain(*zip_longest(*kinds.values())))] for kinds in groups.values())
    return [row for own in in_turn for row in own[part]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--precision", default="bf16")
    parser.add_argument("--development", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("runs/judge"))
    arguments = parser.parse_args()
    chosen = choose(arguments.files, DEVELOPMENT if arguments.development else TEST)
    rows = [
        {"id": row["id"], "problem": row.get("problem", row["id"]), "response": row["response"], "answer": row["gold"]}
        for row in chosen
    ]
    out = arguments.out / "verified.jsonl"
    settings = offline.Verification(by="judge", judge=arguments.model, precision=arguments.precision)
    print(offline.verify(rows, out=out, settings=settings))
    verdicts = {row["id"]: row["judge_verdict"] for row in read_lines(out)}
    counts = Counter((row["correct"], verdicts[row["id"]]) for row in chosen)
    print("labelled  accepted  rejected  no verdict")
    for name, label in (("right", True), ("wrong", False)):
        unknown = counts[label, "unknown"] + counts[label, None]
        print(f"{name:<8}{counts[label, 'correct']:>10}{counts[label, 'wrong']:>10}{unknown:>12}")


if __name__ == "__main__":
    main()
