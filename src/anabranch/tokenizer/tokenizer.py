"""Text to ids and back, the same way for training, sampling and evaluation."""

import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jinja2 import TemplateError
from tokenizers import AddedToken
from transformers.convert_slow_tokenizer import bytes_to_unicode

from anabranch.core import markup
from anabranch.core.grammar import ALL_TAGS, FREE_STATES, TAGS, Grammar
from anabranch.core.problem import Problem
from anabranch.core.settings import Prompt, Sampling
from anabranch.core.trace import Trace
from anabranch.errors import AnabranchError
from anabranch.tokenizer import prompts

_CUT = "\ufdd0"  # A Unicode noncharacter: it marks where text is tokenised in two pieces.
_WORD_JOINER = "\u2060"
_NOT_A_CHARACTER = "\ufffd"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")  # SentencePiece's fallback for characters that it lacks
_BYTE_OF = {letter: byte for byte, letter in bytes_to_unicode().items()}


class Tokenizer:
    """A tokenizer, with the grammar's ids in it. `stop_ids` are the end tokens that the model's own settings name."""

    def __init__(self, hf_tokenizer: Any, stop_ids: Iterable[int] = ()) -> None:
        self.hf = hf_tokenizer
        self.size = max(hf_tokenizer.get_vocab().values()) + 1
        added = hf_tokenizer.added_tokens_decoder
        ids = {entry.content: token for token, entry in added.items()}
        self.tags: Sequence[str] = next(tags for tags in (ALL_TAGS, TAGS, ()) if all(tag in ids for tag in tags))
        self._tag_pattern = _any_of(self.tags)
        self._special = {token for token, e in added.items() if e.special and e.content not in (*TAGS, *self.tags)}
        self._control = _any_of(e.content for e in added.values() if e.special or re.match(r"[<\[]..", e.content))
        self._chat_control = _any_of(added[token].content for token in self._special)
        starts_with_bos = hf_tokenizer.encode("a")[0] == hf_tokenizer.bos_token_id
        self._bos = hf_tokenizer.bos_token if starts_with_bos else ""
        known = (self._end_of_turn(), hf_tokenizer.eos_token_id, *stop_ids)
        ends = tuple(dict.fromkeys(token for token in known if token is not None and token < self.size))
        if not ends:
            raise AnabranchError(f"The tokenizer of {hf_tokenizer.name_or_path} has no end token.")
        self._anchor = hf_tokenizer.convert_ids_to_tokens(ends[0])
        self.hidden = {*ends, hf_tokenizer.pad_token_id}
        """The tokens that a response's text leaves out."""
        self.grammar = Grammar(tuple(ids[tag] for tag in self.tags), ends, tuple(self.encode("\n")))

    def with_tags(self, tags: Sequence[str] = TAGS) -> "Tokenizer":
        """A copy in which each tag that was missing is an ordinary added token."""
        hf_tokenizer = copy.deepcopy(self.hf)
        missing = [tag for tag in tags if tag not in hf_tokenizer.get_added_vocab()]
        hf_tokenizer.add_tokens([AddedToken(tag, normalized=False, special=False) for tag in missing])
        return Tokenizer(hf_tokenizer, self.grammar.ends)

    def encode(self, text: str) -> list[int]:
        """Ids of text that continues other text, so without the space that SentencePiece puts at a start."""
        return [token for piece in text.split(_CUT) if piece for token in self._ids(self._anchor + piece)[1:]]

    def encode_prompt(self, problem: Problem, prompt: Prompt) -> list[int]:
        return self.encode_rendered(self._render(prompts.messages(problem, prompt, self._as_text), prompt))

    def render_conversation(self, turns: Iterable[Mapping[str, str]], prompt: Prompt) -> str:
        """A chat in which each user's turn is a problem, for `encode_rendered`. One turn alone is `encode_prompt`'s."""
        chat = prompts.conversation(turns, prompt, self._as_text, lambda text: _cut(self._chat_control, text))
        return self._render(chat, prompt)

    def encode_rendered(self, text: str) -> list[int]:
        first, _, rest = text.partition(_CUT)
        return self._ids(first) + self.encode(rest)

    def is_templated(self, text: str) -> bool:
        return bool(self._chat_control.search(text))

    def prefill(self, prompt_ids: Sequence[int], tag_names: Mapping[str, str]) -> str:
        """The thinking tag that a prompt ends by opening, if any."""
        opened = re.search(
            rf"(<(?:think|thought|{tag_names.get('think', 'think')})>)\s*$", self._text(prompt_ids[-24:])
        )
        return opened[1] if opened else ""

    def decode(self, ids: Sequence[int]) -> str:
        """A response's text. Its tags are exactly the tag ids: one spelt in ordinary tokens gets a word joiner."""
        ids = [token for token in ids if token not in self.hidden]
        text, tag_of = self._text(ids), self.grammar.tag_of
        if not tag_of or self._tag_pattern.findall(text) == [tag_of[token] for token in ids if token in tag_of]:
            return text
        decoder = Detokenizer(self)
        return "".join(map(decoder.add, ids)) + decoder.flush()

    def bytes_of(self, token: int) -> bytes:
        """What a token stands for inside a text, which may be a part of a character."""
        text = self._text([self.grammar.ends[0], token]).removeprefix(self._anchor)
        if _NOT_A_CHARACTER in text:
            name = self.hf.convert_ids_to_tokens(token)
            if byte := _BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(byte[1])
            if all(letter in _BYTE_OF for letter in name):
                return bytes(_BYTE_OF[letter] for letter in name)
        return text.encode()

    def demonstration(self, problem: Problem, prompt: Prompt, sampling: Sampling) -> Trace:
        """The problem's response as a trace, as if sampled with certainty. Raises `FormatError` if it is unusable."""
        grammar, prompt_ids = self.grammar, self.encode_prompt(problem, prompt)
        text = markup.rename_tags(problem.response or "", prompt.tag_names)
        for end in self.hf.convert_ids_to_tokens(list(grammar.ends)):
            if text.rstrip().endswith(end):
                text = text.rstrip().removesuffix(end)
        prefill = self.prefill(prompt_ids, prompt.tag_names)
        if prefill and text.lstrip().startswith(prefill):
            text = text.lstrip().removeprefix(prefill).lstrip()
        parts = markup.parse_demonstration(text, plans=grammar.can_plan) if grammar.tags else [text]
        markup.check_plans(parts, sampling.plan)
        ids = [*self.encode(_cut(self._chat_control, markup.render(parts, told=False))), grammar.ends[0]]
        for span in reversed(grammar.spans(ids)):
            # As ids, since the runtime copies ids, and text might be cut into other tokens here.
            for item, path in reversed(list(zip(span.plan, span.paths, strict=False))):
                ids[path.start + 1 : path.start + 1] = grammar.told(ids[item.start : item.stop])
        return Trace(
            id=problem.id,
            sample=0,
            problem=problem.text,
            answer=problem.answer,
            text=markup.render(parts),
            sampling=sampling,
            prompt_ids=prompt_ids,
            ids=ids,
            logprobs=[0.0 if state in FREE_STATES else None for state in grammar.states(ids)],
            finish="stop",
            grammar=grammar,
            prefill=prefill,
            tag_names=prompt.tag_names,
        )

    def _as_text(self, text: str) -> str:
        return _cut(self._control, text)

    def _render(self, chat: list[dict[str, str]], prompt: Prompt) -> str:
        if prompt.template == "raw":
            text = "".join(message["content"] for message in chat)
        elif self.hf.chat_template:
            text = self._templated(chat, add_generation_prompt=True, **prompt.chat_arguments)
        else:
            text = "\n\n".join(message["content"] for message in chat) + "\n"
        if not self.hf.chat_template and not text.startswith(self._bos):
            text = self._bos + text
        return text

    def _ids(self, text: str) -> list[int]:
        return self.hf.encode(text, add_special_tokens=False, verbose=False)

    def _text(self, ids: Sequence[int]) -> str:
        return self.hf.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def _templated(self, chat: list[dict[str, str]], **arguments: Any) -> str:
        try:
            return self.hf.apply_chat_template(chat, tokenize=False, **arguments)
        except TemplateError as error:
            raise AnabranchError(f"The model's chat template refused the prompt: {error}") from None

    def _end_of_turn(self) -> int | None:
        """A base model's template may close an answer with another token than its EOS."""
        if not self.hf.chat_template:
            return None
        text = self._templated([{"role": "user", "content": "?"}, {"role": "assistant", "content": _CUT}])
        return next((token for token in self._ids(text.rpartition(_CUT)[2]) if token in self._special), None)


