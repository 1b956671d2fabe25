"""The memory estimate of `run --dry-run`: against a measured run, or for the papers' models.

python benchmarks/memory_estimate.py measure [KEY=VALUE ...]   the peak memory of two GRPO steps of SmolLM2-135M
python benchmarks/memory_estimate.py split                     that of each rank on one long example, under tensor = 2
python benchmarks/memory_estimate.py papers                    estimates alone; it needs no model and no data
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import tomli_w
from transformers import Qwen2Config, Qwen3Config

import anabranch
from anabranch.cli.flags import parse_change
from anabranch.recipes.dry_run import dry_run
from anabranch.recipes.estimate import Estimator
from anabranch.recipes.stages import Size
from anabranch.recipes.toml import load_recipe

RECIPE = {
    "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct", "device": "cpu", "prompt": "parallel"},
    "sampling": {"min_tokens": 96, "max_tokens": 96},
    "stage": [
        {"kind": "grpo", "data": "arithmetic:hard", "limit": 4, "steps": 2, "batch": 2, "samples": 4, "lr": 1e-6}
    ],
}
SHAPES = {
    "Qwen/Qwen3-4B-Base": Qwen3Config(
        vocab_size=151936,
        hidden_size=2560,
        intermediate_size=9728,
        num_hidden_layers=36,
        num_attention_heads=32,
        num_key_value_heads=8,
        head_dim=128,
        tie_word_embeddings=True,
    ),
    "Qwen/Qwen2.5-32B": Qwen2Config(
        vocab_size=152064,
        hidden_size=5120,
        intermediate_size=27648,
        num_hidden_layers=64,
        num_attention_heads=40,
        num_key_value_heads=8,
    ),
}
PROMPT_TOKENS = 2000
JUDGE_ELSEWHERE = {"stage.offline.verify.endpoint": "http://localhost:8001"}
# Each case has a recipe, the number of devices in a machine, the number of machines, and changes to the recipe.
CASES = [
    ("qwen3-lora", 1, 1, {}),
    ("unseen-s1", 1, 1, {}),
    ("unseen-s1", 1, 1, {"sharding.offload": True}),
    ("unseen-s1", 2, 1, {}),
    ("unseen-s1", 8, 1, {}),
    ("pcl-reasoner", 8, 8, {}),
    ("pcl-reasoner", 8, 8, {"sharding.tensor": 8}),
    ("pcl-reasoner", 8, 8, {"sharding.tensor": 8, "engine.remote": "http://localhost:8000"}),
]


def measure(*changes):
    changes = {"stage.grpo.reward": lambda trace, _: trace.sample} | dict(map(parse_change, changes))
    with tempfile.TemporaryDirectory() as folder:
        anabranch.run(RECIPE, out=folder, changes=changes)
    measured = gigabytes(resource.getrusage(resource.RUSAGE_SELF))
    (row,) = dry_run(RECIPE, changes=changes)
    print(f"estimated {row['memory_gb']:.2f} GB {row['parts_gb']}")
    print(f"measured {measured:.2f} GB; the estimate is off by {row['memory_gb'] / measured - 1:+.0%}")


def split():
    """A model of 16 layers of width 512 takes two steps. What 4,000 tokens need beyond 40 is the activations."""
    for ranks in (1, 2):
        (short, _), (peak, estimate) = (on_one_example(ranks, tokens) for tokens in (40, 4000))
        print(
            f"tensor = {ranks}: activations {peak - short:.2f} GB; measured {peak:.2f} GB, and the estimate of "
            f"{estimate:.2f} is off by {estimate / peak - 1:+.0%}"
        )


def on_one_example(ranks, tokens):
    with tempfile.TemporaryDirectory() as folder:
        data, recipe = Path(folder, "data.jsonl"), Path(folder, "recipe.toml")
        data.write_text(json.dumps({"problem": "1", "response": "12" * (tokens // 2)}))
        stage = {"kind": "sft", "data": str(data), "steps": 2, "batch": 1, "lr": 1e-4}
        model = {"scratch": {"layers": 16, "width": 512, "heads": 8}, "device": "cpu", "prompt": "{problem}"}
        recipe.write_text(tomli_w.dumps({"model": model, "sharding": {"tensor": ranks}, "stage": [stage]}))
        command = [sys.executable, "-m", "anabranch", "run", recipe, f"--out={folder}/run", f"--nproc={ranks}"]
        _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)  # Its peak is that of its largest child.
        assert status == 0
        return gigabytes(usage), dry_run(recipe, nproc=ranks)[0]["memory_gb"]


def gigabytes(usage):
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def papers():
    """Every example is taken to be as long as the recipe allows."""
    for name, per_node, nodes, changes in CASES:
        recipe = load_recipe(
            name, {"model.device": "cuda", **changes} | (JUDGE_ELSEWHERE if name == "pcl-reasoner" else {})
        )
        estimator = Estimator(recipe, SHAPES[recipe.model.name], per_node, nodes)
        for stage in recipe.stage:
            response = 0 if stage.kind == "sft" else PROMPT_TOKENS + recipe.sampling_of(stage).max_tokens
            longest = getattr(stage, "max_length", None) or response
            size = Size(0, None, longest, stage.batch * getattr(stage, "samples", 1) * longest, response)
            print(name, f"{nodes} x {per_node}", changes or "", stage.name, estimator.stage(stage, size).to_row())


if __name__ == "__main__":
    {"measure": measure, "split": split, "papers": papers}[sys.argv[1]](*sys.argv[2:])
