"""A calculator on GSM8K, whose solutions mark their sums as `<<48/2=24>>`.

    python benchmarks/calculator.py trained    # SmolLM2-360M after SFT on those solutions, with calls and without
    python benchmarks/calculator.py stock      # SmolLM3 through its own chat template, with no training

Running it again resumes.
"""

import argparse
import re
from collections import Counter
from contextlib import suppress
from itertools import islice
from pathlib import Path

import anabranch
from anabranch.data import read_rows
from anabranch.tools.calculator import calculator

SUM = re.compile(r"<<([^=>]*)=[^>]*>>")
ASKING = 'Use the calculator for every sum. End with a line that begins with "Final Answer:".\n\n{problem}'


def as_call(marked: re.Match[str]) -> str:
    with suppress(anabranch.AnabranchError):
        return f'<Call>calculator("{marked[1]}")</Call><Result>{calculator(marked[1])}</Result>'
    return ""


def trained(arguments: argparse.Namespace) -> None:
    solved = [row.values for row in islice(read_rows(arguments.train), arguments.rows)]
    for name, tools in (("without", []), ("with", ["calculator"])):
        texts = (SUM.sub(as_call if tools else "", row["answer"]).replace("####", "Final Answer:") for row in solved)
        rows = [{"problem": row["question"], "response": text} for row, text in zip(solved, texts, strict=True)]
        recipe = {
            "tools": tools,
            "model": {
                "name": "HuggingFaceTB/SmolLM2-360M-Instruct",
                "precision": "bf16",
                "prompt": {"template": "as-is", "describe_tools": False},
            },
            "sampling": {"max_tokens": 400, "fork": "never"},
            "stage": [{"kind": "sft", "data": rows, "batch": 8, "lr": 1e-4, "warmup": 0.05, "schedule": "cosine"}],
            "eval": {
                "data": [arguments.test],
                "limit": arguments.problems,
                "base": False,
                "sampling": {"temperature": 0},
            },
        }
        print(name, anabranch.run(recipe, out=arguments.out / name).results["sft"][0])
    print(f"For the difference: anabranch compare {arguments.out / 'without'} {arguments.out / 'with'}")


def stock(arguments: argparse.Namespace) -> None:
    model = anabranch.load_model("HuggingFaceTB/SmolLM3-3B", precision="bf16")
    prompt = anabranch.Prompt(template=ASKING, chat_arguments={"enable_thinking": False})
    settings = {"limit": 30, "prompt": prompt, "temperature": 0.6, "top_p": 0.95, "max_tokens": 512}
    done = anabranch.evaluate(model, arguments.test, tools=["calculator"], out=arguments.out / "stock", **settings)
    calls = [call for trace in done.traces for call in trace.calls]
    written = sum(trace.text.count("<tool_call>") for trace in done.traces)
    print(f"{written} calls opened, {sum(call.name == 'calculator' for call in calls)} understood")
    print(Counter(call.fault or "answered" for call in calls), done.average, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=["trained", "stock"])
    parser.add_argument("--train", default="gsm8k@train")
    parser.add_argument("--test", default="gsm8k@test")
    parser.add_argument("--rows", type=int, default=800)
    parser.add_argument("--problems", type=int, default=600)
    parser.add_argument("--out", type=Path, default=Path("runs/calculator"))
    arguments = parser.parse_args()
    (trained if arguments.kind == "trained" else stock)(arguments)


if __name__ == "__main__":
    main()
