import random
import signal
from fractions import Fraction

import pytest

from anabranch.grading import extract, grade
from anabranch.grading.rules import matches

BLOCK = "<Parallel><Path>\\boxed{1}</Path><Path>Final Answer: 2</Path></Parallel>\n<Summary>\\boxed{3}</Summary>"


@pytest.mark.parametrize(
    "response",
    [
        "FINAL ANSWER: 58",
        "Final answer:58.",
        "**Final Answer**: 58",
        "__Final Answer:__ 58",
        "Final Answer - 58",
        "Final Answer = 58",
        "Final Answer (in metres): 58",
        "Final Answer：58",
        "\\textbf{Final Answer:} 58",
        "\\text{Final Answer: 58}",
        "Final Answer:\n58",
        "**Final Answer:**\n\n**58**\n\nThat took 3 steps.",
        "### Final Answer\n58",
        "#### Final Answer:\n58",
        "Final Answer:\n```\n58\n```",
        "Final Answer:\r\n58\r\n",
        "Final Answer: 58<|im_end|>",
        "Final Answer: 58. It took 3 steps.",
        "Final Answer: The final answer is 58. I hope it is correct.",
        "Final Answer: 58\nFinal Answer: 58",
        "Final Answer: 58\n" + "It took 3 steps. " * 2000,
        "Final Answer: 58\n\nTo check the answer: 29 * 2 is the same.",
        "Final Answer: 57\nWait, I dropped one.\nFinal Answer: 58",
        "Final Answer: 57\nNo, one more, so $\\boxed{58}$.",
        "\\boxed{57} so far.\nFinal Answer: 58",
        "\\boxed{57}. Wait, that is a mistake. The answer is 58.",
        "One side has \\boxed{29}. So both have \\boxed{58}.",
        "\\boxed{57}. Hmm, one more. \\boxed{58}",
        "\\boxed{58}. The final answer is correct.",
        "\\boxed{58}\nOr, in words, fifty-eight.",
        "\\boxed{58}. I put it in \\boxed{} as asked.",
        "\\boxed{58}\n#### Checking the result\nAll 3 agree.",
        "\\boxed{58}\n#### 2. Check\nAll 3 agree.",
        "\\boxed{58}\n#### Check",
        "\\boxed{ 58 }",
        "\\boxed {58}",
        "$\\boxed 58$",
        "\\fbox{58}",
        "The answer is 58.",
        "Thus the answer is: 58",
        "So the answer is 58. This answer is reasonable.",
        "Some work.\nA: 58",
        "Some work. #### 58",
        "####58\nThanks for 1 fine question.",
        "答案：58",
        "58",
        "<answer>\n58\n</answer>",
        "<answer>The sum is \\boxed{58}.</answer>",
        "<answer>Final Answer: 58</answer>",
        "Final Answer: <answer>58</answer>",
        "<answer>57</answer> Let me think again about it. <answer>58</answer>",
        "<think>\\boxed{57}</think>Answer: 58",
        "\\boxed{57}</think>Answer: 58",
        "<thought><Parallel><Path>cut short</thought>Answer: 58",
        "Answer: 58<think>\\boxed{57}",
        f"{BLOCK}\nFinal Answer: 58",
        f"Final Answer: 58\n{BLOCK}",
        f"{BLOCK}{BLOCK}\\boxed{{58}}",
    ],
    ids=lambda response: response[:50],
)
def test_the_final_answer_is_found(response):
    assert extract(response) == "58"


@pytest.mark.parametrize(
    "response",
    [
        "",
        " \n",
        "Adding 50 and 8 gives 58 and then",
        "Final Answer:",
        "50 + 8 = 58\n**Final Answer:**\n",
        "####",
        "\\boxed{ }",
        "\\boxed{58",
        "<answer></answer>",
        "<answer>58",
        "A: 58 apples\nB: 3 pears, and",
        "<think>\\boxed{58}",
        "<think>\\boxed{58}</think>",
        "\\boxed{58}</think>",
        "\\boxed{58}</thought>I give up.",
        BLOCK,
        "<Parallel><Path>Final Answer: 58",
        "<Parallel><Path>a</Path>Final Answer: 58",
        "<Parallel><Parallel></Parallel>Final Answer: 58",
        "<Parallel><Path>a</Path></Parallel><Summary>Final Answer: 58",
    ],
)
def test_there_is_no_answer(response):
    assert grade(response, "58") == ("no_answer", None)


