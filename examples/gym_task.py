"""A task from reasoning-gym, which generates its problems and scores its answers.

pip install reasoning-gym
python examples/gym_task.py HuggingFaceTB/SmolLM2-135M-Instruct runs/gym chain_sum
"""

import sys

import reasoning_gym

import anabranch

PROMPT = '{problem}\nEnd with a line that begins with "Final Answer:".'


def rows(task, size, seed):
    """A row's further columns reach the functions below as `problem.extra`, and the model never sees them."""
    entries = reasoning_gym.create_dataset(task, size=size, seed=seed)
    return [{"problem": entry["question"], "task": task, "entry": entry} for entry in entries]


def gym_score(trace, problem):
    """From 0 to 1. Some tasks give part of the credit to an answer that is nearly right."""
    score_answer = reasoning_gym.get_score_answer_fn(problem.extra["task"])
    return score_answer(trace.extracted, problem.extra["entry"])


def is_solved(trace, problem):
    return gym_score(trace, problem) == 1


def reward(trace, problem):
    """The reward is the sum, and the metrics have each part, as `reward_score` and `reward_marked`."""
    return {"score": gym_score(trace, problem), "marked": 0.1 * (trace.extracted is not None)}


def train(model, out, task="chain_sum", changes=None):
    # Problem i comes from the seed plus i, so the two seeds must be further apart than the sizes.
    training, held_out = rows(task, 1000, seed=0), rows(task, 50, seed=10**6)
    stage = {"kind": "grpo", "data": training, "reward": reward, "steps": 20, "batch": 8, "lr": 1e-5, "eval_every": 5}
    recipe = {
        "grader": is_solved,
        "model": {"name": model, "prompt": PROMPT},
        "sampling": {"fork": "never", "max_tokens": 128},
        "stage": [stage],
        "eval": {"data": [held_out], "samples": 2},
    }
    return anabranch.run(recipe, out=out, changes=changes)


if __name__ == "__main__":
    for name, (score,) in train(*sys.argv[1:]).results.items():
        print(f"{name}: accuracy {score.accuracy.value:.1%}, reward {score.reward:.2f}")
