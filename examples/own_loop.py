"""A training loop of your own: REINFORCE with a group's mean as the baseline, on `generate` and `score`.

anabranch run quickstart
python examples/own_loop.py runs/quickstart/stages/cold-start runs/own-loop
"""

import random
import sys
from statistics import fmean

import torch

import anabranch
from anabranch.data import load_problems


def train(start, out, data="arithmetic:hard", steps=20, batch=24, samples=8, lr=1e-4):
    """Train the model in the folder `start`, save it in `out`, and return each step's accuracy."""
    model = anabranch.load_model(start, trainable=True)
    optimizer = torch.optim.AdamW(model.network.parameters(), lr)
    rows = [{"problem": each.text, "answer": each.answer} for each in load_problems(data)]
    accuracies = []
    for step in range(1, steps + 1):
        # Random numbers follow from the seed, so each step needs its own. `generate` uses the weights as they are now.
        sampling = anabranch.Sampling(seed=step, temperature=1.0, top_k=0, top_p=1.0)
        problems = random.Random(step).sample(rows, batch)
        traces = anabranch.generate(model, data=problems, samples=samples, sampling=sampling)

        rewards = torch.tensor([float(trace.correct) for trace in traces]).view(batch, samples)
        advantages = (rewards - rewards.mean(1, keepdim=True)).flatten().tolist()

        # There is one tensor for each trace, with the log-probabilities of the tokens that the model sampled.
        logprobs = anabranch.score(model, traces)
        gain = sum(advantage * each.sum() for advantage, each in zip(advantages, logprobs, strict=True))
        loss = -gain / sum(map(len, logprobs))

        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        accuracies.append(fmean(trace.correct for trace in traces))
        print(f"step {step}: accuracy {accuracies[-1]:.0%}")
    model.save(out)
    return accuracies


if __name__ == "__main__":
    train(*sys.argv[1:])
