import pytest

from anabranch.grading import gold_fault, grade
from anabranch.grading.gold import read_gold


@pytest.mark.parametrize(
    ("cell", "gold"),
    [
        ("210", "210"),
        ("3 or 5", "3 or 5"),
        ('["46"]', "46"),
        ("[ '52' ]", "52"),
        (r'["\\frac{1}{2}"]', r"\frac{1}{2}"),
        (r"['\frac{1}{2}']", r"\frac{1}{2}"),
        (r'["So \\boxed{9}."]', "9"),
        ('["4", "6"]', '["4", "6"]'),
        ("[4, 6]", "[4, 6]"),
        (r"The share is $p = 1/4$, or $\boxed{25}$ percent.", "25"),
        (r"It is \boxed{0.5}, or \boxed{\frac12}.", r"\frac12"),
        ("She has 7 * 30 = <<7*30=210>>210.\n#### 210", "210"),
        ("It divides evenly.\n#### yes", "yes"),
        (r"The count is $7 \cdot 6 \cdot 5$, or $\boxed{210}$.", "210"),
        (r"That makes 3.5 hours, or $\boxed{210}$ minutes, or 12600 seconds.", "210"),
        (r"The one value that it cannot be \boxed{4}", "4"),
        ("#### Step 1\nOne side has \\boxed{105}, and so both have \\boxed{210}.\n#### Check", "210"),
        (r"The roots are $\boxed{3}$ and $\boxed{-5}$.", "3, -5"),
        ("We multiply.\nFinal Answer: 210", "210"),
        ("<think>7 * 30</think><answer>210</answer>", "210"),
    ],
)
def test_the_gold_is_found_in_its_cell(cell, gold):
    assert read_gold(cell) == gold
    assert read_gold(gold) == gold
    assert grade(f"Final Answer: {gold}", cell).verdict == "correct"
    assert grade("Final Answer: 7", cell).verdict == "wrong"


@pytest.mark.parametrize("cell", ["7 * 30\n####", r"So \boxed{210"])
def test_a_solution_that_is_cut_short_has_no_readable_gold(cell):
    assert gold_fault(read_gold(cell))