class Detokenizer:
    """`Tokenizer.decode` a token at a time. It holds text back for as long as a later token could change it.

    `after` is the token before the first, where the text continues another.
    """

    def __init__(self, tokenizer: Tokenizer, after: int | None = None) -> None:
        self._tokenizer = tokenizer
        self._before = [] if after is None else [after]  # Only a text's first token loses its leading space.
        self._pending: list[int] = []
        self._held = ""

    def add(self, token: int) -> str:
        tokenizer = self._tokenizer
        if token in tokenizer.hidden:
            return ""
        if token in tokenizer.grammar.tag_of:
            prose = self.flush()
            self._pending = [token]
            return prose + self._settle(self._peek())
        self._pending.append(token)
        text = self._peek()
        # Byte tokens decode as a run, and one bad byte at its end spoils the characters before it.
        if text.endswith(_NOT_A_CHARACTER) or _BYTE_TOKEN.fullmatch(tokenizer.hf.convert_ids_to_tokens(token) or ""):
            return ""
        return self._release(self._settle(text), tokenizer.tags)

    def flush(self) -> str:
        """What is still held, once no token follows."""
        return self._release(self._settle(self._peek()) if self._pending else "", ())

    def _peek(self) -> str:
        return self._tokenizer._text(self._before + self._pending)[len(self._tokenizer._text(self._before)) :]

    def _settle(self, text: str) -> str:
        self._before, self._pending = self._pending, []
        return text

    def _release(self, text: str, awaited: Sequence[str]) -> str:
        text = _cut(self._tokenizer._tag_pattern, self._held + text, _WORD_JOINER)
        safe = settled_length(text, awaited)
        self._held = text[safe:]
        return text[:safe]


def settled_length(text: str, awaited: Sequence[str]) -> int:
    """How much of the text comes before an ending that may yet grow into one of the awaited strings."""
    first = max(len(text) - max(map(len, awaited), default=0), 0)
    return next((at for at in range(first, len(text)) if any(s.startswith(text[at:]) for s in awaited)), len(text))


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, tokens)) or "(?!)")


def _cut(pattern: re.Pattern[str], text: str, mark: str = _CUT) -> str:
    """Put a mark after the first character of each match, so that it no longer matches."""
    return pattern.sub(lambda match: match[0][0] + mark + match[0][1:], text)
