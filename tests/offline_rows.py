"""The rows that the tests of offline RL write and read."""

from anabranch.storage import files

PROBLEMS = [{"problem": f"{i}+1", "answer": i + 1} for i in range(6)]


def row(problem, answer, **more):
    return {"problem": problem, "answer": "7", "response": f"Final Answer: {answer}", "total_tokens": 10, **more}


def verdict(is_equal):
    return f"Student: a\nReference: b\nEqual: {'yes' if is_equal else 'no'}"


def column(path, name):
    return [each.get(name) for each in files.read_lines(path)]
