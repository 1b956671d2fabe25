"""SFT, GRPO and offline RL. They differ in where graphs come from and in a small pure loss, and share one learner."""
