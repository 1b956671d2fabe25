"""Which column is the problem, the gold and the response, and what is taken off a prompt."""

import json

import pytest

from anabranch.data import Data, read_problems
from anabranch.data.wrappers import unwrap
from anabranch.errors import AnabranchError

USER = {"role": "user", "content": "Q"}
REPLY = {"role": "assistant", "content": "R"}


def one(row, **settings):
    [problem] = read_problems(Data(source=[row], **settings))
    return problem


@pytest.mark.parametrize(
    ("row", "answer", "response"),
    [
        ({"Problem": "Q", "ANSWER": "7"}, "7", None),
        ({"question": "Q", "groundTruth": "7"}, "7", None),
        ({"question": "Q", "answer": "3+4=7\n#### 1,250"}, "1,250", "3+4=7\n#### 1,250"),
        ({"problem": "Q", "answer": "7", "solution": "Add them."}, "7", "Add them."),
        ({"problem": "Q", "solution": r"So $\boxed{\frac{1}{2}}$."}, r"\frac{1}{2}", r"So $\boxed{\frac{1}{2}}$."),
        ({"problem": "Q", "solution": "First this.\nThen that."}, None, "First this.\nThen that."),
        ({"problem": "Q", "answer": r"\boxed{7}"}, "7", None),
        ({"prompt": "Q", "solution": "7"}, "7", None),
        ({"prompt": [USER], "reward_model": {"ground_truth": "7"}, "extra_info": {"answer": "7"}}, "7", None),
        ({"prompt": [USER], "gold": "7", "extra_info": {"answer": "R"}, "output": "raw"}, "7", "R"),
        ({"prompt": str([USER]), "reward_model": str({"ground_truth": "7"})}, "7", None),
        ({"prompt": [USER], "completion": [REPLY]}, None, "R"),
        ({"messages": [USER, REPLY], "metadata": json.dumps({"expected_answer": "7"})}, "7", "R"),
        ({"messages": json.dumps([USER, REPLY]), "metadata": '{"expected_answer": ""}'}, None, "R"),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "Q"}]}]}, None, None),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "R"}]}, None, "R"),
        ({"id": "a", "sample": 0, "problem": "Q", "answer": "7", "text": "R", "ids": [1]}, "7", "R"),
        ({"problem": "Q", "text": "Final Answer: 7"}, None, "Final Answer: 7"),
    ],
)
def test_usual_layouts(row, answer, response):
    problem = one(row)
    assert (problem.text, problem.answer, problem.response, problem.messages) == ("Q", answer, response, None)


@pytest.mark.parametrize(
    ("value", "answer"),
    [(27.0, "27"), (0, "0"), (-0.5, "-0.5"), (1e-7, "0.0000001"), (1e21, "1" + "0" * 21), (["7"], "7"), (" 7 ", "7")],
)
def test_numbers_for_answers(value, answer):
    assert one({"problem": "Q", "answer": value}).answer == answer


@pytest.mark.parametrize("value", [None, "", float("nan"), [1, 2], {"target": 24}])
def test_what_is_no_gold_stays_for_a_users_reward(value):
    problem = one({"problem": "Q", "answer": value})
    assert problem.answer is None
    assert problem.extra["answer"] is value


def test_named_columns_reach_into_lists_objects_and_json_strings():
    row = {"a.b": "Q", "Meta": json.dumps({"Golds": [1, 2.0]}), "tries": ["x", "R"], "key": {"n": 4}, "answer": "9"}
    problem = one(
        row, problem_column="a.b", answer_column="meta.golds.1", response_column="tries.-1", id_column="key.n"
    )
    assert (problem.id, problem.text, problem.answer, problem.response) == ("4", "Q", "2", "R")


def test_the_problems_column_is_not_also_the_response():
    assert one({"text": "Q", "answer": 1}, problem_column="text").response is None


def test_other_columns_the_benchmark_and_the_rows_own_prompt_are_kept():
    prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Task: Q\n"}]
    problem = one({"unique_id": "u", "problem": "Q", "prompt": prompt, "answer": 1, "data_source": "d", "level": 3})
    assert (problem.id, problem.text, problem.benchmark, problem.messages) == ("u", "Q", "d", tuple(prompt))
    assert problem.extra == {"prompt": prompt, "answer": 1, "level": 3}


