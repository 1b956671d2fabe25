"""`anabranch doctor`: tries this machine's fast paths and a real GRPO step, on random weights and with no download."""

import platform
import random
import resource
import sys
from collections.abc import Callable, Iterator
from importlib.metadata import version
from typing import Any

import tokenizers
import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

from anabranch.core.problem import Problem
from anabranch.distributed.devices import choose_device, choose_precision, describe_device, precision_name
from anabranch.distributed.launch import launched_size
from anabranch.distributed.mesh import Mesh, joined
from anabranch.engine import cuda_graphs
from anabranch.errors import AnabranchError
from anabranch.grading.verdicts import TraceGrader
from anabranch.kernels import check
from anabranch.kernels.attention import TiledAttention
from anabranch.kernels.cpu import attention as cpu_attention
from anabranch.kernels.cpu import ops, paged_attention
from anabranch.kernels.cuda import flex
from anabranch.kernels.interface import FEATURES, Heads
from anabranch.model.inference import choose_kernel
from anabranch.model.model import Model, set_up_model
from anabranch.recipes.estimate import Estimator
from anabranch.recipes.recipe import Recipe
from anabranch.recipes.stages import Size
from anabranch.recipes.toml import load_recipe
from anabranch.training.rl.grpo import Grpo
from anabranch.training.rl.rollouts import usable_prompts
from anabranch.training.samplers import Samplers
from anabranch.training.settings import GrpoStage

_QWEN3_0_6B: dict[str, Any] = {
    "vocab_size": 151_936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
_CPU_LAYERS = 2
_SPARE_ROWS = 16  # The tags take some.
_SAMPLES = 8
_PROMPT_TOKENS = 64


def examine(device: str, precision: str, tensor: int = 1) -> dict[str, Any]:
    """Every rank calls it, and gets the whole report. `healthy` says whether everything passed."""
    on_cpu = choose_device(device).type == "cpu"
    recipe = _recipe(device, precision, tensor, on_cpu)
    with joined(device, recipe.sharding) as mesh:
        config = Qwen3Config.from_dict(_QWEN3_0_6B | ({"num_hidden_layers": _CPU_LAYERS} if on_cpu else {}))
        model = _random_model(config, mesh, choose_precision(precision, mesh.device))
        by_rank = mesh.world.gather(dict(_checks(model.network.heads[0])))
        kernels = {name: all(each[name] for each in by_rank) for name in by_rank[0]}
        sampler = choose_kernel(model.network)
        if mesh.sharded:
            model.shard(mesh)
        steps = {join: _step(model, recipe, join) for join in ("merge", "reencode")}
        packages = {name: version(name) for name in ("anabranch", "torch", "transformers")}
        return {
            "versions": {"python": platform.python_version(), "system": platform.platform(), **packages},
            "device": describe_device(mesh.device),
            "ranks": mesh.world.size,
            "precision": precision_name(model.network.precision),
            "model": f"Qwen3-0.6B's shapes, {config.num_hidden_layers} layers, random weights",
            "sampler": sampler,
            "kernels": kernels,
            "steps": steps,
            "peak_gb": round(max(mesh.world.gather(_peak_bytes(mesh.device))) / 1e9, 2),
            "estimated_gb": round(_estimate(recipe, config, mesh) / 1e9, 2),
            "healthy": all(kernels.values()) and not any("error" in each for each in steps.values()),
        }


def _recipe(device: str, precision: str, tensor: int, on_cpu: bool) -> Recipe:
    """A random model never ends a path by itself, so every response is as long as it may be."""
    problems, tokens = (2 * launched_size(), 48) if on_cpu else (8 * launched_size(), 512)
    stage = {"kind": "grpo", "data": "-", "steps": 2, "batch": problems, "samples": _SAMPLES, "lr": 1e-6}
    return load_recipe(
        {
            "model": {"name": "-", "device": device, "precision": precision, "prompt": "{problem}"},
            "sharding": {"tensor": tensor},
            "sampling": {"fork": "always", "max_blocks": 1, "max_tokens": tokens},
            "engine": {"pool_tokens": problems // launched_size() * _SAMPLES * (_PROMPT_TOKENS + tokens)},
            "stage": [stage | {"reward": lambda trace, problem: trace.sample}],
        }
    )


def _random_model(config: Qwen3Config, mesh: Mesh, precision: torch.dtype) -> Model:
    words = ["\n", *(f"w{number}" for number in range(config.vocab_size - _SPARE_ROWS))]
    vocabulary = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "w0"))
    vocabulary.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\n|[^\s]+"), "removed", invert=True)
    torch.manual_seed(0)
    with mesh.device:
        transformer = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    hf_tokenizer = PreTrainedTokenizerFast(tokenizer_object=vocabulary, eos_token="<end>")
    model = set_up_model(transformer, hf_tokenizer, precision)
    model.add_tags()
    return model


def _checks(heads: Heads) -> Iterator[tuple[str, bool]]:
    """Each holds a fast path to its plain twin, and warns with the reason if that fails."""
    kernels: dict[str, Callable[[Heads], bool]] = {"tiled attention": _tiles_pass}
    if heads.device.type == "cpu":
        yield "C products", ops.available()
        kernels |= {"C training attention": cpu_attention.available, "C decoding attention": paged_attention.available}
    if heads.device.type == "cuda":
        kernels |= {"FlexAttention": flex.available, "Triton decoding attention": cuda_graphs.available}
    for name, available in kernels.items():
        yield name, available(heads)
        yield f"{name} with windows, caps and sinks", available(heads._replace(features=FEATURES))


def _tiles_pass(heads: Heads) -> bool:
    return check.passes("tiled attention", lambda: check.training_trial(TiledAttention, heads), heads.dtype)


def _step(model: Model, recipe: Recipe, join: str) -> dict[str, Any]:
    """The figures are those of a second step, since the first may compile."""
    stage, rng = recipe.stage[0], random.Random(0)
    assert isinstance(stage, GrpoStage)
    texts = (" ".join(f"w{rng.randrange(1000)}" for _ in range(_PROMPT_TOKENS - 1)) for _ in range(stage.batch))
    problems = [Problem(str(number), text) for number, text in enumerate(texts)]
    sampling = recipe.sampling_of(stage).replace(join=join)
    prompts = usable_prompts(model.tokenizer, model.context, stage, problems, recipe.prompt_of(stage), sampling)
    trainer = Grpo(model, stage, prompts, Samplers(recipe.engine), TraceGrader())
    try:
        trainer.step(1)
        result = trainer.step(2)
    except AnabranchError as error:
        return {"error": str(error)}
    finally:
        trainer.learner.release()
    problems_here = stage.batch / model.mesh.world.size
    sampled = problems_here * _SAMPLES * (result.metrics["total_tokens"] or 0)
    return {
        "logprob_gap": result.metrics["logprob_gap"],
        "sampled_per_second": round(sampled / result.times["sample"]),
        "trained_per_second": round((sampled + problems_here * _PROMPT_TOKENS) / result.times["train"]),
    }


def _peak_bytes(device: torch.device) -> int:
    if device.type in ("cpu", "mps"):
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return torch.accelerator.max_memory_reserved(device)


def _estimate(recipe: Recipe, config: Qwen3Config, mesh: Mesh) -> float:
    stage = recipe.stage[0]
    tokens = recipe.sampling_of(stage).max_tokens
    longest = _PROMPT_TOKENS + tokens
    size = Size(stage.batch, 2, longest, stage.batch * (_PROMPT_TOKENS + _SAMPLES * tokens), longest)
    return Estimator(recipe, config, mesh.world.size).stage(stage, size).device
