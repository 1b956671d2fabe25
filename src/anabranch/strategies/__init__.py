"""Strategies turn several responses to a problem into one answer, with any model and no training."""
