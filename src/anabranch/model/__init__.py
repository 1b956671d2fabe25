"""Transformers models as the graph needs them: loading and saving, attention, log-probabilities and LoRA."""
