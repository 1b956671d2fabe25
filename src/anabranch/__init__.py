"""Train and evaluate language models that reason in parallel branches."""
