"""An OpenAI-compatible server on the local engine, with a playground page."""