@pytest.mark.parametrize(
    "response",
    [
        "\\boxed{57} or \\boxed{58}",
        "\\boxed{57}, \\boxed{58}",
        "\\boxed{57} \\boxed{58}",
        "One side has \\boxed{57}, and so both have \\boxed{58}.",
        "It is \\boxed{57}; it is \\boxed{58}.",
        "\\(\\boxed{57}\\) and \\(\\boxed{58}\\)",
        "$\\boxed{57} \\quad \\text{or} \\quad \\boxed{58}$",
        "It is \\boxed{57}, or possibly \\boxed{58}.",
        "It is \\boxed{57} if Tom counts and \\boxed{58} otherwise.",
        "It is $\\boxed{58}$ or $57$.",
        "It is $\\boxed{58}$ (or maybe 57).",
        "It is $\\boxed{58}$ apples or 57 apples.",
        "It is $57$ or $\\boxed{58}$.",
        "Final Answer: 57, \\boxed{58}",
        "Final Answer: \\boxed{58}, 57",
        "Final Answer: 58\nor 57",
        "Final Answer: 58\n57",
        "Final Answer:\n- 58\n- 57",
        "Final Answer: 57 or Final Answer: 58",
        "<answer>57</answer><answer>58</answer>",
        "<answer>57</answer> or <answer>58</answer>",
        "<answer>58</answer> or 57",
        "#### 57 or 58",
        "The answer is 57 or 58.",
    ],
)
def test_a_hedge_earns_neither_answer(response):
    assert [grade(response, gold).verdict for gold in ("57", "58")] == ["wrong", "wrong"]


@pytest.mark.parametrize(
    "response",
    [
        "$$\\boxed{57}$$\n$$\\boxed{58}$$",
        "It is \\boxed{57}. Alternatively, it is \\boxed{58}.",
        "Final Answer: 57\nFinal Answer: 58",
        "Final Answer: 58. Or maybe 57.",
        "Final Answer: 58. It could also be 57.",
        "Final Answer: 58. No wait, it is 57.",
    ],
)
def test_another_sentence_does_not_undo_the_last_marker(response):
    assert [grade(response, gold).verdict for gold in ("57", "58")] == ["wrong", "correct"]


@pytest.mark.parametrize(
    ("response", "gold", "verdict"),
    [
        ("The roots are $\\boxed{3}$ and $\\boxed{-5}$.", "-5, 3", "correct"),
        ("So $x = \\boxed{3}$ or $x = \\boxed{-5}$.", "-5, 3", "correct"),
        ("\\boxed{\\frac12}, or \\boxed{0.5}", "1/2", "correct"),
        ("\\boxed{\\{1, 2\\}}", "2,1", "correct"),
        ("\\boxed{\\boxed{4}}", "4", "correct"),
        ("Final Answer:\n\\[\n\\frac{1}{2}\n\\]\nDone in 2 steps.", "0.5", "correct"),
        ("Final Answer:\n$$\n\\frac{1}{2}\n$$", "0.5", "correct"),
        ("Answer: \\begin{pmatrix}\n1 \\\\\n2\n\\end{pmatrix}", "\\begin{pmatrix}1\\\\2\\end{pmatrix}", "correct"),
        ("Final Answer: **4** apples", "4", "correct"),
        ("Final Answer: Mr. Lee has 4 apples.", "4", "correct"),
        ("Final Answer: B. Four", "B", "correct"),
        ("Final Answer: 4!", "24", "correct"),
        ("The answer is not \\boxed{4}.", "4", "wrong"),
        ("It is at least $\\boxed{4}$.", "4", "wrong"),
        ("Final Answer: -\\boxed{4}", "4", "wrong"),
        ("\\boxed{4}\nFinal Answer: unknown", "4", "wrong"),
    ],
)
def test_answers_that_span_more_than_a_word(response, gold, verdict):
    assert grade(response, gold).verdict == verdict


