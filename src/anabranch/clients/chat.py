"""The interface by which a teacher or a judge is asked, wherever it runs. Importing this loads no torch."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

from anabranch.core.markup import for_grading
from anabranch.core.problem import Problem
from anabranch.core.settings import EngineSettings, Prompt, Sampling
from anabranch.errors import AnabranchError
from anabranch.storage.identity import Identity

if TYPE_CHECKING:
    from anabranch.model.model import Model

FAILURES_SHOWN = 10
"""A job shows this many different failures in full. Servers often make each one differ by a request's id."""

_THINKING = re.compile(r"<(/?)(?:think|thinking|thought)>", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class ChatRequest:
    """One reply to get. `sample` selects its random numbers."""

    problem: Problem
    sample: int = 0


class ChatReply(NamedTuple):
    text: str
    """It includes any thinking."""
    finish: Literal["stop", "length"] = "stop"


def after_thinking(text: str) -> str:
    """The text that follows the thinking, if that ends. Its opening tag may have been in the chat template."""
    tags = list(_THINKING.finditer(text))
    if not tags:
        return text.strip()
    return text[tags[-1].end() :].strip() if tags[-1][1] else ""


class Failure(NamedTuple):
    """No reply came, and asking again may bring one."""

    reason: str
    """A few words, by which failures are counted."""
    detail: str = ""
    """What the server said."""

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}" if self.detail else self.reason


class Chat(Protocol):
    identity: Identity
    """All that decides a reply besides the question, to tell whether stored replies came from here."""

    def ask(self, questions: Iterable[ChatRequest]) -> Iterator[tuple[ChatRequest, ChatReply | Failure]]:
        """Yield each outcome when it is known, in any order. A fault that every question would meet is raised."""


class LocalChat:
    """A `Chat` on the local engine."""

    def __init__(
        self, model: "Model", prompt: Prompt, sampling: Sampling, engine: EngineSettings | None = None
    ) -> None:
        self._model, self._prompt, self._sampling, self._engine = model, prompt, sampling, engine
        unused = {"paths", "max_blocks", "join"} if sampling.fork == "never" else None
        decisive = sampling.model_dump(exclude=unused, exclude_defaults=True)
        self.identity = Identity.of(model, prompt=prompt.identity(), sampling=decisive)

    def ask(self, questions: Iterable[ChatRequest]) -> Iterator[tuple[ChatRequest, ChatReply | Failure]]:
        from anabranch.engine.engine import Engine
        from anabranch.engine.request import Request, check_context, check_sampling

        model, sampling = self._model, self._sampling
        check_sampling(model.tokenizer.grammar, sampling)
        asked: dict[Request, ChatRequest] = {}
        for question in questions:
            prompt_ids = model.tokenizer.encode_prompt(question.problem, self._prompt)
            try:
                check_context(model.context, question.problem, prompt_ids, sampling)
            except AnabranchError as error:
                yield question, Failure("does not fit the context", str(error))
            else:
                names = self._prompt.tag_names
                asked[Request(question.problem, prompt_ids, sampling, question.sample, tag_names=names)] = question
        if asked:
            for request, trace in Engine(model, self._engine).sample(asked):
                yield asked[request], ChatReply(for_grading(trace.text, trace.prefill, trace.tag_names), trace.finish)
