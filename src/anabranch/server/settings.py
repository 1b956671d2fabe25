"""Where the server listens, whom it lets in, and how much it takes on."""

import re

from pydantic import Field, field_validator

from anabranch.core.settings import Settings


class ServerSettings(Settings):
    """The address, the key and the limits of a server."""

    host: str = Field(default="127.0.0.1", min_length=1)
    """The address to listen on, by default 127.0.0.1. One that other machines can reach needs an API key."""
    port: int = Field(default=8000, ge=0, le=65535)
    """The port, by default 8000; 0 takes any free one."""
    api_key: str | None = Field(default=None, repr=False)
    """Clients must send this as their bearer token. The command also reads `ANABRANCH_API_KEY`."""
    allow_keyless: bool = False
    """Listen without an API key on an address that other machines can reach."""
    name: str | None = Field(default=None, min_length=1)
    """What clients see the model called; by default the name that it was loaded by."""
    max_body_bytes: int = Field(default=2**20, ge=1)
    """Most bytes in a request, by default 1 MiB."""
    max_context: int | None = Field(default=None, ge=2)
    """Most tokens in a prompt and its response; never more than the model or the KV pool holds."""
    max_queue: int = Field(default=1024, ge=1)
    """Most responses that are waiting, being written or not yet read, by default 1,024."""
    client_timeout: float = Field(default=60, gt=0)
    """Seconds for which a client may take to send its headers or its body, or stop reading, by default 60."""

    @field_validator("api_key")
    @classmethod
    def _fits_a_header(cls, key: str | None) -> str | None:
        if key is not None and not re.fullmatch(r"[!-~]+", key):
            raise ValueError("a key needs at least one character, and takes printable ASCII without spaces")
        return key
