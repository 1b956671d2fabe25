"""Tiny random models of any family in transformers, and a reference that scores a graph with none of our kernels.

`python tests/families.py [FAMILY...]` holds each causal family to it, and prints the table of docs/models.md.
"""

import copy
import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import tiny
from anabranch import AnabranchError, Sampling, load_model
from anabranch.core import scoring
from anabranch.model import architecture
from anabranch.training import passes

WINDOW = 8
_NAMES_OF = {
    40: "vocab_size vocab_size_per_layer_input",
    32: "hidden_size d_model n_embd embed_dim word_embed_proj_dim",
    48: "intermediate_size intermediate_size_mlp ffn_dim ffn_hidden_size n_inner dense_intermediate_size",
    16: "head_dim global_head_dim kv_channels moe_intermediate_size shared_expert_intermediate_size q_lora_rank "
    "kv_lora_rank shared_intermediate_size hidden_size_per_layer_input expert_ffn_hidden_size qk_nope_head_dim "
    "v_head_dim mamba_d_head mamba_head_dim moe_shared_expert_intermediate_size swa_head_dim",
    8: "qk_rope_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_state ssm_state_size "
    "mamba_chunk_size chunk_size laurel_rank",
    4: "num_hidden_layers num_layers n_layer num_attention_heads n_head num_experts num_local_experts n_routed_experts "
    "moe_num_experts linear_num_value_heads linear_num_heads mamba_n_heads mamba_num_heads",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk linear_num_key_heads",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "num_kv_shared_layers",
    1024: "max_position_embeddings n_positions",
    0.2: "initializer_range init_std",
}
_SIZES = {name: size for size, names in _NAMES_OF.items() for name in names.split()}
_SPECIAL = {
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    # At the usual sizes, a change in the weights' last bit moves these two gradients by more than 1e-4.
    "qwen3_5_text": {"initializer_range": 0.1},
    "gemma4_text": {"head_dim": 8, "num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]},
    "bamba": {"attn_layer_indices": [1, 3]},
    "falcon_h1": {"mamba_d_ssm": 64, "lm_head_multiplier": 0.5},
    "bailing_hybrid": {
        "num_local_experts": 4,
        "n_group": 1,
        "topk_group": 1,
        "layer_group_size": 2,
        "num_experts_per_tok": 2,
    },
    "kimi_linear": {"num_experts_per_token": 2},
    "codegen": {"rotary_dim": 4},
    "gptj": {"rotary_dim": 4},
    "cwm": {"bos_token_id": 0},
    "dots1": {"n_shared_experts": 1},
    "helium": {"head_dim": 8},
    "longcat_flash": {"head_dim": 8, "num_layers": 2, "zero_expert_num": 2},
    "moshi": {"sliding_window": 1024},  # Its window is its whole context.
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}}
    },
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 32, "hidden_size": 32},
        "n_heads": 4,
        "n_layers": 4,
    },
}
_DRAFTER = {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
_REQUIRED = {"gemma4_assistant": {"text_config": _DRAFTER}}  # Its defaults make no valid config.


def config(family, **changes):
    """The family's default config, with tiny sizes, short windows and tight caps."""
    default = transformers.AutoConfig.for_model(family)
    stated = default.to_dict()
    values = {name: size for name, size in _SIZES.items() if name in stated}
    values |= {name: None for name in ("bos_token_id", "eos_token_id", "pad_token_id") if name in stated}
    values |= {name: 2.0 for name in ("attn_logit_softcapping", "final_logit_softcapping") if stated.get(name)}
    if stated.get("sliding_window"):
        values["sliding_window"] = WINDOW
    if "kv_lora_rank" in stated:
        values = {name: size for name, size in values.items() if name != "head_dim"} | {"num_key_value_heads": 4}
    for name, each in stated.items():  # Every kind of layer appears, and the last stays last.
        if isinstance(each, list) and len(each) == stated.get("num_hidden_layers"):
            values[name] = ([kind for i, kind in enumerate(each) if kind not in each[:i]] * 3)[:3] + each[-1:]
    return transformers.AutoConfig.for_model(family, **values | _SPECIAL.get(family, {}) | changes)


def transformer(family, **changes):
    """Weights that start as a constant get noise, since a sink or a norm of zeros would hide a mistake."""
    torch.manual_seed(0)
    made = transformers.AutoModelForCausalLM.from_config(config(family, **changes))
    with torch.no_grad():
        for weight in made.parameters():
            if weight.min() == weight.max():
                weight += 0.2 * torch.randn_like(weight)
    return made.eval()


def save(made, folder):
    """With a tokenizer that has the tags, so that the model forks by chance."""
    words = tiny.tokenizer()
    words.add_tokens(list(tiny.TAGS), special_tokens=True)
    made.save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def load(folder, **options):
    model = load_model(folder, trainable=True, **options)
    model.prompt = tiny.BARE
    return model


def sample(model, join, **engine):
    """Responses that are several windows long, in their paths too."""
    sampling = Sampling(join=join, fork="always", paths=3, min_tokens=8 * WINDOW, max_tokens=10 * WINDOW)
    model.sampling = sampling
    return tiny.sample(model, tiny.requests(model, 2, 2), **engine)


def reference_logprobs(plain, example, bans):
    """Run transformers once for each segment, on all that the segment sees."""
    rows = []
    for segment in example.body:
        if segment.ids:
            rows.append(_logits(plain, [*segment.ancestors, segment])[-len(segment.ids) :])
    allowed = torch.tensor(example.allowed)
    logits = bans.apply(torch.cat(rows)[example.predictors], allowed, torch.full(allowed.shape, example.temperature))
    return logits.log_softmax(1)[range(len(allowed)), example.labels]


def _logits(plain, segments):
    ids = torch.tensor([[token for segment in segments for token in segment.ids]])
    places = [(segment, segment.start + i) for segment in segments for i in range(len(segment.ids))]
    positions = torch.tensor([position for _, position in places])
    if positions[-1] == len(places) - 1:  # No block was merged, so this is plain text.
        return plain(ids, use_cache=False).logits[0]
    related = torch.tensor([[other is own or other in own.ancestors for other, _ in places] for own, _ in places])
    behind = positions[:, None] - positions

    def mask(window):
        return torch.where(related & (behind >= 0) & (behind < window), 0, -torch.inf)[None, None]

    window = getattr(plain.config, "sliding_window", None) or 2**30
    masks = {"full_attention": mask(2**30), "sliding_attention": mask(window)}
    kinds = getattr(plain.config, "layer_types", None) or ()
    if "sliding_attention" not in kinds:  # Such a model takes one mask for all its layers.
        masks = masks["full_attention" if kinds else "sliding_attention"]
    return plain(ids, attention_mask=masks, position_ids=positions[None], use_cache=False).logits[0]


def errors(model, plain, join, **engine):
    """The sampler's largest error in a log-probability, and the relative error of the trainer's gradient."""
    traces = sample(model, join, **engine)
    examples = [scoring.as_sampled(trace) for trace in traces]
    plain.set_attn_implementation("eager")
    expected = torch.cat([reference_logprobs(plain, example, model.bans) for example in examples])
    expected.sum().backward()
    for _, logprobs in passes.passes(model, examples, 4096):
        logprobs.sum().backward()
    sampled = torch.cat([tiny.sampled_logprobs(trace) for trace in traces])
    return (sampled - expected).abs().max().item(), tiny.relative_error(_gradient(model.network), _gradient(plain))


def _gradient(module):
    parts = [torch.zeros_like(each) if each.grad is None else each.grad for each in module.parameters()]
    module.zero_grad()
    return torch.cat([each.flatten() for each in parts])


def verdict(family, folder):
    decoder = architecture.decoder_config(transformers.AutoConfig.for_model(family, **_REQUIRED.get(family, {})))
    family = decoder.model_type
    try:
        architecture.check_config(decoder)
    except AnabranchError as error:
        return f"refused: {_reason(error)}"
    with torch.device("meta"):
        size = sum(each.numel() for each in transformers.AutoModelForCausalLM.from_config(config(family)).parameters())
    assert size < 2e7, f"the tiny model has {size:,} weights"
    plain = transformer(family)
    copy.deepcopy(plain)(torch.tensor([[1, 2, 3]]), use_cache=False)  # A bad config must not pass as a refusal.
    try:
        model = load(save(copy.deepcopy(plain), folder))
    except AnabranchError as error:
        return f"refused by the check on loading: {_reason(error)}"
    worst = max(errors(model, plain, model.sampling.join))
    return f"matches under `{model.sampling.join}`" if worst < 1e-3 else f"FAULT: it differs by {worst:.2g}"


def _reason(error):
    return str(error).split(": ", 1)[-1].split(". docs/")[0]


def main(families):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    found = defaultdict(list)
    for family in families or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        with tempfile.TemporaryDirectory() as folder:
            try:
                result = verdict(family, Path(folder))
            except Exception as error:
                result = f"FAULT: {error!r:.200}"
        print(family, result, file=sys.stderr, flush=True)
        found[result].append(f"`{family}`")
    for result, names in sorted(found.items()):
        print(f"| {result[0].upper()}{result[1:]} | {', '.join(sorted(names))} |")
    return any(result.startswith("FAULT") for result in found)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
