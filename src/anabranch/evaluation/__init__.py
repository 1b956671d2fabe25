"""Measuring a model: graded samples, estimates with intervals, and evaluations that resume."""
