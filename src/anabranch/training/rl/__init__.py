"""GRPO: sample, reward, advantage, loss, update."""