def test_a_sentence_is_narrowed_to_its_value_unless_it_is_asked_for_whole():
    response, problem = "Final Answer: The 3 hats cost $45 in 2 shops.", "Ann visits 2 shops."
    assert extract(response, problem) == "$45"
    assert extract(response, problem, whole=True) == "The 3 hats cost $45 in 2 shops"
    assert [extract("It is \\boxed{6} cm.", whole=whole) for whole in (False, True)] == ["6 cm", "6"]


@pytest.mark.parametrize("label", ["Final Answer:", "####", "A:"])
@pytest.mark.parametrize("number", ["7", "-7", "$7.50", "1,250.", "1,2,3", "007", "1.2.3"])
@pytest.mark.parametrize("problem", [None, "Pick.\nA. 7\nB. 1250"])
def test_a_plain_ending_is_read_as_any_other_is(label, number, problem):
    assert extract(f"Work.\n{label} {number}\n", problem) == extract(f"Work.\n {label} {number}\n", problem)


def test_no_response_is_right_for_two_unequal_numbers():
    numbers = ["3", "4", "7", "12", "-3", "0.5", "0.33", "1/3", "3/4", "1,200", "three", "\\frac{1}{2}", "$7"]
    golds = [*map(str, range(-4, 17)), "0.5", "0.33", "1/3", "3/4", "1200", "200", "36", "84", "3000000"]
    forms = ["#"] * 6 + ["\\boxed{#}"] * 3 + ["<answer>#</answer>", "**#**", "(#)", "x = #", "# hours", "# minutes"]
    forms += ["# apples", "# dozen", "# million", "not #", "the #", "(B) #", "Final Answer: #", "the answer is #"]
    joints = [" or ", " and ", ", ", "; ", ". ", "\n", " ", " = ", " + ", " is ", ", maybe ", " in ", " because "]
    joints += [". Wait. ", "\n#### ", "\nQuestion: ", " \\approx ", " to ", " \\pm "]
    problems = [None, "Ann has 3 hats and 12 pins.", "How many dozen are there?", "Pick.\nA. 3\nB. 4\nC. 1/2"]
    draw = random.Random(0)
    accepted = 0
    for _ in range(1500):
        values = [draw.choice(forms).replace("#", draw.choice(numbers)) for _ in range(draw.randrange(1, 5))]
        response = draw.choice(["", "Final Answer: ", "Final Answer: She has ", "#### "]) + values[0]
        response += "".join(draw.choice(joints) + value for value in values[1:])
        answer = extract(response, draw.choice(problems))
        right = {Fraction(gold) for gold in golds if answer and matches(answer, gold, lambda *_: False)}
        assert len(right) <= 1, response
        accepted += len(right)
    assert accepted > 400


@pytest.fixture
def cpu_limit():
    """Work on the responses below takes a tenth of this, and would take minutes if it were quadratic."""
    before = signal.signal(signal.SIGVTALRM, lambda *_: pytest.fail("grading is not linear"))
    signal.setitimer(signal.ITIMER_VIRTUAL, 10)
    yield
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, before)


@pytest.mark.parametrize(
    "piece",
    [
        *("\\boxed{", "\\boxed{1}", "<answer>", "<answer>1</answer>", "Answer: ", "Answer:\n", "#### 1\n", "<Path>"),
        *(" ", "\n", "1 or ", "#### 1. a", "\nQ: answer", "- a\n", "A) 1\n", "1 cup + ", "answer: -"),
    ],
)
def test_a_response_that_repeats_itself_is_graded_in_linear_time(piece, cpu_limit):
    repeats = piece * 50_000
    assert grade(f"Final Answer: 1{repeats}</answer>", "58").verdict in ("wrong", "no_answer")
    assert grade(f"\\boxed{{58}}{repeats}", "57", repeats).verdict in ("wrong", "no_answer")
