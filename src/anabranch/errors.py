"""The one exception that callers need to catch."""


class AnabranchError(Exception):
    """Something that the user can put right. The command prints the message alone and exits with 2."""


def check_version(found: object, newest: int, what: object) -> None:
    """Refuse a stored format that this release does not know."""
    if not isinstance(found, int) or not 1 <= found <= newest:
        raise AnabranchError(
            f"{what} has format version {found}, and this release reads up to {newest}. Upgrade Anabranch."
        )
