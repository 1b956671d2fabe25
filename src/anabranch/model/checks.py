"""Checks that a model's files belong together. transformers only logs a misfit, and goes on with random weights."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from anabranch.core.progress import log
from anabranch.errors import AnabranchError
from anabranch.tokenizer.tokenizer import Tokenizer

_NUMBERED_LAYER = re.compile(r"\.\d+\.")
DEQUANTISED_FORMATS = ("mxfp4", "fp8")
"""Models such as gpt-oss and DeepSeek-V3 are first published in these."""


def check_format(name: str | Path, config: Any) -> None:
    """Refuse quantised weights from the config. transformers would ask for a package, whose layers we cannot run."""
    quantisation = getattr(config, "quantization_config", None)
    if quantisation and (method := quantisation.get("quant_method")) not in DEQUANTISED_FORMATS:
        raise AnabranchError(
            f"Cannot load the model '{name}': its weights are quantised{f' with {method}' if method else ''}, and "
            "Anabranch cannot run that format. Name the model that it was made from."
        )


def check_weights(name: str | Path, transformer: Any, report: Mapping[str, Any]) -> None:
    """Refuse a transformer unless it holds exactly the stored weights. `report` is transformers' loading info."""
    if fault := _misfit(transformer, report):
        raise AnabranchError(f"Cannot load the model '{name}': {fault}")
    if unused := report["unexpected_keys"]:
        log.warning(f"{name} has tensors that its language model does not use: {_some(unused)}.")


def check_tokenizer(tokenizer: Tokenizer, rows: int) -> None:
    """Some published tokenizers have a few added tokens beyond the embedding, which no text or response holds."""
    needed = max(tokenizer.hf.vocab_size - 1, *tokenizer.grammar.needs) + 1
    if needed > rows:
        raise AnabranchError(
            f"The tokenizer of {tokenizer.hf.name_or_path or 'the model'} needs {needed:,} rows in the embedding, "
            f"which has {rows:,}. It belongs to another model, or it got new tokens and the model was not resized."
        )


def _misfit(transformer: Any, report: Mapping[str, Any]) -> str | None:
    missing, unused = report["missing_keys"], report["unexpected_keys"]
    if report["mismatched_keys"]:
        key, stored, wanted = min(report["mismatched_keys"])
        return f"its config.json does not fit its weights. {key} has the shape {list(stored)}, not {list(wanted)}."
    if missing:
        instead = f" They hold {_some(unused)}, for which it has no place." if unused else ""
        return f"its files lack tensors that its config.json calls for: {_some(missing)}.{instead}"
    # A value head or an image encoder can be left out, but a part of the decoder's layers cannot.
    stacks = tuple({_NUMBERED_LAYER.split(key)[0] + "." for key in transformer.state_dict()})
    if in_layers := [key for key in unused if key.startswith(stacks)]:
        return f"its config.json does not fit its weights. It has no place for {_some(in_layers)}."
    return None


@torch.no_grad()
def check_values(name: str | Path, transformer: Any) -> None:
    if damaged := [key for key, weight in transformer.named_parameters() if not _is_finite(weight)]:
        raise AnabranchError(
            f"Cannot load the model '{name}': there are NaN or infinite values in {_some(damaged)}. The files are "
            "damaged, or training diverged."
        )


def _is_finite(weight: torch.Tensor) -> bool:
    """The extremes show a NaN too, and need no copy of the tensor."""
    if not weight.is_floating_point() or weight.itemsize == 1 or not weight.numel():
        return True  # PyTorch has no extremes for quantised weights.
    return all(extreme.isfinite() for extreme in torch.aminmax(weight))


def _some(keys: Collection[str]) -> str:
    return min(keys) if len(keys) == 1 else f"{min(keys)} and {len(keys) - 1:,} more"
