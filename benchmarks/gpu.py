"""Runs the GPU tests, then times sampling and a GRPO step against plain transformers. It downloads nothing.

The model has Qwen3's shape and random weights, and both sides use the very same module and optimiser, in turns. The
prompts have 280 tokens and share their first 190, and each has 8 samples of evenly spread lengths. The peer samples
with `generate` on a bf16 copy, and trains on padded rows under autocast. A step at the 4B shape needs an 80 GB card.
Where vLLM is installed, it samples the same work in a process of its own.

    python benchmarks/gpu.py [--shape 4B] [--work quick] [--skip-tests] [--skip-peer]
"""

import argparse
import copy
import os
import random
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

from anabranch import Problem
from anabranch.core import scoring
from anabranch.distributed.devices import choose_device, choose_precision, describe_device
from anabranch.engine.engine import Engine
from anabranch.engine.request import Request
from anabranch.kernels.interface import IMPLEMENTATION
from anabranch.model.model import set_up_model
from anabranch.training.learner import Learner
from anabranch.training.settings import LearnerSettings

# Words, width, inner width, layers, query heads. All have 8 key heads of width 128, and tied embeddings.
SHAPES = {
    "4B": (151_936, 2560, 9728, 36, 32),
    "1.7B": (151_936, 2048, 6144, 28, 16),
    "0.6B": (151_936, 1024, 3072, 28, 16),
    "toy": (500, 32, 64, 1, 8),  # To try this script anywhere.
}
# Prompts, and the tokens in the longest sample. A paper's is one device's share of a step, on 8 devices and on 64.
WORK = {"quick": (8, 1024), "parallel-r1": (64, 3000), "pcl-reasoner": (1, 32768), "toy": (1, 16)}
MEASURES = ("seconds of sampling", "seconds of training", "seconds in all", "GB in training")
PEER_CACHE_TOKENS = 2**16  # At the 4B shape these take 10 GB, which is about what the trainer's state leaves.


def make_config(shape):
    words, width, inner, layers, heads = SHAPES[shape]
    return Qwen3Config(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=8,
        head_dim=128,
        tie_word_embeddings=True,
        max_position_embeddings=40960,
        architectures=["Qwen3ForCausalLM"],
    )


