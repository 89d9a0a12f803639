"""`rotagate parse`: shows how a list is read, without opening a socket."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from gateway.config.errors import ListError, Skipped

MASK = "***"


def parse(
    path: Annotated[
        Path, typer.Argument(metavar="LIST", help="A list of upstreams, or - for standard input.")
    ],
    scheme: Annotated[str, typer.Option(help="The scheme of the lines that name none.")] = "http",
    show_passwords: Annotated[bool, typer.Option("--show-passwords", help="Do not mask passwords.")] = False,
) -> None:
    """Print each upstream of a list as a line of JSON, and the skipped lines on standard error."""
    from gateway.config.lists.reader import read_file  # here, so that other commands do not wait for it

    try:
        listing = read_file(path, scheme)
    except ListError as error:
        _report(error.skipped)
        raise
    for spec in listing.specs:
        record = {
            "scheme": spec.scheme,
            "host": spec.host,
            "port": spec.port,
            "username": spec.username,
            "password": spec.password if show_passwords else spec.password and MASK,
            "country": spec.country,
        }
        sys.stdout.write(json.dumps(record) + "\n")
    _report(listing.skipped)


def _report(skipped: Iterable[Skipped]) -> None:
    sys.stderr.writelines(f"skipped {line}\n" for line in skipped)
