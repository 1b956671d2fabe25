"""Time the grader beside plain math-verify, and count how often each agrees with a file's labels.

    python benchmarks/grading.py FILE.jsonl    # rows of response, gold, correct, and perhaps problem

Each runs in a fresh process, so imports, worker start-up and the workers' CPU time all count.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path


def anabranch(rows: list[dict]) -> list[bool]:
    from anabranch.grading import Grader

    with Grader(workers=1) as grader:
        grades = [grader.submit(row["response"], row["gold"], row.get("problem")) for row in rows]
    return [grade.result().verdict == "correct" for grade in grades]


def math_verify(rows: list[dict]) -> list[bool]:
    from math_verify import parse, verify

    return [verify(parse(f"${row['gold']}$"), parse(row["response"])) for row in rows]


GRADERS = {"anabranch": anabranch, "math-verify": math_verify}


def measure(file: str, name: str) -> dict[str, float]:
    rows = [json.loads(line) for line in Path(file).read_bytes().splitlines()]
    wall, cpu = time.perf_counter(), sum(os.times()[:4])
    accepted = GRADERS[name](rows)
    pairs = [(ours, row["correct"]) for ours, row in zip(accepted, rows, strict=True)]
    return {
        "seconds": time.perf_counter() - wall,
        "cpu_seconds": sum(os.times()[:4]) - cpu,
        "rows": len(rows),
        "false_accepts": pairs.count((True, False)),
        "false_rejects": pairs.count((False, True)),
    }


def main(file: str) -> None:
    results = []
    for name in GRADERS:
        child = subprocess.run([sys.executable, __file__, file, name], stdout=subprocess.PIPE, check=True)
        results.append(json.loads(child.stdout))
        print(f"{name:<12}", "  ".join(f"{key} {round(value, 2)}" for key, value in results[-1].items()))
    ours, theirs = results
    print("speed-up    ", "  ".join(f"{key} {theirs[key] / ours[key]:.1f}" for key in ("seconds", "cpu_seconds")))


if __name__ == "__main__":
    match sys.argv[1:]:
        case [file]:
            main(file)
        case [file, name]:
            print(json.dumps(measure(file, name)))
        case _:
            sys.exit(__doc__)
