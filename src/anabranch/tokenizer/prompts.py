"""The built-in instructions, and the chat messages that put a problem to a model."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from anabranch.core.markup import rename_tags
from anabranch.core.problem import Message, Problem
from anabranch.core.settings import Prompt
from anabranch.data.cells import SPACE

WITHOUT_INSTRUCTION = ("as-is", "raw")
_ENDING = 'Put the result on a last line that begins with "Final Answer:".'

TEMPLATES = {
    "parallel": (
        "Work through the problem below one step at a time.\n"
        "Wherever a step could be seen in more than one way, branch. Write <Parallel>, then two or more different "
        "lines of reasoning, each between <Path> and </Path>, and then </Parallel>.\n"
        "The paths are written at the same time and cannot see one another, so do not number them, and do not let "
        "one rely on or mention another.\n"
        "Straight after </Parallel>, weigh what the paths found in a few words between <Summary> and </Summary>, "
        "and carry on from there. You may branch again whenever it helps; there is no need to announce it.\n"
        f"{_ENDING}\n\nProblem: {{problem}}"
    ),
    "planned": (
        "Work through the problem below one step at a time.\n"
        "Wherever the work splits into parts that do not depend on one another, branch. Write <Parallel>, then a short "
        "plan between <Plan> and </Plan> that names each part, with <Next> between one part and the next.\n"
        "Then do each part between <Path> and </Path>, in the plan's order, and write </Parallel>. The paths are "
        "written at the same time and cannot see one another.\n"
        "Straight after </Parallel>, put their results together between <Summary> and </Summary>, and carry on from "
        f"there.\n{_ENDING}\n\nProblem: {{problem}}"
    ),
    "baseline": f"Work through the problem below one step at a time. {_ENDING}\n\nProblem: {{problem}}",
    "think": (
        "Reason about the problem below between <think> and </think>. Then give the result between <answer> and "
        "</answer>.\n\nProblem: {problem}"
    ),
}


def messages(problem: Problem, prompt: Prompt, escape: Callable[[str], str]) -> list[dict[str, Any]]:
    """The chat for one problem. `escape` keeps the problem's text from being read as tags or control tokens."""
    return conversation(turns_of(problem, prompt), prompt, escape, escape)


def turns_of(problem: Problem, prompt: Prompt) -> list[Message]:
    return asking(problem.messages or [{"role": "user", "content": problem.text}], problem, prompt)


def asking(turns: Iterable[Message], problem: Problem, prompt: Prompt) -> list[Message]:
    """A row's chat. Under an instruction of ours, the user's last turn is the problem without the row's own."""
    chat = list(turns)
    asked = [index for index, turn in enumerate(chat) if turn["role"] == "user"]
    if asked and prompt.template not in WITHOUT_INSTRUCTION:
        chat[asked[-1]] = {"role": "user", "content": problem.text}
    return chat


def restated(problem: str, note: str) -> str:
    """The problem, a note and the problem again, since a small model loses sight of a problem behind a long note."""
    return problem + note + problem if note else problem


def with_note(turns: Iterable[Message], note: str) -> list[dict[str, Any]]:
    """The chat with the user's last turn restated after a note."""
    chat = [dict(turn) for turn in turns]
    asked = [turn for turn in chat if turn["role"] == "user"] or chat
    asked[-1]["content"] = restated(asked[-1]["content"], note)
    return chat


def conversation(
    turns: Iterable[Message], prompt: Prompt, escape: Callable[[str], str], escape_response: Callable[[str], str]
) -> list[dict[str, Any]]:
    """Put the instruction around every user turn, so that an earlier exchange reads as it did when it was answered.

    `escape_response` lets text keep its tags. It serves for the assistant's turns, and under `as-is` for all of them.
    """
    chat = [dict(turn) for turn in turns]
    if prompt.template == "raw":
        return chat
    if prompt.template == "as-is":
        template, escape = "{problem}", escape_response
    else:
        built_in = TEMPLATES.get(prompt.template)
        template = rename_tags(built_in, prompt.tag_names) if built_in else prompt.template
    for turn in chat:
        if turn["role"] == "user":
            turn["content"] = template.replace("{problem}", escape(turn["content"].strip(SPACE)))
        else:
            turn.update(escape_within(turn, escape_response if turn["role"] == "assistant" else escape))
    if prompt.system is not None and chat[0]["role"] != "system":
        chat.insert(0, {"role": "system", "content": prompt.system})
    return chat


def escape_within(value: Any, escape: Callable[[str], str]) -> Any:
    """Escape every string in a value, at any depth."""
    if isinstance(value, Mapping):
        return {escape_within(key, escape): escape_within(each, escape) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [escape_within(each, escape) for each in value]
    return escape(value) if isinstance(value, str) else value
