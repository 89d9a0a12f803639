"""`rotagate import`, `enable` and `disable`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from gateway.cli import remote
from gateway.cli.remote import Remote
from gateway.config.errors import ConfigError
from gateway.config.files import decode, name_of, read_bytes
from gateway.policy.failures import printable
from gateway.policy.spec import authority

UpstreamId = Annotated[str, typer.Argument(metavar="ID", help="As `rotagate status` shows it.")]


def import_list(
    path: Annotated[
        Path, typer.Argument(metavar="LIST", help="A list of upstreams, or - for standard input.")
    ],
    scheme: Annotated[str, typer.Option(help="The scheme of the lines that name none.")] = "http",
    pool: Annotated[str | None, typer.Option(metavar="NAME", help="The pool that they join.")] = None,
    country: Annotated[str | None, typer.Option(metavar="CC", help="For the lines that name none.")] = None,
    tier: Annotated[
        int | None, typer.Option(min=1, help="Higher tiers are used when lower ones fail.")
    ] = None,
    as_json: remote.JsonOption = False,
    admin: remote.AdminOption = None,
    config: remote.ConfigOption = None,
    listen: remote.ListenOption = None,
    token: remote.TokenOption = None,
) -> None:
    """Add a list's upstreams to a running gateway. They are kept across restarts."""
    gateway = Remote.find(admin, config, listen, token)
    try:
        body = decode(read_bytes(path)).encode()
    except ConfigError as error:
        raise ConfigError(f"{name_of(path)}: {error}") from None
    result = gateway.post(
        "upstreams", "bulk", body=body, scheme=scheme, pool=pool, country=country, tier=tier
    )
    if as_json:
        print(json.dumps(result))
        return
    for skipped in result["skipped"]:
        print(printable(f"skipped line {skipped['line']}: {skipped['reason']}", 1000), file=sys.stderr)
    print("{added:,} added, {unchanged:,} unchanged, {skipped_total:,} skipped".format_map(result))


def switch(
    context: typer.Context,
    id: UpstreamId,
    as_json: remote.JsonOption = False,
    admin: remote.AdminOption = None,
    config: remote.ConfigOption = None,
    listen: remote.ListenOption = None,
    token: remote.TokenOption = None,
) -> None:
    """Serves as both `enable` and `disable`: the name that it was called by is the API's action."""
    upstream = Remote.find(admin, config, listen, token).post("upstreams", id, str(context.info_name))
    address = f"{upstream['scheme']}://{authority(upstream['host'], upstream['port'])}"
    print(json.dumps(upstream) if as_json else printable(f"{id} ({address}) is {upstream['state']}", 1000))
