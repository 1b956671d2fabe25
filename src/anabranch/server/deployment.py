"""The model as it is served, with its defaults. It turns the body of an HTTP request into the engine's requests."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, replace

from anabranch.clients.remote_model import ServedModel
from anabranch.clients.remote_sampler import check_remote
from anabranch.core.calls import function_in
from anabranch.core.decision import DEFAULT_ROUNDS
from anabranch.core.problem import Problem
from anabranch.core.settings import Prompt, Sampling
from anabranch.engine.request import Request, check_sampling, check_tools, no_room_to_fork, numbered
from anabranch.grading.verdicts import TraceGrader
from anabranch.model.model import Model
from anabranch.server.bodies import MAX_CHOICES, Body, ChatBody, TextBody
from anabranch.server.errors import ApiError
from anabranch.storage.identity import digest
from anabranch.strategies.driver import StrategyDriver
from anabranch.strategies.interface import StrategyInputs
from anabranch.tokenizer.prompts import restated, with_note
from anabranch.tools.toolbox import Toolbox

_NO_PROBLEM = Problem("1", "")
_MAX_LOGPROBS = 2**20
_MAX_CHARACTERS_A_TOKEN = 32  # Far above any text's mean. A prompt past it is refused without the work of tokenising.


@dataclass(frozen=True)
class Deployment:
    model: Model | ServedModel
    name: str
    prompt: Prompt
    sampling: Sampling
    """The defaults for what a request leaves out. If neither gives a seed, the request gets a random one."""
    samples: int
    context: int
    toolbox: Toolbox | None = None
    """The tools that run in the server."""

    def requests(self, body: ChatBody | TextBody) -> list[Request]:
        """One for each response. They have the stage and step of `generate`, so a seed samples the same."""
        samples = body.n or self.samples
        if isinstance(body, TextBody) and samples * len(body.prompt) > MAX_CHOICES:
            raise ApiError(f"The prompts and n ask for more than {MAX_CHOICES} choices.", param="n")
        defaults = {"seed": secrets.randbits(31)} | self.sampling.given()
        sampling = self.model.sampling_with(self.sampling.replace(**defaults | body.sampling()))
        requests = numbered((self._request(ids, sampling, body) for ids in self._prompts(body)), samples)
        if sum(each.alternatives * each.sampling.max_tokens for each in requests) > _MAX_LOGPROBS:
            message = f"That could list over {_MAX_LOGPROBS:,} alternative tokens. Lower n, max_tokens or their number."
            raise ApiError(message, param="logprobs")
        return requests

    def driver(self, body: ChatBody | TextBody, requests: list[Request]) -> StrategyDriver | None:
        """If the body names a strategy, its waves are sampled in place of `requests`."""
        if not body.strategy:
            return None
        if isinstance(body, TextBody) and len(body.prompt) != 1:
            raise ApiError("A strategy takes one prompt.", param="prompt")
        if isinstance(body, ChatBody) and body.tools and self.model.tokenizer.call_syntax:
            raise ApiError("A strategy compares final answers, so it cannot hand a call back.", param="tools")
        if body.stop and requests[0].sampling.fork != "never":
            raise ApiError("With a strategy, stop needs fork = 'never', since it could cut a block.", param="stop")
        asked = body.last_question if isinstance(body, ChatBody) else body.prompt[0]
        text = asked if isinstance(asked, str) else self.model.tokenizer.decode(asked)
        inputs = StrategyInputs(
            request=replace(requests[0], problem=replace(requests[0].problem, text=text)),
            samples=len(requests),
            rounds=body.rounds or DEFAULT_ROUNDS,
            grader=TraceGrader(),
            context=self.context,
            prompt_with_note=lambda note: next(self._prompts(body, note)),
        )
        return StrategyDriver(body.strategy, inputs)

    def fingerprint(self) -> str:
        """It tells a client whether answers still come from the same weights and prompt."""
        precision = isinstance(self.model, Model) and str(self.model.network.precision)
        return digest(self.model.fingerprint(), self.prompt.identity(), precision)

    def open_thinking(self, body: ChatBody) -> str:
        return self.model.tokenizer.open_thinking(body.turns, self._prompt(body), body.is_prefilled)

    def room(self, request: Request) -> int:
        """The most that `max_tokens` can be after this prompt."""
        return self.context - len(request.prompt_ids)

    def warning(self, request: Request, body: ChatBody | TextBody) -> str | None:
        if isinstance(body, ChatBody) and body.tools and not self.model.tokenizer.call_syntax:
            return "This model has not learnt to call tools, so it answers in words."
        return self._too_long_to_fork(request) or no_room_to_fork(self.model.tokenizer.grammar, request.sampling)

    def _too_long_to_fork(self, request: Request) -> str | None:
        """If no limit could be raised far enough for a block, it is the prompt that must change."""
        grammar, room = self.model.tokenizer.grammar, self.room(request)
        widest = request.sampling.replace(max_tokens=room, max_critical_tokens=None)
        if grammar.tags and no_room_to_fork(grammar, widest):
            return f"The prompt leaves {room} tokens, too few to fork with paths = {widest.paths}. Shorten it."
        return None

    def _toolbox(self, body: ChatBody | TextBody) -> Toolbox | None:
        """A client's tool takes the place of the server's of the same name. A raw prompt has neither."""
        if not (isinstance(body, ChatBody) and self.model.tokenizer.call_syntax and body.max_calls):
            return None
        if not body.tools:
            return self.toolbox
        own, theirs = self.toolbox or Toolbox(), frozenset(function_in(tool)["name"] for tool in body.tools)
        return own._replace(
            schemas=(*(each for each in own.schemas if function_in(each)["name"] not in theirs), *body.tools),
            functions={name: function for name, function in own.functions.items() if name not in theirs},
            handed_back=theirs,
        )

    def _prompt(self, body: ChatBody) -> Prompt:
        given = self.model.tokenizer.as_template_variables(body.chat_template_kwargs)
        return self.prompt.replace(chat_arguments=self.prompt.chat_arguments | given)

    def _prompts(self, body: ChatBody | TextBody, note: str = "") -> Iterator[list[int]]:
        tokenizer = self.model.tokenizer
        if isinstance(body, ChatBody):
            turns, tools = with_note(body.turns, note), (self._toolbox(body) or Toolbox()).schemas
            yield self._encode(tokenizer.render_conversation(turns, self._prompt(body), body.is_prefilled, tools), body)
            return
        for prompt in body.prompt:
            if isinstance(prompt, str):
                turns = [{"role": "user", "content": restated(prompt, note)}]
                yield self._encode(tokenizer.render_conversation(turns, Prompt(template="raw")), body)
            elif all(0 <= token < tokenizer.size for token in prompt):
                yield (prompt + tokenizer.encode(note) + prompt) if note else prompt
            else:
                raise ApiError(f"Token ids must be from 0 to {tokenizer.size - 1}.", param="prompt")

    def _encode(self, text: str, body: Body) -> list[int]:
        if len(text) > _MAX_CHARACTERS_A_TOKEN * self.context:
            raise self._too_long(f"The prompt has {len(text):,} characters. Shorten it.", body)
        return self.model.tokenizer.encode_rendered(text)

    def _request(self, ids: list[int], sampling: Sampling, body: ChatBody | TextBody) -> Request:
        fitted, alternatives = self._fit(sampling, len(ids), body), body.alternatives or 0
        problem = replace(_NO_PROBLEM, toolbox=self._toolbox(body))
        request = Request(problem, ids, fitted, tag_names=self.prompt.tag_names, alternatives=alternatives)
        if isinstance(body, ChatBody):
            request = replace(request, chat_arguments=self._prompt(body).chat_arguments)
        check_tools(self.model.tokenizer, problem.toolbox)
        if sampling.fork == "always" and (reason := self._too_long_to_fork(request)):
            raise self._too_long(reason, body)
        check_sampling(self.model.tokenizer.grammar, request.sampling)
        if isinstance(self.model, ServedModel):
            check_remote(self.model.tokenizer.grammar, request.sampling)
            if request.alternatives:
                raise ApiError("A remote sampler reports no alternative tokens. Ask for 0.", param="logprobs")
        return request

    def _fit(self, sampling: Sampling, length: int, body: Body) -> Sampling:
        """Lower the default `max_tokens` to fit a long prompt. A client's value is kept, since it shapes the blocks."""
        if not length:
            raise ApiError("The prompt is empty.", param=body.prompt_field)
        room, wanted = self.context - length, body.sampling().get("max_tokens", 1)
        if room < 1:
            raise self._too_long(f"The prompt alone has {length}, which leaves no room to answer. Shorten it.", body)
        if wanted > room:
            reason = f"The prompt has {length}, and the response needs room for {wanted} more."
            raise self._too_long(f"{reason} Shorten the prompt, or lower max_tokens to {room}.", body)
        most = min(sampling.max_tokens, room)
        return sampling.replace(max_tokens=most, min_tokens=most if body.ignore_eos else sampling.min_tokens)

    def _too_long(self, reason: str, body: Body) -> ApiError:
        message = f"This model's maximum context length is {self.context} tokens. {reason}"
        return ApiError(message, param=body.prompt_field, code="context_length_exceeded")
