"""The memory estimate of `run --dry-run`: against a measured run, or for the papers' models.

python benchmarks/memory_estimate.py measure [KEY=VALUE ...]   the peak memory of two GRPO steps of SmolLM2-135M
python benchmarks/memory_estimate.py papers                    estimates alone; it needs no model and no data
"""

import resource
import sys
import tempfile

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
# Each case has a recipe, the number of devices in a machine, the number of machines, and changes to the recipe.
CASES = [
    ("qwen3-lora", 1, 1, {}),
    ("unseen-s1", 1, 1, {}),
    ("unseen-s1", 1, 1, {"sharding.offload": True}),
    ("unseen-s1", 2, 1, {}),
    ("unseen-s1", 8, 1, {}),
    ("pcl-reasoner", 8, 8, {}),
    ("pcl-reasoner", 8, 8, {"sharding.offload": True, "engine.remote": "http://localhost:8000"}),
]


def measure(*changes):
    changes = {"stage.grpo.reward": lambda trace, _: trace.sample} | dict(map(parse_change, changes))
    with tempfile.TemporaryDirectory() as folder:
        anabranch.run(RECIPE, out=folder, changes=changes)
    measured = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    (row,) = dry_run(RECIPE, changes=changes)
    print(f"estimated {row['memory_gb']:.2f} GB {row['parts_gb']}")
    print(f"measured {measured:.2f} GB; the estimate is off by {row['memory_gb'] / measured - 1:+.0%}")


def papers():
    """Every example is taken to be as long as the recipe allows."""
    for name, per_node, nodes, changes in CASES:
        recipe = load_recipe(name, {"model.device": "cuda", **changes})
        estimator = Estimator(recipe, SHAPES[recipe.model.name], per_node, nodes)
        for stage in recipe.stage:
            response = 0 if stage.kind == "sft" else PROMPT_TOKENS + recipe.sampling_of(stage).max_tokens
            longest = getattr(stage, "max_length", None) or response
            size = Size(0, None, longest, stage.batch * getattr(stage, "samples", 1) * longest, response)
            print(name, f"{nodes} x {per_node}", changes or "", stage.name, estimator.stage(stage, size).to_row())


if __name__ == "__main__":
    {"measure": measure, "papers": papers}[sys.argv[1]](*sys.argv[2:])
