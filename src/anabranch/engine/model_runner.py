"""Runs a scheduled pass over the KV pool, with the device's fastest attention, and samples the next tokens."""

from contextlib import nullcontext

import torch
from torch import Tensor

from anabranch.core.response import Branch
from anabranch.engine import confidence, cuda_graphs
from anabranch.engine.sampler import sample_tokens, top_logprobs
from anabranch.engine.scheduler import SchedulerOutput
from anabranch.engine.sequence import Sequence
from anabranch.errors import AnabranchError
from anabranch.kernels.cpu.paged_attention import CpuPagedAttention
from anabranch.kernels.kv_pool import KVPool, PoolAttention, gathering
from anabranch.kernels.recurrence import StatePool
from anabranch.kernels.tiles import Keys
from anabranch.model import head, inference
from anabranch.model.model import Model
from anabranch.model.network import Batch


class ModelRunner:
    """It may hold a copy of the weights, so it must be made again whenever they change."""

    def __init__(self, model: Model, kernel: inference.Kernel, capacity: int) -> None:
        network = model.network
        self.network = inference.prepare_for_inference(network, kernel)
        self._bans = model.bans
        self._device = network.device
        on_gpu = self._device.type == "cuda"
        # Triton and CUDA graphs launch on the current device, wherever their tensors are.
        self._on_device = torch.cuda.device(self._device) if on_gpu else nullcontext()
        self._pool = KVPool(capacity + 1, network.heads)  # Padding rows write to the last slot.
        self._states = StatePool()
        self._attention: PoolAttention = gathering
        self._replayer: cuda_graphs.Replayer | None = None
        with self._on_device:
            if kernel != "plain" and inference.compiles(network):
                self._attention = CpuPagedAttention
            elif kernel == "compiled" and on_gpu and all(map(cuda_graphs.available, network.heads.values())):
                self._attention = cuda_graphs.unrecorded
                if not network.is_recurrent:  # A recording needs its inputs in fixed places, and states have none.
                    self._replayer = cuda_graphs.Replayer(self.network, self._pool, cuda_graphs.CudaRecorder())

    @torch.inference_mode()
    def run(self, batch: SchedulerOutput, slots: Keys) -> list[tuple[int, float]]:
        """Return a token and its log-probability for each of the batch's branches."""
        with self._on_device:
            hidden = self._forward(batch, slots)
        sampled = []
        for chunk in head.chunks(len(hidden), len(self.network.output.weight)):
            sampled += self._sample(hidden[chunk], batch.branches[chunk])
        return sampled

    def _forward(self, batch: SchedulerOutput, slots: Keys) -> Tensor:
        """Write the batch's keys and values to the pool, and return the last hidden states of its logit rows."""
        wanted = torch.tensor(batch.logit_rows, dtype=torch.int64, device=self._device)
        replayed = self._replayer.hidden(batch.slices, slots) if self._replayer else None
        if replayed is not None:
            return replayed[wanted]
        attend = self._attention(batch.slices, slots, self._pool)
        hidden = self.network.hidden(Batch.of(batch.slices, slots, attend, self._device, self._states), wanted)
        if self._states:
            self._states.keep_only_ends(slots)
        return hidden

    def _sample(self, hidden: Tensor, branches: list[tuple[Sequence, Branch]]) -> list[tuple[int, float]]:
        settings = [sequence.request.sampling for sequence, _ in branches]
        allowed = [sequence.response.allowed(branch) for sequence, branch in branches]
        logits = self._bans.apply(
            self.network.logits(hidden),
            torch.tensor(allowed, device=self._device),
            torch.tensor([each.temperature or 1.0 for each in settings], device=self._device),
        )
        _measure_confidence(logits, branches)
        keys, unpenalised = [], {}
        for row, (sequence, branch) in enumerate(branches):
            keys.append(sequence.random_key(branch))
            if sequence.request.alternatives:
                sequence.alternatives[branch] = top_logprobs(logits[row], sequence.request.alternatives)
            if sequence.penalties:
                unpenalised[row] = logits[row].log_softmax(0)
                sequence.penalties.apply(logits[row], branch)
        tokens, logprobs = sample_tokens(logits, settings, keys)
        for row, before in unpenalised.items():  # Like top-k and top-p, penalties do not change what is recorded.
            logprobs[row] = before[tokens[row]].item()
        if not all(logprob <= 0 for logprob in logprobs):
            raise AnabranchError("The model's logits are not finite: its weights are damaged, or training diverged.")
        return list(zip(tokens, logprobs, strict=True))


def _measure_confidence(logits: Tensor, branches: list[tuple[Sequence, Branch]]) -> None:
    measured = [
        (row, sequence.confidence, branch) for row, (sequence, branch) in enumerate(branches) if sequence.confidence
    ]
    if measured:
        values = confidence.of_tokens(logits[[row for row, _, _ in measured]])
        for (_, so_far, branch), value in zip(measured, values, strict=True):
            so_far.add(branch, value)
