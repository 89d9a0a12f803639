"""Rotagate from Python. `gateway.client.scrapy` and `gateway.client.playwright` need those libraries."""

from gateway.client.api import Client, Lease
from gateway.client.errors import ApiError, Conflict, NotFound, RotagateError, Unauthorized, Unreachable
from gateway.client.records import Imported, Skipped, Upstream, Verdict
from gateway.client.sessions import Gateway

__all__ = [
    "ApiError",
    "Client",
    "Conflict",
    "Gateway",
    "Imported",
    "Lease",
    "NotFound",
    "RotagateError",
    "Skipped",
    "Unauthorized",
    "Unreachable",
    "Upstream",
    "Verdict",
]
