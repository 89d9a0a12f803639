"""`rotagate demo`."""

import asyncio
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

import typer

from gateway.cli import process
from gateway.cli.serve import address_of, run_gateway

if TYPE_CHECKING:
    from gateway.app import Gateway


def demo(
    listen: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Where clients connect.")] = None,
    once: Annotated[bool, typer.Option("--once", help="Exit when the tour ends.")] = False,
) -> None:
    """Run the gateway over built-in misbehaving upstreams, all on loopback."""
    from gateway import logs

    with TemporaryDirectory() as folder, logs.without_blocking():
        process.run(_demo(Path(folder) / "demo.yaml", listen, once))


async def _demo(config: Path, listen: str | None, once: bool) -> None:
    from gateway.config.settings import load_settings
    from gateway.demo import tour

    async with tour.setup() as setup:

        async def guide(gateway: Gateway) -> None:
            proxy, admin = (f"http://{address_of(gateway, key)}" for key in ("listen", "admin_listen"))
            things_to_try = (
                f"\nTry, in another terminal:\n\n  curl -i -x {proxy} {setup.site}\n"
                f"  curl -x {proxy} -U session-me:x {setup.site}   # the same address each time\n"
                f"  rotagate status --admin {admin}\n\nThe dashboard is at {admin}. Ctrl-C ends the demo."
            )
            print(things_to_try, flush=True)
            await tour.run(setup, proxy, gateway.certificates.pem)
            if not once:
                print(things_to_try, flush=True)
                await asyncio.Event().wait()

        setup.write_config(config)
        await run_gateway(partial(load_settings, config, listen=listen, env={}), config, guide)
