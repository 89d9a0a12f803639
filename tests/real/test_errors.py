"""Real proxies' own error replies, and whom the gateway charges for them."""

import socket

import pytest

from tests.real.proxies import KINDS

pytestmark = [pytest.mark.parametrize("tls", [False, True]), pytest.mark.parametrize("kind", KINDS)]


async def failures_of(gateway, reply):
    record = await gateway.api(f"/requests/{reply.headers['Rotagate-Request']}")
    return set(record.failures)


async def test_wrong_password_cools_the_upstream_and_is_not_shown(world, kind, tls):
    proxy, site = await kind.started(world), await world.site()
    gateway = await world.gateway([proxy.url("mistyped")])
    reply = await gateway.get(site.url(host="127.0.0.1", tls=tls))
    assert reply.status == 502
    assert await failures_of(gateway, reply) == {"proxy_auth"}
    assert await gateway.state(proxy) == ("cooling", "proxy_auth")
    assert "mistyped" not in f"{reply} {await gateway.view(proxy)}"
    assert not site.hits


async def test_dead_target_costs_the_upstream_nothing(world, kind, tls):
    proxy, site = await kind.started(world), await world.site()
    gateway = await world.gateway([proxy.url()])
    dead = world.enter_context(socket.socket())
    dead.bind(("127.0.0.1", 0))  # held, and never listening
    for _ in range(4):
        reply = await gateway.get(f"{'https' if tls else 'http'}://127.0.0.1:{dead.getsockname()[1]}/")
        assert reply.status == 502
        assert await failures_of(gateway, reply) == {"tunnel_refused"}
    view = await gateway.view(proxy)
    assert (view["state"], view["blocks"]) == ("eligible", [])
    assert await gateway.exit_for(site.url(host="127.0.0.1", tls=tls)) == proxy.exit


async def test_targets_own_errors_are_passed_on(world, kind, tls):
    proxy, site = await kind.started(world), await world.site()
    gateway = await world.gateway([proxy.url()])
    for status in (401, 403, 404, 500, 503):
        assert (await gateway.get(site.url(f"/status/{status}", "127.0.0.1", tls))).status == status
    assert len(site.hits) == 5
    assert await gateway.states() == ["eligible"]
