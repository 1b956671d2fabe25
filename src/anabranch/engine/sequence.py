"""A request while its response is being written."""

import hashlib
from collections import deque
from typing import Literal

from anabranch.core.grammar import Grammar
from anabranch.core.graph import Segment
from anabranch.core.response import Branch, ResponseBuilder
from anabranch.core.structure import Structure
from anabranch.core.trace import Provenance, Trace
from anabranch.engine.confidence import Confidence
from anabranch.engine.penalties import Penalties
from anabranch.engine.request import Request
from anabranch.tokenizer.tokenizer import Tokenizer
from anabranch.tools.episode import Episode

Alternatives = list[tuple[int, float]]
"""The likeliest tokens at one position with their log-probabilities, best first."""
_GROUP_SIZE = 16


class Sequence:
    """Unlike a sequence in other engines, it can grow in several places at once: in each open path of a block.

    `prefix` is the segment of the prompt without its last token, which other sequences may share.
    """

    def __init__(self, request: Request, prefix: Segment, grammar: Grammar, episode: Episode | None = None) -> None:
        self.request = request
        self.episode = episode
        self.response = ResponseBuilder(prefix, request.prompt_ids[-1], grammar, request.sampling, episode)
        self.penalties = Penalties(self.response, request.prompt_ids) if request.sampling.penalties else None
        # Stored runs go on as before only while these bytes stay the same.
        named = (request.sampling.seed, request.stage, request.step, request.prompt_ids, request.sample)
        self.seed = int.from_bytes(hashlib.blake2b(repr(named).encode(), digest_size=8).digest())
        self.alternatives: dict[tuple[Branch, int], Alternatives] = {}
        """If the request asks for them, those at each index of a branch that has been sampled but not yet streamed."""
        self.group: deque[ResponseBuilder] = deque(maxlen=_GROUP_SIZE)
        """The latest responses to this prompt, finished or not. Sequences that overlap in time share it."""
        self.confidence = None if request.min_confidence is None else Confidence(request.sampling.max_tokens)
        self.may_end_early = bool(self.confidence or request.sampling.stop)

    @property
    def finished(self) -> bool:
        return self.response.finished

    def random_key(self, branch: Branch) -> tuple[int, int, int, int]:
        """What selects the random numbers for the branch's next token."""
        return self.seed, self.response.blocks, branch.path, len(branch.ids)

    def due_end(self, tokenizer: Tokenizer) -> Literal["stop", "length"] | None:
        """How the response must end here, at a stop string or for lack of confidence. A block is finished first."""
        if not self._in_main_chain() or (self.finished and self.episode):
            return None
        if self.confidence and self.confidence.worst < (self.request.min_confidence or 0):
            return "length"
        return "stop" if self.request.sampling.stop and self._is_at_stop_string(tokenizer) else None

    def _in_main_chain(self) -> bool:
        trunk = self.response.trunk
        return not (self.response.paths or trunk.awaited) and trunk.upcoming.role.part == "main"

    def _is_at_stop_string(self, tokenizer: Tokenizer) -> bool:
        sampling, trunk = self.request.sampling, self.response.trunk
        if len(trunk.ids) < sampling.min_tokens:
            return False
        longest = max(len(stop.encode()) for stop in sampling.stop)  # No token is shorter than a byte.
        recent = zip(trunk.ids[-longest:], trunk.records[-longest:], strict=True)
        tail = [token for token, record in recent if record.role == trunk.upcoming.role]
        now, before = tokenizer.decode(tail), tokenizer.decode(tail[:-1])
        return any(now.count(stop) > before.count(stop) for stop in sampling.stop)

    def trace(self, tokenizer: Tokenizer, remote: Provenance | None = None) -> Trace:
        request, trunk = self.request, self.response.trunk
        return Trace(
            id=request.problem.id,
            sample=request.sample,
            problem=request.problem.text,
            answer=request.problem.answer,
            text=tokenizer.decode_response(trunk.ids, trunk.records, trunk.results),
            sampling=request.sampling,
            prompt_ids=request.prompt_ids,
            ids=trunk.ids,
            logprobs=trunk.logprobs,
            finish=self.response.finish,
            grammar=tokenizer.grammar,
            graph=Structure.of(trunk.records),
            prefill=tokenizer.prefill(request.prompt_ids, request.tag_names),
            tag_names=request.tag_names,
            remote=remote,
            benchmark=request.problem.benchmark,
            confidence=self.confidence.value if self.confidence else None,
            calls=self.episode.calls if self.episode else [],
            environment_reward=self.episode.reward if self.episode else None,
        )


def episode_of(request: Request, tokenizer: Tokenizer) -> Episode | None:
    return Episode(request.problem, tokenizer, request.chat_arguments) if request.problem.toolbox else None
