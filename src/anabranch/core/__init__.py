"""The nouns of the project: the graph, the grammar, traces, problems and settings. It needs no torch."""
