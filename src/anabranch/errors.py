"""The one exception that callers need to catch."""


class AnabranchError(Exception):
    """Something that the user can put right. The command prints the message alone and exits with 2."""
