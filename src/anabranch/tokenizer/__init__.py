"""Text to token ids and back, with the tags and the prompts."""
