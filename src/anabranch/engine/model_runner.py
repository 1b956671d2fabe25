"""Runs a scheduled pass: from slices of tokens to the next token of each branch."""

import torch

from anabranch.engine.decoder import Decoder
from anabranch.engine.sampler import Choice, draw, likeliest
from anabranch.engine.scheduler import Pass
from anabranch.errors import AnabranchError
from anabranch.kernels.tiles import Keys
from anabranch.model import head
from anabranch.model.inference import Kernel
from anabranch.model.model import Model


class ModelRunner:
    """Holds a frozen view of the weights, so it lives for no longer than they stay the same."""

    def __init__(self, model: Model, kernel: Kernel, capacity: int) -> None:
        self._decoder = Decoder(model.network, kernel, capacity)
        self._bans = model.bans

    @torch.inference_mode()
    def run(self, work: Pass, slots: Keys) -> list[Choice]:
        """A token for each of the pass's draws."""
        hidden = self._decoder.hidden(work.slices, slots, [each.row for each in work.draws])
        output, device = self._decoder.network.output, hidden.device
        drawn: list[Choice] = []
        for at in head.chunks(len(hidden), len(output.weight)):
            draws = work.draws[at]
            settings = [job.request.sampling for job, _, _ in draws]
            logits = self._bans.apply(
                output(hidden[at]),
                torch.tensor([job.response.allowed(branch) for job, branch, _ in draws], device=device),
                torch.tensor([each.temperature or 1.0 for each in settings], device=device),
            )
            keys = [(job.key, job.response.blocks, branch.path, len(branch.ids)) for job, branch, _ in draws]
            counts = [job.request.alternatives for job, _, _ in draws]
            others = [likeliest(logits[row], count) if count else () for row, count in enumerate(counts)]
            drawn += map(Choice, *draw(logits, settings, keys), others)
        if not all(choice.logprob <= 0 for choice in drawn):
            raise AnabranchError("The model's logits are not finite: its weights are damaged, or training diverged.")
        return drawn
