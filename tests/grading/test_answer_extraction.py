import pytest

from anabranch.grading import extract, grade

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
        "One side has \\boxed{29}, and so both have \\boxed{58}.",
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
        "$$\\boxed{57}$$\n$$\\boxed{58}$$",
        "\\(\\boxed{57}\\) and \\(\\boxed{58}\\)",
        "$\\boxed{57} \\quad \\text{or} \\quad \\boxed{58}$",
        "It is \\boxed{57}, or possibly \\boxed{58}.",
        "It is \\boxed{57}. Alternatively, it is \\boxed{58}.",
        "It is \\boxed{57} if Tom counts and \\boxed{58} otherwise.",
        "It is $\\boxed{58}$ or $57$.",
        "It is $\\boxed{58}$ (or maybe 57).",
        "It is $\\boxed{58}$ apples or 57 apples.",
        "It is $57$ or $\\boxed{58}$.",
        "Final Answer: 57, \\boxed{58}",
        "Final Answer: \\boxed{58}, 57",
        "Final Answer: 58\nor 57",
        "Final Answer: 58. Or maybe 57.",
        "Final Answer: 58. It could also be 57.",
        "Final Answer: 58\n57",
        "Final Answer:\n- 58\n- 57",
        "Final Answer: 57\nFinal Answer: 58",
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
        ("It is at least $\\boxed{4}$.", "5", "wrong"),
        ("Final Answer: -\\boxed{4}", "4", "wrong"),
        ("Final Answer: 4. No wait, it is 5.", "4", "wrong"),
        ("\\boxed{4}\nFinal Answer: unknown", "4", "wrong"),
    ],
)
def test_answers_that_span_more_than_a_word(response, gold, verdict):
    assert grade(response, gold).verdict == verdict


@pytest.mark.parametrize(
    "piece",
    ["\\boxed{", "\\boxed{1}", "<answer>", "<answer>1</answer>", "Answer: ", "Answer:\n", "#### 1\n", "<Path>", " "],
)
def test_a_response_that_repeats_itself_is_graded(piece):
    """At this size, quadratic work would not finish."""
    for response in (piece * 50_000, f"Final Answer: 1{piece * 50_000}</answer>"):
        assert grade(response, "58").verdict in ("wrong", "no_answer")
