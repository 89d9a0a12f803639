"""The storm for twenty minutes, with reloads and API calls: `python -m benchmarks.soak`.

Fails unless memory, descriptors, tasks and the state file level off.
"""

import argparse
import asyncio
import sys
from itertools import count

import uvloop

from benchmarks import rig
from benchmarks.storm_world import Fleet, browse

ROUND = 15.0
GROWTH = 1.1  # allowed from the third quarter's peak to the last quarter's, beside a little slack
SLACK = {"Memory, MB": 2, "Descriptors": 100, "Tasks": 100, "State, MB": 1}


async def operate(proxy: rig.Running, fleet: Fleet) -> None:
    """What an operator and a vendor do in one round."""
    random = fleet.random
    for upstream in random.sample([u for u in fleet.upstreams if u not in fleet.good], 80 - len(fleet.good)):
        await fleet.heal(upstream)
        fleet.good.append(upstream)
    (proxy.folder / "list.txt").write_text("\n".join(random.sample(fleet.urls, 95)))

    def call_the_api() -> None:
        chosen = random.choice(proxy.api("/upstreams")["upstreams"])["id"]
        for action in ("disable", "enable"):
            proxy.api(f"/upstreams/{chosen}/{action}", b"")
        proxy.api("/leases", b'{"ttl": 5}')
        for path in (f"/upstreams/{chosen}", "/requests", "/sites", "/traffic", "/blocks"):
            proxy.api(path)

    await asyncio.sleep(3)
    await asyncio.to_thread(call_the_api)


def measure(proxy: rig.Running) -> dict[str, float]:
    return {
        "Memory, MB": proxy.resident_bytes() / 1e6,
        "Descriptors": proxy.process.num_fds(),
        "Tasks": proxy.api("/status")["open"]["tasks"],
        "State, MB": sum(file.stat().st_size for file in proxy.folder.glob("state.db*")) / 1e6,
    }


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    rounds = max(1, round(parser.parse_args().minutes * 60 / ROUND / 4)) * 4
    rig.take_load_core()
    numbers, samples, pages, failed = count(), [], 0, 0

    def next_site() -> str:
        """One page in ten is on a site never seen before."""
        number = next(numbers)
        return f"site{number % 5 if number % 10 else number}.test"

    async with Fleet(100, 80, seed=1).running() as fleet:
        with rig.running(rig.rotagate, fleet.urls) as proxy:
            for _ in range(rounds):
                work = asyncio.gather(
                    browse(proxy.port, ROUND, next_site), fleet.decay(ROUND), operate(proxy, fleet)
                )
                await asyncio.sleep(ROUND / 2)
                samples.append(await asyncio.to_thread(measure, proxy))
                outcome, *_ = await work
                pages, failed = pages + outcome.pages.total(), failed + outcome.failed
                for upstream in fleet.upstreams:
                    upstream.asked.clear()

    quarters = [samples[n * rounds // 4 : (n + 1) * rounds // 4] for n in range(4)]
    peaks = {name: [max(sample[name] for sample in quarter) for quarter in quarters] for name in SLACK}
    rows = [
        [name, *(f"{value:.1f}".removesuffix(".0") for value in values)] for name, values in peaks.items()
    ]
    rig.table(["Peak in each quarter", "First", "Second", "Third", "Last"], rows)
    print(f"{pages:,} pages, {failed} failed, {rounds} reloads")
    if growing := [name for name, values in peaks.items() if values[3] > values[2] * GROWTH + SLACK[name]]:
        sys.exit(f"still growing: {'; '.join(growing)}")


if __name__ == "__main__":
    uvloop.run(main())
