"""Things that a user does, and that the state must remember."""

from gateway.demo.fleet import Mode
from tests.kit import until

LONG = {"base": "5m", "max": "5m"}  # a cooldown that outlasts any test


async def restarted(world, gateway, upstreams=None, **settings):
    await gateway.stop()
    if upstreams is None:
        return await world.gateway(config=gateway.config)
    return await world.gateway(upstreams, **settings)


async def call(gateway, path, method="POST", **options):
    reply = await gateway.api(path, method, **options)
    assert reply.status < 300, reply
    return reply.json


async def status(gateway):
    return await call(gateway, "/status", "GET")


async def lease(gateway, **terms):
    return await call(gateway, "/leases", json=terms)


async def leases(gateway):
    return {held["id"]: held for held in (await call(gateway, "/leases", "GET"))["leases"]}


async def switch(gateway, upstream, action):
    return await call(gateway, f"/upstreams/{(await gateway.view(upstream))['id']}/{action}")


async def import_(gateway, *upstreams):
    return await call(gateway, "/upstreams/bulk", data="\n".join(upstream.url for upstream in upstreams))


async def cool(gateway, upstream, site):
    """Take the upstream down, and send requests until the gateway has noticed."""
    await upstream.become(Mode.DOWN)

    async def noticed():
        await gateway.get(site.url())
        return await gateway.state(upstream) == ("cooling", "connect_refused")

    await until(noticed)


async def pause(gateway, site):
    async def paused():
        await gateway.get(site.url())
        return (await status(gateway))["paused_accounts"]

    await until(paused)


async def becomes(look, expected, seconds=10):
    """Wait for the async `look` to return `expected`."""

    async def matches():
        return await look() == expected

    await until(matches, seconds)


async def shows(gateway, key, expected, seconds=10):
    async def look():
        return (await status(gateway))[key]

    await becomes(look, expected, seconds)


async def busy_state(world, state):
    """A stopped gateway that has left rows in every table."""
    listed = await world.upstreams(4, login=("alice", "listed-secret"))
    imported, site = await world.upstream(login=("bob", "imported-secret")), await world.site()
    gateway = await world.gateway(listed, state=state.location, cooldown=LONG, strategy="round_robin")
    await import_(gateway, imported)
    await switch(gateway, listed[0], "disable")
    await cool(gateway, listed[1], site)
    await gateway.get(site.url("/status/429?Retry-After=300"))
    await gateway.exit_for(site.url(), user="session-a")
    await lease(gateway)
    await gateway.stop()
    return gateway


async def together(world, state, upstreams, how_many=2, **settings):
    return [await world.gateway(upstreams, state=state.location, **settings) for _ in range(how_many)]


async def pace_of(gateway):
    paced = (await call(gateway, "/sites?paced=true", "GET"))["sites"]
    return {site["site"]: site["pace"] for site in paced}.get("site.test")


async def learn_pace(gateway, site):
    """A 429 means "slower" only from an exit that the site has served."""
    await gateway.exit_for(site.url("/sleep/0.1"), user="session-paced")
    await gateway.get(site.url("/status/429"), user="session-paced")
    pace = await pace_of(gateway)
    assert pace
    return pace