def make_work(name):
    """Each sample's prompt and length."""
    rng, (problems, longest) = random.Random(0), WORK[name]
    shared = rng.choices(range(400), k=190)
    prompts = [shared + rng.choices(range(400), k=90) for _ in range(problems)]
    return [(ids, length) for ids in prompts for length in range(longest // 8, longest + 1, longest // 8)]


def time_vllm(shape, work):
    from vllm import LLM, SamplingParams

    with tempfile.TemporaryDirectory() as folder:
        make_config(shape).save_pretrained(folder)
        engine = LLM(folder, load_format="dummy", skip_tokenizer_init=True, dtype="bfloat16")
    prompts = [{"prompt_token_ids": ids} for ids, _ in work]
    settings = [SamplingParams(max_tokens=length, ignore_eos=True, logprobs=0, detokenize=False) for _, length in work]
    start = time.perf_counter()
    engine.generate(prompts, settings, use_tqdm=False)
    print(f"vLLM's sampling: {time.perf_counter() - start:.1f} s")


def make_model(shape, device):
    config = make_config(shape)
    words = config.vocab_size
    core = Tokenizer(models.WordLevel({f"w{i}": i for i in range(words - 1)}, unk_token="w0"))
    with device:
        transformer = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")
    return set_up_model(transformer, tokenizer, choose_precision("auto", device))


class Sides:
    def __init__(self, model, arguments):
        self.model, self.rows = model, arguments.peer_micro_batch
        self.transformer, self.precision = model.network.transformer, model.network.precision
        self.requests = [
            Request(Problem("", ""), ids, model.sampling.replace(min_tokens=length, max_tokens=length), length)
            for ids, length in make_work(arguments.work)
        ]
        self.lengths = [request.sampling.max_tokens for request in self.requests]
        self.engine = Engine(model)
        self.settings = LearnerSettings(lr=1e-6, micro_batch_tokens=8192, checkpoint_activations=True)
        self.learner = Learner(model, self.settings, steps=1)

    def our_sample(self):
        self.engine.computed_tokens = 0
        traces = [trace for _, trace in self.engine.sample(self.requests)]
        self.engine.release()
        return traces

    def our_train(self, traces):
        examples = [scoring.as_sampled(trace) for trace in traces]
        _, scores = self.learner.backward(examples, lambda logprobs, _: logprobs.sum(), sum(self.lengths))
        self.learner.update(1)
        sampled = torch.tensor([logprob for trace in traces for logprob in trace.logprobs])
        self.gap = (torch.cat(scores).cpu() - sampled).abs().mean().item()

    def peer_sample(self):
        """A batch runs until its longest sample ends, as it does when the others stop by themselves."""
        halved = {id(each): torch.nn.Parameter(each.to(self.precision)) for each in self.transformer.parameters()}
        twin = copy.deepcopy(self.transformer, halved)
        for module in twin.modules():
            vars(module).pop("forward", None)  # This undoes our compiling and checkpointing.
        twin.set_attn_implementation("sdpa")
        ids = torch.tensor([request.prompt_ids for request in self.requests], device=twin.device)
        with torch.inference_mode():
            options = {"do_sample": True, "top_k": 0, "max_new_tokens": max(self.lengths), "eos_token_id": None}
            batches = ids.split(max(1, PEER_CACHE_TOKENS // max(self.lengths)))
            return torch.cat(
                [twin.generate(each, attention_mask=torch.ones_like(each), **options) for each in batches]
            ).tolist()

    def peer_train(self, rows):
        device, longest = self.transformer.device, max(self.lengths)
        ids, lengths = torch.tensor(rows, device=device), torch.tensor(self.lengths, device=device)
        real = torch.arange(ids.shape[1], device=device) < ids.shape[1] - longest + lengths[:, None]
        self.transformer.set_attn_implementation("sdpa")
        self.model.network.compile_layers(False)
        for own, mask in zip(ids.split(self.rows), real.split(self.rows), strict=True):
            with torch.autocast(device.type, self.precision, enabled=self.precision != torch.float32):
                logits = self.transformer(own, mask, use_cache=False, logits_to_keep=longest + 1).logits[:, :-1]
            losses = F.cross_entropy(logits.flatten(0, 1).float(), own[:, -longest:].flatten(), reduction="none")
            (-(losses * mask[:, -longest:].flatten()).sum() / sum(self.lengths)).backward()
        self.transformer.set_attn_implementation(IMPLEMENTATION)
        self.model.network.compile_layers(device.type == "cuda")
        self.learner.update(1)


def timed(device, sample, train):
    def now():
        if device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()

    start, samples, middle = now(), sample(), now()
    if device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats()  # Sampling takes what is free, so its peak says nothing.
    train(samples)
    end = now()
    peak = torch.accelerator.max_memory_allocated() / 1e9 if device.type != "cpu" else float("nan")
    return middle - start, end - middle, end - start, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="4B")
    parser.add_argument("--work", choices=WORK, default="quick")
    parser.add_argument("--only-vllm", action="store_true")
    parser.add_argument("--peer-micro-batch", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=2, help="after one that compiles, and is not counted")
    parser.add_argument("--skip-peer", action="store_true")
    parser.add_argument("--skip-tests", action="store_true")
    arguments, device = parser.parse_args(), choose_device("auto")
    if device.type == "cpu" and arguments.shape != "toy":
        parser.error("PyTorch finds no GPU here; only --shape toy runs without one")
    if arguments.only_vllm:
        time_vllm(arguments.shape, make_work(arguments.work))
        return
    if device.type == "cuda" and find_spec("vllm"):
        subprocess.run([sys.executable, *sys.argv, "--only-vllm"])
    if not arguments.skip_tests:
        tests = (Path(__file__).parents[1] / "tests" / "kernels").glob("test_*gpu*.py")
        environment = os.environ | {"ANABRANCH_TEST_GPU": "1"}
        if failed := subprocess.run([sys.executable, "-m", "pytest", *tests], env=environment).returncode:
            sys.exit(failed)
    sides = Sides(make_model(arguments.shape, device), arguments)
    turns = {"Anabranch": (sides.our_sample, sides.our_train), "transformers": (sides.peer_sample, sides.peer_train)}
    if arguments.skip_peer:
        del turns["transformers"]
    rounds = [{name: timed(device, *turn) for name, turn in turns.items()} for _ in range(1 + arguments.rounds)]
    print(f"On {describe_device(device)}: {sum(sides.lengths):,} tokens, of {sides.engine.computed_tokens:,} computed")
    for name in turns:
        for measure, values in zip(MEASURES, zip(*(each[name] for each in rounds[1:]), strict=True), strict=True):
            print(f"{name}, {measure}: {median(values):.1f} ({min(values):.1f}–{max(values):.1f})")
    print(f"logprob_gap {sides.gap:.1e}, and Anabranch's first round took {rounds[0]['Anabranch'][2]:.0f} s")


if __name__ == "__main__":
    main()