def test_a_templated_prompt_keeps_its_last_newline():
    raw = "<|im_start|>user\nQ Let's think step by step.<|im_end|>\n<|im_start|>assistant\n"
    assert one({"prompt": raw}).messages == ({"role": "user", "content": raw},)


def test_alpacas_two_halves_are_joined():
    assert one({"instruction": "Add them.", "input": "1, 2", "output": "It is 3."}).text == "Add them.\n\n1, 2"


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"body": "Q", "result": 1}, {}, "row 1: no column with the problem. Its columns: body, result.*--problem-col"),
        ({"problem": "Q"}, {"problem_column": "task"}, "no column 'task'. Its columns: problem"),
        ({"problem": "Q", "answer": 1}, {"answer_column": "meta.gold"}, "no column 'meta.gold'. Its columns: problem"),
        ({"problem": {"a": 1}}, {}, "row 1: the column 'problem' holds neither"),
        ({"messages": [REPLY]}, {}, "row 1: the column 'messages' holds neither text nor a user's message"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, {}, "other than text"),
        ({"problem": "Q", "answer": 1, "Answer": 2}, {}, "row 1: the columns 'answer' and 'Answer' differ"),
    ],
)
def test_mistakes(row, settings, message):
    with pytest.raises(AnabranchError, match=message):
        one(row, **settings)


def test_naming_a_column_settles_a_tie_between_spellings():
    assert one({"problem": "Q", "answer": 1, "Answer": 2}, answer_column="Answer").answer == "2"


WRAPPERS = [
    '{} Let\'s think step by step and write the final answer after "Final Answer: ".',
    '{} Let us reason step by step, then give the answer after "####".',
    "{}\nPlease think step by step and put the final answer inside \\boxed{{}}.",
    "Solve this problem step by step. End your response with Answer: $X, where $X is the result.\n\n{}\n\n"
    'Remember to write the answer on a line after "Answer:".',
    "Reason about the problem below.\r\n\r\nPut the result in <answer></answer>.\r\n\r\nProblem: {}",
    "Solve the following problem carefully.\nBranch your reasoning where it helps.\n\nOpen with <Parallel>.\n\n"
    "End with a line that says Final Answer: and the result.\n\nProblem: {}",
]
PROBLEMS = [
    "What is 2+2?",
    "Let $x=3$.\n\nLet $y=4$.\n\nFind $xy$. Give your answer as a fraction.",
    "Ann is taller than Bo, who is taller than Cy.\n\nQuestion: Who is the tallest?",
    "A list ends here:",
    "\x0crac{1}{2} of 8 is what?",
    "Solve the following problem. Ann has twice as many as Bo.\n\nWho has more?",
    "Solve the following equation step by step: $x^2=4$.\n\nGive the larger root.",
    "What is a half of a half? Put the answer in \\boxed{} as a percentage.",
    "Think of a number, step by step, that is 3 more than 4.",
]


@pytest.mark.parametrize("problem", PROBLEMS)
@pytest.mark.parametrize("wrapper", ["{}", *WRAPPERS])
def test_the_instruction_goes_and_the_problem_stays_whole(wrapper, problem):
    assert unwrap(wrapper.format(problem)) == problem


@pytest.mark.parametrize(
    "prompt",
    [
        "Let's think step by step.",
        "Solve the following problem step by step. Ann has three pears and Bo has none.\n\nWho has more?",
        "Solve the following problem step by step. The answer is a multiple of 7.\n\nProblem: Find it.",
    ],
)
def test_an_instruction_that_may_hold_part_of_the_problem_stays(prompt):
    assert unwrap(prompt) == prompt


def test_a_wrapped_prompt_is_kept_beside_the_problem():
    prompt = WRAPPERS[0].format("What is 2+2?")
    problem = one({"prompt": [{"role": "user", "content": prompt}]})
    assert (problem.text, problem.messages) == ("What is 2+2?", ({"role": "user", "content": prompt},))
