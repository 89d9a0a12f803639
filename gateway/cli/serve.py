"""`rotagate serve`."""

import asyncio
import logging
import shlex
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gateway.cli import process
from gateway.cli.options import Lists, Scheme

if TYPE_CHECKING:
    from gateway.app import Gateway
    from gateway.config.settings import Settings

log = logging.getLogger("rotagate")


def serve(
    lists: Lists = None,
    config: Annotated[Path | None, typer.Option("--config", "-c", help="A YAML configuration.")] = None,
    listen: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Where clients connect.")] = None,
    scheme: Scheme = "http",
    intercept: Annotated[
        bool, typer.Option("--intercept", help="Open HTTPS. Clients must trust `rotagate ca`.")
    ] = False,
    retry_blocked: Annotated[
        bool, typer.Option("--retry-blocked", help="Send a blocked request again, from another exit.")
    ] = False,
    log_json: Annotated[bool, typer.Option("--log-json", help="Log one JSON object a line.")] = False,
    access_log: Annotated[bool, typer.Option("--access-log", help="Log every request.")] = False,
    debug: Annotated[bool, typer.Option("--debug", help="Log at the debug level.")] = False,
) -> None:
    """Run the gateway."""
    from gateway import logs
    from gateway.config.settings import load_settings

    flags = {"format": log_json and "json", "access": access_log, "level": debug and "debug"}

    def load() -> Settings:
        settings = load_settings(
            config, lists or (), listen, scheme=scheme, intercept=intercept, retry_blocked=retry_blocked
        )
        return replace(settings, log=settings.log.model_copy(update={k: v for k, v in flags.items() if v}))

    with logs.without_blocking():
        process.run(run_gateway(load, config))


async def run_gateway(
    load: Callable[[], Settings],
    config: Path | None,
    meanwhile: Callable[[Gateway], Awaitable[None]] | None = None,
) -> None:
    """Serve until a signal comes, or until `meanwhile` returns."""
    from gateway import logs
    from gateway.app import Gateway
    from gateway.config.sources import Sources

    gateway, stop = Gateway(Sources(load, config), process.raise_descriptor_limit()), asyncio.Event()

    def on_stop(interrupted: bool) -> None:
        gateway.interrupted = interrupted
        stop.set()

    logs.install(gateway.settings.log)
    process.tune_for_traffic()
    async with gateway.running():
        process.on_signals(on_stop, gateway.sources.reload)
        process.tune_for_traffic()
        print(banner(gateway) + (how_to_trust(config) if gateway.settings.intercepts else ""), flush=True)
        task = asyncio.ensure_future(meanwhile(gateway) if meanwhile else stop.wait())
        task.add_done_callback(lambda _: stop.set())
        await stop.wait()
        if not task.cancel():
            task.result()
        if busy := gateway.proxy.busy:
            log.info("stopping: up to %gs for %d open; signal again to exit now", gateway.grace, busy)


def address_of(gateway: Gateway, key: str) -> str:
    bound = gateway.settings.listeners[key]._replace(port=gateway.ports[key])
    return str(bound.for_local_client())


def banner(gateway: Gateway) -> str:
    """curl ignores HTTP_PROXY and others ignore http_proxy, so both cases are given.

    A scheme that is left out, or a host in no_proxy, would go direct. Our own commands ignore all of these.
    """
    login = "user:$ROTAGATE_PASSWORD@" if gateway.settings.password else ""
    proxy, count = f"http://{login}{address_of(gateway, 'listen')}", len(gateway.engine.pool.upstreams)
    noun = "upstream" if count == 1 else "upstreams"
    return f"""\
Rotagate is serving {count:,} {noun}.

  Proxy (HTTP and SOCKS5)  http://{address_of(gateway, "listen")}
  Proxy for browsers       http://{address_of(gateway, "session_listen")}
  Dashboard and API        http://{address_of(gateway, "admin_listen")}

  export http_proxy={proxy} https_proxy={proxy}
  export HTTP_PROXY={proxy} HTTPS_PROXY={proxy}
  export ftp_proxy=$http_proxy all_proxy=$http_proxy no_proxy=
  export FTP_PROXY=$http_proxy ALL_PROXY=$http_proxy NO_PROXY=
"""


def how_to_trust(config: Path | None) -> str:
    option = f" --config {shlex.quote(str(config))}" if config else ""
    return f"""
It opens HTTPS, so clients must trust its CA. This saves the certificate, and says how for each client:
  rotagate ca{option} > rotagate-ca.pem
"""
