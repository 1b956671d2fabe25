"""Parallel-R1's Table 1 for the methods `prompt` and `guided`: how many of a teacher's demonstrations are usable.

    python benchmarks/teacher.py [SRC...] [--limit 100] [--out runs/teacher]    # by default, gsm8k and dapo

It takes the first problems of each source. The prompts were chosen on the last 12 of GSM8K's training problems. Running
it again resumes.
"""

import argparse
from pathlib import Path

import anabranch
from anabranch.coldstart import check, coldstart

MAX_TOKENS = {"prompt": 2048, "guided": 1024}
"""A reply to the prompt holds both paths, and a guided one only one."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", default=["gsm8k", "dapo"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--precision", default="bf16")
    parser.add_argument("--limit", type=int, default=100)
    parser.add_argument("--out", type=Path, default=Path("runs/teacher"))
    arguments = parser.parse_args()
    teacher = anabranch.load_model(arguments.model, precision=arguments.precision)
    print(
        "| Problems | Method | Pass the stack check | Usable | Usable and right | Faults |\n|---|---|---|---|---|---|"
    )
    for source in arguments.sources:
        name = Path(source).stem
        for method, max_tokens in MAX_TOKENS.items():
            out, sampling = arguments.out / f"{name}-{method}.jsonl", anabranch.Sampling(max_tokens=max_tokens)
            data = {"source": source, "limit": arguments.limit}
            report = coldstart(data, teacher, out, method=method, sampling=sampling).report
            right = check(out, check_answer=True).usable if report.usable else 0
            rates = (f"{count / report.responses:.0%}" for count in (report.passed_stack_check, report.usable, right))
            faults = "; ".join(f"{count} {fault}" for fault, count in report.rejected.items())
            print("|", " | ".join([name, method, *rates, faults]), "|", flush=True)


if __name__ == "__main__":
    main()
