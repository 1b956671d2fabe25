"""Attention over a graph, and other fast routines.

`interface` says what an attention kernel is, and `plain` is the slow, obvious one that `check` holds the others to
before they are used. The tiled kernel runs on any device, and `cpu/` and `cuda/` hold the faster ones for theirs.
"""
