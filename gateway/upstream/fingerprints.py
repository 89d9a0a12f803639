"""What a site can tell a client by, which our own connection to that site repeats."""

from typing import NamedTuple


class Fingerprint(NamedTuple):
    protocols: tuple[str, ...] = ("http/1.1",)
