"""`rotagate run`."""

import asyncio
import logging
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from subprocess import Popen
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from gateway.cli import process
from gateway.cli.options import Lists, Scheme
from gateway.cli.serve import address_of
from gateway.config.errors import ConfigError
from gateway.config.files import STDIN

if TYPE_CHECKING:
    from gateway.app import Gateway
    from gateway.config.settings import Settings

NOT_EXECUTABLE, NOT_FOUND = 126, 127  # These are a shell's exit codes.
_EXAMPLE = "rotagate run proxies.txt -- python scraper.py"


class RunCommand(TyperCommand):
    """Keeps what follows `--` apart, where Typer would take it for more lists."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        if not args[end + 1 :] and "--help" not in args:
            raise ConfigError(f"put the command after `--`, as in: {_EXAMPLE}")
        super().parse_args(ctx, args[:end])
        ctx.args = args[end + 1 :]
        return args[end + 1 :]

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "-- COMMAND..."]


def run(
    context: typer.Context,
    lists: Lists = None,
    config: Annotated[Path | None, typer.Option("--config", "-c", help="A YAML configuration.")] = None,
    session: Annotated[
        str | None, typer.Option(metavar="NAME", help="Keep the whole command on one exit.")
    ] = None,
    scheme: Scheme = "http",
) -> None:
    """Run a command with its traffic sent through a gateway of its own."""
    from gateway import logs
    from gateway.config.settings import load_settings

    if not lists and not config:
        raise ConfigError(f"name a list, or give --config, as in: {_EXAMPLE}")
    if STDIN in (*(lists or ()), config):
        raise ConfigError("standard input belongs to the command, so name a file in place of -")
    if session is not None:
        _check_session(session)
    load = partial(
        load_settings, config, lists or (), scheme=scheme, intercept=True, retry_blocked=True, guest=True
    )
    with logs.without_blocking():
        returncode = process.run(_serve_command(load, config, context.args, session))
    process.exit_like(returncode)


def _check_session(name: str) -> None:
    from gateway.proxy.username import parse_options

    if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
        raise ConfigError("--session: use only letters, digits, dots, hyphens and underscores")
    parse_options(f"session-{name}")


async def _serve_command(
    load: Callable[[], Settings], config: Path | None, command: list[str], session: str | None
) -> int:
    from gateway import logs
    from gateway.app import Gateway
    from gateway.config.sources import Sources
    from gateway.intercept.authority import Authority
    from gateway.wrap import report

    gateway = Gateway(Sources(load, config), process.raise_descriptor_limit(), authority=Authority.generate())
    gateway.interrupted = True  # When it stops, the command has ended, so no long drain is needed.
    if gateway.settings.log.model_fields_set:
        logs.install(gateway.settings.log)
    else:
        logging.basicConfig(format="%(message)s", handlers=[report.BriefLog()])
    process.tune_for_traffic()
    async with gateway.running():
        if not gateway.engine.pool.upstreams:
            raise ConfigError("there are no upstreams, so the command was not started")
        returncode = await _run_command(gateway, command, session)
    for line in report.summary(gateway.engine, gateway.proxy.interceptor.unopened):
        report.say(line)
    return returncode


async def _run_command(gateway: Gateway, command: list[str], session: str | None) -> int:
    from gateway.wrap import environment, report
    from gateway.wrap.bundle import temporary_bundle
    from gateway.wrap.signals import passing_on_signals

    for line in report.on_exemptions(environment.inherited_exemptions(os.environ)):
        report.say(line)
    # git names its session only to a port that asks for a login.
    address = address_of(gateway, "session_listen" if session else "listen")
    proxy = environment.proxy_url(address, session, gateway.settings.password)
    admin = f"http://{address_of(gateway, 'admin_listen')}"
    with temporary_bundle(gateway.certificates.pem, os.environ) as bundle:
        variables = environment.command_environment(os.environ, proxy, admin, bundle)
        with passing_on_signals(partial(_start, command, variables)) as child:
            process.tune_for_traffic()
            return await asyncio.to_thread(child.wait)


def _start(command: list[str], variables: dict[str, str]) -> Popen[bytes]:
    """The command gets every descriptor that we were given, such as those of a shell's `<(...)`."""
    from gateway.wrap.report import say

    try:
        with process.inherited_descriptor_limit():
            return Popen(command, env=variables, close_fds=False)
    except FileNotFoundError:
        say(f"{command[0]}: command not found")
        raise typer.Exit(NOT_FOUND) from None
    except OSError as error:
        say(f"{command[0]}: cannot be run: {error.strerror}")
        raise typer.Exit(NOT_EXECUTABLE) from None
