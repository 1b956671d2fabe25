"""Attention over a graph, and other fast routines. Each is checked against a plain twin before it is used."""
