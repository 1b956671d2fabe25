"""A small Llama with random weights, and a tokenizer learnt from the text that it will train on."""

from collections.abc import Iterable
from typing import Any

import tokenizers
import torch
from tokenizers import decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from anabranch.core.markup import ANY_TAG_PATTERN
from anabranch.distributed.devices import choose_device, choose_precision
from anabranch.model.model import Model, set_up_model

_END = "<|end|>"


def learn_tokenizer(texts: Iterable[str], size: int) -> Any:
    """Train a byte-level BPE that keeps digits apart and learns nothing across a tag."""
    bpe = tokenizers.Tokenizer(models.BPE())
    digits = pre_tokenizers.Digits(individual_digits=True)
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    bpe.pre_tokenizer = pre_tokenizers.Sequence([digits, byte_level])
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=[_END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    between_tags = (piece for text in texts for piece in ANY_TAG_PATTERN.split(text)[::2])
    bpe.train_from_iterator(between_tags, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token=_END)


def scratch_config(hf_tokenizer: Any, layers: int, width: int, heads: int) -> LlamaConfig:
    shape: dict[str, Any] = {
        "vocab_size": len(hf_tokenizer),
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "max_position_embeddings": 4096,
        "initializer_range": 0.5 * width**-0.5,
    }
    return LlamaConfig(**shape, bos_token_id=None, eos_token_id=hf_tokenizer.eos_token_id)


def scratch_model(
    texts: Iterable[str],
    *,
    layers: int,
    width: int,
    heads: int,
    vocabulary: int,
    seed: int,
    device: str,
    precision: str,
) -> Model:
    hf_tokenizer = learn_tokenizer(texts, vocabulary)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        transformer: Any = LlamaForCausalLM(scratch_config(hf_tokenizer, layers, width, heads))
    chosen = choose_device(device)
    return set_up_model(transformer.to(chosen), hf_tokenizer, choose_precision(precision, chosen))
