"""Who can reach the server: the socket that it listens on, and the checks on a request's headers."""

import errno
import hashlib
import hmac
import ipaddress
import socket
from collections.abc import Mapping
from typing import Any

from anabranch.errors import AnabranchError
from anabranch.server.errors import ApiError
from anabranch.server.settings import ServerSettings


def resolve(settings: ServerSettings) -> tuple[socket.AddressFamily, Any]:
    """The address to bind, if the settings allow it."""
    try:
        found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise AnabranchError(f"The host '{settings.host}' is not an address, or a name that has one.") from None
    family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    if not (is_loopback(str(address[0])) or settings.api_key or settings.allow_keyless):
        raise AnabranchError(
            f"On {settings.host} other machines could use the model. Give an --api-key, or else --allow-keyless."
        )
    return family, address


def listen(settings: ServerSettings) -> socket.socket:
    family, address = resolve(settings)
    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise AnabranchError(f"Port {settings.port} of {settings.host} is in use. Choose another --port.") from None
        raise AnabranchError(f"Cannot listen on port {settings.port} of {settings.host}: {error.strerror}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Otherwise a stream's small chunks would wait.
    return listener


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def check_key(headers: Mapping[str, str], api_key: str) -> None:
    scheme, _, key = headers.get("authorization", "").partition(" ")
    # Digests all have the same length, so the time taken does not reveal the length of the key.
    given, expected = (hashlib.sha256(each.encode()).digest() for each in (key.strip(), api_key))
    if not hmac.compare_digest(given, expected) or scheme.lower() != "bearer":
        message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
        raise ApiError(message, status=401, code="invalid_api_key")


def check_site(headers: Mapping[str, str], settings: ServerSettings) -> None:
    """Keep web pages away from a server that has no key.

    Any page in the user's browser can post to 127.0.0.1, which gives its `Origin` away. It can also point its own
    name at 127.0.0.1 and then read the answers, which gives that name away as the `Host`.
    """
    host = headers.get("host", "localhost").lower()
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    if not (settings.allow_keyless or is_loopback(name) or name == settings.host.lower()):
        message = "This server has no API key, so it answers only to localhost. Start it with --api-key."
        raise ApiError(message, status=403, code="host_not_allowed")
    if "origin" in headers and headers["origin"].lower() not in (f"http://{host}", f"https://{host}"):
        message = "This server has no API key, so it refuses other web pages than its own. Start it with --api-key."
        raise ApiError(message, status=403, code="origin_not_allowed")
