"""kill -9 at random moments, under traffic and API writes: the state must open, and keep its word.

python -m benchmarks.crashes [--kills 100] [--seed 1] [--postgres]
"""

import argparse
import asyncio
import signal
import sys
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import aiohttp

from benchmarks.rig import table
from gateway.demo.fleet import FakeUpstream, Mode
from tests.kit import ROTAGATE, Process, Site, World
from tests.store.databases import postgres_server

LONGEST_LIFE = 0.8  # seconds of work before a kill: past the first write behind the traffic
EARLY = 0.1  # of the kills, those that come while it is starting

Claim = tuple[str, str]  # a kind of thing, and its name


class Ledger:
    """What the gateway has acknowledged. A call that got no answer may have gone either way."""

    def __init__(self) -> None:
        self.promised: dict[Claim, bool] = {}
        self.calls: Counter[str] = Counter()

    async def change(
        self, gateway: Process, claim: Claim, true: bool, path: str, method: str = "POST", **body
    ):
        self.promised.pop(claim, None)
        reply = await gateway.api(path, method, **body)
        assert reply.status == 200, reply
        self.note(claim, true)
        return reply.json

    def note(self, claim: Claim, true: bool) -> None:
        self.promised[claim] = true
        self.calls[claim[0]] += 1

    def broken_by(self, found: set[Claim]) -> list[Claim]:
        return [claim for claim, true in self.promised.items() if true != (claim in found)]


class Users:
    """Each method is one step of one user. No two of them change the same thing."""

    def __init__(self, site: Site, sink: FakeUpstream, random: Random) -> None:
        self.ledger, self.found = Ledger(), set[Claim]()
        self._site, self._sink, self._random, self._names = site, sink, random, count()

    async def look(self, gateway: Process) -> None:
        self._listed = await gateway.upstreams()
        leases = (await gateway.api("/leases")).json["leases"]
        blocks = (await gateway.api("/blocks?limit=10000")).json["blocks"]
        self._held = [lease["id"] for lease in leases]
        self._imported = [(u["username"], u["id"]) for u in self._listed if u["imported"]]
        self.found = {
            *(("lease", id) for id in self._held),
            *(("import", name) for name, _ in self._imported),
            *(("disable", u["id"]) for u in self._listed if u["reason"] == "operator"),
            *(("report", block["site"]) for block in blocks),
        }

    async def browse(self, gateway: Process) -> None:
        session = self._random.choice(["", f"session-{next(self._names)},"])
        await gateway.get(self._site.url(), user=f"{session}pool-traffic")

    async def switch(self, gateway: Process) -> None:
        id = self._random.choice([u["id"] for u in self._listed if u["pool"] == "switched"])
        action = self._random.choice(["disable", "enable"])
        await self.ledger.change(gateway, ("disable", id), action == "disable", f"/upstreams/{id}/{action}")

    async def import_(self, gateway: Process) -> None:
        if self._imported and self._random.random() < 0.6:
            name, id = self._imported.pop()
            await self.ledger.change(gateway, ("import", name), False, f"/upstreams/{id}", "DELETE")
        else:
            name = f"user{next(self._names)}"
            line = f"http://{name}:x@127.0.0.1:{self._sink.port}"
            await self.ledger.change(gateway, ("import", name), True, "/upstreams/bulk", data=line)

    async def lease(self, gateway: Process) -> None:
        reply = await gateway.api("/leases", "POST", json={"pool": "leased", "ttl": "1h"})
        if reply.status == 201:
            self._held.append(reply.json["id"])
            self.ledger.note(("lease", reply.json["id"]), True)
        elif self._held:
            id = self._held.pop(0)
            await self.ledger.change(gateway, ("lease", id), False, f"/leases/{id}", "DELETE")

    async def report(self, gateway: Process) -> None:
        page = await gateway.get(self._site.url(), user="pool-traffic")
        if page.status == 200:
            site = f"site{next(self._names)}.test"
            report = {"site": site, "request": page.headers["Rotagate-Request"], "retry_after": 3600}
            await self.ledger.change(gateway, ("report", site), True, "/reports", json=report)


async def until_killed(step: Callable[[Process], Awaitable[None]], gateway: Process) -> None:
    with suppress(aiohttp.ClientError):
        for _ in range(1000):
            await step(gateway)
            await asyncio.sleep(0.005)


async def kill_while_starting(config: Path, after: float) -> None:
    quiet = asyncio.subprocess.DEVNULL
    process = await asyncio.create_subprocess_exec(
        *ROTAGATE, "serve", "-c", config, stdout=quiet, stderr=quiet
    )
    await asyncio.sleep(after)
    process.kill()
    await process.wait()


async def crash(world: World, state: str, kills: int, random: Random) -> bool:
    listed = [(await world.upstream(Mode.DOWN), {"pool": "traffic"})]
    for pool in ("traffic", "switched", "leased"):
        listed += [(upstream, {"pool": pool}) for upstream in await world.upstreams(6)]
    config = world.write_config(listed, state=state, cooldown={"base": "100ms", "max": "200ms"})
    users, lost = Users(await world.site(), await world.upstream(), random), set[Claim]()
    steps = users.browse, users.browse, users.switch, users.import_, users.lease, users.report
    early = set(random.sample(range(kills), int(kills * EARLY)))

    for kill in range(kills + 1):
        if kill in early:
            await kill_while_starting(config, random.uniform(0.3, 1.2))
            continue
        gateway = await world.process(config=config)  # fails if the state does not open
        await users.look(gateway)
        lost.update(users.ledger.broken_by(users.found))
        if kill < kills:
            work = asyncio.gather(*(until_killed(step, gateway) for step in steps))
            await asyncio.sleep(random.uniform(0, LONGEST_LIFE))
            await gateway.stop(signal.SIGKILL)
            await work
        assert "Traceback" not in gateway.log, gateway.log

    print(f"The state opened after each of {kills} kills.\n")
    losses = Counter(kind for kind, _ in lost)
    rows = [(kind, f"{calls:,}", losses[kind]) for kind, calls in sorted(users.ledger.calls.items())]
    table(("Change", "Acknowledged", "Lost"), rows)
    return not lost


async def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--postgres", action="store_true", help="start a private server and use that")
    args = parser.parse_args()
    with TemporaryDirectory() as folder:
        async with World(Path(folder)) as world:
            state = (
                world.enter_context(postgres_server()).new_state().location if args.postgres else "state.db"
            )
            return await crash(world, state, args.kills, Random(args.seed))


if __name__ == "__main__":
    sys.exit(not asyncio.run(main()))
