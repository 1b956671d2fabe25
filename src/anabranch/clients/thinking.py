"""Keeps a teacher or a judge from spending its tokens on thinking, since only the text after that is used."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from anabranch.clients.chat import Chat, after_thinking, endpoint_chat
from anabranch.core.settings import EndpointSettings, Prompt, Sampling
from anabranch.core.trace import Trace

if TYPE_CHECKING:
    from anabranch.clients.http import NoReplyError
    from anabranch.engine.request import Request


def without_thinking(prompt: Prompt) -> Prompt:
    """A chat template that lacks this switch ignores it, and a user's own value stays."""
    return prompt.replace(chat_arguments={"enable_thinking": False} | prompt.chat_arguments)


def at_endpoint(url: str, model: str, prompt: Prompt, sampling: Sampling, settings: EndpointSettings | None) -> Chat:
    """Some servers refuse a chat template's arguments, so only a model that is seen to need the switch is sent it."""
    plain, switched = (
        endpoint_chat(url, model, each, sampling, settings) for each in (prompt, without_thinking(prompt))
    )
    return plain._replace(sampler=_Switch(plain, switched))


class _Switch(NamedTuple):
    plain: Chat
    switched: Chat

    def sample(self, requests: Iterable["Request"]) -> Iterator[tuple["Request", "Trace | NoReplyError"]]:
        """If the first reply thinks and runs out of tokens, all are asked for without thinking."""
        chat, waiting = self.plain, list(requests)
        for request, reply in list(chat.sampler.sample(waiting[:1])):
            if (
                isinstance(reply, Trace)
                and reply.finish == "length"
                and after_thinking(reply.text) != reply.text.strip()
            ):
                [(_, again)] = self.switched.sampler.sample([request])
                if isinstance(again, Trace):
                    chat, reply = self.switched, again
            yield request, reply
        yield from chat.sampler.sample(waiting[1:])
