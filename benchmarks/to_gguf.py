"""Writes a model as a GGUF file, in fp32 unless told otherwise, so that llama.cpp has the same weights.

    python benchmarks/to_gguf.py HuggingFaceTB/SmolLM2-135M-Instruct smollm2.gguf

It covers plain Llama and OLMo 2 models with a byte-level BPE tokenizer. llama.cpp's own converter covers the rest.
"""

import argparse
import json
from pathlib import Path

import gguf
import torch

from anabranch.core.grammar import PARALLEL
from anabranch.kernels.frozen import plain
from anabranch.model.loading import load_model

ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "olmo2": gguf.MODEL_ARCH.OLMO2}


def write_gguf(model_folder_or_id, out_path, precision="fp32"):
    model = load_model(model_folder_or_id, device="cpu", precision="fp32")
    transformer = model.network.transformer
    config = transformer.config
    if config.model_type not in ARCHITECTURES or config.rope_parameters["rope_type"] != "default":
        raise SystemExit(f"{model_folder_or_id} is not a Llama or OLMo 2 model with plain rotary embeddings.")
    head_width = transformer.base_model.layers[0].self_attn.head_dim

    writer = gguf.GGUFWriter(Path(out_path), config.model_type)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16 if precision == "bf16" else gguf.LlamaFileType.ALL_F32)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_width)
    writer.add_value_length(head_width)
    writer.add_rope_dimension_count(head_width)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    add_tokenizer(writer, model.tokenizer, config.vocab_size)
    if model.forks and model.scoring != "flat":  # llama.cpp cannot fork, so a plain request must end there.
        writer.add_eot_token_id(model.tokenizer.grammar.id_of(PARALLEL))

    names = gguf.get_tensor_name_map(ARCHITECTURES[config.model_type], config.num_hidden_layers)
    # A tied head is not among the parameters, and llama.cpp then uses the embedding too.
    for name, weight in transformer.named_parameters():
        weight = plain(weight)
        if config.model_type == "llama" and (".q_proj." in name or ".k_proj." in name):
            weight = interleaved(weight, head_width)
        kinds = gguf.GGMLQuantizationType
        kind = kinds.BF16 if precision == "bf16" and weight.ndim > 1 else kinds.F32
        stored = gguf.quantize(weight.detach().float().numpy(), kind)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def interleaved(weight: torch.Tensor, head_dim: int) -> torch.Tensor:
    """Transformers rotates row i of a head with row i + head_dim / 2, and llama.cpp rotates neighbours."""
    return weight.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)


def add_tokenizer(writer, tokenizer, rows):
    hf_tokenizer = tokenizer.hf
    described = json.loads(hf_tokenizer.backend_tokenizer.to_str())
    if described["model"]["type"] != "BPE" or "ByteLevel" not in json.dumps(described["decoder"]):
        raise SystemExit(f"The tokenizer of {hf_tokenizer.name_or_path} is not a byte-level BPE.")
    spare = rows - tokenizer.size
    kinds = [gguf.TokenType.NORMAL] * tokenizer.size + [gguf.TokenType.UNUSED] * spare
    for token, entry in hf_tokenizer.added_tokens_decoder.items():
        kinds[token] = gguf.TokenType.CONTROL if entry.special else gguf.TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    # This says only how llama.cpp splits text, and Anabranch sends ids.
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(
        hf_tokenizer.convert_ids_to_tokens(range(tokenizer.size)) + [f"[spare {i}]" for i in range(spare)]
    )
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(pair) for pair in described["model"]["merges"]])
    end = tokenizer.grammar.ends[0]
    writer.add_eos_token_id(end)
    writer.add_bos_token_id(end if hf_tokenizer.bos_token_id is None else hf_tokenizer.bos_token_id)
    writer.add_add_bos_token(False)
    if hf_tokenizer.chat_template:
        writer.add_chat_template(hf_tokenizer.chat_template)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a Hub id, a model's folder or a run's folder")
    parser.add_argument("out", help="the GGUF file to write")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    arguments = parser.parse_args()
    write_gguf(arguments.model, arguments.out, arguments.precision)
