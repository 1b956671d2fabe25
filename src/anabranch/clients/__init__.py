"""Clients of other programs: chat endpoints, and the inference servers vLLM, SGLang and llama.cpp."""
