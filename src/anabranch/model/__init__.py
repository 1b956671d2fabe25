"""Transformers models as the graph needs them: loading, tags, prompts, attention and log-probabilities."""
