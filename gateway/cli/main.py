"""The command line's entry point. Commands import what is heavy only when they run."""

import sys
from typing import Annotated

import typer

from gateway.cli.ca import ca
from gateway.cli.check import check
from gateway.cli.copy_state import copy_state
from gateway.cli.demo import demo
from gateway.cli.explain import explain
from gateway.cli.manage import disable, enable, import_list
from gateway.cli.parse import parse
from gateway.cli.run import RunCommand, run
from gateway.cli.serve import serve
from gateway.cli.status import status
from gateway.config.errors import ConfigError
from gateway.policy.model.failures import Refused

app = typer.Typer(
    help="A forward proxy that rotates over your upstream proxies and learns which ones work.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # They would show local variables, including passwords.
)
app.command(cls=RunCommand)(run)
for command in (serve, ca, demo, parse, check, copy_state):
    app.command()(command)

_RUNNING = "Commands for a running gateway"
app.command(rich_help_panel=_RUNNING)(status)
app.command(rich_help_panel=_RUNNING)(explain)
app.command("import", rich_help_panel=_RUNNING)(import_list)
app.command(rich_help_panel=_RUNNING)(enable)
app.command(rich_help_panel=_RUNNING)(disable)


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
