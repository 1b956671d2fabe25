"""What eight-bit weights change: a model's perplexity on GSM8K's own solutions, and its greedy accuracy.

    python benchmarks/int8.py [--model NAME] [--data gsm8k@test] [--limit 300]

Running it again resumes the evaluations.
"""

import argparse
from pathlib import Path

import torch

import anabranch
from anabranch.data import Data, stream_demonstrations
from anabranch.tokenizer.demonstration import trace_of


def perplexity(model, data):
    prompt = anabranch.Prompt(template="as-is")
    traces = [trace_of(each, model.tokenizer, prompt, model.sampling) for each in stream_demonstrations(data)]
    return torch.cat(anabranch.score(model, traces)).mean().neg().exp().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="allenai/OLMo-2-0425-1B-Instruct")
    parser.add_argument("--data", default="gsm8k@test")
    parser.add_argument("--limit", type=int, default=300)
    parser.add_argument("--out", type=Path, default=Path("runs/int8"))
    arguments = parser.parse_args()
    for quantize in (None, "int8"):
        name, model = quantize or "bf16", anabranch.load_model(arguments.model, precision="bf16", quantize=quantize)
        print(f"{name}: perplexity {perplexity(model, Data(source=arguments.data, limit=50)):.3f}", flush=True)
        settings = {"limit": arguments.limit, "prompt": "baseline", "temperature": 0, "max_tokens": 512}
        anabranch.evaluate(model, arguments.data, samples=1, out=arguments.out / name, **settings)
        del model
    print(f"For the accuracy: anabranch compare {arguments.out / 'bf16'} {arguments.out / 'int8'}")


if __name__ == "__main__":
    main()
