"""SFT, GRPO and offline RL. They share one learner, and differ in where their examples come from and in their loss."""
