"""Times one GRPO step against TRL's GRPOTrainer, on the same model, prompts, lengths, precision and threads.

The step: SmolLM2-135M-Instruct in fp32, 4 GSM8K problems under the parallel prompt, 8 samples of exactly 128 tokens
each, one update, no KL. Each side runs two steps in a process of its own; the second is timed, and the memory is the
process's peak. The reward depends on the sampled ids alone, so that every group has a signal and nothing is skipped.

    python benchmarks/reference_step.py [--data gsm8k] [--trl-micro-batch 4 8]
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROBLEMS, SAMPLES, TOKENS, STEPS, LR = 4, 8, 128, 2, 1e-6


def reward_of(ids):
    return zlib.crc32(repr(list(ids)).encode()) / 2**32


def problems_of(data):
    """The same four problems make up both steps, so both sides time the same prompts."""
    from anabranch.data import Data, load_problems

    return load_problems(Data(source=data, limit=PROBLEMS), purpose="train")


def time_anabranch(arguments):
    import anabranch

    stage = {
        "name": "step",
        "kind": "grpo",
        "data": problems_of(arguments.data),
        "reward": lambda trace, problem: reward_of(trace.ids),
        "steps": STEPS,
        "batch": PROBLEMS,
        "samples": SAMPLES,
        "lr": LR,
    }
    recipe = {
        "model": {"name": MODEL, "device": "cpu"},
        "sampling": {"fork": "never", "min_tokens": TOKENS, "max_tokens": TOKENS},
        "stage": [stage],
    }
    with tempfile.TemporaryDirectory() as folder:
        anabranch.run(recipe, out=folder)
        row = json.loads(Path(folder, "metrics.jsonl").read_text().splitlines()[-1])
    assert row["no_signal"] == 0 and row["total_tokens"] == TOKENS
    return {"seconds": row["time_step"], "sampling": row["time_sample"], "logprob_gap": row["logprob_gap"]}


def time_trl(arguments):
    import torch
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from anabranch.model.prompts import messages
    from anabranch.settings import Prompt

    clock = {}

    class Clock(TrainerCallback):
        def on_step_begin(self, *_, **__):
            clock["start"] = time.perf_counter()

        def on_step_end(self, *_, **__):
            clock["seconds"] = time.perf_counter() - clock["start"]

    def reward(completion_ids, **_):
        assert [len(ids) for ids in completion_ids] == [TOKENS] * PROBLEMS * SAMPLES
        clock["sampling"] = time.perf_counter() - clock["start"]
        return [reward_of(ids) for ids in completion_ids]

    (micro_batch,) = arguments.trl_micro_batch
    rows = [{"prompt": messages(problem, Prompt(), str)} for problem in problems_of(arguments.data)]
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            use_cpu=True,
            bf16=False,
            model_init_kwargs={"dtype": torch.float32, "attn_implementation": "sdpa"},
            gradient_checkpointing=False,
            optim="adamw_torch_fused",
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=PROBLEMS * SAMPLES // micro_batch,
            num_generations=SAMPLES,
            max_completion_length=TOKENS,
            generation_kwargs={"min_new_tokens": TOKENS},
            beta=0.0,
            learning_rate=LR,
            max_steps=STEPS,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        GRPOTrainer(MODEL, reward, config, Dataset.from_list(rows), callbacks=[Clock()]).train()
    return {"seconds": clock["seconds"], "sampling": clock["sampling"]}


def in_own_process(side, data, *options):
    command = [sys.executable, __file__, "--side", side, "--data", data, *options]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])


def show(name, result):
    print(
        f"{name:24}{result['seconds']:8.1f} s{result['sampling']:8.1f} s sampling{result['peak_gb']:7.2f} GB",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", default="gsm8k", help="GSM8K's training problems, by name or as a file")
    parser.add_argument("--trl-micro-batch", type=int, nargs="+", default=[4], help="TRL's fastest of these counts")
    parser.add_argument("--side", choices=["anabranch", "trl"], help="run one side, and print its figures as JSON")
    arguments = parser.parse_args()
    if arguments.side:
        result = {"anabranch": time_anabranch, "trl": time_trl}[arguments.side](arguments)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(json.dumps(result | {"peak_gb": peak / 1e9}))
        return
    ours = in_own_process("anabranch", arguments.data)
    show("Anabranch", ours)
    theirs = []
    for size in arguments.trl_micro_batch:
        theirs.append(in_own_process("trl", arguments.data, "--trl-micro-batch", str(size)))
        show(f"TRL, micro-batch {size}", theirs[-1])
    best = min(theirs, key=lambda result: result["seconds"])
    print(
        f"{best['seconds'] / ours['seconds']:.2f} times faster than TRL's fastest, in "
        f"{ours['peak_gb'] / best['peak_gb']:.0%} of its memory; logprob_gap {ours['logprob_gap']:.1e}"
    )


if __name__ == "__main__":
    main()
