"""Text to ids and back, the same way for training, sampling and evaluation."""

import copy
import inspect
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from tokenizers import AddedToken
from transformers.convert_slow_tokenizer import bytes_to_unicode

from anabranch.core.grammar import ALL_TAGS, CALL_TAGS, PARALLEL, SUMMARY_END, TAGS, Grammar
from anabranch.core.problem import Message, Problem
from anabranch.core.settings import Prompt
from anabranch.core.structure import TokenRecord
from anabranch.errors import AnabranchError
from anabranch.tokenizer import prompts, thinking
from anabranch.tokenizer.call_syntax import CallSyntax, TagSyntax, TemplateSyntax
from anabranch.tokenizer.chat_template import ChatTemplate
from anabranch.tokenizer.detokenizer import BYTE_TOKEN, REPLACEMENT_CHARACTER, Detokenizer, any_of, break_matches

_CUT = "\ufdd0"  # This Unicode noncharacter marks a place that no token may span.
_START = "\ufdd1"  # This one stands for the BOS token, after which the text is encoded as if nothing came before it.
_LOOKS_LIKE_CONTROL = re.compile(r"[<\[]..")
_RAW = Prompt(template="raw")
_BYTE_OF = {letter: byte for byte, letter in bytes_to_unicode().items()}


class Tokenizer:
    """A Hugging Face tokenizer with its grammar. `stop_ids` are the end tokens that the model's settings name."""

    def __init__(self, hf_tokenizer: Any, stop_ids: Iterable[int] = ()) -> None:
        self.hf = hf_tokenizer
        self.template = ChatTemplate(hf_tokenizer)
        self.size = max(hf_tokenizer.get_vocab().values()) + 1
        added = hf_tokenizer.added_tokens_decoder
        added_ids = {entry.content: token for token, entry in added.items()}
        forks = next(tags for tags in (ALL_TAGS, TAGS, ()) if set(tags) <= added_ids.keys())
        calls = CALL_TAGS if set(CALL_TAGS) <= added_ids.keys() else ()
        older = [tag for tag in forks if not calls or added_ids[tag] < added_ids[calls[0]]]
        self.tags: Sequence[str] = tuple(dict.fromkeys([*older, *calls, *forks]))
        """Those that it has, in the order in which they were added."""
        self.tag_pattern = any_of(self.tags)

        tags = {*TAGS, *self.tags, *filter(thinking.tag_pattern({}).fullmatch, added_ids)}
        self._special_ids = {token for token, entry in added.items() if entry.special and entry.content not in tags}
        self._special_pattern = any_of(added[token].content for token in self._special_ids)
        self._control_pattern = any_of(
            entry.content for entry in added.values() if entry.special or _LOOKS_LIKE_CONTROL.match(entry.content)
        )
        starts_with_bos = hf_tokenizer.encode("a")[:1] == [hf_tokenizer.bos_token_id]
        self._bos = hf_tokenizer.bos_token if starts_with_bos else ""

        # In a base model, the token with which the chat template closes a reply may not be the EOS token.
        end_of_turn = next(
            (token for token in self._ids(self.template.after_reply) if token in self._special_ids), None
        )
        candidates = (end_of_turn, hf_tokenizer.eos_token_id, *stop_ids)
        ends = tuple(dict.fromkeys(token for token in candidates if token is not None and token < self.size))
        if not ends:
            raise AnabranchError(f"The tokenizer of {hf_tokenizer.name_or_path} has no end token.")
        self._continuing, self._anchor = _for_continuing(hf_tokenizer, ends[0], [added_ids[tag] for tag in self.tags])
        self.hidden: set[int] = {*ends, hf_tokenizer.pad_token_id}
        """The tokens that a response's text leaves out."""
        fork_ids, call_ids = (tuple(added_ids[tag] for tag in tags) for tags in (forks, calls))
        self.grammar = Grammar(fork_ids, ends, tuple(self.encode("\n")), call_ids)

    @cached_property
    def call_syntax(self) -> CallSyntax | None:
        """A model that has neither the tags nor a chat template with tools cannot call any."""
        if self.grammar.calls:
            return TagSyntax(self)
        return TemplateSyntax(self) if self.template.has_tools else None

    def with_tags(self, tags: Sequence[str] = TAGS) -> "Tokenizer":
        """A copy in which each tag that was missing is an ordinary added token."""
        hf_tokenizer = copy.deepcopy(self.hf)
        missing = [tag for tag in tags if tag not in hf_tokenizer.get_added_vocab()]
        hf_tokenizer.add_tokens([AddedToken(tag, normalized=False, special=False) for tag in missing])
        return Tokenizer(hf_tokenizer, self.grammar.ends)

    def encode(self, text: str) -> list[int]:
        """The ids of text that continues other text, and so lacks the space that SentencePiece puts at a start."""
        ids = []
        for piece in filter(None, text.split(_CUT)):
            ids += self._continuing.encode(self._anchor + piece, add_special_tokens=False, verbose=False)[1:]
        return ids

    def spell(self, tag: str) -> list[int]:
        """The ordinary tokens that spell a tag, whether or not it has a token of its own."""
        return self.encode(self.escape(tag))

    def encode_prompt(self, problem: Problem, prompt: Prompt) -> list[int]:
        """If the problem's last message is the assistant's, it is the start of the response."""
        turns = prompts.turns_of(problem, _RAW if problem.is_templated else prompt)
        if problem.is_templated and prompt.template != "raw":
            return self._ids(self._completed(turns[-1]["content"]))
        return self.encode_rendered(
            self.render_conversation(turns, prompt, turns[-1]["role"] == "assistant", problem.tools)
        )

    def encode_turns(self, turns: Sequence[Message], prompt: Prompt, tools: Sequence[Any] = ()) -> list[int]:
        return self.encode_rendered(self._render(turns, prompt, tools))

    def encode_after(self, reply: Message, turns: Sequence[Message], chat_arguments: Mapping[str, Any]) -> list[int]:
        """The ids from the end token of a reply that holds `MARK`, through more turns, to where the model answers."""
        text = self.template.after(reply, prompts.escape_within(turns, self.escape), **chat_arguments)
        end = any_of(self.hf.convert_ids_to_tokens(list(self.grammar.ends))).search(text)
        return self.encode(text[end.end() :] if end else text)

    def with_calls_in_tags(self, turns: Sequence[Message]) -> list[Message]:
        """For a model that has the tags, a reply goes on through its calls and their results."""
        return TagSyntax(self).folded(turns) if self.grammar.calls else list(turns)

    def render_conversation(
        self, turns: Sequence[Message], prompt: Prompt, prefilled: bool = False, tools: Sequence[Any] = ()
    ) -> str:
        """The text of a chat in which each user turn is a problem, to be passed to `encode_rendered`.

        If it is `prefilled`, its last turn is the start of the response, and stands where the model would write it.
        """
        turns, prefilled = self._continued(turns, prefilled)
        text = self._render(turns[:-1] if prefilled else turns, prompt, tools)
        if not prefilled:
            return text
        start = thinking.without_opening(_prefill_of(turns[-1], prompt), _opened(text, prompt.tag_names))
        if self.grammar.tags and start.rfind(PARALLEL) > start.rfind(SUMMARY_END):
            raise AnabranchError(f"The assistant's last message ends inside a block. Cut it before {PARALLEL}.")
        return text + _CUT + (start if prompt.template == "raw" else self._escape_response(start))

    def open_thinking(self, turns: Sequence[Message], prompt: Prompt, prefilled: bool = False) -> str:
        """The tag of the thinking block in which the response to `render_conversation` starts, if any."""
        turns, prefilled = self._continued(turns, prefilled)
        opened = _opened(self._render(turns[:-1] if prefilled else turns, prompt), prompt.tag_names)
        return thinking.left_open(opened + (_prefill_of(turns[-1], prompt) if prefilled else ""), prompt.tag_names)

    def render_reply(self, block: str, answer: str, tool_calls: Sequence[Any] | None) -> str:
        """The text of a reply that is to be imitated, for `encode`. It keeps its tags, and has no end token.

        Its thinking `block` does not go through the template, which might drop it.
        """
        reply: dict[str, Any] = {"role": "assistant", "content": self._without_ends(answer)}
        if tool_calls:
            reply["tool_calls"] = tool_calls
        written = self.template.reply(prompts.escape_within(reply, self._escape_response))
        return self._escape_response(block) + self._without_ends(written)

    def escape(self, text: str) -> str:
        """Mark the text so that none of it encodes as a tag or a control token."""
        return break_matches(self._control_pattern, text, _CUT)

    def unescape(self, rendered: str) -> str:
        return rendered.replace(_CUT, "")

    def as_template_variables(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """A client's arguments for the chat template. Their text stays text, and they cannot replace the template."""
        if reserved := given.keys() & inspect.signature(self.hf.apply_chat_template).parameters:
            raise AnabranchError(f"chat_template_kwargs takes the template's variables, and not '{min(reserved)}'.")
        return {name: prompts.escape_within(value, self.escape) for name, value in given.items()}

    def encode_rendered(self, text: str) -> list[int]:
        first, _, rest = text.partition(_CUT)
        start = self._ids(self._bos) if first.startswith(_START) else []
        return start + self._ids(first.removeprefix(_START)) + self.encode(rest)

    @property
    def writes_date(self) -> bool:
        return self.template.writes_date

    def lacks_bos(self, text: str) -> bool:
        return not text.startswith(self._bos)

    def has_special_token(self, text: str) -> bool:
        return bool(self._special_pattern.search(text))

    def is_templated(self, problem: Problem) -> bool:
        """Whether the problem is a whole prompt in the chat format, and does not merely mention a part of it."""
        if problem.dialogue or any(turn["role"] == "assistant" for turn in problem.messages or ()):
            return False
        text, openings = problem.text.strip(), tuple(each.rstrip() for each in self.template.reply_openings)
        if start := self._special_pattern.match(text):
            return bool(self._control_pattern.search(text, start.end())) or any(each in text for each in openings)
        return text.endswith(openings)

    def prefill(self, prompt_ids: Sequence[int], tag_names: Mapping[str, str]) -> str:
        """The thinking tag that a prompt ends by opening, if any."""
        return _opened(self.decode_verbatim(prompt_ids[-24:]), tag_names)

    def closes_thinking(self, prompt_ids: Sequence[int]) -> bool:
        """Whether the chat template has ended the thinking before the response, as it does when that is off."""
        tag = thinking.ending(self.decode_verbatim(prompt_ids[-24:]), {})
        return tag.startswith("</") and tag in str(self.hf.chat_template)

    def decode(self, ids: Sequence[int]) -> str:
        """A response's text. Where ordinary tokens spell a tag, an invisible character keeps it from being one."""
        ids = [token for token in ids if token not in self.hidden]
        text = self.decode_verbatim(ids)
        tag_of = self.grammar.tag_of
        if self.tag_pattern.findall(text) == [tag_of[token] for token in ids if token in tag_of]:
            return text
        detokenizer = Detokenizer(self)
        return "".join(map(detokenizer.add, ids)) + detokenizer.flush()

    def decode_response(self, ids: Sequence[int], records: Sequence[TokenRecord], results: Mapping[int, str]) -> str:
        """Like `decode`, but `results` has the text for each run of tokens from the outside, by its first index."""
        if not results:
            return self.decode(ids)
        detokenizer = Detokenizer(self)
        texts = (
            detokenizer.skip(token) + results.get(index, "") if record.source == "outside" else detokenizer.add(token)
            for index, (token, record) in enumerate(zip(ids, records, strict=True))
        )
        return "".join(texts) + detokenizer.flush()

    def decode_verbatim(self, ids: Sequence[int]) -> str:
        return self.hf.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def bytes_of(self, token: int) -> bytes:
        """What a token stands for inside a text, which may be a part of a character."""
        end = self.grammar.ends[0]
        text = self.decode_verbatim([end, token]).removeprefix(self.decode_verbatim([end]))
        if REPLACEMENT_CHARACTER in text:
            name = self.hf.convert_ids_to_tokens(token)
            byte = BYTE_TOKEN.fullmatch(name)
            if byte:
                return bytes.fromhex(byte[1])
            if all(letter in _BYTE_OF for letter in name):
                return bytes(_BYTE_OF[letter] for letter in name)
        return text.encode()

    def _continued(self, turns: Sequence[Message], prefilled: bool) -> tuple[list[Message], bool]:
        """A result in tags is followed by more of the same reply."""
        chat = self.with_calls_in_tags(turns)
        return chat, prefilled or (turns[-1]["role"], chat[-1]["role"]) == ("tool", "assistant")

    def _completed(self, templated: str) -> str:
        """Put back what a file may have lost of the template's text: its BOS, and the whitespace at its end."""
        for opening in self.template.reply_openings:
            if templated.endswith(opening.rstrip()):
                templated = templated.removesuffix(opening.rstrip()) + opening
        bos = self.template.bos if self.hf.chat_template else self._bos
        return bos + templated.lstrip().removeprefix(bos) if bos else templated

    def _without_ends(self, response: str) -> str:
        ends = self.hf.convert_ids_to_tokens(list(self.grammar.ends))
        while end := next(filter(response.rstrip().endswith, ends), None):
            response = response.rstrip().removesuffix(end)
        return response

    def _escape_response(self, text: str) -> str:
        """Mark the text so that it keeps its tags, but none of it encodes as a special token."""
        return break_matches(self._special_pattern, text, _CUT)

    def _render(self, turns: Sequence[Message], prompt: Prompt, tools: Sequence[Any] = ()) -> str:
        chat = prompts.conversation(turns, prompt, self.escape, self._escape_response)
        if prompt.template == "raw":
            text = "".join(message["content"] for message in chat)
            return _START + text if self.lacks_bos(text) else text
        shown = {"tools": prompts.escape_within(tools, self.escape)} if tools and prompt.describe_tools else {}
        if shown and self.grammar.calls:
            first = next((turn for turn in chat if turn["role"] == "user"), chat[0])
            first["content"], shown = TagSyntax(self).description(tools) + first["content"], {}
        text = self.template.prompt(chat, **shown | prompt.chat_arguments)
        return self._bos + text if self.lacks_bos(text) and not self.hf.chat_template else text

    def _ids(self, text: str) -> list[int]:
        return self.hf.encode(text, add_special_tokens=False, verbose=False)


def _prefill_of(turn: Message, prompt: Prompt) -> str:
    """Thinking that comes in a field of its own goes where the model wrote it. With no answer after it, it is open."""
    if not (thought := turn.get("reasoning_content")):
        return turn["content"]
    answer = turn["content"] and f"</{prompt.think_tag}>\n\n{turn['content']}"
    return f"<{prompt.think_tag}>{thought}{answer}"


def _opened(prompt: str, tag_names: Mapping[str, str]) -> str:
    return thinking.left_open(thinking.ending(prompt, tag_names), tag_names)


def _for_continuing(hf_tokenizer: Any, end: int, tags: Sequence[int]) -> tuple[Any, str]:
    """A tokenizer for text that continues other text, and a token to put first so that it is not taken for a start.

    The end token serves, unless it or a tag swallows the whitespace beside it, as Phi-3's does.
    """
    added = hf_tokenizer.added_tokens_decoder
    entries = [added.get(token) for token in (end, *tags)]
    if all(entry and not (entry.lstrip or entry.rstrip or entry.single_word) for entry in entries):
        return hf_tokenizer, added[end].content
    continuing = copy.deepcopy(hf_tokenizer)
    contents = [_CUT, *(added[token].content for token in tags)]
    continuing.add_tokens([AddedToken(content, normalized=False) for content in contents])
    return continuing, _CUT
