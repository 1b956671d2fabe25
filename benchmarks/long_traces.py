"""Measures the memory of one offline-RL step on two long traces that share a prompt.

The model has two layers of width 256 and a tied vocabulary of 151,936 words. At 32,768 tokens a trace, full logits
would take 20 GB for each trace, and a dense fp32 mask 4 GB.

    python benchmarks/long_traces.py [--tokens 32768]
"""

import argparse
import random
import resource
import sys
import time

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen2Config

from anabranch import Data, Prompt
from anabranch.model.model import set_up_model
from anabranch.training.corpus import Corpus
from anabranch.training.offline import Offline
from anabranch.training.settings import OfflineStage

WORDS, PROMPT_TOKENS = 151_936, 256


def make_model():
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(WORDS - 1)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    config = Qwen2Config(
        vocab_size=WORDS,
        hidden_size=256,
        intermediate_size=768,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=131_072,
        tie_word_embeddings=True,
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    return set_up_model(AutoModelForCausalLM.from_config(config), tokenizer, torch.float32)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=32_768, help="in each response")
    tokens = parser.parse_args().tokens
    rng = random.Random(0)
    model = make_model()

    def text(length):
        return " ".join(f"w{rng.randrange(WORDS - 1)}" for _ in range(length))

    prompt = text(PROMPT_TOKENS)
    rows = [{"problem": prompt, "response": text(tokens - 1), "reward": reward} for reward in (1, -1)]
    corpus = Corpus("long", model.tokenizer, Prompt(template="{problem}"), model.sampling, model.context)
    stage = OfflineStage(name="long", kind="offline", data="-", lr=1e-6, batch=2, checkpoint_activations=True)
    start = time.perf_counter()
    metrics = Offline(model, stage, corpus.rewarded(Data.parse(rows), avoid=(), only_positives=False)).step(1).metrics
    assert metrics["total_tokens"] == tokens and metrics["grad_norm"] > 0
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"2 traces of {tokens:,} tokens: {time.perf_counter() - start:.0f} s, peak {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
