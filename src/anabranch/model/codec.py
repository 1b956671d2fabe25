"""Text to ids and back, the same way for training, sampling and evaluation."""

import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from jinja2 import TemplateError
from tokenizers import AddedToken

from anabranch import markup
from anabranch.errors import AnabranchError
from anabranch.grammar import FREE_STATES, TAGS, Grammar
from anabranch.model import prompts
from anabranch.problem import Problem
from anabranch.settings import Prompt, Sampling
from anabranch.trace import Trace

_CUT = "\ufdd0"  # A Unicode noncharacter: it marks where text is tokenised in two pieces.
_WORD_JOINER = "\u2060"


class Codec:
    """A tokenizer, with the grammar's ids in it. `stop_ids` are the end tokens that the model's own settings name."""

    def __init__(self, tokenizer: Any, stop_ids: Iterable[int] = ()) -> None:
        self.tokenizer = tokenizer
        self.size = max(tokenizer.get_vocab().values()) + 1
        added = tokenizer.added_tokens_decoder
        self._special = {token for token, entry in added.items() if entry.special and entry.content not in TAGS}
        self._control = _any_of(e.content for e in added.values() if e.special or re.match(r"[<\[]..", e.content))
        self._chat_control = _any_of(added[token].content for token in self._special)
        starts_with_bos = tokenizer.encode("a")[0] == tokenizer.bos_token_id
        self._bos = tokenizer.bos_token if starts_with_bos else ""
        known = (self._end_of_turn(), tokenizer.eos_token_id, *stop_ids)
        ends = tuple(dict.fromkeys(token for token in known if token is not None and token < self.size))
        if not ends:
            raise AnabranchError(f"The tokenizer of {tokenizer.name_or_path} has no end token.")
        self._anchor = tokenizer.convert_ids_to_tokens(ends[0])
        self._hidden = {*ends, tokenizer.pad_token_id}
        ids = {entry.content: token for token, entry in added.items()}
        tags = tuple(ids[tag] for tag in TAGS) if all(tag in ids for tag in TAGS) else ()
        self.grammar = Grammar(tags, ends, tuple(self.encode("\n")))

    def with_tags(self) -> "Codec":
        """A copy in which each tag that was missing is an ordinary added token."""
        tokenizer = copy.deepcopy(self.tokenizer)
        missing = [tag for tag in TAGS if tag not in tokenizer.get_added_vocab()]
        tokenizer.add_tokens([AddedToken(tag, normalized=False, special=False) for tag in missing])
        return Codec(tokenizer, self.grammar.ends)

    def encode(self, text: str) -> list[int]:
        """Ids of text that continues other text, so without the space that SentencePiece puts at a start."""
        return [token for piece in text.split(_CUT) for token in self._ids(self._anchor + piece)[1:]]

    def encode_prompt(self, problem: Problem, prompt: Prompt) -> list[int]:
        chat = prompts.messages(problem, prompt, lambda text: _cut(self._control, text))
        if prompt.template == "raw":
            text = "".join(message["content"] for message in chat)
        elif self.tokenizer.chat_template:
            text = self._templated(chat, add_generation_prompt=True, **prompt.chat_arguments)
        else:
            text = "\n\n".join(message["content"] for message in chat) + "\n"
        if not self.tokenizer.chat_template and not text.startswith(self._bos):
            text = self._bos + text
        first, cut, rest = text.partition(_CUT)
        return self._ids(first) + (self.encode(rest) if cut else [])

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
        ids = [token for token in ids if token not in self._hidden]
        text, tag_of = self._text(ids), self.grammar.tag_of
        if not tag_of or markup.TAG_PATTERN.findall(text) == [tag_of[token] for token in ids if token in tag_of]:
            return text
        runs = ((tags, self._text(list(run))) for tags, run in groupby(ids, tag_of.__contains__))
        return "".join(run if tags else _cut(markup.TAG_PATTERN, run, _WORD_JOINER) for tags, run in runs)

    def demonstration(self, problem: Problem, prompt: Prompt, sampling: Sampling) -> Trace:
        """The problem's response as a trace, as if sampled with certainty. Raises `FormatError` if it is unusable."""
        grammar, prompt_ids = self.grammar, self.encode_prompt(problem, prompt)
        text = markup.rename_tags(problem.response or "", prompt.tag_names)
        for end in self.tokenizer.convert_ids_to_tokens(list(grammar.ends)):
            if text.rstrip().endswith(end):
                text = text.rstrip().removesuffix(end)
        prefill = self.prefill(prompt_ids, prompt.tag_names)
        if prefill and text.lstrip().startswith(prefill):
            text = text.lstrip().removeprefix(prefill).lstrip()
        if grammar.tags:
            text = markup.render(markup.parse(text))
        ids = [*self.encode(_cut(self._chat_control, text)), grammar.ends[0]]
        return Trace(
            id=problem.id,
            sample=0,
            problem=problem.text,
            answer=problem.answer,
            text=text,
            sampling=sampling,
            prompt_ids=prompt_ids,
            ids=ids,
            logprobs=[0.0 if state in FREE_STATES else None for state in grammar.states(ids)],
            finish="stop",
            grammar=grammar,
            prefill=prefill,
            tag_names=prompt.tag_names,
        )

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _text(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def _templated(self, chat: list[dict[str, str]], **arguments: Any) -> str:
        try:
            return self.tokenizer.apply_chat_template(chat, tokenize=False, **arguments)
        except TemplateError as error:
            raise AnabranchError(f"The model's chat template refused the prompt: {error}") from None

    def _end_of_turn(self) -> int | None:
        """A base model's template may close an answer with another token than its EOS."""
        if not self.tokenizer.chat_template:
            return None
        text = self._templated([{"role": "user", "content": "?"}, {"role": "assistant", "content": _CUT}])
        return next((token for token in self._ids(text.rpartition(_CUT)[2]) if token in self._special), None)


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, tokens)) or "(?!)")


def _cut(pattern: re.Pattern[str], text: str, mark: str = _CUT) -> str:
    """Put a mark after the first character of each match, so that it no longer matches."""
    return pattern.sub(lambda match: match[0][0] + mark + match[0][1:], text)
