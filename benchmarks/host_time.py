"""The host's time for one decoding step: all of the step but the model's layers, which a GPU would run.

The head has 36 rows, so that its arithmetic, which a GPU would also do, hardly counts. Each prompt has 280 tokens and 8
responses, and the mean is taken over 200 steps that come after 500. In the last case responses end at random, after
2,000 tokens on average, and others take their places.

    python benchmarks/host_time.py [ROWS...]
"""

import math
import random
import sys
import time
from statistics import fmean
from unittest import mock

import torch
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from anabranch import EngineSettings, Problem, Sampling
from anabranch.engine.engine import Engine
from anabranch.engine.request import Request
from anabranch.model.model import set_up_model
from anabranch.model.network import Network

WORDS, WIDTH, PROMPT, BEFORE, TIMED = 36, 16, 280, 500, 200
CASES = {
    "one chain each": {"fork": "model"},
    "four paths each": {"fork": "always", "paths": 4},
    "chains that end": {"fork": "model", "ending": True},
}


def make_model(ending):
    config = LlamaConfig(
        vocab_size=WORDS,
        hidden_size=WIDTH,
        intermediate_size=WIDTH,
        num_hidden_layers=1,
        num_attention_heads=2,
        eos_token_id=None,
    )
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(WORDS - 10)}, unk_token="w0"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    model = set_up_model(AutoModelForCausalLM.from_config(config), tokenizer, torch.float32)
    model.add_tags()
    with torch.no_grad():  # No tag is ever drawn.
        model.network.output.weight.zero_()[WORDS - 10 :] = -9
        if ending:
            model.network.output.weight[tokenizer.eos_token_id] = math.log((WORDS - 10) / 2000) / WIDTH
    return model


def milliseconds(rows, ending=False, **settings):
    model = make_model(ending)
    rng, responses = random.Random(0), rows // settings.get("paths", 1)
    sampling = Sampling(max_tokens=6000, **settings)
    engine = Engine(model, EngineSettings(kernel="compiled", pool_tokens=2**21, max_responses=responses))
    for _ in range(responses // 4):
        ids = rng.choices(range(WORDS - 10), k=PROMPT)
        for sample in range(8):
            engine.scheduler.add(Request(Problem("", ""), ids, sampling, sample))
    times = []
    with mock.patch.object(Network, "hidden", lambda _, batch, wanted: torch.ones(len(wanted), WIDTH)):
        for _ in range(BEFORE + TIMED):
            start = time.perf_counter()
            engine.step()
            times.append(time.perf_counter() - start)
    return 1000 * fmean(times[BEFORE:])


if __name__ == "__main__":
    torch.set_num_threads(1)
    for rows in map(int, sys.argv[1:] or [256]):
        for name, settings in CASES.items():
            print(f"{rows} rows, {name}: {milliseconds(rows, **settings):.2f} ms")
