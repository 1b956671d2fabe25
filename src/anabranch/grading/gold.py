"""Find the gold, which is a problem's reference answer, in a cell that may hold a whole worked solution."""

import json
import re

from anabranch.grading.extraction import final_answer
from anabranch.grading.visible import visible_text

_ANSWER_MARK = re.compile(r"####|\\boxed|\\fbox|</answer>|[Ff]inal [Aa]nswer\W{0,2}:")
_LIST_OF_ONE = re.compile(r"""\s*\[\s*(["'])(?P<item>(?:(?!\1).)*+)\1\s*\]\s*""")
_ESCAPE = re.compile(r"\\\\|\\u[0-9a-f]{4}")


def is_solution(text: str) -> bool:
    """Whether the text marks a final answer, as a worked solution does and a plain gold does not."""
    return bool(_ANSWER_MARK.search(text))


def read_gold(text: str) -> str:
    """Return what follows `####` in a worked solution, or its last box, or the item of a list such as `["46"]`.

    A plain gold is returned as it is. Where the marked answer cannot be read, as in a box that never closes,
    `gold_fault` objects to the result.
    """
    if listed := _LIST_OF_ONE.fullmatch(text):
        item = listed["item"]
        # A list that a program wrote has every backslash doubled, and may spell a character by its code.
        is_escaped = "\\" not in _ESCAPE.sub("", item)
        text = json.loads('"' + item.replace('"', '\\"') + '"', strict=False) if is_escaped else item
    if not is_solution(text):
        return text
    return final_answer(visible_text(text), trusted=True) or text.rpartition("####")[2].strip()
