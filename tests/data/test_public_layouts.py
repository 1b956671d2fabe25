"""Layouts in which public data sets say one thing twice, and holdouts that must not depend on who reads them."""

import pytest

from anabranch.data import Data, load_demonstrations, load_problems


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


@pytest.mark.parametrize(
    ("row", "asked", "response", "turns_before"),
    [
        ({"instruction": "Name it.", "output": "cat", "text": "Task: Name it. Reply: cat"}, "Name it.", "cat", 0),
        ({"problem": "1+1", "text": "1+1 makes 2"}, "1+1", "1+1 makes 2", 0),
        ({"prompt": "Be a pirate.", "messages": turns("Hi", "Arr", "More", "Aye")}, "More", "Aye", 2),
        ({"instruction": "One?", "response": "1", "conversations": turns("One?", "1", "Two?", "2")}, "Two?", "2", 2),
        ({"question": "One?", "response": "1", "conversations": turns("One?", "1", "Two?", "2")}, "One?", "1", 0),
        ({"reasoning": "off", "messages": turns("One?", "1")}, "One?", "1", 0),
    ],
)
def test_a_reply_is_trained_as_the_answer_to_its_own_question(row, asked, response, turns_before):
    (problem,) = load_demonstrations([row])
    assert (problem.text, problem.response, len((problem.messages or "?")[:-1])) == (asked, response, turns_before)


def test_under_a_users_function_an_expected_output_tells_rows_apart():
    rows = [{"problem": "Guess it.", "output": str(number % 20)} for number in range(30)]
    assert len(load_problems(Data(source=rows, same_if="columns"), need_answer=False)) == 20


def test_a_users_function_moves_no_problem_across_a_holdout_that_the_prompts_can_divide():
    rows = [{"problem": f"{i}+1", "answer": i + 1, "source": source} for i in range(40) for source in "ab"]
    trained = load_problems(Data(source=rows, holdout=0.3), purpose="train")
    held_out = load_problems(Data(source=rows, holdout=0.3, same_if="columns"), purpose="eval", need_answer=False)
    trained, held_out = ({problem.text for problem in side} for side in (trained, held_out))
    assert len(trained) + len(held_out) == len(trained | held_out) == 40 and held_out
