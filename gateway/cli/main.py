"""The command line's entry point. Commands import what is heavy only when they run."""

import sys
from typing import Annotated

import typer

from gateway.cli.demo import demo
from gateway.cli.parse import parse
from gateway.cli.serve import serve
from gateway.config.errors import ConfigError
from gateway.policy.failures import Refused

app = typer.Typer(
    help="A forward proxy that rotates over your upstream proxies and learns which ones work.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they show local variables, and so passwords
)
for command in (serve, demo, parse):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"rotagate {version('rotagate')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="rotagate")
    except (ConfigError, Refused) as error:
        sys.exit(f"rotagate: {error}")
