"""Which key a server gets, and how it is kept out of messages."""

import os
from typing import NamedTuple, Self
from urllib.parse import urlsplit

from httpx2 import URL

from anabranch.core.settings import OPENAI_KEY, EndpointSettings
from anabranch.errors import AnabranchError


class ApiKey(NamedTuple):
    variable: str | None
    value: str

    @classmethod
    def read(cls, settings: EndpointSettings, field: str = "key_variable", otherwise: str | None = None) -> Self:
        """Read the variable that `field` names. A default one may be unset, since many servers need no key."""
        named = getattr(settings, field)
        variable = (named or otherwise or "").removeprefix("$")
        value = os.environ.get(variable, "").strip()
        if not value and named != type(settings).model_fields[field].default:
            # The name is not repeated, in case it is the key itself.
            raise AnabranchError(f"{field} must name an environment variable that is set.")
        if not (value.isascii() and value.isprintable()):
            raise AnabranchError(f"The variable {variable} holds characters that a key cannot have.")
        return cls(variable or None, value)

    @property
    def advice(self) -> str:
        if self.variable is None:
            return "No key was sent. Name the environment variable that holds it with key_variable (--key-variable)."
        return f"{'Check the key' if self.value else 'Put its key'} in the variable {self.variable}."

    def printable(self, text: str) -> str:
        """Shorten a server's message, and remove the key and the characters that would disturb a terminal."""
        if self.value:  # A server may quote only the key's beginning.
            words = text.replace(self.value, "[key]").split()
            text = " ".join("[key]" if self.value[:8] in word else word for word in words)
        return "".join(filter(str.isprintable, " ".join(text.split())[:400]))


def default_variable(url: URL, base_url: str) -> str | None:
    """OpenAI's key is meant for OpenAI's own addresses, and for those under `base_url`, which is OPENAI_BASE_URL."""
    is_openai = (url.scheme, url.port) == ("https", None) and f".{url.host}".endswith(".api.openai.com")
    is_under_base = str(url).startswith(f"{base_url.rstrip('/')}/") and urlsplit(base_url).hostname == url.host
    return OPENAI_KEY if is_openai or is_under_base else None
