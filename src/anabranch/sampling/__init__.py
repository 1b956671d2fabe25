"""Drawing traces from a model: the Sampler protocol and the local engine."""
