"""transformers' `generate` on our engine.

Every saved model that forks imports `generate` from here, in its `custom_generate/generate.py`, so the name must stay.
"""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.generation.utils import GenerateDecoderOnlyOutput

from anabranch.core.problem import Problem
from anabranch.core.progress import log
from anabranch.core.settings import Sampling
from anabranch.engine.engine import Engine
from anabranch.engine.request import Request, check_context, check_sampling, no_room_to_fork, numbered
from anabranch.engine.stream import ReadingOrder, Watch
from anabranch.errors import AnabranchError
from anabranch.model import sources
from anabranch.model.loading import restore_defaults
from anabranch.model.model import Model
from anabranch.storage.outputs import DEFAULTS_FILE

_OUR_NAMES = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "stop_strings": "stop"}
_WITHOUT_EFFECT = {"bos_token_id", "use_cache", "cache_implementation", "transformers_version", "_from_model_config"}


def generate(
    inputs: Tensor | None = None,
    generation_config: GenerationConfig | None = None,
    *,
    model: Any,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    tokenizer: Any = None,
    streamer: Any = None,
    **keywords: Any,
) -> Tensor | GenerateDecoderOnlyOutput:
    """Return each row of the input, followed by its response in reading order and then by padding.

    Keywords come before `generation_config`, that before the model's own, and that before its `anabranch.json`. Any key
    of `Sampling` may be a keyword. The model's folder is the one that `tokenizer` came from, if that is given.
    """
    rows = input_ids if inputs is None else inputs
    if rows is None or rows.ndim != 2:
        raise AnabranchError("generate needs input_ids, with a row for each prompt.")
    configs = [each.to_diff_dict() for each in (model.generation_config, generation_config) if each]
    options = {key: value for each in (*configs, keywords) for key, value in each.items() if value is not None}
    ours = _borrowed(model, tokenizer, options.pop("eos_token_id", None))
    ends = ours.tokenizer.grammar.ends
    pad = options.pop("pad_token_id", ends[0])
    samples, as_dict = options.pop("num_return_sequences", 1), options.pop("return_dict_in_generate", False)
    if attention_mask is None:
        attention_mask = torch.ones_like(rows) if pad in ends else rows != pad
    prompts = [row[mask.bool()].tolist() for row, mask in zip(rows, attention_mask, strict=True)]
    requests = numbered(_requests(ours, prompts, _sampling(ours, options, rows.shape[1])), samples)
    engine = Engine(ours)
    if streamer:
        if len(requests) > 1:
            raise AnabranchError("A streamer takes one response at a time.")
        streamer.put(rows.cpu())
        engine.watch = _streaming_to(streamer)
    traces = dict(engine.sample(requests))
    if streamer:
        streamer.end()
    responses = [rows.new_tensor(traces[request].ids) for request in requests]
    padded = torch.nn.utils.rnn.pad_sequence(responses, batch_first=True, padding_value=pad)
    sequences: Any = torch.cat([rows.repeat_interleave(samples, 0), padded], dim=1)
    return GenerateDecoderOnlyOutput(sequences=sequences) if as_dict else sequences


def _borrowed(transformer: Any, hf_tokenizer: Any, eos_token_id: int | list[int] | None) -> Model:
    """A `Model` changes its transformer, so it gets a copy, which shares only the values of the weights."""
    name = (transformer if hf_tokenizer is None else hf_tokenizer).name_or_path
    if not sources.find_file(name, DEFAULTS_FILE):
        raise AnabranchError(f"{name} has no {DEFAULTS_FILE}. Pass generate the tokenizer from the model's own folder.")
    if len({weight.device for weight in transformer.parameters()}) > 1:
        raise AnabranchError("A model that forks must be on one device. Load it without a device_map that splits it.")
    own = copy.deepcopy(transformer, {id(weight): copy.copy(weight) for weight in transformer.parameters()})
    vars(own).pop("generate", None)  # It refers to its model, and the cycle would delay freeing the engine's memory.
    own.generation_config = GenerationConfig(eos_token_id=eos_token_id)
    model = Model(own, sources.read_tokenizer(name) if hf_tokenizer is None else hf_tokenizer, transformer.dtype)
    restore_defaults(model, name)
    return model


def _sampling(model: Model, options: dict[str, Any], prompt_length: int) -> Sampling:
    given = {_OUR_NAMES.get(key, key): value for key, value in options.items() if key not in _WITHOUT_EFFECT}
    if "max_length" in given:
        given.setdefault("max_tokens", given.pop("max_length") - prompt_length)
    if "min_length" in given:
        given.setdefault("min_tokens", max(given.pop("min_length") - prompt_length, 0))
    if "do_sample" in given:
        temperature = given.get("temperature", model.sampling.temperature or 1)
        given["temperature"] = temperature if given.pop("do_sample") else 0
    usual = GenerationConfig._get_default_generation_params()
    for key in sorted(given.keys() - Sampling.model_fields.keys()):
        value = given.pop(key)
        if isinstance(value, Tensor) or (value and value != usual.get(key)):
            raise AnabranchError(f"A model that forks cannot generate with {key}. docs/models.md lists what it takes.")
    return model.sampling_with(Sampling.parse({"seed": int(torch.randint(2**62, ()))} | given))


def _requests(model: Model, prompts: list[list[int]], sampling: Sampling) -> list[Request]:
    check_sampling(model.tokenizer.grammar, sampling)
    if warning := no_room_to_fork(model.tokenizer.grammar, sampling):
        log.warning(warning)
    requests = [Request(Problem(str(row), ""), ids, sampling) for row, ids in enumerate(prompts)]
    for request in requests:
        check_context(model.context, request.problem, request.prompt_ids, sampling)
    return requests


def _streaming_to(streamer: Any) -> Watch:
    order = ReadingOrder()

    def watch(advanced: Any) -> None:
        for token in order.add(token for tokens in advanced.values() for token in tokens):
            streamer.put(torch.tensor([token.id]))

    return watch
