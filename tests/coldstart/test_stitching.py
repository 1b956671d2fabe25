import re
from collections import Counter, defaultdict
from dataclasses import replace

import pytest

from anabranch.coldstart.solutions import read_solution
from anabranch.coldstart.stitch import stitch
from anabranch.core import markup
from anabranch.core.grammar import FormatError
from anabranch.core.problem import Problem
from anabranch.core.trace import Trace
from anabranch.grading import extract, grade
from anabranch.grading.verdicts import TraceGrader
from anabranch.storage.files import read_lines

EIGHTEEN = Problem("0", "A problem", "18")


@pytest.fixture(scope="module")
def grader():
    with TraceGrader() as grader:
        yield grader


def reply(text, finish="stop"):
    return replace(Trace.of_text(text, EIGHTEEN), finish=finish)


def replies(results, count=1):
    own = [reply(f"By way {'abcdef'[way]} it is {n}.\nFinal Answer: {n}") for way, n in enumerate(results)]
    return [(Problem(str(number), f"Problem {number}", "18"), own) for number in range(count)]


def blocks(demonstrations):
    return [markup.parse(each.response)[0] for each in demonstrations]


@pytest.mark.parametrize(
    ("text", "working", "result"),
    [
        ("9 * 2 = 18\n\n**Final Answer:** $18", "9 * 2 = 18", "18"),
        ("<think>Hmm.</think>Double 9. The answer is 18.", "Double 9.\nThis gives 18.", "18"),
        ("So 9 + 9 = \\boxed{18}.", "So 9 + 9 = 18.", "18"),
        ("Double 10.\n### Final Answer\n20\nI hope this helps!", "Double 10.\nThis gives 20.", "20"),
        ("To find the final answer, add.\n#### 20", "To find the final answer, add.\nThis gives 20.", "20"),
        ("Add them. So she earns $18.", "Add them. So she earns $18.", "18"),
        ("She has 10 + 10 = 20 eggs.", "She has 10 + 10 = 20 eggs.", "20"),
        ("Add them.\nFinal Answer: She sells 20 eggs at the market each day.", "Add them.\nThis gives 20.", "20"),
    ],
)
def test_a_path_keeps_the_working_and_states_its_result(grader, text, working, result):
    assert read_solution(reply(text), EIGHTEEN, grader) == (working, result, result == "18")


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (reply("Add.\nFinal Answer: 18", "length"), "cut short"),
        (reply("<Path>Add.</Path>\nFinal Answer: 18"), "holds tags"),
        (reply("Final Answer: 18"), "no working"),
        (reply("She earns $18 in 2 days."), "no final answer"),
        (reply("It is not 18."), "no final answer"),
        (reply("She earns 9 + 9 = 18 million."), "no final answer"),
        (reply("Add.\nFinal Answer: 18 or 20"), "an unclear result"),
        (reply("Add.\nFinal Answer: [your answer]"), "an unclear result|no final answer"),
    ],
)
def test_a_solution_that_cannot_be_a_path(grader, reply, reason):
    with pytest.raises(FormatError, match=reason):
        read_solution(reply, EIGHTEEN, grader)


def test_a_result_is_read_as_the_grader_reads_it_with_the_problem(grader):
    problem = Problem("0", "What do 3 hens lay in 4 days?", "18")
    assert read_solution(reply("Add.\nFinal Answer: 3 hens lay 20 eggs in 4 days"), problem, grader).result == "20"


def test_problems_that_get_no_demonstration_are_counted(grader):
    [(problem, [right])] = replies([18])
    kept, report = stitch([*replies([20, 21]), (problem, [right, right]), (problem, [])], grader, paths=2, seed=0)
    assert (kept, report.responses, report.rejected) == ([], 4, {"repeats another": 1})
    assert report.skipped == {"no right solution": 2, "too few different solutions": 1}


def test_the_right_path_is_in_each_place_as_often(grader):
    kept, report = stitch(replies([18, 20, 21], 300), grader, paths=3, seed=0)
    places = Counter(["18" in path for path in block.paths].index(True) for block in blocks(kept))
    assert all(75 < places[place] < 125 for place in range(3))
    assert report.disagreeing == 300


def test_problems_that_share_their_text_do_not_share_the_place_of_the_right_path(grader):
    kept, _ = stitch(replies([18, 20]) * 20, grader, paths=2, seed=0)
    assert {"18" in block.paths[0] for block in blocks(kept)} == {True, False}


def test_summaries_are_truthful_and_varied(grader):
    kept, report = stitch(replies([18, 18, 18, 20, 20, 21], 200), grader, paths=3, seed=0)
    assert 0 < report.disagreeing < 200
    assert all(each.response.endswith("</Summary>\nFinal Answer: 18") for each in kept)
    for paths, summary, _ in blocks(kept):
        reached = [re.search(r"\d+", path)[0] for path in paths]
        named = re.findall(r"\d\d", summary)
        assert (set(named), named[-1]) == (set(reached), "18")
        assert bool(re.search("More paths|most support|paths that agree", summary)) == (reached.count("18") == 2)
        assert not re.search("check|verif|mistake|error|first|second", summary)
    assert len({re.sub(r"\d", "", block.summary) for block in blocks(kept)}) > 30


def test_a_demonstration_depends_on_the_seed_and_its_own_problem_alone(grader):
    given = replies([18, 18, 20, 21], 20)
    kept = stitch(given, grader, paths=2, seed=0)[0]
    assert stitch(given[10:], grader, paths=2, seed=0)[0] == kept[10:]
    assert stitch(given, grader, paths=2, seed=1)[0] != kept


def test_real_solutions(grader, real_data):
    groups = defaultdict(list)
    for row in read_lines(real_data / "grading/real_responses.jsonl"):
        if row["kind"] == "gsm8k_gpt3":
            name = row["id"].rpartition("-")[0]
            groups[Problem(name, name, row["gold"], extra=())].append(row)
    given = [(problem, [reply(row["response"]) for row in rows]) for problem, rows in groups.items()]
    kept, report = stitch(given, grader, paths=2, seed=0)
    solvable = sum(len(rows) > 1 and any(row["correct"] for row in rows) for rows in groups.values())
    assert 0.95 * solvable <= report.usable <= solvable
    assert all(grade(each.response, each.answer).verdict == "correct" for each in kept)
    assert all(extract(path) is None for block in blocks(kept) for path in block.paths)
