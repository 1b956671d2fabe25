"""All that is written to disk, and how a stored result is tied to the inputs that made it. It needs no torch."""
