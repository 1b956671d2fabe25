"""Sources whose prompts are in the chat format already, and so must not go through the template again."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from anabranch.core import progress
from anabranch.core.problem import Problem
from anabranch.core.settings import Prompt
from anabranch.core.wording import counted
from anabranch.tokenizer.tokenizer import Tokenizer


def marked(problems: list[Problem], tokenizer: Tokenizer, prompt: Prompt, name: str) -> list[Problem]:
    """The problems of the source `name`, with `is_templated` set if they are all so. One among others is just text."""
    return list(marked_stream(lambda: problems, tokenizer, prompt, name))


def marked_stream(
    read: Callable[[], Iterable[Problem]], tokenizer: Tokenizer, prompt: Prompt, name: str
) -> Iterator[Problem]:
    with progress.quiet():  # The second reading says what it leaves out.
        is_templated = all(map(tokenizer.is_templated, read()))
    found = 0
    for problem in read():
        found += tokenizer.is_templated(problem)
        yield replace(problem, is_templated=True) if is_templated else problem
    if found and prompt.template != "raw":
        outcome = "is sent as raw text, with no instruction" if is_templated else "other rows, so none is sent as raw"
        progress.log.warning(f"{name} has {counted(found, 'row')} already in the chat format, and {outcome}.")
