"""Probes, which check that a sampler has the right weights: the trainer's, or those of the model that was named."""

from array import array
from collections.abc import Callable, Collection, Iterable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from anabranch.clients.backend import Backend, CompletionRequest
from anabranch.clients.http import HttpClient
from anabranch.clients.router import Work
from anabranch.core import scoring
from anabranch.core.graph import Segment, SegmentSlice
from anabranch.core.problem import Problem
from anabranch.core.progress import log
from anabranch.core.settings import Decoding, Prompt
from anabranch.core.trace import Trace
from anabranch.distributed.host_memory import free_host_bytes
from anabranch.engine.request import Request
from anabranch.errors import AnabranchError
from anabranch.kernels.plain import PlainAttention
from anabranch.model import sources
from anabranch.model.loading import load_model
from anabranch.model.model import Model
from anabranch.model.network import Batch

PROBE = Problem("probe", "1+2")
PROBE_SAMPLES = 4
PROBE_TOKENS = 32
_FP32_GAP = 1e-3

Score = Callable[[list[scoring.Example]], Iterable[Tensor]]


def probe_request(model: Model) -> Request:
    """The request for a short sequential response from the whole distribution."""
    tokens, temperature = min(model.sampling.max_tokens, PROBE_TOKENS), model.sampling.temperature or 1.0
    sampling = model.sampling.replace(
        fork="never", min_tokens=0, max_tokens=tokens, temperature=temperature, top_k=0, top_p=1.0
    )
    return Request(PROBE, model.tokenizer.encode_prompt(PROBE, model.prompt), sampling, stage="probe")


def mean_gaps(groups: Collection[list[Trace]], score: Score) -> list[float]:
    """For each group, how far its log-probabilities are from those of `score`, which is called exactly once."""
    scores = iter(score([scoring.as_sampled(trace) for traces in groups for trace in traces]))
    gaps = [[next(scores).cpu() - torch.tensor(trace.sampled_logprobs) for trace in traces] for traces in groups]
    return [torch.cat(own).abs().mean().item() for own in gaps]


def weight_check(model: Model | str | Path) -> Work[None] | None:
    """Return the check, or warn and return None if the weights cannot be loaded here. It downloads no weights."""
    try:
        return partial(_compare, model if isinstance(model, Model) else _load(model))
    except AnabranchError as error:
        log.warning(f"Nothing checks that the servers hold the weights of {model}. {error}")
        return None


def _load(name: str | Path) -> Model:
    adapter = sources.read_adapter(name)
    folder = Path(sources.locate(adapter.base if adapter else name))
    if not folder.is_dir():
        folder = Path(str(sources.find_file(str(folder), "config.json"))).parent  # This is in the Hub's cache.
    size = sum(path.stat().st_size for path in sources.weight_files(folder))
    if not size:
        raise AnabranchError("They are not on this machine.")
    # Half-precision files double in fp32, and loading needs room of its own.
    if 3 * size > free_host_bytes():
        raise AnabranchError("They do not fit in this machine's memory.")
    return load_model(name, device="cpu")  # A server on this machine has usually filled the GPU.


def _compare(model: Model, client: HttpClient, backend: Backend) -> None:
    """With no bans and at temperature 1, every kind of server reports the same log-probabilities."""
    prompt_ids = model.tokenizer.encode_prompt(PROBE, Prompt(template="{problem}"))
    tokens = min(PROBE_TOKENS, (backend.context or model.context) - len(prompt_ids))
    differences = []
    for seed in range(PROBE_SAMPLES):
        request = CompletionRequest(prompt_ids, tokens, frozenset(), frozenset(), Decoding(), seed)
        ids, logprobs = zip(*backend.complete(client, request), strict=True)
        differences.append(_score(model, prompt_ids, list(ids)) - torch.tensor(logprobs))
    gap = torch.cat(differences).abs().mean().item()
    found = f"The log-probabilities of the server at {backend.address} and of the model differ by {gap:.2g} on average"
    if not gap <= backend.max_gap:
        raise AnabranchError(
            f"{found}, so it holds other weights. Start it on this model. To sample whatever it holds, name a copy of "
            "the model's folder without the weights."
        )
    if gap > _FP32_GAP:
        log.warning(f"{found}. A lower precision explains that, but so would weights that are a few updates apart.")


@torch.no_grad()
def _score(model: Model, prompt_ids: list[int], ids: list[int]) -> Tensor:
    """The log-probabilities of `ids` after the prompt."""
    text = Segment(prompt_ids + ids[:-1])
    slices = [SegmentSlice(text, 0, len(text.ids))]
    keys = {text: array("q", range(len(text.ids)))}
    batch = Batch.of(slices, keys, PlainAttention(slices, keys, model.device), model.device)
    with model.network.autocast():
        logits = model.network.logits(model.network.hidden(batch, None)[-len(ids) :])
    return logits.float().log_softmax(1)[range(len(ids)), ids].cpu()
